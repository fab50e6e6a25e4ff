"""Edits for the patches that switch `inplace` off: in a module's constructor, or in a call."""

import ast
import inspect
from collections.abc import Callable, Collection, Iterator

from torch import nn
from torch.nn import functional

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.origins import is_users, loaded_files
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.source.construction import Construction, builder_of, constructor_calls, init_code_of
from lightning_inplace.source.flags import may_change_later
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.syntax import syntax_of
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.positions import span_of
from lightning_inplace.tracking.records import Write


def inplace_argument(call: ast.AST | None, callee: Callable[..., object] | None) -> ast.expr | None:
    """The expression that a call passes for `inplace`, by keyword or, if the callee is known, by position."""
    if not isinstance(call, ast.Call) or any(isinstance(each, ast.Starred) for each in call.args):
        return None
    names = [] if callee is None or inspect.isbuiltin(callee) else inspect.signature(callee).parameters
    given = dict(zip(names, call.args, strict=False)) | {each.arg or "": each.value for each in call.keywords}
    value = given.get("inplace")
    return None if isinstance(value, ast.Constant) and not value.value else value


def argument_edit(program: Program, rule: Rule, switched: set[Spot]) -> list[Edit]:
    runs = [run for trace in program.traces for run in trace.runs if run.place.op and Spot.of(run.place) == rule.write]
    nodes = {program.node_of(run.place) for run in runs}
    if len(nodes) != 1:
        raise Unprovable("the call was not seen here, or its line has several")
    (node,) = nodes
    value = inplace_argument(node, getattr(functional, rule.write.op, None))
    runs = program.runs_at(node)
    if value is None or not runs or not hasattr(functional, rule.write.op):
        raise Unprovable("the call's inplace argument is not on its line")
    if any(Spot.of(run.place) not in switched for run in runs):
        raise Unprovable("other modules run the same line, and may rely on its write")
    return spelling.replace(program, value, "False")


def clone_at_call(program: Program, name: str, refused: Collection[str]) -> list[Edit]:
    """Hands a module whose write is refused a clone. `refused` names all such modules."""
    calls = program.calls_of(name)
    nodes = {program.node_of(call.place) if call.between is not None else None for call in calls}
    node = nodes.pop() if len(nodes) == 1 else None
    called = {None if run.place.op else run.place.module for run in program.runs_at(node)}
    if not (isinstance(node, ast.Call) and node.args and called and called <= set(refused)):
        raise Unprovable(f"the source does not show where {name} gets its inplace flag")
    return spelling.clone(program, node.args[0])


def constructor_edits(program: Program, name: str, switched: Collection[str], callers: list[str]) -> list[Edit]:
    """Edits the calls that built the module. `switched` names the modules whose flags may be switched off."""
    names = program.names
    module = names.module(name)
    # A model with no class of its own may have been built in a file that has long since returned.
    files = callers if constructor_calls(name, names, callers) else [*callers, *loaded_files()]
    calls = constructor_calls(name, names, files)
    if not calls or may_change_later(names, name, [*callers, *(call.file for call in calls)]):
        raise Unprovable(f"the source does not show where {name} gets its inplace flag")
    for other, alike in names.modules().items():
        stays_in_place = type(alike) is type(module) and alike.inplace and other not in switched
        if stays_in_place and _may_be_built_by(other, calls, names, files):
            raise Unprovable(f"the line that builds {name} may also build {other}, which is to stay in place")
    if (builder := builder_of(name, names)) is not None and (init := init_code_of(type(names.module(builder)))):
        program.file(init.co_filename).check(init)
    if not (edits := _switched_off(program, calls, type(module))):
        raise Unprovable(f"the source does not show where {name} gets its inplace flag")
    return edits


def likely_flags(program: Program, write: Write) -> Iterator[tuple[list[Edit], set[str]]]:
    """Each argument that may have set the writing module's flag, switched off, with the modules that it may rule."""
    names = program.names
    name = write.place.module
    cls = names.class_of(name)
    callers = [code.co_filename for code, _ in write.place.stack()]
    files = [each for each in dict.fromkeys([*callers, *loaded_files()]) if is_users(each)]
    alike = {other for other, module in names.modules().items() if type(module) is cls}
    calls = constructor_calls(name, names, callers)
    if edits := _switched_off(program, calls, cls):
        yield edits, {other for other in alike if _may_be_built_by(other, calls, names, callers)} | {name}
        return
    # It was passed in, or built by a factory. A call that did not build it fails its trial.
    builder = builder_of(name, names)
    init = None if builder is None else init_code_of(type(names.module(builder)))
    found = []
    for file in files:
        for call in (node for node in ast.walk(syntax_of(file)) if isinstance(node, ast.Call)):
            callee = spelling.callee_of(call)
            is_own = cls is not None and callee == cls.__name__
            value = inplace_argument(call, cls if is_own else None)
            if value is not None and (is_own or not (hasattr(nn, callee) or hasattr(functional, callee))):
                is_in_builder = init is not None and file == init.co_filename and call.lineno >= init.co_firstlineno
                found.append((not is_in_builder, files.index(file), call.lineno, span_of(value)))
    for _, index, _, span in sorted(found):
        if (node := program.file(files[index]).node_at(span)) is not None:
            yield spelling.replace(program, node, "False"), alike


def _switched_off(program: Program, calls: list[Construction], cls: type | None) -> list[Edit]:
    nodes = (program.file(call.file).node_at(span_of(call.node)) for call in calls)
    values = filter(None, (inplace_argument(node, cls) for node in nodes))
    return [edit for value in values for edit in spelling.replace(program, value, "False")]


def _may_be_built_by(name: str, calls: list[Construction], names: Names, files: list[str]) -> bool:
    if own := constructor_calls(name, names, files):
        return bool(
            {(call.file, span_of(call.node)) for call in own} & {(call.file, span_of(call.node)) for call in calls}
        )
    # It came from an argument or a base class, say. That can be one of these calls only if their file had a hand in it.
    edited = {call.file for call in calls}
    builder = builder_of(name, names)
    while builder is not None:
        inits = map(init_code_of, type(names.module(builder)).__mro__)
        if any(init is not None and init.co_filename in edited for init in inits):
            return True
        builder = builder_of(builder, names)
    return builder_of(name, names) is None
