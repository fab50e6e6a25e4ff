"""Keeps a repaired write from changing the user's data for good. PyTorch's error used to stop that.

A write to a tensor that is no activation outlives the step if the tensor does. `lifetimes` says what the tensor is:

1. If it is new or lasting state, the write stays.
2. If it is the batch or a slice of the data, it gets its old values back when the loop comes round.
3. Anything else may be data or state. If a later step repairs a write to the same memory, that repair is refused.
"""

import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakIdKeyDictionary

from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import (
    cut_history,
    geometry_of,
    has_history,
    tensors_in,
    version_of,
    view_on,
    viewed_bytes,
)
from lightning_inplace.repair.lifetimes import Lifetime, Step, collates, is_borrowed
from lightning_inplace.source.iterations import Iteration, iteration_of
from lightning_inplace.tracking.checksums import bits_of
from lightning_inplace.tracking.records import Fault, Level, Storage, Write
from lightning_inplace.tracking.state import TrackingState
from lightning_inplace.tracking.undo_log import OldValues

_DATA_OR_STATE = (
    "an earlier step has written to the same memory here, and only you can say whether that is meant to last. If this "
    "is data, write to a `.clone()` of it, or it changes in every epoch. If it is state, give the line that saves it a "
    "`.clone()`"
)
# By torch's storage. It belongs to the process, since a loop may make a new tracker for each step.
_undecided = WeakIdKeyDictionary()
# Each `from_numpy` makes a new storage, so an array is known by its address and by the values that a write has left.
_undecided_arrays: set[tuple[int, int]] = set()
_MOST_ARRAYS = 4096


@dataclass
class _Due:
    """Writes to one storage that are to be undone, oldest first.

    `left` is how each has left its target, unless that is known to be the batch. Others may fill the memory anew.
    """

    untyped: object
    writes: list[OldValues]
    left: list[Tensor]
    iteration: Iteration | None
    moved: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # variables, each with where it belongs


