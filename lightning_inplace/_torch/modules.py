"""What a module holds: its own members, its hooks, and the model inside a framework's wrapper."""

import gc
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn import DataParallel, Module
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel

_MODULE_CALL = Module._wrapped_call_impl.__code__


def running_modules(frame: FrameType | None, anchor: int) -> list[tuple[Module, FrameType]]:
    """The modules that are being called, outermost first, from the frame whose id is `anchor` down to this one."""
    found = []
    while frame is not None and id(frame) != anchor:
        if frame.f_code is _MODULE_CALL:
            found.append((frame.f_locals["self"], frame))
        frame = frame.f_back
    return found[::-1]


def own_parameters(module: Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def own_buffers(module: Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def own_children(module: Module) -> Mapping[str, Module | None]:
    return module._modules


def has_forward_hooks(module: Module) -> bool:
    """True also if there are hooks for all modules."""
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_backward_hooks(module: Module) -> bool:
    """True also if there are hooks for all modules."""
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)


def full_backward_hooks(module: Module) -> list[object]:
    """Those that wrap the module's inputs and outputs, with the ones for all modules."""
    hooks = [*module._backward_pre_hooks.values(), *torch_module._global_backward_pre_hooks.values()]
    hooks += module._backward_hooks.values() if module._is_full_backward_hook else ()
    hooks += torch_module._global_backward_hooks.values() if torch_module._global_is_full_backward_hook else ()
    return list(hooks)


def is_compiled(module: Module) -> bool:
    """True for what `torch.compile(module)` returns."""
    return isinstance(module, OptimizedModule)


def is_replica(module: Module) -> bool:
    """True for the copies that DataParallel makes for each device."""
    return bool(vars(module).get("_is_replica"))


def is_module_call(code: CodeType) -> bool:
    """True for the function that runs first when a module is called."""
    return code.co_name in ("_wrapped_call_impl", "__call__")


def unwrapped(module: Module) -> Module:
    """The user's model inside DDP's, DataParallel's and Fabric's wrappers."""
    inner = None
    if isinstance(module, (DistributedDataParallel, DataParallel)):
        inner = module.module
    elif type(module).__name__ == "_FabricModule":  # by name, since Fabric comes in two packages
        inner = module._modules.get("_forward_module")
    return module if inner is None else unwrapped(inner)


def parents_of(module: Module) -> list[Module]:
    """The modules that have this one as a child. A module does not know them, so this searches the heap."""
    tables = _dicts_that_hold(module)
    attributes = [each for each in _dicts_that_hold(*tables) if any(each.get("_modules") is table for table in tables)]
    owners = gc.get_referrers(*attributes) if attributes else []
    return [each for each in owners if issubclass(type(each), Module)]


def _dicts_that_hold(*values: object) -> list[dict[Any, Any]]:
    return [each for each in gc.get_referrers(*values) if issubclass(type(each), dict)] if values else []
