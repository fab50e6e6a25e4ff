"""Edits for the patches that switch `inplace` off: in a module's constructor, or in a call."""

import ast
import inspect
import re
import traceback
from collections import Counter
from collections.abc import Callable

from torch.nn import Module, functional

from lightning_inplace.diagnosis.construction import constructor_of
from lightning_inplace.diagnosis.source import assignments_in, span_of, syntax_of
from lightning_inplace.origins import is_plumbing, is_users
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.repair.source_fix.edits import Change, Edit, NoEdit
from lightning_inplace.repair.source_fix.program import Program

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)
_REPLACING = re.compile(r"(setattr|[^(]*\.(add_module|register_module|set_submodule))\(")


def inplace_argument(call: ast.AST | None, callee: Callable[..., object] | None) -> ast.expr | None:
    """The expression that a call passes for `inplace`, by keyword or by position."""
    if not isinstance(call, ast.Call) or callee is None or any(isinstance(each, ast.Starred) for each in call.args):
        return None
    names = [] if inspect.isbuiltin(callee) else inspect.signature(callee).parameters
    given = dict(zip(names, call.args, strict=False)) | {each.arg or "": each.value for each in call.keywords}
    value = given.get("inplace")
    return None if isinstance(value, ast.Constant) and not value.value else value


def argument_edit(program: Program, rule: Rule, switched: set[Spot]) -> Edit:
    runs = [run for trace in program.traces for run in trace.runs if Spot.of(run.place) == rule.write]
    nodes = {program.node_of(run.place) for run in runs}
    if len(nodes) != 1:
        raise NoEdit("the call was not seen here, or its line has several")
    (node,) = nodes
    value, runs = inplace_argument(node, getattr(functional, rule.write.op, None)), program.runs_at(node)
    if value is None or not runs:
        raise NoEdit("the call's inplace argument is not on its line")
    if any(Spot.of(run.place) not in switched for run in runs):
        raise NoEdit("other modules run the same line, and may rely on its write")
    return program.edit(value, Change.SET_FALSE)


def flag_edit(program: Program, name: str, switched: set[str]) -> Edit:
    try:
        return _constructor_edit(program, name, switched)
    except NoEdit:
        # Handing the module a clone does the same, where lines of the user's call it and no other.
        runs = [run for trace in program.traces for run in trace.runs if not run.place.op and run.place.module == name]
        nodes = {program.node_of(run.place) for run in runs}
        node = nodes.pop() if len(nodes) == 1 and not _is_in_container(program.model, name) else None
        called = {run.place.module if not run.place.op else None for run in program.runs_at(node)}
        if not (isinstance(node, ast.Call) and node.args and called and called <= switched):
            raise
        if not _is_only_caller(program, node):
            raise NoEdit(f"{name} has another caller, which has not run") from None
        return program.edit(node.args[0], Change.CLONE)


def _is_only_caller(program: Program, call: ast.Call) -> bool:
    """In its class, the callee and the names that it is reached by are read only once."""
    scope = next(each for each in program.ancestors(call) if isinstance(each, (ast.ClassDef, ast.Module)))
    callee = call.func
    while isinstance(callee, ast.Subscript):
        callee = callee.value
    reads = (each for each in ast.walk(scope) if isinstance(getattr(each, "ctx", None), ast.Load))
    return sum(ast.unparse(each) == ast.unparse(callee) for each in reads) == 1


def _may_change_later(program: Program, name: str, builder_file: str) -> bool:
    """True if the model's classes, or the code that called `fit`, set a flag or may replace the module."""
    model, parts = program.model, name.split(".")
    built = type(model.get_submodule(name)).__name__
    owners = (type(model.get_submodule(".".join(parts[:depth]))) for depth in range(len(parts)))
    files = {builder_file, *(inspect.getfile(owner.__init__) for owner in owners if inspect.isfunction(owner.__init__))}
    files |= {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    for tree in map(syntax_of, filter(is_users, files)):
        inits = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "__init__")
        in_init = {target for init in inits for target, _ in assignments_in(init)}
        for target, _ in assignments_in(tree):
            *owner, last = ast.unparse(target.value if isinstance(target, ast.Subscript) else target).split(".")
            is_building = owner == ["self"] and target in in_init and isinstance(target, ast.Attribute)
            if owner and last in ("inplace", *parts) and not is_building:
                return True
        calls = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Call))
        if any(_REPLACING.match(call) and f"{built}(" in call for call in calls):
            return True
    return False


def _is_in_container(model: Module, name: str) -> bool:
    """True if torch's own code may call the module, or if it goes by a second name."""
    parent, module = model.get_submodule(name.rpartition(".")[0]), model.get_submodule(name)
    names = sum(each is module for _, each in model.named_modules(remove_duplicate=False))
    return names > 1 or (parent is not model and is_plumbing(inspect.getfile(type(parent).forward)))


def _constructor_edit(program: Program, name: str, switched: set[str]) -> Edit:
    modules = dict(program.model.named_modules())

    def built_at(name: str) -> tuple[str, tuple[int, int, int, int]] | None:
        found = constructor_of(name, lambda each: type(modules[each]) if each in modules else None)
        return found and (found[0], span_of(found[1]))

    def builder_of(name: str) -> str:
        while name:
            name = name.rpartition(".")[0]
            if not is_plumbing(inspect.getfile(type(modules[name]).__init__)):
                break
        return name

    builder, site = type(modules[builder_of(name)]), built_at(name)
    file = program.file(site[0] if site else inspect.getfile(builder.__init__))
    file.check(builder.__init__.__code__)
    call = site and file.node_at(site[1])
    value = inplace_argument(call, type(modules[name]))
    if not call or value is None or _may_change_later(program, name, file.path):
        raise NoEdit(f"the source does not show where {name} gets its inplace flag")
    alike = [other for other, module in modules.items() if type(module) is type(modules[name])]
    built = [other for other in alike if built_at(other) == site]
    # A subclass runs the same line, and a copy has the same flag.
    unplaced = [other for other in alike if not built_at(other) and isinstance(modules[builder_of(other)], builder)]
    if others := [other for other in built + unplaced if other not in switched and modules[other].inplace]:
        raise NoEdit(f"the line that builds {name} may also build {others[0]}, which is to stay in place")
    repeats = any(isinstance(each, _LOOPS) for each in program.ancestors(call))
    if not repeats and max(Counter(map(builder_of, built)).values()) > 1:
        raise NoEdit(f"the source does not show which call builds {name}")
    return program.edit(value, Change.SET_FALSE)
