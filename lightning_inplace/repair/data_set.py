"""Keeps a repaired write from changing the user's data for good. PyTorch's error used to stop that.

A write to a tensor that is no activation outlives the step if the tensor does. What happens to it follows four rules:

1. If the step made the tensor, or the line names it as lasting state, the write stays.
2. If the tensor is the batch, it gets its old values back when the loop comes round.
3. So does a slice or an element of something larger, if the step computes with what it wrote.
4. Anything else may be data or state. If a later step repairs a write to the same memory, that repair is refused.
"""

import sys
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Module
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
from lightning_inplace.repair.batch import BatchContents
from lightning_inplace.source.iterations import (
    Iteration,
    is_read_afterwards,
    is_spelt_as_state,
    iteration_of,
    stores_values,
)
from lightning_inplace.tracking.checksums import bits_of
from lightning_inplace.tracking.records import Fault, Owner, Storage, Write
from lightning_inplace.tracking.state import Records
from lightning_inplace.tracking.undo_log import OldValues

_DATA_OR_STATE = (
    "an earlier step has written to the same memory here, and only you can say whether that is meant to last. If this "
    "is data, write to a `.clone()` of it, or it changes in every epoch. If it is state, give the line that saves it a "
    "`.clone()`"
)
# By torch's storage. It belongs to the process, since a loop may make a new tracker for each step.
_undecided = WeakIdKeyDictionary()


class _Verdict(Enum):
    KEEP = auto()
    PUT_BACK = auto()
    UNDECIDED = auto()


@dataclass
class _Due:
    """Writes to one storage that are to be undone, oldest first.

    `left` is how each has left its target, unless that is known to be the batch. Others may fill the memory anew.
    """

    untyped: object
    writes: list[OldValues]
    left: list[Tensor]
    iteration: Iteration | None


class DataSet:
    """Applies the rules above after each backward pass that had a repair."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._ledger = records.ledger
        self._due: list[_Due] = []
        self._only_gets_new_tensors: dict[object, bool] = {}  # for each line, where it was seen who made them
        self._last_backward = 0
        self.is_in_step = False  # the front end has said what the batch is, and will say when its step ends
        self.batch: object = None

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
        for storage, same in by_storage.items():
            writes = list({write: None for fault in same for write in fault.writes})
            if nbytes := self._protect(storage, writes, same[0]):
                protected |= {fault: nbytes if fault is same[0] else 0 for fault in same}
        self._last_backward = self._ledger.serial
        return protected

    def put_back_if_due(self) -> None:
        frame = sys._getframe()
        if any(due.iteration is not None and due.iteration.is_over(frame) for due in self._due):
            self.put_back()

    def put_back(self) -> None:
        while self._due:
            due = self._due.pop()
            with without_function_modes(), torch.no_grad():
                if all(map(_is_as_left, due.writes, due.left, [due.untyped] * len(due.left))):
                    for entry in reversed(due.writes):
                        _undo(entry, due.untyped)
                else:
                    _undecided[due.untyped] = None

    def _protect(self, storage: Storage, writes: list[Write], fault: Fault) -> int:
        line, untyped = writes[0].place.line_key, storage()
        if untyped is None or (not storage.born and self._only_gets_new_tensors.get(line)):
            return 0
        iteration = None if self.is_in_step else iteration_of(writes[0].place, sys._getframe())
        is_new = self._is_new(storage, iteration)
        if is_new or self._records.level.sees_every_operation:
            self._only_gets_new_tensors[line] = is_new and self._only_gets_new_tensors.get(line, True)
        if is_new:
            return 0
        entries = self._entries_since(storage, writes)
        is_batch = self._is_batch(storage, entries, iteration)
        verdicts = {self._verdict(storage, write, is_batch, entries, iteration) for write in writes}
        if verdicts == {_Verdict.KEEP}:
            return 0
        has_next_iteration = self.is_in_step or (iteration is not None and iteration.training_loop is not None)
        if verdicts != {_Verdict.PUT_BACK} or not has_next_iteration or untyped in _undecided:
            if _undecided.setdefault(untyped, writes[0]) is not writes[0]:
                fault.obstacle = _DATA_OR_STATE
            return 0
        may_be_refilled = not is_batch or (entries[0].borrowed is not None and not self.is_in_step)
        left = [_target_of(entry, untyped).clone() for entry in entries if may_be_refilled]
        self._due.append(_Due(untyped, entries, left, iteration))
        return sum(viewed_bytes(entry.values.tensor) for entry in entries)

    def _is_new(self, storage: Storage, iteration: Iteration | None) -> bool:
        """`torch.as_tensor` makes a new storage, but on the memory of an old array."""
        if any(entry.borrowed is not None for entry in self._records.undo_log.on(storage)) and not storage.exposure:
            return False
        is_from_set_up = iteration is not None and storage.maker is not None and not iteration.includes(storage.maker)
        return storage.born > self._ledger.batch_start and not is_from_set_up

    def _entries_since(self, storage: Storage, writes: list[Write]) -> list[OldValues]:
        """From the first that these lines wrote in this step. Empty if one of the writes cannot be undone."""
        log, lines = self._records.undo_log.on(storage), {write.place.line_key for write in writes}
        if not {write.place for write in writes} <= {entry.place for entry in log}:
            return []
        start = min(self._last_backward + 1, *(write.place.serial for write in writes))
        recent = [entry for entry in log if entry.place.serial >= start]
        return recent[next(index for index, entry in enumerate(recent) if entry.place.line_key in lines) :]

    def _verdict(
        self, storage: Storage, write: Write, is_batch: bool, entries: list[OldValues], iteration: Iteration | None
    ) -> _Verdict:
        place = write.place
        is_carried = iteration is not None and iteration.carries_state(write.to_part)
        is_whole_buffer = storage.owner is Owner.BUFFER and not write.to_part
        if not is_batch and (is_carried or is_whole_buffer or is_spelt_as_state(place)):
            return _Verdict.KEEP
        if not entries or stores_values(place):
            return _Verdict.UNDECIDED
        if is_batch:
            return _Verdict.PUT_BACK
        is_element = iteration is not None and self._holds(iteration.elements(), storage)
        is_part = write.to_part or is_element or entries[0].borrowed is not None
        attributes = [list(vars(module).values()) for module in self._records.names.modules().values()]
        is_data = is_part and is_read_afterwards(place) and not self._holds(attributes, storage)
        return _Verdict.PUT_BACK if is_data else _Verdict.UNDECIDED

    def _is_batch(self, storage: Storage, entries: list[OldValues], iteration: Iteration | None) -> bool:
        items = [self.batch] if iteration is None else iteration.items()
        # A loop over agents or models has items too, but only data is moved to a device as a whole.
        batch = BatchContents.of([each for each in items if self.is_in_step or _may_be_batch(each)])
        if self._holds(batch.tensors, storage):
            return True
        untyped = storage()
        is_borrowed = untyped is not None and any(entry.borrowed is not None for entry in entries)
        return is_borrowed and any(untyped.data_ptr() in addresses for addresses in batch.array_addresses())  # type: ignore[union-attr]

    def _holds(self, value: object, storage: Storage) -> bool:
        return any(self._ledger.find(tensor) is storage for tensor in tensors_in(value, depth=5))


def _may_be_batch(item: object) -> bool:
    is_plain = isinstance(item, (tuple, list, dict)) or hasattr(type(item), "__array__") or bool(tensors_in(item))
    return is_plain or (hasattr(type(item), "to") and not isinstance(item, Module))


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
    target, base = entry.target(), entry.base()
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
