"""The edit that the message suggests for a write. Followed to the letter, it must keep the forward values."""

import ast
from collections.abc import Iterator

from lightning_inplace.diagnosis.kinds import spelling_of
from lightning_inplace.origins import is_users
from lightning_inplace.report import Kind
from lightning_inplace.source.syntax import assignments_in, later_reader, nodes_around
from lightning_inplace.tracking.records import Fault, Owner, Save, Write

# Methods whose out-of-place form has the same arguments and values. Autocast and strides do not change the first set.
ARITHMETIC = {"add_", "sub_", "mul_", "div_"}
VIEWS = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
OTHERS = {
    "abs_", "addcdiv_", "addcmul_", "ceil_", "clamp_", "clamp_max_", "clamp_min_", "clip_", "exp_", "floor_",
    "index_add_", "index_copy_", "index_fill_", "lerp_", "log_", "masked_fill_", "masked_scatter_", "nan_to_num_",
    "neg_", "pow_", "relu_", "round_", "scatter_", "scatter_add_", "sigmoid_", "sqrt_", "square_", "tanh_",
}  # fmt: skip
_GIVE_ALIASES = {
    "T", "mT", "detach", "diagonal", "expand", "flatten", "narrow", "permute", "reshape", "select", "squeeze", "t",
    "transpose", "unflatten", "unsqueeze", "view", "view_as",
}  # fmt: skip


def switch(write: Write) -> str:
    if not write.by_module_flag:
        return "pass inplace=False here"
    name = write.place.module
    return "set inplace=False on " + (name if name.rpartition(".")[2].isdecimal() else name.rpartition(".")[2])


def as_view(write: Write) -> str:
    op = write.place.op
    match nodes_around(write.place.innermost):
        case [ast.Call(ast.Attribute(target, name), args, keywords), parent, *_] if name == op:
            call = ast.unparse(ast.Call(ast.Attribute(target, op[:-1]), args, keywords))
            return f"{ast.unparse(target)} = {call}" if isinstance(parent, ast.Expr) else call
    return f"x = x.{op[:-1]}(...)"


def cure_for(fault: Fault, write: Write, save: Save) -> str:
    """An edit at the write is free, but hides the write from every other name. A clone at the save never does."""
    is_output = save.is_result or save.storage.born >= save.place.serial
    at_save = "clone the result of the saving line" if is_output else "use a `.clone()` of it on the saving line"
    if write.outside_graph:
        return f"{at_save}.\nUnder no_grad, writing out of place would cut the graph"
    around = nodes_around(write.place.innermost)
    target = _target_of(around[0], write) if around else None
    edit = _edit_at_write(fault, write, save, around, target)
    function = next((node for node in around if isinstance(node, ast.FunctionDef)), None)
    if edit is None or function is None or not isinstance(target, ast.Name):
        return edit or at_save
    aliases = set(_aliases_of(target, function))
    for use in ast.walk(function):
        match use:
            case ast.Name(name, ast.Load()) if name in aliases and use.lineno > (around[0].end_lineno or 0):
                return f"{at_save}.\nA copy at the write would change the maths: line {use.lineno} reads `{name}`"
    bound = {ast.unparse(name) for name, _ in assignments_in(function) if name.lineno < target.lineno}
    is_argument = target.id in {each.arg for each in function.args.args} - bound
    if is_argument and save.storage.owner is Owner.STEP and spelling_of(write) is not Kind.INPLACE_FLAG:
        return f"{edit}.\nIf the caller must see this write to `{target.id}`, {at_save} instead"
    return edit


def _edit_at_write(
    fault: Fault, write: Write, save: Save, around: list[ast.expr | ast.stmt], target: ast.expr | None
) -> str | None:
    op, node = write.place.op, around[0] if around else None
    match spelling_of(write):
        case Kind.INPLACE_FLAG:
            if reader := later_reader(write.place.innermost):
                return (
                    f"put `{reader[0]} = {reader[0]}.clone()` before this line.\ninplace=False would change the "
                    f"maths: line {reader[1]} reads `{reader[0]}` and sees this write"
                )
            return switch(write)
        case Kind.OUT_ARGUMENT:
            return "drop out=, and use the returned tensor"
        case Kind.OPAQUE_CALL:
            return "this call writes to its argument. Pass it a `.clone()`"
        case Kind.AUGMENTED_ASSIGNMENT if isinstance(node, ast.AugAssign):
            # On a tensor, `x[i] += y` also calls __setitem__. On a list or a dict, the item can be replaced.
            if not any(each.place.op == "__setitem__" and each.place.line == write.place.line for each in fault.writes):
                value = ast.unparse(ast.BinOp(node.target, node.op, node.value))
                return f"write out of place: `{ast.unparse(node.target)} = {value}`"
        case Kind.UNDERSCORE_METHOD if op in ARITHMETIC | OTHERS:
            is_whole = isinstance(target, ast.Name) or not any(isinstance(each, ast.Expr) for each in around[1:2])
            return f"use `{op[:-1]}` without the underscore, and keep its result" if is_whole else None
    # A clone in front of the statement is too early for a save inside it.
    statement = next((each for each in around if isinstance(each, ast.stmt)), None)
    saves_too = any(statement in nodes_around(each) for each in save.place.stack() if is_users(each[0].co_filename))
    if isinstance(target, ast.Name) and not saves_too:
        return f"write to a copy: put `{target.id} = {target.id}.clone()` before the write"
    return None


def _target_of(node: ast.AST, write: Write) -> ast.expr | None:
    match node:
        case ast.AugAssign(ast.Subscript(target)) | ast.AugAssign(target) | ast.Subscript(target):
            return target
        case ast.Call(ast.Attribute(target, name)) if name == write.place.op and not _is_namespace(target):
            return target
        case ast.Call(_, [target, *_]) if not write.by_out:
            return target
    return None


def _is_namespace(node: ast.expr) -> bool:
    return ast.unparse(node).rpartition(".")[2] in ("torch", "F", "functional", "init")


def _aliases_of(target: ast.Name, function: ast.FunctionDef) -> Iterator[str]:
    """The local names that an earlier line gave the same memory, where neither has been bound since."""
    earlier = sorted(assignments_in(function), key=lambda pair: pair[0].lineno)
    latest = {name.id: value for name, value in earlier if isinstance(name, ast.Name) and name.lineno < target.lineno}
    for name, value in latest.items():
        source = _viewed_name(value)
        if (
            source
            and name != source
            and target.id in (name, source)
            and latest.get(source, value).lineno <= value.lineno
        ):
            yield source if name == target.id else name


def _viewed_name(value: ast.expr) -> str | None:
    match value:
        case ast.Name(name):
            return name
        case ast.Subscript(inner):
            return _viewed_name(inner)
        case ast.Attribute(inner, name) | ast.Call(ast.Attribute(inner, name)) if name in _GIVE_ALIASES:
            return _viewed_name(inner)
    return None
