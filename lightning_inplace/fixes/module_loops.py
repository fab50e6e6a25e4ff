"""Mends modules from outside their source, by a loop after the line that builds or loads the model."""

import ast
from collections.abc import Collection, Iterator
from contextlib import suppress

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.origins import is_users
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.construction import init_code_of, self_name
from lightning_inplace.source.program import Program
from lightning_inplace.source.readers import scope_of
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.syntax import assignments_in

SWITCH = "{}.inplace = False"
COPY = "copy_saved_tensors({})"
COPY_IMPORT = "from lightning_inplace import copy_saved_tensors"


def loop_over(program: Program, modules: Collection[str], action: str, sightings: list[Sighting]) -> list[Edit]:
    """Does `action` to every module of the same classes, since a layer that has not run yet has the same fault."""
    classes = {cls for name in modules if (cls := program.names.class_of(name))}
    edits = []
    for name in modules:
        statement, model = next(_holders(program, name, sightings), (None, ""))
        if statement is None:
            raise Unprovable("the source does not show where the model is built")
        taken = {each.id for each in ast.walk(scope_of(program, statement)) if isinstance(each, ast.Name)}
        each = next(each for each in ("module", "layer", "submodule", "each_module") if each not in taken)
        kinds = sorted(f'"{cls.__name__}"' for cls in classes)
        test = f"== {kinds[0]}" if len(kinds) == 1 else f"in ({', '.join(kinds)})"
        lines = [
            f"for {each} in {model}.modules():",
            f"\tif type({each}).__name__ {test}:",
            "\t\t" + action.format(each),
        ]
        edits += spelling.add_import(program, statement, COPY_IMPORT) if action == COPY else []
        edits += spelling.insert_after(program, statement, lines)
    return list(dict.fromkeys(edits))


def _holders(program: Program, module: str, sightings: list[Sighting]) -> Iterator[tuple[ast.stmt, str]]:
    """The statements that give a model with this module in it to an attribute or a variable, with that one's name."""
    names = program.names
    inner = module
    while (owner := names.parent_name(inner)) is not None:
        init = init_code_of(type(names.module(owner)))
        with suppress(Unprovable):
            function = program.file(init.co_filename).function_of(init) if init and is_users(init.co_filename) else None
            if function is not None:
                attribute = f"{self_name(function)}.{inner.rpartition('.')[2]}"
                yield from _last_assignment(program, attribute, function, None)
        inner = owner
    for sighting in sightings:
        # The shortest name is that of the whole model.
        for index, variable, name in sorted(sighting.models, key=lambda each: len(each[2])):
            instruction = sighting.frames[index]
            if is_users(instruction[0].co_filename) and (not name or f"{module}.".startswith(f"{name}.")):
                node = program.node_run_by(instruction)
                yield from _last_assignment(program, variable, scope_of(program, node), node) if node else ()


def _last_assignment(
    program: Program, name: str, scope: ast.AST, running: ast.expr | ast.stmt | None
) -> Iterator[tuple[ast.stmt, str]]:
    """If it is on a branch, the statement is the whole `if`. A loop's variable is only one part of a model."""
    targets = (each for target, _ in assignments_in(scope) for each in getattr(target, "elts", [target]))
    own = [each for each in targets if ast.unparse(each) == name and scope_of(program, each) is scope]
    around = {scope} if running is None else set(program.ancestors(running))
    for target in sorted(own, key=lambda each: -each.lineno):
        statement = next(each for each in program.ancestors(target) if program.parents[each] in around)
        if isinstance(statement, ast.stmt) and (running is None or (statement.end_lineno or 0) < running.lineno):
            yield statement, name
