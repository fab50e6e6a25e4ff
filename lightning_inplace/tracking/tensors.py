"""Questions about tensors that must have an answer for every layout and subclass."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_inplace.tracking.records import Geometry

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DEEPEST_NESTING = 8


def tensors_in(value: object, depth: int = _DEEPEST_NESTING) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items: Iterable[object]
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif is_dataclass(value):
        items = [getattr(value, name, None) for name in value.__dataclass_fields__]
    else:
        return []
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)] if depth else []


def is_parameter(tensor: Tensor) -> bool:
    """True for a parameter's views too."""
    base = tensor if tensor._base is None else tensor._base
    return type(base) is not Tensor and isinstance(base, torch.nn.Parameter)


def has_history(tensor: Tensor) -> bool:
    """Asking raises for a view made under no_grad whose base has changed since."""
    try:
        return not tensor.is_leaf
    except RuntimeError:
        return False


def node_of(tensor: Tensor) -> Any:
    """The tensor's `grad_fn`. Never ask for every operation: a long chain of touched nodes crashes on release."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def storage_of(tensor: Tensor) -> Any:
    """The object that all aliases of the tensor share. A sparse tensor has no one storage, and stands for itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor


def is_dense(tensor: Tensor) -> bool:
    """True if strides over one readable storage describe the tensor."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # type: ignore[comparison-overlap, unused-ignore]
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tensor.shape


def geometry_of(tensor: Tensor) -> Geometry:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor, less its repeated rows."""
    if tensor.layout is not torch.strided or tensor.is_nested or 0 not in tensor.stride() or not is_dense(tensor):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def viewed_bytes(tensor: Tensor) -> int:
    if tensor.layout is torch.strided:
        tensor = tensor if tensor.is_contiguous() else without_repeats(tensor.detach())
    elif tensor.is_sparse:
        return tensor._values().nbytes + tensor._indices().nbytes
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sum(part.nbytes for part in (tensor.detach().values(), tensor.crow_indices(), tensor.col_indices()))
    return tensor.numel() * tensor.element_size()


def storage_bytes(tensor: Tensor) -> int:
    storage = storage_of(tensor)
    return viewed_bytes(tensor) if storage is tensor else int(storage.nbytes())


def extent(tensor: Tensor) -> int:
    """How many elements of its storage lie before the end of a dense tensor."""
    span = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + span + 1 if tensor.numel() else 0


def copy_of(tensor: Tensor) -> Tensor:
    """A detached copy. Repeated rows stay repeated, so it takes no more room than the original."""
    detached = tensor.detach()
    distinct = without_repeats(detached)
    return detached.clone() if distinct is detached else distinct.clone().expand(tensor.shape)


def fingerprint(tensor: Tensor) -> int | None:
    """A checksum of the values, or None if they cannot be read."""
    # Sharding frees a parameter's storage while tensors still point into it.
    if not is_dense(tensor) or extent(tensor) * tensor.element_size() > tensor.untyped_storage().nbytes():
        return None
    with torch._C._DisableTorchDispatch():  # type: ignore[attr-defined, unused-ignore]
        distinct = without_repeats(tensor.data)
        # Always a copy: NumPy would pin the size of the user's storage for good.
        values = torch.empty(distinct.shape, dtype=distinct.dtype, device="cpu").copy_(distinct)
        return zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on one storage have an element in common."""
    if not (is_dense(first) and is_dense(second)) or first.element_size() != second.element_size():
        return True
    marks = torch.zeros(max(extent(first), extent(second)), dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
