"""Tells from a model's bytecode that a call of it under `no_grad` can neither lose a write nor switch grad on."""

import dis
from functools import lru_cache
from types import CodeType, FunctionType

from torch.nn import Module

from lightning_inplace._torch.modules import has_forward_hooks
from lightning_inplace.origins import is_plumbing

_SWITCH_GRAD_ON = {"enable_grad", "set_grad_enabled", "inference_mode"}


def is_inert(model: Module) -> bool:
    return all(
        _is_inert_class(type(module)) and "forward" not in vars(module) and not has_forward_hooks(module)  # type: ignore[arg-type, unused-ignore]
        for module in model.modules()
    )


@lru_cache(maxsize=1024)
def _is_inert_class(cls: type) -> bool:
    """Follows `forward` into the methods and the global functions that it names."""
    methods = [vars(base) for base in cls.__mro__]
    pending = [each["forward"] for each in methods if "forward" in each]
    seen = set()
    while pending:
        function = pending.pop()
        if type(function) is not FunctionType or function in seen:
            continue
        seen.add(function)
        if hasattr(function, "__wrapped__"):  # a decorator, which may be `enable_grad`
            return False
        for code in [] if is_plumbing(function.__code__.co_filename) else _with_nested(function.__code__):
            if _may_write_or_save(code):
                return False
            pending += [scope.get(name) for scope in (*methods, function.__globals__) for name in code.co_names]
    return True


def _with_nested(code: CodeType) -> list[CodeType]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(inner for each in nested for inner in _with_nested(each))]


def _may_write_or_save(code: CodeType) -> bool:
    if any(name in _SWITCH_GRAD_ON or (name.endswith("_") and not name.endswith("__")) for name in code.co_names):
        return True
    return any(each.opname in ("STORE_SUBSCR", "STORE_SLICE") for each in dis.get_instructions(code))
