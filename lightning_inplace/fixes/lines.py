"""Builds edits that add, move or delete whole statements, and that change a call's keywords."""

import ast
import linecache
import textwrap
from collections.abc import Iterable, Sequence

from lightning_inplace.fixes.edits import Edit, edited_excerpt
from lightning_inplace.tracking.positions import span_of

_TAKES_AN_ATTRIBUTE = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


def text_of(file: str, statement: ast.stmt, edits: Iterable[Edit] = ()) -> str:
    """Its lines and their comments, with no indent. Of `edits`, those that lie within it are made."""
    first, last, _, _ = span_of(statement)
    lines = "".join(linecache.getlines(file)[first - 1 : last])
    own = (edit for edit in edits if first <= edit.span[0] <= last and edit.file == file)
    return textwrap.dedent(edited_excerpt(lines, first, own)).rstrip()


def has_own_lines(file: str, statement: ast.stmt) -> bool:
    """False beside a semicolon, and on the line of an `if`."""
    first, last, start, end = span_of(statement)
    before = linecache.getline(file, first).encode()[:start]
    after = linecache.getline(file, last).encode()[end:].strip()
    return not before.strip() and after[:1] in (b"", b"#")


def inserted_before(file: str, statement: ast.stmt, texts: Sequence[str]) -> Edit:
    line = statement.lineno
    return Edit(file, (line, line, 0, 0), textwrap.indent("\n".join(texts), _indent_of(file, statement)) + "\n")


def inserted_after(file: str, statement: ast.stmt, texts: Sequence[str]) -> Edit:
    line = span_of(statement)[1]
    end = len(linecache.getline(file, line).rstrip("\r\n").encode())
    return Edit(file, (line, line, end, end), "\n" + textwrap.indent("\n".join(texts), _indent_of(file, statement)))


def deleted(file: str, statement: ast.stmt) -> Edit:
    first, last, _, _ = span_of(statement)
    return Edit(file, (first, last + 1, 0, 0), "")


def under(file: str, header: str, texts: Sequence[str]) -> str:
    """A compound statement, indented as the file's first block is."""
    indents = (line[: -len(line.lstrip())] for line in linecache.getlines(file) if line[:1] in " \t" and line.strip())
    return header + "\n" + textwrap.indent("\n".join(texts), next(indents, "    "))


def replaced(file: str, expression: ast.expr, text: str) -> Edit:
    return Edit(file, span_of(expression), text)


def wrapped(file: str, expression: ast.expr, before: str, after: str) -> list[Edit]:
    first, last, start, end = span_of(expression)
    return [Edit(file, (first, first, start, start), before), Edit(file, (last, last, end, end), after)]


def detached(file: str, expression: ast.expr, value: object = None) -> list[Edit]:
    """`value` is what the expression stands for, if that is known."""
    before, after = around_to_detach(value)
    if not before and not isinstance(expression, _TAKES_AN_ATTRIBUTE):
        before = "("
        after = f"){after}"
    return wrapped(file, expression, before, after)


def around_to_detach(value: object) -> tuple[str, str]:
    """The text to put before and after an expression, so that each tensor in it is detached."""
    if isinstance(value, dict):
        return "{key: each.detach() for key, each in ", ".items()}"
    if not isinstance(value, (list, tuple)):
        return "", ".detach()"
    is_nested = any(isinstance(each, (list, tuple)) for each in value)
    item = "tuple(part.detach() for part in each)" if is_nested else "each.detach()"
    return (f"[{item} for each in ", "]") if isinstance(value, list) else (f"tuple({item} for each in ", ")")


def with_keyword(file: str, call: ast.Call, name: str, value: str = "True") -> Edit:
    if given := next((each for each in call.keywords if each.arg == name), None):
        return replaced(file, given.value, value)
    if not (arguments := _arguments_of(call)):
        _, last, _, end = span_of(call)
        return Edit(file, (last, last, end - 1, end - 1), f"{name}={value}")
    line, column = _end_of(arguments[-1])
    return Edit(file, (line, line, column, column), f", {name}={value}")


def without_keyword(file: str, call: ast.Call, keyword: ast.keyword) -> Edit:
    arguments = _arguments_of(call)
    index = arguments.index(keyword)
    start = (keyword.lineno, keyword.col_offset)
    end = _end_of(keyword)
    if index + 1 < len(arguments):
        end = arguments[index + 1].lineno, arguments[index + 1].col_offset
    elif index:
        start = _end_of(arguments[index - 1])
    return Edit(file, (start[0], end[0], start[1], end[1]), "")


def block_of(statement: ast.stmt, body: ast.AST) -> list[ast.stmt]:
    """The statement and its siblings."""
    fields = (value for node in ast.walk(body) for _, value in ast.iter_fields(node))
    return next((block for block in fields if isinstance(block, list) and statement in block), [statement])


def encloses(outer: ast.stmt, inner: ast.stmt | ast.expr) -> bool:
    return outer.lineno <= inner.lineno <= span_of(outer)[1]


def _arguments_of(call: ast.Call) -> list[ast.expr | ast.keyword]:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return sorted(arguments, key=_end_of)


def _end_of(node: ast.expr | ast.keyword) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def _indent_of(file: str, statement: ast.stmt) -> str:
    line = linecache.getline(file, statement.lineno)
    return line[: -len(line.lstrip())]
