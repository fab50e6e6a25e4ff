"""Looks for signs in the source that an expression, a tensor in the repaired step, is something else in another."""

import ast
from collections.abc import Iterator
from types import NoneType

from lightning_inplace.source.program import Program
from lightning_inplace.source.syntax import assignments_in


def other_types(expression: ast.expr, program: Program) -> set[type]:
    """`object` stands for a type that the source does not name."""
    return set(_types_of(expression, program, set()))


def dtype_may_vary(operand: ast.expr, program: Program, seen: frozenset[str] = frozenset()) -> bool:
    """True if a branch that has not run can give this operand a tensor, whose dtype is then unknown."""
    scope = next(each for each in program.ancestors(operand) if isinstance(each, (ast.FunctionDef, ast.Module)))
    for node in ast.walk(operand):
        if isinstance(node, ast.IfExp) and any(_is_idle_call(branch, program) for branch in (node.body, node.orelse)):
            return True
        if isinstance(node, ast.Name) and node.id not in seen:
            for value in (value for target, value in assignments_in(scope) if ast.unparse(target) == node.id):
                is_on_branch = any(isinstance(each, ast.If) for each in program.ancestors(value))
                if is_on_branch and _is_idle_call(value, program):
                    return True
                if dtype_may_vary(value, program, seen | {node.id}):
                    return True
    return False


def _is_idle_call(value: ast.expr, program: Program) -> bool:
    return isinstance(value, ast.Call) and not program.runs_at(value) and not _calls_a_layer(value)


def _calls_a_layer(value: ast.expr) -> bool:
    """A layer that is only sometimes applied, as in `if self.down: x = self.down(x)`, keeps the dtype."""
    return ast.unparse(getattr(value, "func", value)).startswith("self.")


def _types_of(value: ast.expr, program: Program, seen: set[str]) -> Iterator[type]:
    match value:
        case ast.Constant(constant) | ast.UnaryOp(operand=ast.Constant(constant)):
            yield type(constant)
        case ast.IfExp(_, first, second) | ast.BoolOp(_, [first, *_, second]):
            for branch in (first, second):
                yield from _types_of(branch, program, seen)
        case ast.Call(ast.Attribute(attr="get") | ast.Name("getattr")):
            yield NoneType
        case ast.Name() | ast.Attribute() | ast.Subscript() if (text := ast.unparse(value)) not in seen:
            seen.add(text)
            functions = [each for each in program.ancestors(value) if isinstance(each, ast.FunctionDef)]
            scope = functions[-1] if functions and isinstance(value, ast.Name) else program.file_of(value).tree
            yield from _tested_types(text, scope)
            for target, given in _bindings_in(scope):
                if target == text:
                    yield from _types_of(given, program, seen)


def _bindings_in(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    yield from ((ast.unparse(target), value) for target, value in assignments_in(scope))
    for node in ast.walk(scope):
        match node:
            case ast.Call(ast.Attribute(owner, "register_buffer"), [ast.Constant(name), value, *_]):
                yield f"{ast.unparse(owner)}.{name!s}", value
            case ast.arguments(posonlyargs=only, args=named, kwonlyargs=keywords):
                pairs = [*zip((only + named)[::-1], node.defaults[::-1], strict=False)]
                pairs_with_gaps = zip(keywords, node.kw_defaults, strict=True)
                yield from ((name.arg, value) for name, value in [*pairs, *pairs_with_gaps] if value is not None)


def _tested_types(text: str, scope: ast.AST) -> Iterator[type]:
    for node in ast.walk(scope):
        match node:
            case ast.Compare(left, _, [ast.Constant(None)]) if ast.unparse(left) == text:
                yield NoneType
            case ast.Call(ast.Name("isinstance") | ast.Attribute(attr="is_tensor"), [tested, *_]):
                if ast.unparse(tested) == text:
                    yield object
