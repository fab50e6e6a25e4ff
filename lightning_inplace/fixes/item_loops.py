"""Turns a loop that updates each item of a list or dict in place into a comprehension, as MAML's inner step needs.

Example:
    for weight, grad in zip(fast, grads):   becomes   fast = [weight - grad for weight, grad in zip(fast, grads)]
        weight -= grad
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from lightning_inplace.fixes import lines, spelling
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.readers import later_reads


class Rebuilt(NamedTuple):
    """The edits that give `container` new items, where a loop wrote to its old ones."""

    container: ast.Name
    edits: list[Edit]


def as_comprehension(program: Program, statement: ast.stmt, item: ast.Name, rebinding: list[Edit]) -> Rebuilt | None:
    """`rebinding` turns the statement into an assignment to `item`, which alone would not reach the container."""
    loop = program.parents[statement]
    file = program.file_of(statement).path
    if not isinstance(loop, ast.For) or loop.body != [statement] or loop.orelse:
        return None
    sources = (each for each in _sources(loop.target, loop.iter) if each[0] == item.id)
    _, key, container = next(sources, ("", "", None))
    if container is None or not lines.has_own_lines(file, statement):
        return None
    if mentions(container.id, statement):  # a round would no longer see what the earlier ones have written
        return None
    # A comprehension keeps its variables to itself.
    variables = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
    if any(_is_read_after(program, loop, name) for name in variables) or not _is_read_after(
        program, loop, container.id
    ):
        return None
    assignment = lines.text_of(file, statement, rebinding)
    value = ast.get_source_segment(assignment, ast.parse(assignment).body[0].value)  # type: ignore[attr-defined]
    head = f"for {spelling.text_of(program, loop.target)} in {spelling.text_of(program, loop.iter)}"
    comprehension = f"{{{key}: {value} {head}}}" if key else f"[{value} {head}]"
    return Rebuilt(container, spelling.replace(program, loop, f"{container.id} = {comprehension}"))


def _sources(target: ast.expr, items: ast.expr) -> Iterator[tuple[str, str, ast.Name]]:
    """Each loop variable, with the variable for its key if it has one, and the container that it runs over."""
    match target, items:
        case ast.Name(name), ast.Name() as container:
            yield name, "", container
        case ast.Tuple([ast.Name(key), ast.Name(name)]), ast.Call(ast.Attribute(ast.Name() as container, "items")):
            yield name, key, container
        case ast.Tuple([_, inner]), ast.Call(ast.Name("enumerate"), [counted]):
            yield from _sources(inner, counted)
        case ast.Tuple(targets), ast.Call(ast.Name("zip"), zipped):
            for each, source in zip(targets, zipped, strict=False):
                yield from _sources(each, source)


def _is_read_after(program: Program, loop: ast.For, name: str) -> bool:
    return any(not lines.encloses(loop, each) for each in later_reads(program, loop, name))
