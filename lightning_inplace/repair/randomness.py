"""The global random number generators."""

import ctypes
import random
from collections.abc import Callable
from functools import partial

import numpy
import torch

_TWISTER_BYTES = 4 * 625  # 624 words and a position


def keep_randomness(device: torch.device, exact: bool) -> list[Callable[[], object]]:
    """Functions that put the generators of torch, NumPy and Python back as they are now."""
    restorers: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        _keep_numpy(exact),
        partial(random.setstate, random.getstate()),
    ]
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        restorers.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return restorers


def _keep_numpy(exact: bool) -> Callable[[], object]:
    """Unless `exact`, a spare normal deviate is left out. Asking NumPy costs a tenth of a tiny model's step."""
    bits = numpy.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    if exact or type(bits) is not numpy.random.MT19937:
        return partial(numpy.random.set_state, numpy.random.get_state(legacy=False))
    state = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    return lambda: ctypes.memmove(bits.ctypes.state_address, state, _TWISTER_BYTES)


def keep_generator(value: object) -> Callable[[], object] | None:
    """The same for a generator of the user's own. None if the value is not one."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, numpy.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None
