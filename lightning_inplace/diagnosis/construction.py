"""Finds the call that built a module, where the source leaves no doubt."""

import ast
from collections.abc import Callable, Iterator

from lightning_inplace.diagnosis.source import syntax_of
from lightning_inplace.origins import is_plumbing

ClassOf = Callable[[str], type | None]


def constructor_of(name: str, class_of: ClassOf) -> tuple[str, ast.Call] | None:
    """The file and the call, such as `nn.ReLU()`, that made the module with this name."""
    parts, built = name.split("."), class_of(name)
    for depth in range(len(parts) - 1, -1, -1):
        code = getattr(getattr(class_of(".".join(parts[:depth])), "__init__", None), "__code__", None)
        if built is None or code is None or is_plumbing(code.co_filename):
            continue
        functions = (node for node in ast.walk(syntax_of(code.co_filename)) if isinstance(node, ast.FunctionDef))
        init = next((node for node in functions if node.lineno == code.co_firstlineno), None)
        values = list(_values_of(parts[depth], init)) if init else []
        calls = _calls_to(built.__name__, _descend(values[0], parts[depth + 1 :])) if len(values) == 1 else []
        return (code.co_filename, calls[0]) if len(calls) == 1 else None
    return None


def _values_of(attribute: str, function: ast.FunctionDef) -> Iterator[ast.expr]:
    pairs = [
        (target, node.value) for node in ast.walk(function) if isinstance(node, ast.Assign) for target in node.targets
    ]
    for target, value in pairs:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            pairs += zip(target.elts, value.elts, strict=True)
        elif isinstance(target, ast.Attribute) and target.attr == attribute:
            yield value


def _descend(value: ast.expr, parts: list[str]) -> ast.expr:
    for part in parts:
        if not (isinstance(value, ast.Call) and _callee(value) == "Sequential" and part.isdecimal()):
            break
        leading = value.args[: int(part) + 1]
        if len(leading) <= int(part) or any(isinstance(argument, ast.Starred) for argument in leading):
            break
        value = leading[-1]
    return value


def _callee(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _calls_to(class_name: str, value: ast.expr) -> list[ast.Call]:
    return [node for node in ast.walk(value) if isinstance(node, ast.Call) and _callee(node) == class_name]
