"""Tells from torch's reference counts whether autograd may have saved a tensor, with no record of the save."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.graph import CAN_CHECK_SAVES
from lightning_inplace._torch.state import without_dispatch_modes, without_function_modes

_C: Any = torch._C


def is_shared(tensor: Tensor, known_aliases: int = 0) -> bool:
    """False only if no C++ code holds the tensor, and no other tensor lies on its storage. Then nothing has saved it.

    `known_aliases` is how many other tensors on the storage the caller has accounted for.
    """
    alone = _counts_when_alone()
    if alone is None:
        return True
    own, aliases, of_base = _counts(tensor)
    return (own, aliases - known_aliases, of_base) != alone[of_base > 0]


def can_find_saves_later() -> bool:
    """Whether this torch lets a save be left unrecorded, and still be given a backup."""
    return CAN_CHECK_SAVES and _counts_when_alone() is not None


def _counts(tensor: Any) -> tuple[int, int, int]:
    base = tensor._base
    aliases = _C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return tensor._use_count(), aliases, 0 if base is None else base._use_count()


@cache
def _counts_when_alone() -> list[tuple[int, int, int]] | None:
    """Those of a tensor and of a view that nothing else holds. None unless each way of saving shows in the counts."""
    if not hasattr(_C, "_storage_Use_Count"):
        return None
    with without_function_modes(), without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(2, device="cpu", requires_grad=True)
        alone = [_counts(leaf + 1), _counts((leaf + 1)[:1])]
        saved_input = leaf + 1
        saver = saved_input.sin()
        saved = [leaf.exp(), saved_input, leaf.exp()[:1], saved_input[:1]]
        shows_saves = all(_counts(tensor) not in alone for tensor in saved)
        del saver
    return alone if shows_saves else None
