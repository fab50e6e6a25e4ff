"""Which part of the source an instruction runs."""

import ast
import dis
import sys
from types import CodeType, SimpleNamespace
from typing import Any

# First line, last line, first column, end column. Columns count UTF-8 bytes, and are 0 if they are not known.
Span = tuple[int, int, int, int]

_MOST_CACHED_FUNCTIONS = 4096
# Keyed by id, because hashing a code object reads all of it.
_spans: dict[int, tuple[CodeType, dict[int, Span]]] = {}


def position(code: CodeType, offset: int) -> Span:
    if id(code) not in _spans:
        if len(_spans) > _MOST_CACHED_FUNCTIONS:
            _spans.clear()
        _spans[id(code)] = code, _recorded_spans(code)
    spans = _spans[id(code)][1]
    if offset not in spans:
        spans[offset] = _found_span(code, offset)
    return spans[offset]


def layout_of(code: CodeType) -> list[Any]:
    """Equal for two equal code objects only if their source has not moved."""
    return list(code.co_positions() if sys.version_info >= (3, 11) else code.co_lines())


def span_of(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.end_lineno or node.lineno, node.col_offset, node.end_col_offset or 0


def _recorded_spans(code: CodeType) -> dict[int, Span]:
    if sys.version_info < (3, 11):
        return {}
    first = code.co_firstlineno
    return {
        2 * index: (line or first, last or first, start or 0, end or 0)
        for index, (line, last, start, end) in enumerate(code.co_positions())
    }


def _found_span(code: CodeType, offset: int) -> Span:
    """Python 3.10 records only lines. This gives the span that a later one would have recorded."""
    lines = (line for first, end, line in code.co_lines() if first <= offset < end)
    line = next(lines, None) or code.co_firstlineno
    node = _node_at(code, offset, line)
    if not isinstance(node, (ast.expr, ast.stmt)):
        return line, line, 0, 0
    first, last, start, end = span_of(node)
    name = node.func if isinstance(node, ast.Call) else node
    if isinstance(name, ast.Attribute) and first < line == name.end_lineno:  # one link in a chain of methods
        return line, last, (name.end_col_offset or 0) - len(name.attr.encode()), end
    return first, last, start, end


def _node_at(code: CodeType, offset: int, line: int) -> ast.AST | None:
    from executing import Source

    frame: Any = SimpleNamespace(f_code=code, f_lasti=offset, f_lineno=line, f_globals={})
    running = Source.executing(frame)
    augmented = [each for each in running.statements or () if isinstance(each, ast.AugAssign)]
    if running.node is not None or len(augmented) != 1:
        return running.node
    # `executing` does not know the instructions of an augmented assignment.
    instruction = dis.opname[code.co_code[offset]]
    if instruction.startswith("INPLACE_"):
        return augmented[0]
    return augmented[0].target if code.co_code[offset - 2] == dis.opmap["DUP_TOP_TWO"] else None
