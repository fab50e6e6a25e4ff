"""Each thread's stack of saved-tensor hooks. Before torch 2.8 it cannot be read, so a copy of it is kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.thread_values import get_value, set_value

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_autograd: Any = torch._C._autograd
_KEY = "lightning_inplace.hooks"
_push, _pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks
_are_enabled = _autograd._saved_tensors_hooks_is_enabled


def _copy() -> tuple[Hooks, ...]:
    return get_value(_KEY) or ()


def _push_and_copy(pack: Any, unpack: Any) -> None:
    _push(pack, unpack)
    set_value(_KEY, (*_copy(), (pack, unpack)))


def _pop_and_copy() -> None:
    _pop()
    set_value(_KEY, _copy()[:-1])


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
