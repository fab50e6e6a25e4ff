"""`Repairer`: copies a saved tensor before a write, and gives backward the copy where PyTorch would raise.

1. A backup is read only where backward would have met an overwritten tensor, so a run that works is unchanged.
2. The write still happens, so every forward value is as written. `data_set` keeps it from outliving the step.
3. A write that PyTorch refuses runs in the nearest form that it allows: a piece from `chunk` becomes a slice of the
   whole, and a call with `inplace=True` runs out of place. The second is refused if anything then reads its input.
4. If code reads an overwritten tensor in backward without having saved it, the repair is refused.

Nothing runs twice, and no rank needs another's consent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inplace._torch.copying import copies_of
from lightning_inplace._torch.devices import is_capturing, keep_torch_generators, note_use_on_this_stream
from lightning_inplace._torch.graph import node_number, running_node
from lightning_inplace._torch.hook_stack import is_checkpoints, top_hooks
from lightning_inplace._torch.tensors import (
    Geometry,
    base_of,
    geometry_of,
    has_history,
    is_dense,
    is_freed,
    is_piece,
    overlap,
    raw_storage,
    storage_bytes,
    tensors_in,
    turn_into_slice,
    view_on,
)
from lightning_inplace.diagnosis.kinds import is_patchable, is_write_to_a_piece
from lightning_inplace.repair.data_set import DataSet
from lightning_inplace.tracking.checksums import has_changed
from lightning_inplace.tracking.faults import is_part_of_storage, take_checksum, unchecked_read_fault
from lightning_inplace.tracking.observer import Intervention, SecondCall
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Backup, Cost, Fault, Level, Overwrite, Owner, Save, Storage
from lightning_inplace.tracking.state import TrackingState

_CHANGED_UNCOUNTED = "a write that moves no version, through .data or NumPy, had changed the tensor already"
_READ_UNCHECKED = (
    "checkpointed code or a custom Function also reads this tensor in backward without having saved it, so no copy can "
    "reach it. Write out of place, or pass the tensor to checkpoint as a positional argument"
)
_TOO_LATE_FOR_A_GRAPH = "with create_graph=True, this save can be given a copy only if it is recorded as it is made"
_CHECKPOINT_OPS = ("checkpoint", "CheckpointFunction.apply")
_READ_AFTERWARDS = "other code reads the tensor afterwards, so running the write out of place could change the model"


@dataclass
class Repair:
    """A fault that was mended, and the memory that this took."""

    fault: Fault
    cost: Cost


@dataclass
class _Unwritten:
    """The target of a refused write that ran out of place instead. Any code that reads it would miss that write."""

    fault: Fault
    cost: Cost
    dtype: torch.dtype
    geometry: Geometry | None
    is_leaf: bool


class Repairer(Intervention):
    """Mends faults as they happen, and adds each to `repairs`.

    Unless it `mends_new_faults`, it mends only those on the lines that the ledger knows as culprits.
    """

    def __init__(self, records: TrackingState, check_silent: bool) -> None:
        self._records = records
        self._ledger = records.ledger
        self._check_silent = check_silent
        self.data_set = DataSet(records)
        self.repairs: list[Repair] = []
        self.mends_new_faults = True
        self.copied_at_once: set[object] = set()  # the keys of the savers that an unseen write has hit
        # A graph that outlives the run fails as it would without us, since no repair could be reported.
        self.is_on = False
        self._unwritten: dict[Storage, list[_Unwritten]] = {}
        self._sliced: dict[Storage, int] = {}  # the wholes whose pieces are to become slices, with a serial number
        # A cost falls by the original's bytes if no save keeps the original, and rises by a new result's if one does.
        self._originals: dict[Storage, tuple[Cost, int]] = {}
        self._results: dict[Storage, tuple[Cost, int]] = {}

    def begin_batch(self, keep_after: int) -> None:
        """Stops following what was written up to this serial number."""
        if self.is_following:
            self._unwritten = {
                storage: kept for storage, kept in self._unwritten.items() if kept[-1].fault.nearest.serial > keep_after
            }
            self._sliced = {storage: serial for storage, serial in self._sliced.items() if serial > keep_after}
            self.update_following()

    def update_following(self) -> None:
        self._unwritten = {storage: kept for storage, kept in self._unwritten.items() if storage() is not None}
        self._sliced = {storage: serial for storage, serial in self._sliced.items() if storage() is not None}
        self.is_following = bool(self._unwritten or self._sliced or self.data_set.awaits_next_iteration)

    def expect_unseen_writes(self, faults: list[Fault]) -> bool:
        """For a retry: has these activations copied as soon as they are saved. Returns whether there were any."""
        saves = [fault.save for fault in faults if fault.save and not fault.writes and is_patchable(fault)]
        keys = {save.place.key for save in saves if save.had_history or save.storage.is_output}
        self.copied_at_once |= keys
        return bool(keys)

    def before_operation(self, tensors: list[Tensor]) -> None:
        self.data_set.put_back_if_due()
        for tensor in tensors if self._sliced else ():
            # Once one piece has been written to, PyTorch refuses every use of the others.
            if is_piece(tensor) and (storage := self._ledger.storage_of(tensor)) in self._sliced:
                _make_slice(tensor, storage)
        self.update_following()

    def before_write(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        place = operation.place
        if storage.owner is Owner.PARAMETER or place.in_sharding or place.in_optimizer:
            return
        is_culprit = place.line_key in self._ledger.culprits
        if not (is_culprit or storage.saves or operation.logged):
            return
        if operation.targets and not operation.in_backward:
            storage.overwrite = Overwrite(place, is_relied_on=is_culprit)
        due = []
        for save in storage.live_saves():
            if save.first_write is not None and save.first_write.counted:  # so were all older saves
                break
            if save.backup is None and not save.is_stale() and self._wants(save):
                due.append(save)
        if due:
            # Checkpointed code normally makes its saves anew in backward. Not so what a write outside it can reach.
            hooks = top_hooks()
            is_outside_checkpoint = hooks is None or not is_checkpoints(hooks)
            operation.backed_up += self._back_up(due, storage, with_recomputed=is_culprit and is_outside_checkpoint)

    def after_save(self, operation: Operation, save: Save) -> None:
        if self.copied_at_once and save.place.key in self.copied_at_once and save.storage.owner is Owner.STEP:
            self._back_up([save], save.storage)
        # An operation such as `x.mul_(x)` saves what it is about to overwrite.
        elif operation.targets and not save.is_result and save.storage.owner is not Owner.PARAMETER:
            is_target = any(self._ledger.find(target) is save.storage for target in operation.targets)
            if is_target and self._wants(save):
                operation.backed_up += self._back_up([save], save.storage)

    def after_write(self, operation: Operation) -> list[Save]:
        watched = []
        for save in operation.backed_up:
            if not (save.first_write if save.geometry is not None else save.is_stale()):
                save.backup = None  # PyTorch would not have stopped, so backward must read what it would have read
            elif save.watched is not None:
                watched.append(save)
            elif save.tensor is not None and not is_part_of_storage(save):  # a part shows if the write fell beside it
                note_use_on_this_stream(save.tensor)
                save.tensor = None
        return watched

    def substitute(self, save: Save, describe: Callable[[], Fault]) -> Tensor | None:
        backup = save.backup
        if backup is None or not self.is_on:
            return None
        fault = describe()
        if not is_patchable(fault) or not self._may_mend(fault):
            return None
        tensor = backup.read()
        overwrite = save.storage.overwrite
        if overwrite is not None and overwrite.was_read_unchecked:
            save.obstacle = _READ_UNCHECKED
        elif save.has_other_history and torch.is_grad_enabled():
            save.obstacle = _TOO_LATE_FOR_A_GRAPH
        elif tensor is not None and _changed_before_backup(save, tensor):
            save.obstacle = _CHANGED_UNCOUNTED
        if save.obstacle:
            return None
        if overwrite is not None:
            overwrite.is_relied_on = True
        if tensor is not None and not backup.was_used:
            backup.was_used = True
            self._note(Repair(fault, backup.cost))
        return tensor

    def prepare_second_call(self, operation: Operation) -> SecondCall | None:
        target = operation.targets[0]
        has_flag = operation.kwargs.get("inplace") or operation.call.flagged_input
        if base_of(target) is target and not (
            has_flag and not has_history(target)
        ):  # only leaves and views are refused
            return None
        # Dropout draws its mask before PyTorch refuses the write, and the second call must draw the same one.
        draws = "dropout" in operation.op.name or "rrelu" in operation.op.name
        if draws and is_capturing():
            return None
        return partial(self._call_again, operation, keep_torch_generators(target.device) if draws else [])

    def check_operation(self, operation: Operation, result: object) -> Fault | None:
        if not self._unwritten:
            return None
        returned = {self._ledger.find(tensor) for tensor in tensors_in(result)}
        for tensor in operation.tensors:
            storage = self._ledger.storage_of(tensor)
            only_makes_a_view = storage in returned and not operation.targets
            for unwritten in () if only_makes_a_view else self._unwritten.get(storage, ()):
                if unwritten.fault.nearest is not operation.place and _reads(tensor, unwritten, storage):
                    unwritten.fault.obstacle = _READ_AFTERWARDS
                    return unwritten.fault
                if unwritten.fault.nearest is operation.place and isinstance(result, Tensor):
                    self._results[self._ledger.storage_of(result)] = unwritten.cost, storage_bytes(result)
        return None

    def before_backward(self) -> None:
        """Only now is it known which tensors are kept for backward."""
        for storage, (cost, nbytes) in self._originals.items():
            cost.nbytes -= 0 if self._is_kept(storage) else nbytes
        for storage, (cost, nbytes) in self._results.items():
            cost.nbytes += nbytes if self._is_kept(storage) else 0
        self._originals = {}
        self._results = {}
        # Each forward pass reads a leaf anew, so a read after this one is no sign that the write was needed.
        self._unwritten = {storage: kept for storage, kept in self._unwritten.items() if not kept[0].is_leaf}

    def check_read_in_backward(self, operation: Operation) -> Fault | None:
        """Checkpointed code and a custom Function's backward can read a tensor that they never saved.

        If that tensor was overwritten after their forward pass, they must not read it as it is now.
        """
        node = running_node()
        if node is None or not (torch.is_grad_enabled() or isinstance(node, BackwardCFunction)):
            return None
        for tensor in operation.tensors:
            storage = self._ledger.find(tensor)
            if storage is None or (overwrite := storage.overwrite) is None:
                continue
            if any(tensor is target for target in operation.targets):  # the code puts its own values back
                storage.overwrite = None
            elif node_number(node) < overwrite.place.first_node and not _has_intact_save(storage, node_number(node)):
                if self._read_backup_instead(operation, tensor, storage, node_number(node)):
                    continue
                overwrite.was_read_unchecked = True
                if overwrite.is_relied_on:
                    return unchecked_read_fault(operation, tensor, storage, _READ_UNCHECKED)
        return None

    def _read_backup_instead(self, operation: Operation, tensor: Tensor, storage: Storage, node: int) -> bool:
        """Keeps a repair exact when checkpointing begins to recompute the line that it protects."""
        hooks = top_hooks()
        # Only this form of checkpointing throws away the graph that it builds, so no gradient would go to the copy.
        if hooks is None or not is_checkpoints(hooks) or not is_dense(tensor):
            return False
        for save in storage.live_saves():
            write = save.first_write
            if save.backup is None or write is None or not save.place.first_node <= node < write.place.first_node:
                continue
            is_same_view = (save.geometry, save.dtype) == (geometry_of(tensor), tensor.dtype)
            is_culprit = write.place.line_key in self._ledger.culprits
            if is_same_view and is_culprit and (values := save.backup.read()) is not None:
                operation.replace_argument(tensor, values.detach().requires_grad_(tensor.requires_grad))
                return True
        return False

    def _wants(self, save: Save) -> bool:
        # Under the user's hooks, no error would come: to repair such a fault is part of looking for silent ones.
        return self._check_silent or save.geometry is None or bool(self._ledger.culprits)

    def _may_mend(self, fault: Fault) -> bool:
        return self.mends_new_faults or all(write.place.line_key in self._ledger.culprits for write in fault.writes)

    def _note(self, repair: Repair) -> None:
        self.repairs.append(repair)
        self._records.announce(repair.fault)

    def _back_up(self, saves: list[Save], storage: Storage, with_recomputed: bool = False) -> tuple[Save, ...]:
        originals: dict[Save, Tensor] = {}
        for save in saves:
            if save.geometry is not None:  # with no version check, only the values can show a change
                take_checksum(save)
            if (
                (with_recomputed or not save.is_recomputed)
                and (values := save.values()) is not None
                and not is_freed(values)
            ):
                originals[save] = values
        cost = Cost(0)
        # `.data = ...` may have moved a tensor to another storage, and checkpointed code may write to its input again.
        on_storage = {
            save: values
            for save, values in originals.items()
            if self._ledger.find(values) is storage and save.place.op not in _CHECKPOINT_OPS
        }
        groups = [on_storage, *({save: values} for save, values in originals.items() if save not in on_storage)]
        for group in filter(None, groups):
            copies = copies_of(list(group.values()))
            cost.nbytes += sum({id(raw_storage(copy)): storage_bytes(copy) for copy in copies}.values())
            for save, copy in zip(group, copies, strict=True):
                save.backup = Backup(copy, cost)
        if on_storage and self._records.level is Level.TRACKED and storage.born > self._ledger.batch_start:
            self._originals[storage] = cost, storage_bytes(next(iter(on_storage.values())))
        return tuple(originals)

    def _call_again(self, operation: Operation, restorers: list[Callable[[], object]], fault: Fault) -> bool:
        if not (is_patchable(fault) and self._may_mend(fault)) or fault.writes[0].place is not operation.place:
            return False
        for restore in restorers:
            restore()
        target = operation.targets[0]
        cost = Cost(0)
        storage = self._ledger.storage_of(target)
        if is_write_to_a_piece(fault) and not fault.writes[0].to_leaf:
            _make_slice(target, storage)
            self._sliced[storage] = operation.serial
        else:
            geometry = geometry_of(target) if is_dense(target) else None
            unwritten = _Unwritten(fault, cost, target.dtype, geometry, is_leaf=fault.writes[0].to_leaf)
            self._unwritten.setdefault(storage, []).append(unwritten)
            if operation.kwargs.get("inplace"):
                operation.kwargs = operation.kwargs | {"inplace": False}
            else:
                operation.replace_argument(target, target.clone())  # the caller goes on with the result
            operation.targets = []
        self.is_following = True
        self._note(Repair(fault, cost))
        return True

    def _is_kept(self, storage: Storage) -> bool:
        return any(save.held() is not None and not save.is_stale() for save in storage.live_saves())


def _make_slice(piece: Tensor, storage: Storage) -> None:
    """`piece.mul_(2)` binds no name, so the variable's own object must become the slice."""
    original = turn_into_slice(piece)
    for save in storage.live_saves():
        if save.tensor is piece:
            save.tensor = original


def _has_intact_save(storage: Storage, node: int) -> bool:
    """Whether this node saved the tensor after the write, as a custom Function does that works in place."""
    return any(
        save.place.first_node <= node < save.place.end_node
        and not save.is_stale()
        and not save.backup
        and not save.is_recomputed
        for save in storage.live_saves()
    )


def _changed_before_backup(save: Save, backup: Tensor) -> bool:
    """Whether a write that moves no version, such as one through `.data`, came before the one that was backed up."""
    first = save.first_write
    if save.is_unused or (save.storage.exposure is None and (first is None or first.counted)):
        return False
    return save.checksum is None or bool(has_changed(save.checksum, backup))


def _reads(tensor: Tensor, unwritten: _Unwritten, storage: Storage) -> bool:
    untyped = storage()
    if unwritten.geometry is None or untyped is None:
        return True
    target = view_on(untyped, unwritten.dtype, unwritten.geometry)
    return target is None or overlap(target, tensor)
