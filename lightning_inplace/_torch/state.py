"""The state that torch keeps for each thread: function modes, tracers and the running transform."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_inplace._torch.thread_values import get_value, set_value

_C: Any = torch._C

# Context managers that hide our own torch calls from function modes, and from dispatch modes.
without_function_modes = _C.DisableTorchFunction
without_dispatch_modes = _C._DisableTorchDispatch

in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
has_function_modes: Callable[[], int] = _C._len_torch_function_stack
has_torch_function: Callable[[tuple[object, ...]], bool] = _C._has_torch_function
torch_function_is_on: Callable[[], bool] = _C._is_torch_function_enabled
any_autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr

_FAKE = _C._TorchDispatchModeKey.FAKE
_PROXY = _C._TorchDispatchModeKey.PROXY
_is_jit_tracing = _C._is_tracing
_count_dispatch_modes = _C._len_torch_dispatch_stack
_BACKWARD_KEY = "lightning_inplace"
CAN_RUN_EAGERLY = hasattr(torch.compiler, "set_stance")  # from torch 2.6
# In torch 2.3, no mode is shown `x[i]` or `x[i] = tensor`, unless the index is a tuple or a list.
MODES_SEE_INDEXING = torch.__version__ >= "2.4"
modes_are_on: Callable[[], bool] = _C._is_torch_function_mode_enabled


def is_tracing() -> bool:
    """True while `jit.trace`, `torch.export` or an ONNX export records this thread. They would record our work too."""
    if _is_jit_tracing():
        return True
    return bool(_count_dispatch_modes() and (_C._get_dispatch_mode(_FAKE) or _C._get_dispatch_mode(_PROXY)))


def remember_function_modes() -> Callable[[], None]:
    """Returns what switches the modes on or off as they are now.

    On Python 3.14, Ctrl-C can come just after a `with` block has switched them off, and before it would switch them on.
    """
    with (switch := without_function_modes()):
        return partial(switch.__exit__, None, None, None)


def innermost_mode() -> Any:
    return _C._get_function_stack_at(_C._len_torch_function_stack() - 1)


def running_eagerly() -> AbstractContextManager[Any]:
    """Compiled code runs as if it were not, if `CAN_RUN_EAGERLY`."""
    return torch.compiler.set_stance("force_eager") if CAN_RUN_EAGERLY else nullcontext()


def place_mode(mode: TorchFunctionMode, on: bool) -> bool:
    """Puts the mode on this thread's stack, beneath the user's modes, or takes it off. Returns whether it was on."""
    depth = _C._len_torch_function_stack()
    if depth == 0 or (depth == 1 and _C._get_function_stack_at(0) is mode):  # nearly always
        if on and depth == 0:
            _C._push_on_torch_function_stack(mode)
        elif depth == 1 and not on:
            _C._pop_torch_function_stack()
        return bool(depth)
    others = [_C._pop_torch_function_stack() for _ in range(depth)][::-1]
    was_on = mode in others
    others = [each for each in others if each is not mode]  # Ctrl-C can leave it on twice
    if on:
        # The mode behind `torch.set_default_device` insists on being lowest. The one that `with torch.device(...)`
        # pushes is of the same class, but has no `old_device`, and is popped from the top like any other.
        has_device_mode = others and type(others[0]).__name__ == "DeviceContext" and hasattr(others[0], "old_device")
        others.insert(1 if has_device_mode else 0, mode)
    for each in others:
        _C._push_on_torch_function_stack(each)
    return was_on


# The value is visible on each thread that the engine uses for a backward pass that begins while it is set.
hand_to_engine = partial(set_value, _BACKWARD_KEY)
handed_value = partial(get_value, _BACKWARD_KEY)


def is_mutating(operator: Any) -> bool:
    """For an operator as a dispatch mode is given it."""
    return bool(operator._schema.is_mutable)


@contextmanager
def without_any_modes() -> Iterator[None]:
    """For tensor work of our own, which a user's counter of operations must not see."""
    with without_function_modes(), _C._DisableTorchDispatch():
        yield
