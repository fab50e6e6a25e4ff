"""Questions about tensors that must have an answer for every layout and subclass."""

from collections import UserDict
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from inspect import signature
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.state import without_dispatch_modes

# Offset, shape and strides.
Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]

# Its position, unless it can only be given by keyword, and its name.
Argument = tuple[int | None, str]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
SCALAR_TYPES = frozenset({int, float, bool, str, slice, type(None), torch.dtype, torch.device})
_DEEPEST_NESTING = 8
_COLLECTIVES = "torch.distributed.distributed_c10d"

# How many writes PyTorch has counted. All views of a tensor share the count.
version_of: Callable[[Tensor], int] = attrgetter("_version")
# The same for as long as the tensor lives, even if Python's object for it is made anew.
identity_of: Callable[[Tensor], int] = attrgetter("_cdata")


def tensors_in(value: object, depth: int = _DEEPEST_NESTING) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if type(value) in SCALAR_TYPES:
        return []
    items: Iterable[object]
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, (dict, UserDict)):  # any other mapping may load or draw its items when asked for them
        items = dict.values(value if isinstance(value, dict) else value.data)
    elif is_dataclass(value):
        items = [getattr(value, name, None) for name in value.__dataclass_fields__]
    else:
        return []
    found = []
    for item in items if depth else ():
        if type(item) is Tensor:
            found.append(item)
        else:
            found += tensors_in(item, depth - 1)
    return found


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else the tensor itself."""
    base = tensor._base
    return tensor if base is None else base


def is_parameter(tensor: Tensor) -> bool:
    """True for a parameter's views too."""
    base = base_of(tensor)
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


def raw_storage(tensor: Tensor) -> Any:
    """The object that all aliases of the tensor share. A sparse tensor has no one storage, and stands for itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """What a wrapper, such as a quantised or a sharded weight, keeps its values in. Its own storage has no memory."""
    kind: Any = type(tensor)
    if kind in PLAIN_TYPES or kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return []
    names = kind.__tensor_flatten__(tensor)[0] if hasattr(kind, "__tensor_flatten__") else list(vars(tensor))
    found = [each for name in names if isinstance(each := getattr(tensor, name), Tensor) and each is not tensor]
    return [part for each in found for part in inner_tensors(each) or [each]]


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a sharded tensor, and else the tensor itself."""
    return tensor if type(tensor) in PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)


def is_dense(tensor: Tensor) -> bool:
    """True if strides over one readable storage describe the tensor."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # type: ignore[comparison-overlap, unused-ignore]
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A nested tensor has none. To ask a plain one for it is quicker than to ask whether it is nested."""
    try:
        return tensor.shape if type(tensor) in PLAIN_TYPES or not tensor.is_nested else ()
    except RuntimeError:
        return ()


def geometry_of(tensor: Tensor) -> Geometry:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor, less its repeated rows."""
    if tensor.layout is not torch.strided or tensor.is_nested or 0 not in tensor.stride() or not is_dense(tensor):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def viewed_bytes(tensor: Tensor) -> int:
    """The memory that the tensor's own values take."""
    if type(tensor) not in PLAIN_TYPES and (parts := inner_tensors(tensor)):
        return sum(map(viewed_bytes, parts))
    if tensor.layout is torch.strided:
        tensor = tensor if tensor.is_contiguous() else without_repeats(tensor.detach())
    elif tensor.is_sparse:
        return tensor._values().nbytes + tensor._indices().nbytes
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sum(part.nbytes for part in (tensor.detach().values(), tensor.crow_indices(), tensor.col_indices()))
    return tensor.numel() * tensor.element_size()


def storage_bytes(tensor: Tensor) -> int:
    """The memory that the tensor keeps alive, whatever its shape and dtype pretend."""
    if type(tensor) not in PLAIN_TYPES and (parts := inner_tensors(tensor)):
        return sum(map(storage_bytes, parts))
    storage = raw_storage(tensor)
    return viewed_bytes(tensor) if storage is tensor else int(storage.nbytes())


def extent(tensor: Tensor) -> int:
    """How many elements of its storage lie before the end of a dense tensor."""
    if tensor.is_contiguous():
        return int(tensor.storage_offset()) + count if (count := tensor.numel()) else 0
    span = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + span + 1 if tensor.numel() else 0


def is_freed(tensor: Tensor) -> bool:
    """Sharding and offloading free a storage while tensors still point into it. To read one would crash."""
    return is_dense(tensor) and extent(tensor) * tensor.element_size() > tensor.untyped_storage().nbytes()


def is_borrowed(tensor: Tensor) -> bool:
    """True for memory that torch does not own, such as that of a NumPy array."""
    return is_dense(tensor) and not tensor.untyped_storage().resizable()


def view_on(storage: torch.UntypedStorage, dtype: torch.dtype, geometry: Geometry) -> Tensor | None:
    """A new tensor on the storage. None if its owner has freed the memory, as sharding does."""
    if not storage.nbytes():  # set_ would allocate it again
        return None
    with without_dispatch_modes():
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def written_arguments(function: Any) -> tuple[Argument, ...]:
    """What a collective writes to, or an operator from `torch.ops` by its schema. Neither need move a version."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        overloads = (getattr(function, name) for name in function.overloads())
        return tuple({argument for overload in overloads for argument in written_arguments(overload)})
    if isinstance(function, torch._ops.OpOverload):
        return tuple(
            (None if each.kwarg_only else position, each.name)
            for position, each in enumerate(function._schema.arguments)
            if each.alias_info is not None and each.alias_info.is_write and "Tensor" in str(each.type)
        )
    if getattr(function, "__module__", None) != _COLLECTIVES or function.__name__ in ("send", "isend"):
        return ()
    position = 1 if function.__name__ == "gather" else 0
    return ((position, list(signature(function).parameters)[position]),)


def gradient_hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """The tensor's own tables of hooks, by handle id. The first is that of `register_hook`, if it was ever called."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table is not None]


def cut_history(tensor: Tensor) -> None:
    """Makes the tensor a leaf again, even if it is a view."""
    base = base_of(tensor)
    base.detach_()
    if base is not tensor:
        swap_contents(tensor, tensor.detach())


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Each Python object becomes the other's tensor, with its storage and its place in the graph."""
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined, unused-ignore]


def is_piece(tensor: Tensor) -> bool:
    """True for one of the views from `chunk`, `split` or `unbind`, or a view of one. It may not be written to."""
    autograd: Any = torch._C._autograd
    return tensor._base is not None and autograd._get_creation_meta(tensor) == autograd.CreationMeta.MULTI_OUTPUT_NODE


def turn_into_slice(piece: Tensor) -> Tensor:
    """Makes the piece's own object a plain view, as indexing the whole would have given. Returns what it was before."""
    with torch.enable_grad():
        other = base_of(piece).as_strided(piece.shape, piece.stride(), piece.storage_offset())
    swap_contents(piece, other)
    return other


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on one storage have an element in common."""
    if not (is_dense(first) and is_dense(second)) or first.element_size() != second.element_size():
        return True
    marks = torch.zeros(max(extent(first), extent(second)), dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
