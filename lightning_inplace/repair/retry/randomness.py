"""The random number generators."""

import ctypes
import pickle
import random
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy
import torch

from lightning_inplace._torch.devices import keep_torch_generators

GENERATORS = (torch.Generator, numpy.random.RandomState, numpy.random.Generator, random.Random)
_NUMPYS: Any = numpy.random.get_state.__self__  # type: ignore[attr-defined]
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_TWISTER_BYTES = 625 * 4  # 624 words and a position


def keep_randomness(device: torch.device) -> list[Callable[[], object]]:
    """Functions that put the global generators of torch, NumPy and Python back as they are now.

    NumPy and Python take a tenth of a small step to give their states. So they are asked only if their memory differs.
    """
    bits = _NUMPYS._bit_generator  # noqa: SLF001 - its public name came with NumPy 1.24
    is_twister = type(bits) is numpy.random.MT19937
    numpys = _numpy_state(ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)) if is_twister else None
    if numpys is None or numpys["has_gauss"]:  # a spare normal draw is kept elsewhere
        numpys = numpy.random.get_state(legacy=False)
    pythons = _python_state(ctypes.string_at(id(_PYTHONS) + object.__basicsize__, _TWISTER_BYTES), _PYTHONS.gauss_next)
    return [*keep_torch_generators(device), partial(numpy.random.set_state, numpys), partial(random.setstate, pythons)]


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


@lru_cache(maxsize=1)
def _numpy_state(memory: bytes) -> Any:
    return numpy.random.get_state(legacy=False)


@lru_cache(maxsize=1)
def _python_state(memory: bytes, spare: float | None) -> Any:
    return random.getstate()
