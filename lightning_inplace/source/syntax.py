"""Reads the user's source: the excerpt for an instruction, and the syntax around it."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache

from lightning_inplace.origins import installed_package
from lightning_inplace.report import Frame
from lightning_inplace.tracking.places import Instruction
from lightning_inplace.tracking.positions import Span, position, span_of


def frame_at(file: str, span: Span, function: str = "") -> Frame:
    line, last_line, start, end = span
    source = linecache.getline(file, line).rstrip()
    encoded = source.encode()
    start, end = (len(encoded[:column].decode(errors="ignore")) for column in (start, end))
    start = max(start, len(source) - len(source.lstrip()))
    end = len(source) if last_line > line or end <= start else end
    return Frame(file, line, function, source, start, end, installed=installed_package(file) is not None)


def frame_of(instruction: Instruction) -> Frame:
    code, offset = instruction
    return frame_at(code.co_filename, position(code, offset), code.co_name)


def syntax_of(file: str) -> ast.Module:
    """Empty if the source is missing, or is no longer valid."""
    return _syntax_or_nothing("".join(linecache.getlines(file)), file)


@lru_cache(maxsize=16)
def _syntax_or_nothing(source: str, file: str) -> ast.Module:
    try:
        return parsed(source, file)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@lru_cache(maxsize=16)
def parsed(source: str, file: str) -> ast.Module:
    """Shared by all who read the file, so nothing may change it. Two files with one text get a tree each."""
    return ast.parse(source, file)


def nodes_around(instruction: Instruction) -> list[ast.expr | ast.stmt]:
    """The expression or statement that an instruction runs, then all that enclose it."""
    code, offset = instruction
    line, last_line, start, end = position(code, offset)
    enclosing: list[ast.expr | ast.stmt] = []
    pending: list[ast.AST] = [syntax_of(code.co_filename)]
    while pending:
        for child in ast.iter_child_nodes(pending.pop()):
            if not isinstance(child, (ast.expr, ast.stmt)):
                pending.append(child)
                continue
            first, last, left, right = span_of(child)
            if (first, left) <= (line, start) and (last_line, end) <= (last, right):
                enclosing.append(child)
                pending.append(child)
    return enclosing[::-1]


def assignments_in(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with its value. `a, b = x, y` gives two."""
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            pairs += [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign) and node.value:
            pairs.append((node.target, node.value))
    for target, value in pairs:
        yield from _unpacked(target, value)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from _unpacked(*pair)
    else:
        yield target, value
