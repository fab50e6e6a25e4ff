"""The global random number generators."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch

from lightning_inplace._torch.devices import keep_torch_generators


def keep_randomness(device: torch.device) -> list[Callable[[], object]]:
    """Functions that put the generators of torch, NumPy and Python back as they are now."""
    return [
        *keep_torch_generators(device),
        partial(numpy.random.set_state, numpy.random.get_state(legacy=False)),
        partial(random.setstate, random.getstate()),
    ]


def is_generator(value: object) -> bool:
    return issubclass(type(value), (torch.Generator, numpy.random.RandomState, numpy.random.Generator, random.Random))


def keep_generator(value: object) -> "partial[Any] | None":
    """The same for a generator of the user's own, with its state as the last argument. None if the value is not one."""
    if not is_generator(value):
        return None
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, numpy.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None
