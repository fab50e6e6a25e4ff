"""Copies of tensors that a backward kernel cannot tell from the originals."""

import math

import torch
from torch import Tensor

from lightning_inplace._torch.tensors import extent, is_dense, raw_storage, viewed_bytes, without_repeats

# Kernels check that strides are multiples of up to this many elements, as CUDA's attention does for its mask.
_STRIDE_ALIGNMENT = 8
_BYTE_ALIGNMENT = 16  # the widest element


def copy_of(tensor: Tensor) -> Tensor:
    """A detached copy whose strides keep their order and alignment. Repeated rows stay repeated."""
    detached = tensor.detach()
    if type(detached) is not Tensor or not is_dense(detached) or detached.is_contiguous():
        return detached.clone()
    distinct = without_repeats(detached)
    copy = torch.empty_strided(distinct.shape, _compact_strides(distinct), dtype=tensor.dtype, device=tensor.device)
    copy.copy_(distinct)
    return copy if distinct is detached else copy.expand(tensor.shape)


def _compact_strides(tensor: Tensor) -> list[int]:
    """The tensor's strides with the gaps taken out, except for the padding that keeps each of them aligned."""
    strides = list(tensor.stride())
    needed = 1
    for dimension in sorted(range(tensor.dim()), key=strides.__getitem__):
        if tensor.shape[dimension] > 1:
            alignment = math.gcd(strides[dimension], _STRIDE_ALIGNMENT) if needed > 1 else 1
            strides[dimension] = _rounded_up(needed, alignment)
            needed = strides[dimension] * tensor.shape[dimension]
    return strides


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Copies of tensors on one storage. They share one copy of the stretch that they span, if that is smaller."""
    if len(tensors) == 1 or not all(map(_has_plain_bytes, tensors)):
        return [copy_of(tensor) for tensor in tensors]
    start = min(int(each.storage_offset()) * each.element_size() for each in tensors)
    start -= start % _BYTE_ALIGNMENT
    length = max(max(extent(each) * each.element_size() for each in tensors) - start, 0)
    if length > sum(map(viewed_bytes, tensors)):
        return [copy_of(tensor) for tensor in tensors]
    device = tensors[0].device
    stretch = torch.empty(0, dtype=torch.uint8, device=device).set_(raw_storage(tensors[0]), start, (length,), (1,))
    block = torch.empty(_rounded_up(length, _BYTE_ALIGNMENT), dtype=torch.uint8, device=device)
    block[:length] = stretch
    return [
        block.view(each.dtype).as_strided(
            each.shape, each.stride(), each.storage_offset() - start // each.element_size()
        )
        for each in tensors
    ]


def _has_plain_bytes(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
