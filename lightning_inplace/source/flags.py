"""What the source says of a module's `inplace` flag, beyond the calls that were traced."""

import ast
import re
from collections.abc import Iterable

from lightning_inplace.origins import is_users
from lightning_inplace.source.construction import init_code_of
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.syntax import assignments_in, syntax_of
from lightning_inplace.tracking.naming import Names

_REPLACING = re.compile(r"(setattr|[^(]*\.(add_module|register_module|set_submodule))\(")


def idle_callers_look_safe(program: Program, module: str) -> bool:
    """A flag also rules the calls that have not run, such as those in validation or on another branch.

    Nothing can be proved of those. Each must at least use the result, and pass a temporary or a name that it rebinds.
    """
    calls = (call for call in program.calls_of(module) if call.between is not None)
    for node in {program.node_of(call.place) for call in calls}:
        if not isinstance(node, ast.Call):
            return False
        callee = ast.unparse(node.func)
        # `self` means the same object throughout one class, or else one function. Any other name may be a global.
        *_, outermost, file = program.ancestors(node)
        scope = outermost if callee.startswith("self.") else file
        others = (each for each in ast.walk(scope) if isinstance(each, ast.Call) and ast.unparse(each.func) == callee)
        if not all(program.runs_at(other) or _looks_safe(program, other) for other in others):
            return False
    return True


def _looks_safe(program: Program, call: ast.Call) -> bool:
    statement = program.statement_of(call)
    if len(call.args) != 1 or isinstance(program.parents[call], ast.Expr):
        return False
    argument = call.args[0]
    if not isinstance(argument, ast.Name):
        return isinstance(argument, (ast.Call, ast.BinOp))
    reads = [each for each in mentions(argument.id, statement) if isinstance(each.ctx, ast.Load)]
    rebinds = any(ast.unparse(target) == argument.id for target, _ in assignments_in(statement))
    return reads == [argument] and (rebinds or isinstance(statement, ast.Return))


def may_change_later(names: Names, module: str, callers: Iterable[str]) -> bool:
    """True if the model's classes, or the files of the module's callers, set a flag or may replace the module."""
    built, files, parent = type(names.module(module)).__name__, set(callers), names.parent_name(module)
    while parent is not None:
        if init := init_code_of(type(names.module(parent))):
            files.add(init.co_filename)
        parent = names.parent_name(parent)
    for tree in map(syntax_of, filter(is_users, files)):
        inits = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
        in_init = {node for init in inits for node in ast.walk(init)}
        for target, value in assignments_in(tree):
            *owner, last = ast.unparse(target.value if isinstance(target, ast.Subscript) else target).split(".")
            is_building = owner == ["self"] and target in in_init and isinstance(target, ast.Attribute)
            sets_flag = last == "inplace"
            may_replace = last in module.split(".") and not isinstance(value, ast.Constant)
            if owner and not is_building and (sets_flag or may_replace):
                return True
        for node in ast.walk(tree):
            is_building = node in in_init and getattr(getattr(node, "func", None), "attr", "") == "add_module"
            call = ast.unparse(node) if isinstance(node, ast.Call) and not is_building else ""
            if _REPLACING.match(call) and (f"{built}(" in call or "inplace" in call):
                return True
    return False
