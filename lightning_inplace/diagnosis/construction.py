"""Finds the call that built a module, where the source leaves no doubt."""

import ast
from collections.abc import Callable

from lightning_inplace.diagnosis.source import assignments_in, syntax_of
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
        assigned = assignments_in(init) if init else ()
        values = [value for target, value in assigned if getattr(target, "attr", None) == parts[depth]]
        calls = _calls_to(built.__name__, _descend(values[0], parts[depth + 1 :])) if len(values) == 1 else []
        return (code.co_filename, calls[0]) if len(calls) == 1 else None
    return None


def _descend(value: ast.expr, parts: list[str]) -> ast.expr:
    for part in parts:
        if not (isinstance(value, ast.Call) and _callee(value) == "Sequential" and part.isdecimal()):
            break
        leading = value.args[: int(part) + 1]
        if len(leading) <= int(part) or any(isinstance(argument, ast.Starred) for argument in leading):
            break
        value = leading[-1]
    return value


def _callee(node: ast.expr) -> str:
    function = getattr(node, "func", None)
    return getattr(function, "attr", "") or getattr(function, "id", "")


def _calls_to(class_name: str, value: ast.expr) -> list[ast.Call]:
    """Empty if the module may have come from elsewhere, as in `act or nn.ReLU()`."""
    calls = [node for node in ast.walk(value) if isinstance(node, ast.Call) and _callee(node) == class_name]
    nodes = [node for node in ast.walk(value) if any(each in calls for each in ast.walk(node))]
    branches = [each for node in nodes if isinstance(node, ast.IfExp) for each in (node.body, node.orelse)]
    branches += [each for node in nodes if isinstance(node, ast.BoolOp) for each in node.values]
    return calls if all(isinstance(each, ast.Constant) or _callee(each)[:1].isupper() for each in branches) else []
