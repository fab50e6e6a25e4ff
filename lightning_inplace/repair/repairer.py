"""Repair inside the step: back up at the write, decide at the read.

A backup is read only where backward would have met an overwritten tensor, so a run that works is unchanged. Nothing
runs twice, and no rank needs another's consent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inplace._torch.devices import is_capturing, keep_torch_generators
from lightning_inplace._torch.graph import node_number, running_node
from lightning_inplace._torch.hook_stack import is_checkpoints, top_hooks
from lightning_inplace._torch.tensors import (
    Geometry,
    base_of,
    geometry_of,
    has_history,
    is_dense,
    is_freed,
    overlap,
    raw_storage,
    storage_bytes,
    swap_contents,
    tensors_in,
    view_on,
)
from lightning_inplace.diagnosis.kinds import is_patchable, spelling_of
from lightning_inplace.repair.batch import BatchCopy
from lightning_inplace.repair.copying import copies_of, copy_of
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.repair.rules import CHECKPOINT_OPS, EVERY_SLOT, Rule
from lightning_inplace.report import Kind
from lightning_inplace.source.branches import later_branch_reading
from lightning_inplace.tracking.checksums import has_changed
from lightning_inplace.tracking.faults import is_part_of_storage, take_checksum, unchecked_read_fault
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Intervention, Retry
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Backup, Cost, Fault, Overwrite, Owner, Save, Storage

_CHANGED_UNCOUNTED = "a write that moves no version, through .data or NumPy, had changed the tensor already"
_READ_UNCHECKED = (
    "checkpointed code or a custom Function also reads this tensor in backward without having saved it, so no copy can "
    "reach it. Write out of place, or pass the tensor to checkpoint as a positional argument"
)
_READ_ON_A_BRANCH = "line {} may read the tensor afterwards, so running the write out of place could change the model"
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
    """Mends faults as they happen, and tells `on_repair` of each.

    While it searches, it mends every fault that it safely can. Otherwise it only carries out the patches in force.
    """

    def __init__(
        self, ledger: Ledger, patches: PatchSet, check_silent: bool, on_repair: Callable[[Repair], None]
    ) -> None:
        self._ledger, self._patches, self._check_silent, self._on_repair = ledger, patches, check_silent, on_repair
        self._is_on = self._searches = False
        self._batch: BatchCopy | None = None
        self._unwritten: dict[Storage, list[_Unwritten]] = {}
        # A cost falls by the original's bytes if no save keeps the original, and rises by a new result's if one does.
        self._originals: dict[Storage, tuple[Cost, int]] = {}
        self._results: dict[Storage, tuple[Cost, int]] = {}

    def begin(self, searches: bool, batch: BatchCopy | None = None) -> None:
        self._is_on, self._searches, self._batch = True, searches, batch
        self._unwritten, self._originals, self._results = {}, {}, {}
        self.is_checking_operations = False

    def stop_searching(self) -> None:
        self._searches = False

    def end(self) -> None:
        """A graph that outlives the tracked code fails as it would without us, since no repair could be reported."""
        self.begin(searches=False)
        self._is_on = False

    def has_undecided_backups(self) -> bool:
        """True if a write that no patch covers has hit a graph whose backward pass is still to come."""
        waiting = (save for save in self._ledger.saves.newest_first() if save.backup and not save.first_read)
        return any(save.first_write and not self._patches.writing_at(save.first_write.place) for save in waiting)

    def before_write(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        has_saves = bool(storage.saves)
        if (
            self._batch is not None
            and storage.owner is Owner.BATCH
            and self._searches
            and (operation.targets or has_saves)
        ):
            self._batch.before_write(tensor)
        if storage.owner is Owner.PARAMETER or not (has_saves or self._patches.writes_with(operation.op.name)):
            return
        place, rules = operation.place, self._patches.writing_at(operation.place)
        if not (rules or (self._searches and has_saves)) or place.in_sharding or place.in_optimizer:
            return
        if operation.targets and not operation.in_backward:
            storage.overwrite = Overwrite(place, is_relied_on=bool(rules))
        due = []
        for save in storage.live_saves():
            if save.first_write is not None and save.first_write.counted:  # so were all older saves
                break
            if save.backup is None and not save.is_stale() and self._wants(save, rules):
                due.append(save)
        # What checkpointed code saves is normally made anew in backward. Not so what this write, outside it, can reach.
        hooks = top_hooks()
        is_outside_checkpoint = hooks is None or not is_checkpoints(hooks)
        operation.backed_up += self._back_up(due, storage, with_recomputed=bool(rules) and is_outside_checkpoint)

    def after_save(self, operation: Operation, save: Save) -> None:
        if save.storage.owner is Owner.PARAMETER:
            return
        if any(rule.slot in (save.slot, EVERY_SLOT) and rule.covers(save) for rule in self._patches.copied_at_once):
            self._back_up([save], save.storage)
        elif operation.targets and not save.is_result:  # as in `x.mul_(x)`, which saves what it is about to overwrite
            is_target = any(self._ledger.find(target) is save.storage for target in operation.targets)
            if is_target and self._wants(save, self._patches.writing_at(operation.place)):
                operation.backed_up += self._back_up([save], save.storage)

    def stand_in(self, save: Save, tensor: Tensor) -> Tensor:
        """After the tracked steps, the read that this is recomputed for may not be intercepted. So it is copied now."""
        if self._searches or not self._is_on or save.storage.owner is Owner.PARAMETER:
            return tensor
        is_covered = any(rule.save is not None and rule.save.matches(save.place) for rule in self._patches.in_force)
        return copy_of(tensor) if is_covered else tensor

    def after_write(self, operation: Operation) -> list[Save]:
        watched = []
        for save in operation.backed_up:
            if not (save.first_write if save.geometry is not None else save.is_stale()):
                save.backup = None  # PyTorch would not have stopped, so backward must read what it would have read
            elif save.watched is not None:
                watched.append(save)
            elif not is_part_of_storage(save):  # a part is kept, to tell whether the write only fell beside it
                save.tensor = None
        return watched

    def substitute(self, save: Save, describe: Callable[[], Fault]) -> Tensor | None:
        backup = save.backup
        if backup is None or not self._is_on:
            return None
        fault = describe()
        if not is_patchable(fault) or not (self._searches or self._is_patched(fault, save)):
            return None
        tensor, overwrite = backup.read(), save.storage.overwrite
        if overwrite is not None and overwrite.was_read_unchecked:
            save.obstacle = _READ_UNCHECKED
        elif tensor is not None and _changed_before_backup(save, tensor):
            save.obstacle = _CHANGED_UNCOUNTED
        if save.obstacle:
            return None
        if overwrite is not None:
            overwrite.is_relied_on = True
        if tensor is not None and self._searches and not backup.was_used:
            backup.was_used = True
            self._on_repair(Repair(fault, backup.cost))
        return tensor

    def prepare_retry(self, operation: Operation) -> Retry | None:
        target = operation.targets[0]
        is_view, has_flag = (
            base_of(target) is not target,
            operation.kwargs.get("inplace") or operation.call.flagged_input,
        )
        if not (is_view or (has_flag and not has_history(target))):  # only leaves and views are ever refused
            return None
        rules = self._patches.writing_at(operation.place)
        if not (self._searches or any(rule.write_was_refused for rule in rules)):
            return None
        # Dropout draws its mask before PyTorch refuses the write, and the second call must draw the same one.
        draws = "dropout" in operation.op.name or "rrelu" in operation.op.name
        if draws and is_capturing():
            return None
        return partial(self._retry, operation, keep_torch_generators(target.device) if draws else [])

    def check_operation(self, operation: Operation, result: object) -> Fault | None:
        if not (self._unwritten and torch.is_grad_enabled()):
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
        self._originals, self._results = {}, {}
        # Each forward pass reads a leaf anew, so a read after this one is no sign that the write was needed.
        self._unwritten = {storage: kept for storage, kept in self._unwritten.items() if not kept[0].is_leaf}
        self.is_checking_operations = True

    def after_backward(self) -> None:
        self.is_checking_operations = bool(self._unwritten)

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
        """Keeps a patch in force when checkpointing begins to recompute the line that it protects."""
        hooks = top_hooks()
        # Only this form of checkpointing throws away the graph that it builds, so no gradient would go to the copy.
        if hooks is None or not is_checkpoints(hooks) or not is_dense(tensor):
            return False
        for save in storage.live_saves():
            write = save.first_write
            if save.backup is None or write is None or not save.place.first_node <= node < write.place.first_node:
                continue
            is_same_view = (save.geometry, save.dtype) == (geometry_of(tensor), tensor.dtype)
            is_patched = any(rule.covers(save) for rule in self._patches.writing_at(write.place))
            if is_same_view and is_patched and (values := save.backup.read()) is not None:
                operation.replace_argument(tensor, values.detach().requires_grad_(tensor.requires_grad))
                return True
        return False

    def _wants(self, save: Save, rules: list[Rule]) -> bool:
        # Under the user's hooks, no error would come: to repair such a fault is part of looking for silent ones.
        is_in_search = self._searches and (self._check_silent or save.geometry is None)
        return is_in_search or any(rule.covers(save) for rule in rules)

    def _is_patched(self, fault: Fault, save: Save) -> bool:
        rules = [rule for write in fault.writes[:1] for rule in self._patches.writing_at(write.place)]
        return any(rule.covers(save) for rule in (*rules, *self._patches.copied_at_once))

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
        for save, values in list(originals.items()):
            if (view := self._view_of_batch_copy(save, values)) is not None:
                save.backup = Backup(view, cost)
        to_copy = {save: values for save, values in originals.items() if save.backup is None}
        # `.data = ...` may have moved a tensor to another storage, and checkpointed code may write to its input again.
        on_storage = {
            save: values
            for save, values in to_copy.items()
            if self._ledger.find(values) is storage and save.place.op not in CHECKPOINT_OPS
        }
        groups = [on_storage, *({save: values} for save, values in to_copy.items() if save not in on_storage)]
        for group in filter(None, groups):
            copies = copies_of(list(group.values()))
            cost.nbytes += sum({id(raw_storage(copy)): storage_bytes(copy) for copy in copies}.values())
            for save, copy in zip(group, copies, strict=True):
                save.backup = Backup(copy, cost)
        if on_storage and self._searches and storage.born > self._ledger.batch_start:
            self._originals[storage] = cost, storage_bytes(next(iter(on_storage.values())))
        return tuple(originals)

    def _view_of_batch_copy(self, save: Save, values: Tensor) -> Tensor | None:
        # Checkpointed code and a custom Function's backward may write to what they are handed.
        may_be_written = save.place.op == "checkpoint" or save.place.op.endswith(".apply")
        return None if self._batch is None or may_be_written or save.storage.born else self._batch.view_of(values)

    def _retry(self, operation: Operation, restorers: list[Callable[[], object]], fault: Fault) -> bool:
        if not is_patchable(fault) or fault.writes[0].place is not operation.place:
            return False
        if self._searches and (line := later_branch_reading(operation.place.innermost)) is not None:
            operation.obstacle = _READ_ON_A_BRANCH.format(line)
            return False
        for restore in restorers:
            restore()
        target = operation.targets[0]
        storage, geometry = self._ledger.storage_of(target), geometry_of(target) if is_dense(target) else None
        if operation.kwargs.get("inplace"):
            operation.kwargs = operation.kwargs | {"inplace": False}
        elif fault.writes[0].by_module_flag or spelling_of(fault.writes[0]) is Kind.AUGMENTED_ASSIGNMENT:
            operation.replace_argument(target, target.clone())  # the caller goes on with the result
        else:
            _turn_into_copy(target, storage)
            operation.versions = operation.read_versions()
        operation.targets = []
        if self._searches:
            cost = Cost(0)
            unwritten = _Unwritten(fault, cost, target.dtype, geometry, is_leaf=fault.writes[0].to_leaf)
            self._unwritten.setdefault(storage, []).append(unwritten)
            self.is_checking_operations = True
            self._on_repair(Repair(fault, cost))
        return True

    def _is_kept(self, storage: Storage) -> bool:
        return any(save.held() is not None and not save.is_stale() for save in storage.live_saves())


def _turn_into_copy(piece: Tensor, storage: Storage) -> None:
    """`piece.mul_(2)` and `piece[mask] = 0` bind no name, so the variable's own object must become the copy."""
    original = piece.clone()
    swap_contents(piece, original)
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
