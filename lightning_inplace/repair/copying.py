"""Finds the tensors of a batch, and makes copies that keep their aliasing."""

from typing import Any

import torch
from torch import Tensor

from lightning_inplace.repair.contents import contents_of
from lightning_inplace.tracking.tensors import copy_of, extent, is_dense, storage_of, viewed_bytes

_ALIGNMENT = 16  # the widest element
_DEEPEST_NESTING = 8


def aliased_copies(tensors: list[Tensor], share_only_if_smaller: bool = False) -> list[Tensor]:
    """Copies of tensors on one storage, as views of one new tensor. Only the stretch that they span is copied."""
    if len(tensors) == 1 or not all(is_dense(each) and not (each.is_conj() or each.is_neg()) for each in tensors):
        return [copy_of(tensor) for tensor in tensors]
    start = min(int(each.storage_offset()) * each.element_size() for each in tensors) // _ALIGNMENT * _ALIGNMENT
    length = max(max(extent(each) * each.element_size() for each in tensors) - start, 0)
    if share_only_if_smaller and length > sum(map(viewed_bytes, tensors)):
        return [copy_of(tensor) for tensor in tensors]
    device = tensors[0].device
    block = torch.empty(-(-length // _ALIGNMENT) * _ALIGNMENT, dtype=torch.uint8, device=device)
    block[:length] = torch.empty(0, dtype=torch.uint8, device=device).set_(
        storage_of(tensors[0]), start, (length,), (1,)
    )
    bases = {each.dtype: block.view(each.dtype) for each in tensors}
    return [
        bases[each.dtype].as_strided(each.shape, each.stride(), each.storage_offset() - start // each.element_size())
        for each in tensors
    ]


def tensors_of_batch(batch: object, others: dict[int, Any] | None = None) -> list[Tensor]:
    """Also puts into `others`, by id, each thing that is neither a tensor nor a container."""
    tensors, seen, pending = [], set(), [(batch, 0)]
    while pending:
        value, depth = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            tensors.append(value)
        elif depth < _DEEPEST_NESTING and (contents := contents_of(value)) is not None:
            pending += [(item, depth + 1) for item in contents]
        elif others is not None:
            others[id(value)] = value
    return tensors
