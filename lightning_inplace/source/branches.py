"""Looks in one function for reads that a step may not have made, because they are on a branch."""

import ast

from lightning_inplace.source.syntax import assignments_in, nodes_around
from lightning_inplace.tracking.places import Instruction

_READ_NO_VALUES = {"device", "dim", "dtype", "ndim", "numel", "shape", "size"}


def later_branch_reading(write: Instruction) -> int | None:
    """A later line, on a branch, that reads the target of this write, or a tensor that the target is a piece of."""
    around = nodes_around(write)
    statement = next((node for node in around if isinstance(node, ast.stmt)), None)
    function = next((node for node in around if isinstance(node, ast.FunctionDef)), around[-1] if around else None)
    if statement is None or function is None:
        return None
    target = _written_name(around[0])
    rebinds = isinstance(statement, ast.AugAssign) or any(
        _root_name(each) == target for each, _ in assignments_in(statement)
    )
    names = _wholes_of(target, function, statement.lineno) | (set() if rebinds else {target})
    branches = [node for node in ast.walk(function) if isinstance(node, (ast.If, ast.IfExp)) and node not in around]
    on_branches = [node for branch in branches for node in ast.walk(branch)]
    harmless = {node.value for node in on_branches if isinstance(node, ast.Attribute) and node.attr in _READ_NO_VALUES}
    reads = (node for node in on_branches if isinstance(node, ast.Name) and node.id in names and node not in harmless)
    return min(
        (node.lineno for node in reads if isinstance(node.ctx, ast.Load) and node.lineno > statement.lineno),
        default=None,
    )


def _written_name(node: ast.AST) -> str | None:
    match node:
        case ast.AugAssign(target) | ast.Subscript(target):
            return _root_name(target)
        case ast.Call(ast.Attribute(target, method)) if method.endswith("_"):
            return _root_name(target)
        case ast.Call(_, [target, *_]):
            return _root_name(target)
    return None


def _wholes_of(name: str | None, function: ast.AST, line: int) -> set[str | None]:
    """`z` for `b`, after `a, b = z.chunk(2)`."""
    bindings = [(target, value) for target, value in assignments_in(function) if target.lineno < line]
    values = [
        value for target, value in bindings if any(getattr(each, "id", None) == name for each in ast.walk(target))
    ]
    if name is None or not values:
        return set()
    value = max(values, key=lambda each: each.lineno)
    whole = _root_name(value)
    return ({whole} - {name, None}) | _wholes_of(whole, function, value.lineno)


def _root_name(node: ast.expr) -> str | None:
    """The variable that an expression may be a view of."""
    match node:
        case ast.Name(name):
            return name
        case ast.Call(ast.Attribute(ast.Name("torch"), "chunk" | "split" | "unbind"), [inner, *_]):
            return _root_name(inner)
        case ast.Subscript(inner) | ast.Call(
            ast.Attribute(inner, "chunk" | "split" | "unbind" | "view" | "reshape" | "transpose" | "permute")
        ):
            return _root_name(inner)
    return None
