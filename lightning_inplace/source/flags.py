"""What the source says of a module's `inplace` flag, beyond the calls that were traced."""

import ast
import re
from collections.abc import Iterable

from lightning_inplace.origins import is_users
from lightning_inplace.source.construction import init_code_of, self_name
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import encloses
from lightning_inplace.source.syntax import assignments_in, syntax_of
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.positions import position, span_of

_REPLACING = re.compile(r"(setattr|[^(]*\.(add_module|register_module|set_submodule))\(")


def idle_callers_look_safe(program: Program, module: str) -> bool:
    """A flag also rules the calls that have not run, such as those in validation or on another branch.

    Nothing can be proved of those. Each must at least use the result, and pass a temporary or a name that it rebinds.
    """
    if _is_reached_by_idle_loop(program, module):
        return False
    calls = (call for call in program.calls_of(module) if call.between is not None)
    for node in {program.node_of(call.place) for call in calls}:
        if not isinstance(node, ast.Call):
            return False
        callee = ast.unparse(node.func)
        # `self` means the same object throughout one class, or else one function. Any other name may be a global.
        *_, outermost, file = program.ancestors(node)
        scope = (
            outermost if callee.startswith(tuple(f"{self_name(each)}." for each in program.ancestors(node))) else file
        )
        others = (each for each in ast.walk(scope) if isinstance(each, ast.Call) and ast.unparse(each.func) == callee)
        if not all(program.runs_at(other) or _looks_safe(program, other) for other in others):
            return False
    return True


def idle_code_may_write(program: Program, module: str) -> bool:
    """True if a write that has not run could reach the module's output: one on a branch, or another module's."""
    writers = {write.place.module for trace in program.traces for each in trace.writes.values() for write in each}
    flagged = (name for name, each in program.names.modules().items() if vars(each).get("inplace") is True)
    if any(name not in writers for name in flagged):
        return True
    codes = {run.forward for trace in program.traces for run in trace.runs if run.forward is not None}
    codes |= {code for call in program.calls_of(module) for code, _ in call.place.call.instructions}
    for code in codes:
        function = program.file(code.co_filename).function_of(code) if is_users(code.co_filename) else None
        branches = (node for node in ast.walk(function) if isinstance(node, (ast.If, ast.IfExp))) if function else ()
        if any(_is_write(node) and not program.runs_at(node) for branch in branches for node in ast.walk(branch)):
            return True
    return False


def _is_write(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()):
            return True
        case ast.Call(function, _, keywords):
            return ast.unparse(function).endswith("_") or any(each.arg in ("inplace", "out") for each in keywords)
    return False


def _is_reached_by_idle_loop(program: Program, module: str) -> bool:
    """True if code that has not called the module takes its container apart, as a loop that collects features does."""
    calls = program.calls_of(module)
    if not (calls and module.rpartition(".")[2].isdecimal()):
        return False
    stacks = {(code.co_filename, position(code, offset)) for call in calls for code, offset in call.place.stack()}
    root, _, below_root = module.partition(".")
    path = below_root if program.names.is_root(root) else module
    attribute = next((part for part in reversed(path.split(".")) if not part.isdecimal()), None)
    files = {file for file, _ in stacks} | _files_of_owners(program.names, module)
    for file in filter(is_users, files):
        spans = [span for each, span in stacks if each == file]
        nodes = list(ast.walk(syntax_of(file)))
        # A container that is no attribute goes by the name that it was called by.
        called = (node.func for node in nodes if isinstance(node, ast.Call) and span_of(node) in spans)
        variables = {each.id for each in called if isinstance(each, ast.Name)}
        for node in nodes:
            opened = _opened_by(node)
            parts = ast.walk(opened) if opened is not None else ()
            is_ours = any(
                getattr(part, "attr", None) == attribute if attribute else getattr(part, "id", None) in variables
                for part in parts
            )
            if is_ours and not (isinstance(node, (ast.expr, ast.stmt)) and any(encloses(node, span) for span in spans)):
                return True
    return False


def _opened_by(node: ast.AST) -> ast.expr | None:
    """The container whose members this node calls, one by one or by index."""
    match node:
        case ast.Call(ast.Subscript(opened)):
            return opened
        case ast.For(target, opened) | ast.ListComp(_, [ast.comprehension(target, opened), *_]):
            members = {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
            callees = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
            return opened if any(getattr(callee, "id", None) in members for callee in callees) else None
    return None


def _files_of_owners(names: Names, module: str) -> set[str]:
    files = set()
    parent = names.parent_name(module)
    while parent is not None:
        if init := init_code_of(type(names.module(parent))):
            files.add(init.co_filename)
        parent = names.parent_name(parent)
    return files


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
    built = type(names.module(module)).__name__
    files = {*callers, *_files_of_owners(names, module)}
    for tree in map(syntax_of, filter(is_users, files)):
        inits = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
        in_init = {node for init in inits for node in ast.walk(init)}
        for target, value in assignments_in(tree):
            *owner, last = ast.unparse(target.value if isinstance(target, ast.Subscript) else target).split(".")
            is_building = (
                owner in [[self_name(init)] for init in inits]
                and target in in_init
                and isinstance(target, ast.Attribute)
            )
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