class DataSet:
    """Applies the rules above after each backward pass that had a repair."""

    def __init__(self, records: TrackingState) -> None:
        self._records = records
        self._ledger = records.ledger
        self._due: list[_Due] = []
        self._arrays_due: list[tuple[Storage, list[OldValues], Step]] = []
        self._only_gets_new_tensors: dict[object, bool] = {}  # for each line, where it was seen who made them
        self._last_backward = 0
        self.is_in_step = False  # the front end has said what the batch is, and will say when its step ends
        self.batch: object = None
        self.loaders: Sequence[object] = ()  # those that the front end takes its batches from
        self._batch_lines: set[object] = set()
        self._latest_slices: dict[object, tuple[object, Tensor]] = {}  # for each line, where it wrote and over what

    @property
    def awaits_next_iteration(self) -> bool:
        return bool(self._due) and not self.is_in_step

    def begin_step(self, batch: object) -> None:
        self.is_in_step = True
        self.batch = batch

    def end_step(self) -> None:
        self.put_back()
        self.is_in_step = False
        self.batch = None

    def protect(self, faults: list[Fault]) -> dict[Fault, int]:
        """Returns the faults whose writes will be undone, with the bytes kept. One that is refused gets an obstacle."""
        by_storage: dict[Storage, list[Fault]] = {}
        for fault in faults:
            if fault.save is not None and fault.writes and not fault.writes[0].to_activation:
                by_storage.setdefault(fault.save.storage, []).append(fault)
        protected: dict[Fault, int] = {}
        # The newest first, since only the present batch is known for one. The same line shows what the others were.
        for storage, same in sorted(by_storage.items(), key=lambda item: -item[1][0].writes[0].serial):
            writes = list({write: None for fault in same for write in fault.writes})
            if nbytes := self._protect(storage, writes, same[0]):
                protected |= {fault: nbytes if fault is same[0] else 0 for fault in same}
        self._last_backward = self._ledger.serial
        self._batch_lines.clear()
        return protected

    def put_back_if_due(self) -> None:
        if any(due.iteration is not None and due.iteration.is_over() for due in self._due):
            self.put_back()

    def put_back_arrays(self) -> None:
        """Apart from `protect`, since the edit is worked out from the loop's variables in between."""
        while self._arrays_due:
            self._put_back_early(*self._arrays_due.pop())

    def put_back(self) -> None:
        self.put_back_arrays()
        while self._due:
            due = self._due.pop()
            with without_function_modes(), torch.no_grad():
                if all(map(_is_as_left, due.writes, due.left, [due.untyped] * len(due.left))):
                    for entry in reversed(due.writes):
                        _undo(entry, due.untyped)
                else:
                    _undecided[due.untyped] = None
                for variable, home in due.moved:
                    if has_history(variable):
                        cut_history(variable)
                    variable.data = home

    def _protect(self, storage: Storage, writes: list[Write], fault: Fault) -> int:
        line = writes[0].place.line_key
        untyped = storage()
        if untyped is None or (not storage.born and self._only_gets_new_tensors.get(line)):
            return 0
        iteration = None if self.is_in_step else iteration_of(writes[0].place, sys._getframe())
        step = Step(self._ledger, self._records.names, iteration, self.batch)
        lifetimes = {step.lifetime_of(storage, write) for write in writes}
        is_new = lifetimes == {Lifetime.NEW}
        if is_new or self._records.level.sees_every_operation:
            self._only_gets_new_tensors[line] = is_new and self._only_gets_new_tensors.get(line, True)
        if is_new or lifetimes == {Lifetime.STATE}:
            return 0
        is_batch = lifetimes == {Lifetime.BATCH} or line in self._batch_lines
        self._batch_lines.update([line] if is_batch else [])
        is_on_an_array = is_borrowed(storage) and not untyped.is_shared()  # a worker's batch is in shared memory
        is_copy = collates(iteration.sources() if iteration else self.loaders) and not is_on_an_array
        is_data = (is_batch and not is_copy) or lifetimes == {Lifetime.SLICE}
        has_next_iteration = self.is_in_step or (iteration is not None and iteration.loop is not None)
        entries = self._entries_since(storage, writes)
        if not (is_data and entries and has_next_iteration) or untyped in _undecided:
            is_again = _undecided.setdefault(untyped, writes[0]) is not writes[0]
            if is_again or (is_on_an_array and entries and _has_met_array(entries[0], untyped)):
                fault.obstacle = _DATA_OR_STATE
            return 0
        if not is_batch and entries[0].geometry and self._stays_in_one_place(line, entries[0], untyped, iteration):
            fault.obstacle = _DATA_OR_STATE
            return 0
        is_numpys = is_on_an_array and iteration is not None
        if is_numpys and not storage.saves:
            self._arrays_due.append((storage, entries, step))
        else:
            self._records.need(Level.RECORDED if is_numpys else Level.OFF)
            left = [_target_of(entry, untyped).clone() for entry in entries if is_numpys or not is_batch]
            self._due.append(_Due(untyped, entries, left, iteration))
        return sum(viewed_bytes(entry.values.tensor) for entry in entries)

    def _stays_in_one_place(self, line: object, entry: OldValues, untyped: Any, iteration: Iteration | None) -> bool:
        """A loop moves through its data, or fills its array anew. The same values in the same place may be state."""
        place = untyped.data_ptr(), entry.geometry
        earlier = self._latest_slices.get(line)
        self._latest_slices[line] = (place, entry.values.read())
        if earlier is None or earlier[0] != place or (iteration is not None and iteration.closure is not None):
            return False
        return torch.equal(earlier[1], entry.values.read())

    def _put_back_early(self, storage: Storage, entries: list[OldValues], step: Step) -> None:
        """NumPy may shuffle or refill its array before any torch call shows that the loop has come round.

        So the array gets its values back now, and until then the loop's variables have a copy of what was written.
        """
        assert step.iteration is not None
        held = tensors_in([*step.iteration.variables(), *(entry.target() for entry in entries)], depth=5)
        variables = {id(each): each for each in held if step.holds(each, storage)}.values()
        with torch.no_grad():
            written = [each.data.clone() for each in variables]
            for entry in reversed(entries):
                _undo(entry, storage())
            moved = [(each, each.data) for each in variables]
            for variable, values in zip(variables, written, strict=True):
                variable.data = values
        self._due.append(_Due(storage(), [], [], step.iteration, moved))

    def _entries_since(self, storage: Storage, writes: list[Write]) -> list[OldValues]:
        """From the first that these lines wrote in this step. Empty if one of the writes cannot be undone."""
        log = self._records.undo_log.on(storage)
        lines = {write.place.line_key for write in writes}
        if not {write.place for write in writes} <= {entry.place for entry in log}:
            return []
        start = min(self._last_backward + 1, *(write.place.serial for write in writes))
        recent = [entry for entry in log if entry.place.serial >= start]
        return recent[next(index for index, entry in enumerate(recent) if entry.place.line_key in lines) :]


def _has_met_array(entry: OldValues, untyped: Any) -> bool:
    def mark(values: Tensor) -> tuple[int, int]:
        return untyped.data_ptr(), zlib.crc32(bits_of(values.contiguous()).numpy().tobytes())

    is_known = mark(entry.values.read()) in _undecided_arrays
    if len(_undecided_arrays) < _MOST_ARRAYS:
        _undecided_arrays.add(mark(_target_of(entry, untyped)[entry.index]))
    return is_known


def _target_of(entry: OldValues, untyped: object) -> Tensor:
    """A sparse tensor stands for its own storage."""
    if isinstance(untyped, Tensor):
        return untyped.detach()
    assert isinstance(untyped, torch.UntypedStorage)
    assert entry.geometry is not None
    target = view_on(untyped, entry.values.tensor.dtype, entry.geometry)
    assert target is not None
    return target


def _is_as_left(entry: OldValues, left: Tensor, untyped: object) -> bool:
    """On a device, to compare would mean to wait, so only a write that was counted is looked into."""
    base = entry.base()
    if entry.geometry is None or (
        entry.borrowed is None and base is not None and version_of(base) == entry.new_version
    ):
        return True
    return torch.equal(bits_of(_target_of(entry, untyped)), bits_of(left))


def _undo(entry: OldValues, untyped: object) -> None:
    target = entry.target()
    base = entry.base()
    if base is not None and has_history(base):  # the step has written an activation into it
        cut_history(base if target is None else target)
    if entry.geometry is None and target is not None:
        entry.write_into(target)
        return
    original = _target_of(entry, untyped)
    entry.write_into(original)
    if target is not None and geometry_of(target) != entry.geometry:  # as after `unsqueeze_`
        target.data = original
    if base is not None:  # a graph that still needs the written values must fail
        increment_version(base)
