"""Each thread's stack of saved-tensor hooks. Before torch 2.8 it cannot be read, so a copy of it is kept."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.thread_values import get_value, setter

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_autograd: Any = torch._C._autograd
_KEY = "lightning_inplace.hooks"
_KEEPS_ANOTHER_ALIAS = torch.__version__ < "2.5"
_push = _autograd._push_saved_tensors_default_hooks
_pop = _autograd._pop_saved_tensors_default_hooks
_are_enabled = _autograd._saved_tensors_hooks_is_enabled


def _copy() -> tuple[Hooks, ...]:
    return get_value(_KEY) or ()


def _change(native_change: Callable[[], None], copy: tuple[Hooks, ...]) -> None:
    """No Python code runs between the two calls, so Ctrl-C cannot part the stack from its copy."""
    list(map(methodcaller("__call__"), (native_change, setter(_KEY, copy))))


def _push_and_copy(pack: Any, unpack: Any) -> None:
    _change(partial(_push, pack, unpack), (*_copy(), (pack, unpack)))


def _pop_and_copy() -> None:
    _change(_pop, _copy()[:-1])


def _top_of_copy() -> Hooks | None:
    return copy[-1] if (copy := _copy()) else None


def has_unknown_hooks() -> bool:
    """True under hooks that were set before the copy was begun. Torch refuses to disable hooks while any are set."""
    if _CAN_BE_READ or _copy() or not _are_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False


def _are_enabled_and_known() -> bool:
    return _are_enabled() and not has_unknown_hooks()


_CAN_BE_READ = hasattr(_autograd, "_top_saved_tensors_default_hooks")
if not _CAN_BE_READ:  # for good, since hooks that are set before a run begins must be known in it
    _autograd._push_saved_tensors_default_hooks = _push_and_copy
    _autograd._pop_saved_tensors_default_hooks = _pop_and_copy

push_hooks: Callable[..., None] = _autograd._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
hooks_are_allowed: Callable[[], bool] = _are_enabled if _CAN_BE_READ else _are_enabled_and_known
# The innermost hooks, which are the only ones that run.
top_hooks: Callable[[], Hooks | None] = (
    partial(_autograd._top_saved_tensors_default_hooks, False) if _CAN_BE_READ else _top_of_copy
)


def is_checkpoints(hooks: Hooks) -> bool:
    """True for the hooks of non-reentrant checkpointing, in its forward pass and in its recomputation."""
    return getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint"


def recomputed_tensor(hooks: Hooks, packed: Tensor) -> Tensor:
    """The tensor that a checkpoint's recomputation will hand to backward. Before torch 2.5 it keeps another alias."""
    if _KEEPS_ANOTHER_ALIAS and is_checkpoints(hooks):
        pack: Any = hooks[0]
        cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
        frame = cells["target_frame_ref"].cell_contents()
        task = cells["gid"].cell_contents
        position = frame.recomp_counter[task] - 1
        holder = frame.weak_holders[position]() if position < len(frame.weak_holders) else None
        if holder is not None:
            return frame.recomputed[task][holder.handles[task]]  # type: ignore[no-any-return]
    return packed
