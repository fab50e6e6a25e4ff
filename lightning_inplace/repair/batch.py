"""A step's batch: what is in it, and the one copy that lets its values be put back."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_inplace._torch.tensors import extent, is_dense, raw_storage, viewed_bytes
from lightning_inplace.repair.contents import contents_of, is_writable
from lightning_inplace.repair.kept_tensor import KeptTensor
from lightning_inplace.tracking.checksums import bits_of

# Before a step that is not tracked, the batch is copied in case it must be replayed, but only up to this size.
MOST_BYTES_FOR_REPLAY = 64 << 20
BATCH = "the batch"
_DEEPEST_NESTING = 8


@dataclass
class BatchContents:
    """The leaves of a batch, each of them once."""

    tensors: list[Tensor] = field(default_factory=list)
    arrays: list[NDArray[Any]] = field(default_factory=list)
    others: list[object] = field(default_factory=list)

    @classmethod
    def of(cls, batch: object) -> "BatchContents":
        found, seen, pending = cls(), set(), [(batch, 0)]
        while pending:
            value, depth = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                found.tensors.append(value)  # type: ignore[arg-type]
            elif issubclass(type(value), numpy.ndarray):
                found.arrays.append(value)  # type: ignore[arg-type]
            elif depth < _DEEPEST_NESTING and (contents := contents_of(value)) is not None:
                pending += [(item, depth + 1) for item in contents]
            else:
                found.others.append(value)
        return found

    def array_tensors(self) -> Iterator[Tensor]:
        """A tensor on each array that the step could write to through torch."""
        for array in self.arrays:
            if is_writable(array):
                with suppress(TypeError, ValueError):  # torch lacks its dtype or its strides
                    yield torch.from_numpy(array)


def addresses_of(tensor: Tensor) -> range:
    """The bytes that a dense tensor spans."""
    length = max(extent(tensor) - int(tensor.storage_offset()), 0)
    return range(tensor.data_ptr(), tensor.data_ptr() + length * tensor.element_size())


class BatchCopy:
    """The values that a batch had before its step.

    The same copy serves a replay, the backups of saves on the batch, and keeping an in-memory data set unchanged.
    """

    def __init__(self, batch: object) -> None:
        self.contents = BatchContents.of(batch)
        on_arrays = list(self.contents.array_tensors())
        self.array_addresses = [addresses_of(tensor) for tensor in on_arrays]
        tensors = [each for each in self.contents.tensors if not (each.is_inference() or each.is_meta)]
        self._kept = [KeptTensor(tensor, BATCH) for tensor in (*tensors, *on_arrays)]

    @property
    def nbytes(self) -> int:
        return sum(viewed_bytes(kept.values) for kept in self._kept if kept.values is not None)

    def copy_up_to(self, most_bytes: float) -> None:
        """Copies the smallest tensors first."""
        for nbytes, kept in sorted(((viewed_bytes(kept.tensor), kept) for kept in self._kept), key=itemgetter(0)):
            most_bytes -= nbytes
            if most_bytes >= 0:
                kept.copy()

    def before_write(self, tensor: Tensor) -> None:
        """Copies what has no copy yet, and lies where this tensor does."""
        for kept in self._kept:
            if kept.values is None and _share_memory(kept.tensor, tensor):
                kept.copy()

    def view_of(self, tensor: Tensor) -> Tensor | None:
        """The part of the copy that equals this tensor, if there is one. On a device, to compare would mean to wait."""
        if not (tensor.is_cpu and is_dense(tensor) and tensor.numel()):
            return None
        wanted = addresses_of(tensor)
        for kept in self._kept:
            original, values = kept.alias, kept.values
            if original is None or values is None or not (original.is_cpu and is_dense(original)):
                continue
            span, is_alike = (
                addresses_of(original),
                (values.dtype, values.stride()) == (tensor.dtype, original.stride()),
            )
            if is_alike and span.start <= wanted.start and wanted.stop <= span.stop:
                view = values.as_strided(tensor.shape, tensor.stride(), (wanted.start - span.start) // tensor.itemsize)
                if torch.equal(bits_of(view), bits_of(tensor.detach())):
                    return view
        return None

    def is_lost(self) -> bool:
        """True if the step has changed a tensor of which there is no copy."""
        return any(kept.is_lost() for kept in self._kept)

    def put_back(self, for_replay: bool) -> None:
        """A replay also starts without the gradients and the hooks that the step gave the batch."""
        for kept in self._kept:
            if for_replay:
                kept.restore()
            elif not kept.had_history:
                kept.restore_values()


def _share_memory(first: Tensor, second: Tensor) -> bool:
    if raw_storage(first) is raw_storage(second):
        return True
    if not (first.is_cpu and second.is_cpu and is_dense(first) and is_dense(second)):
        return False
    one, other = addresses_of(first), addresses_of(second)
    return one.start < other.stop and other.start < one.stop
