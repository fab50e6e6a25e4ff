"""The in-place methods that have an out-of-place form, and how a write reads in that form."""

import ast

from lightning_inplace.source.syntax import nodes_around
from lightning_inplace.tracking.places import Place

# Methods whose out-of-place form has the same arguments and values. Autocast and strides do not change the first set.
ARITHMETIC = {"add_", "sub_", "mul_", "div_"}
VIEWS = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
OTHERS = {
    "abs_", "addcdiv_", "addcmul_", "ceil_", "clamp_", "clamp_max_", "clamp_min_", "clip_", "exp_", "floor_",
    "index_add_", "index_copy_", "index_fill_", "lerp_", "log_", "masked_fill_", "masked_scatter_", "nan_to_num_",
    "neg_", "pow_", "relu_", "round_", "scatter_", "scatter_add_", "sigmoid_", "sqrt_", "square_", "tanh_",
}  # fmt: skip


def written_expression(place: Place) -> ast.expr | None:
    """What a write is made to, with any indexing taken off: `rows` for `rows[:, 0] -= 4`."""
    target = next((target_of(node, place.op) for node in nodes_around(place.innermost)), None)
    while isinstance(target, ast.Subscript):
        target = target.value
    return target if isinstance(target, (ast.Name, ast.Attribute)) else None


def target_of(node: ast.AST, op: str) -> ast.expr | None:
    """The expression that this node writes to."""
    match node:
        case ast.AugAssign(target):
            return target
        case ast.Subscript():
            return node
        case ast.Call(keywords=keywords) if out := [each.value for each in keywords if each.arg == "out"]:
            return out[0]
        case ast.Call(ast.Attribute(target, method)) if method == op and not _is_namespace(target):
            return target
        case ast.Call(_, [target, *_]):
            return target
    return None


def _is_namespace(node: ast.expr) -> bool:
    return ast.unparse(node).rpartition(".")[2] in ("torch", "F", "functional", "init")
