"""Stores the result in its list or dict, where a loop updates each item in place, as MAML's inner step does.

Example:
    for weight, grad in zip(fast, grads):   becomes   for i, (weight, grad) in enumerate(zip(fast, grads)):
        weight -= grad                                    fast[i] = weight - grad

A comprehension would be shorter, but would lose the container's class, and the items that a `zip` leaves out.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from lightning_inplace.fixes import lines, spelling
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.readers import scope_of

_COUNTERS = ("i", "j", "k", "index", "position")


class Stored(NamedTuple):
    """The edits that give `container` new items, where a loop wrote to its old ones."""

    container: ast.expr
    edits: list[Edit]


class _Source(NamedTuple):
    """A loop's variable, the container that it runs over, and the variable for its index or key, if there is one."""

    variable: str
    container: ast.expr
    key: str = ""


def stored_in_container(program: Program, statement: ast.stmt, item: ast.Name, rebinding: list[Edit]) -> Stored | None:
    """`rebinding` turns the statement into an assignment to `item`, which alone would not reach the container."""
    loop = program.parents[statement]
    file = program.file_of(statement).path
    if not isinstance(loop, ast.For) or not lines.has_own_lines(file, statement):
        return None
    source = next((each for each in _sources(loop.target, loop.iter) if each.variable == item.id), None)
    unused = (name for name in _COUNTERS if not mentions(name, scope_of(program, loop)))
    is_only_use = all(program.statement_of(each) in (loop, statement) for each in mentions(item.id, loop))
    if source is None or not is_only_use or not (key := source.key or next(unused, "")):
        return None
    assignment = lines.text_of(file, statement, rebinding)
    value = ast.get_source_segment(assignment, ast.parse(assignment).body[0].value)  # type: ignore[attr-defined]
    edits = spelling.replace(program, statement, f"{spelling.text_of(program, source.container)}[{key}] = {value}")
    if not source.key:
        is_bare_tuple = isinstance(loop.target, ast.Tuple) and not spelling.text_of(program, loop.target).endswith(")")
        edits += spelling.wrap(program, loop.target, *((f"{key}, (", ")") if is_bare_tuple else (f"{key}, ", "")))
        edits += spelling.wrap(program, loop.iter, "enumerate(", ")")
    return Stored(source.container, edits)


def _sources(target: ast.expr, items: ast.expr) -> Iterator[_Source]:
    match target, items:
        case ast.Name(name), ast.Name() | ast.Attribute():
            yield _Source(name, items)
        case ast.Tuple([ast.Name(key), ast.Name(name)]), ast.Call(ast.Attribute(container, "items")):
            yield _Source(name, container, key)
        case ast.Tuple([ast.Name(counter), inner]), ast.Call(ast.Name("enumerate"), [counted], []):
            yield from (each._replace(key=each.key or counter) for each in _sources(inner, counted))
        case ast.Tuple(targets), ast.Call(ast.Name("zip"), zipped):
            for each, source in zip(targets, zipped, strict=False):
                yield from _sources(each, source)
