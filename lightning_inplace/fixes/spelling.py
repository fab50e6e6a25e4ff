"""Spells a change to a node as small insertions and replacements, so that changes to nested nodes compose."""

import ast
import re

from lightning_inplace.fixes.edits import Edit
from lightning_inplace.origins import installed_package, is_users
from lightning_inplace.source.program import Node, Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.text import short_path
from lightning_inplace.tracking.positions import Span, span_of

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
_PRODUCTS = (ast.Mult, ast.Div, ast.MatMult, ast.Pow)
_AUGMENTED = re.compile(rb"\s*([-+*/%@&|^<>]+)=\s*")


def replace(program: Program, node: Node, text: str) -> list[Edit]:
    return [_edit(program, node, span_of(node), text)]


def callee_of(call: ast.Call) -> str:
    """The name of the function or method, without its owner."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def rename(program: Program, call: ast.Call, name: str) -> list[Edit]:
    """Calls another method, or another function of the same module."""
    _, line, _, end = span_of(call.func)
    old = callee_of(call)
    return [_edit(program, call, (line, line, end - len(old.encode()), end), name)]


def wrap(program: Program, node: Node, before: str, after: str) -> list[Edit]:
    first, last, start, end = span_of(node)
    depth = len(list(program.ancestors(node)))
    opening = _edit(program, node, (first, first, start, start), before, depth)
    closing = _edit(program, node, (last, last, end, end), after, -depth)
    return [edit for edit in (opening, closing) if edit.text]


def clone(program: Program, node: ast.expr) -> list[Edit]:
    if isinstance(node, _ATOMS):
        return wrap(program, node, "", ".clone()")
    _, last, _, end = span_of(node)
    before, after = _around(program, node)
    is_argument = node in getattr(program.parents[node], "args", ())
    if before.endswith(b"(") and after.startswith(b")") and not is_argument:
        return [_edit(program, node, (last, last, end + 1, end + 1), ".clone()", -len(list(program.ancestors(node))))]
    return wrap(program, node, "(", ").clone()")


def expand(program: Program, statement: ast.AugAssign, keep_dtype: bool) -> list[Edit]:
    """`x += y` becomes `x = x + y`. With `keep_dtype`, the result is cast back, as the in-place form does."""
    _, line, _, start = span_of(statement.target)
    operator = _AUGMENTED.match(_around(program, statement.target)[1])
    if operator is None:
        raise Unprovable(f"the edit does not fit the layout of {short_path(program.file_of(statement).path)}")
    value = statement.value
    end = start + operator.end()
    target = text_of(program, statement.target)
    is_product = isinstance(value, ast.BinOp) and isinstance(value.op, _PRODUCTS)
    binds_tighter = isinstance(value, (*_ATOMS, ast.Constant)) or (is_product and operator[1] in (b"+", b"-"))
    is_bracketed = span_of(value)[1::2] != span_of(statement)[1::2]
    opening, closing = ("", "") if binds_tighter or is_bracketed else ("(", ")")
    text = f" = {'(' * keep_dtype}{target} {operator[1].decode()} {opening}"
    closing += f").to({target}.dtype)" if keep_dtype else ""
    return [_edit(program, statement, (line, line, start, end), text), *wrap(program, statement, "", closing)]


def drop_keyword(program: Program, call: ast.Call, keyword: ast.keyword) -> list[Edit]:
    """Takes out an argument that is not the first, with the comma before it."""
    ends = (span_of(each)[1::2] for each in (*call.args, *(each.value for each in call.keywords)))
    line, column = max(end for end in ends if end <= (keyword.lineno, keyword.col_offset))
    return [_edit(program, call, (line, keyword.end_lineno or line, column, keyword.end_col_offset or 0), "")]


def insert_before(program: Program, statement: ast.stmt, text: str) -> list[Edit]:
    """The comments above the statement stay above all of it."""
    line = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    before = _around(program, statement)[0].decode()
    separator = "; " if before.strip() else f"\n{before}"
    return [_edit(program, statement, (line, line, statement.col_offset, statement.col_offset), text + separator)]


def insert_after(program: Program, statement: ast.stmt, lines: list[str]) -> list[Edit]:
    """A tab in `lines` stands for one level of the file's indentation."""
    last = span_of(statement)[1]
    end = len(program.file_of(statement).lines[last - 1].encode())
    margin = _margin(program, statement)
    level = _level(program, statement)
    text = "".join(f"\n{margin}" + line.replace("\t", level) for line in lines)
    return [_edit(program, statement, (last, last, end, end), text, 1)]


def put_under(program: Program, statements: list[ast.stmt], head: str) -> list[Edit]:
    """Makes a block of consecutive statements, under a line such as `with torch.no_grad():`."""
    first = statements[0]
    file = program.file_of(statements[0])
    margin = _margin(program, first)
    level = _level(program, first)
    numbers = [each for each in range(first.lineno, span_of(statements[-1])[1] + 1) if file.lines[each - 1].strip()]
    edits = [_edit(program, first, (first.lineno, first.lineno, 0, 0), f"{margin}{head}\n")]
    return edits + [_edit(program, first, (number, number, 0, 0), level) for number in numbers]


def add_import(program: Program, user: ast.stmt, line: str) -> list[Edit]:
    """Nothing if the file has this import above the statement that needs it."""
    *_, top, tree = program.ancestors(user)
    assert isinstance(tree, ast.Module)
    assert isinstance(top, ast.stmt)
    imports = [each for each in tree.body[: tree.body.index(top)] if isinstance(each, (ast.Import, ast.ImportFrom))]
    plain = {f"import {name.name}" for each in imports if isinstance(each, ast.Import) for name in each.names}
    if line in plain or line in map(ast.unparse, imports):
        return []
    return insert_after(program, imports[-1], [line]) if imports else insert_before(program, top, line)


def text_of(program: Program, node: Node) -> str:
    """As the user wrote it, if that is on one line."""
    first, last, start, end = span_of(node)
    return program.file_of(node).lines[first - 1].encode()[start:end].decode() if first == last else ast.unparse(node)


def _edit(program: Program, node: Node, span: Span, text: str, nesting: int = 0) -> Edit:
    path = program.file_of(node).path
    if not is_users(path):
        raise Unprovable(f"the code is in the installed package {installed_package(path) or path}")
    return Edit(path, span, text, nesting)


def _around(program: Program, node: Node) -> tuple[bytes, bytes]:
    """What stands before the node on its first line, and after it on its last."""
    first, last, start, end = span_of(node)
    lines = program.file_of(node).lines
    return lines[first - 1].encode()[:start], lines[last - 1].encode()[end:]


def _margin(program: Program, statement: ast.stmt) -> str:
    margin = _around(program, statement)[0].decode()
    if margin.strip():
        raise Unprovable("the statement shares its line with another")
    return margin


def _level(program: Program, node: Node) -> str:
    """One level of indentation, as the file's first block has it."""
    file = program.file_of(node)
    blocks = ((each, each.body[0]) for each in file.tree.body if hasattr(each, "body"))
    inner = next((inner for outer, inner in blocks if inner.lineno > outer.lineno), None)
    return "    " if inner is None else re.split(r"\S", file.lines[inner.lineno - 1])[0]
