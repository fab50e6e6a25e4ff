"""Counts the copies that are kept on a device only so that a step can run again. The peak leaves them out."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.tensors import raw_storage, storage_bytes


class _Copy(weakref.ref[Any]):
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    device: torch.device
    nbytes: int


# These belong to the whole process, as an allocator's total does.
_live: set[_Copy] = set()
_dead: list[_Copy] = []
_totals: Counter[torch.device] = Counter()


def note_own_copy(tensor: Tensor) -> None:
    _forget_the_dead()
    # The callback is not written in Python, because Ctrl-C is lost if it arrives inside one.
    copy = _Copy(raw_storage(tensor), _dead.append)
    copy.device = tensor.device
    copy.nbytes = storage_bytes(tensor)
    _live.add(copy)
    _totals[copy.device] += copy.nbytes


def own_bytes(device: torch.device) -> int:
    _forget_the_dead()
    return _totals[device]


def _forget_the_dead() -> None:
    while _dead:
        copy = _dead.pop()
        _live.discard(copy)
        _totals[copy.device] -= copy.nbytes
