"""Checksums of a tensor's bits. They are worked out on the tensor's own device, so taking one never waits for it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_inplace._torch.devices import StreamOrdered, is_capturing
from lightning_inplace._torch.state import without_dispatch_modes
from lightning_inplace._torch.tensors import is_dense, is_freed, without_repeats

# A piece needs a few 64-bit temporaries of its length, so this bounds the memory that a checksum takes.
_MOST_ELEMENTS_AT_ONCE = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Large odd numbers, which spread each input bit over the whole word.
_POSITION_FACTOR = 0x2545F4914F6CDD1D
_MIX_FACTOR = 0x5851F42D4C957F2D


def checksum(tensor: Tensor) -> StreamOrdered | None:
    """None if the values cannot be read."""
    if not is_dense(tensor) or is_freed(tensor) or is_capturing():
        return None
    with without_dispatch_modes():
        total = torch.zeros((), dtype=torch.int64, device=tensor.device)
        for piece in _pieces(without_repeats(tensor.data)):
            words = bits_of(piece).reshape(-1)
            mixed = torch.arange(len(words), device=words.device).mul_(_POSITION_FACTOR).add_(words).mul_(_MIX_FACTOR)
            total.mul_(_MIX_FACTOR).add_(mixed.bitwise_xor_(mixed >> 29).mul_(_MIX_FACTOR).sum())
        return StreamOrdered(total)


def has_changed(earlier: StreamOrdered, tensor: Tensor) -> bool | None:
    """Whether the tensor differs from an earlier checksum, or None if it cannot be read. This waits for the device."""
    now = checksum(tensor)
    with without_dispatch_modes():
        return None if now is None else not torch.equal(earlier.read(), now.read())


def bits_of(tensor: Tensor) -> Tensor:
    """A dense tensor as integers, which compare exactly even where the values are NaN."""
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _MOST_ELEMENTS_AT_ONCE:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for rows in tensor.split(max(_MOST_ELEMENTS_AT_ONCE * len(tensor) // tensor.numel(), 1)):
            yield from _pieces(rows)
