"""The random number generators."""

import ctypes
import pickle
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
import torch

from lightning_inplace._torch.devices import keep_torch_generators

GENERATORS = (torch.Generator, numpy.random.RandomState, numpy.random.Generator, random.Random)
_NUMPYS: Any = numpy.random.get_state.__self__  # type: ignore[attr-defined]
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_Twister = ctypes.c_char * (625 * 4)  # 624 words and a position


def keep_randomness(device: torch.device) -> list[Callable[[], object]]:
    """Functions that put the global generators of torch, NumPy and Python back as they are now."""
    return [*keep_torch_generators(device), keep_generator(_NUMPYS), keep_generator(_PYTHONS)]


class CheapRandomness:
    """`keep_randomness` for every step.

    NumPy and Python take a tenth of a small step to give their states. So each is asked only if its memory has changed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bits: object = None
        self._numpys_memory: Any = None
        self._pythons_memory = _Twister.from_address(id(_PYTHONS) + object.__basicsize__)
        self._numpys: tuple[object, Any] = None, None  # the memory when it was last asked, and what puts that back
        self._pythons: tuple[object, Any] = None, None

    def keep(self) -> list[Callable[[], object]]:
        bits = _NUMPYS._bit_generator  # noqa: SLF001 - its public name came with NumPy 1.24
        if bits is not self._bits:
            self._bits = bits
            is_twister = type(bits) is numpy.random.MT19937
            self._numpys_memory = _Twister.from_address(bits.ctypes.state_address) if is_twister else None
        numpys = None if self._numpys_memory is None else self._numpys_memory.raw
        # A spare normal draw is kept elsewhere.
        if numpys is None or numpys != self._numpys[0] or self._numpys[1].args[0]["has_gauss"]:
            self._numpys = numpys, keep_generator(_NUMPYS)
        if (pythons := (self._pythons_memory.raw, _PYTHONS.gauss_next)) != self._pythons[0]:
            self._pythons = pythons, keep_generator(_PYTHONS)
        return [*keep_torch_generators(self._device), self._numpys[1], self._pythons[1]]


def keep_generator(value: Any) -> Callable[[], object]:
    """The same for one of `GENERATORS`."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, numpy.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(random.Random.setstate, value, random.Random.getstate(value))


def states_in(restorers: Iterable[Any]) -> list[bytes]:
    """What these functions would put back, in a form that can be compared."""
    states = (each for restorer in restorers for each in restorer.args if isinstance(each, (torch.Tensor, dict, tuple)))
    return [each.numpy().tobytes() if isinstance(each, torch.Tensor) else pickle.dumps(each) for each in states]
