"""Keeps the values that writes overwrite, so that a tensor can be rebuilt as it was before them."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from lightning_inplace._torch.copying import copy_of
from lightning_inplace._torch.devices import StreamOrdered
from lightning_inplace._torch.state import without_dispatch_modes
from lightning_inplace._torch.tensors import (
    Geometry,
    base_of,
    extent,
    geometry_of,
    has_history,
    identity_of,
    is_borrowed,
    is_dense,
    version_of,
    view_on,
    viewed_bytes,
    without_repeats,
)
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Storage

# What one batch may keep of tensors that are no activations. The write that passes this limit is still kept.
MOST_BYTES = 256 << 20
_LEAST_BYTES_COUNTED = 4096


@dataclass(eq=False)
class OldValues:
    """What one write has overwritten: `target[index]`, or all of the target.

    Attributes:
        place: The write.
        target: The tensor that was written to. It is held weakly.
        base: The tensor that it is a view of, or else itself. It is held weakly too.
        identity: The target's `identity_of`.
        geometry: Where it lay in its storage before the write. None for a sparse tensor.
        index: The index of an item assignment, and else `...`.
        values: The copy.
        had_history: The target was part of a graph before the write.
        may_be_saved: Autograd may hold these values in a save of which there is no record.
        version: The target's version before the write.
        borrowed: Its storage, if that only borrows a NumPy array's memory, which outlives it.
        new_version: Its version afterwards.
    """

    place: Place
    target: "weakref.ref[Tensor]"
    base: "weakref.ref[Tensor]"
    identity: int
    geometry: Geometry | None
    index: Any
    values: StreamOrdered
    had_history: bool
    may_be_saved: bool
    version: int
    borrowed: object
    new_version: int = -1

    def part_at(self, wanted: Geometry) -> Tensor | None:
        """The old values of another tensor on the storage, if they are all here."""
        if self.index is not ... or self.geometry is None:
            return None
        values = self.values.read()
        if wanted == self.geometry:
            return values
        offset, shape, strides = wanted
        start = offset - self.geometry[0]
        last = start + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        is_inside = (
            values.is_contiguous() and values.stride() == self.geometry[2] and 0 <= start <= last < values.numel()
        )
        return values.as_strided(shape, strides, start) if is_inside else None

    def write_into(self, tensor: Tensor) -> None:
        """`tensor` has the target's shape."""
        if self.index is ...:
            without_repeats(tensor).copy_(without_repeats(self.values.read()))
        else:
            tensor[self.index] = self.values.read()


class UndoLog:
    """The `OldValues` of the latest two batches, by storage and oldest first. They go when their storage does."""

    def __init__(self) -> None:
        self._entries: dict[Storage, tuple[object, list[OldValues]]] = {}
        self._nbytes = 0

    @property
    def is_full(self) -> bool:
        return self._nbytes > MOST_BYTES

    @property
    def may_be_needed(self) -> bool:
        """Whether the next backward pass may meet a stale save of which there is no record."""
        return any(entries[-1].may_be_saved for _, entries in list(self._entries.values()))

    def on(self, storage: Storage | None) -> list[OldValues]:
        return self._entries[storage][1] if storage in self._entries else []

    def keep(self, operation: Operation, target: Tensor, storage: Storage, may_be_saved: bool) -> None:
        """Call it just before the write."""
        is_assignment = operation.op.name == "__setitem__"
        index = _private_index(operation.args[1]) if is_assignment else ...
        try:
            values = copy_of(target.detach()[index] if is_assignment else target)
        except (IndexError, TypeError):  # the write is about to raise the same
            return
        entry = OldValues(
            operation.place,
            weakref.ref(target),
            weakref.ref(base_of(target)),
            identity_of(target),
            geometry_of(target) if is_dense(target) else None,
            index,
            StreamOrdered(values),
            has_history(target),
            may_be_saved or any(each.may_be_saved for each in self.on(storage)[-1:]),
            version_of(target),
            storage() if is_borrowed(target) else None,
        )
        if not (entry.had_history and torch.is_grad_enabled()):
            self._nbytes += max(viewed_bytes(values), _LEAST_BYTES_COUNTED)
        if storage not in self._entries:
            # The callback is not written in Python, because Ctrl-C is lost if it arrives inside one.
            self._entries[storage] = weakref.ref(storage(), partial(self._entries.pop, storage)), []
        self.on(storage).append(entry)
        operation.logged += ((entry, target),)

    def begin_batch(self, keep_after: int) -> None:
        """Drops what was written up to this serial number."""
        self._nbytes = 0
        for storage, (_, entries) in list(self._entries.items()):
            entries[:] = [entry for entry in entries if entry.place.serial > keep_after]
            if not entries:
                self._entries.pop(storage, None)

    def rebuild(self, saved: Tensor, storage: Storage, saved_version: int, node: int) -> Tensor | None:
        """The values that `saved` had when this node saved it. None unless every write since then is in the log.

        A write through `.data` counts on another version, so it breaks the chain of versions too.
        """
        later = [
            entry
            for entry in self.on(storage)
            if entry.version != entry.new_version
            and (entry.place.first_node > node or (entry.place.end_node > node and entry.version == saved_version))
        ]
        if not later or not is_dense(saved) or saved.is_conj() or saved.is_neg():
            return None
        if any(entry.values.tensor.dtype != saved.dtype for entry in later):
            return None
        before = [*(entry.version for entry in later), version_of(saved)]
        after = [saved_version, *(entry.new_version for entry in later)]
        # A write such as `unsqueeze_` changes the saved tensor's own shape.
        geometry = next((each.geometry for each in later if each.identity == identity_of(saved)), geometry_of(saved))
        first = later[0]
        # What has a history is no alias from `.data`, whose version would be another.
        is_first_enough = first.version == saved_version and (first.had_history or before == after)
        if is_first_enough and geometry is not None and (values := first.part_at(geometry)) is not None:
            return values
        if before != after:
            return None
        with without_dispatch_modes():
            return _undone(saved, geometry, later)


def _undone(saved: Tensor, geometry: Geometry | None, writes: list[OldValues]) -> Tensor | None:
    """Undoes the writes in a copy of the stretch of the storage that they and the saved tensor span."""
    geometries = [geometry, *(entry.geometry for entry in writes)]
    views = [
        view
        for each in geometries
        if each and (view := view_on(saved.untyped_storage(), saved.dtype, each)) is not None
    ]
    if len(views) < len(geometries):
        return None
    start = min(int(view.storage_offset()) for view in views)
    stretch = views[0].as_strided([max(map(extent, views)) - start], [1], start).clone()
    wanted, *targets = [stretch.as_strided(view.shape, view.stride(), view.storage_offset() - start) for view in views]
    for entry, target in zip(reversed(writes), reversed(targets), strict=True):
        entry.write_into(target)
    return wanted if wanted.numel() == stretch.numel() else copy_of(wanted)


def _private_index(index: Any) -> Any:
    """The code may change its index afterwards."""
    if type(index) in (tuple, list):
        return type(index)(map(_private_index, index))
    if isinstance(index, numpy.ndarray):
        return index.copy()
    return index.clone() if isinstance(index, Tensor) else index
