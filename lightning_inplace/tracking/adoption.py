"""Brings under our hooks the saves that were not recorded when they were made, so that they can get a backup.

After the tracked steps, and in compiled code, PyTorch keeps its own saves. Nothing then says which of them a write will
hit, so its old values go into the undo log. Just before backward, each stale save in the graph gets them back.
"""

from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.graph import SaveSlot, intact_slots_on, node_number, stale_slots_of
from lightning_inplace._torch.holders import is_shared
from lightning_inplace._torch.tensors import (
    base_of,
    has_history,
    is_dense,
    is_freed,
    node_of,
    storage_bytes,
    viewed_bytes,
)
from lightning_inplace.origins import is_plumbing
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import CallSite, Place
from lightning_inplace.tracking.post_mortem import save_of, writes_since
from lightning_inplace.tracking.reach import BackwardPass, executed_nodes
from lightning_inplace.tracking.records import Backup, Cost, Level, Owner, Save, Storage
from lightning_inplace.tracking.saving import SaveHooks
from lightning_inplace.tracking.state import TrackingState

# A write that hits no save may still be on a line that is at fault later in the step, so its old values are kept too.
_MOST_BYTES_OF_A_HARMLESS_WRITE = 16 << 20
_MOST_NODES_SEARCHED = 1000  # in a batch. A long chain of nodes that Python has touched crashes on release.


class Adopter:
    """Keeps the undo log, and makes backups from it."""

    def __init__(self, records: TrackingState, hooks: SaveHooks) -> None:
        self._records = records
        self._ledger = records.ledger
        self._log = records.undo_log
        self._hooks = hooks
        self._batch = 0
        self._nodes_searched = 0

    def before_write(self, operation: Operation, target: Tensor, storage: Storage) -> None:
        place = operation.place
        if storage.owner is Owner.PARAMETER or place.in_sharding or place.in_optimizer:
            return
        if target.is_inference() or target.is_meta or target.is_conj() or target.is_neg() or is_freed(target):
            return
        is_activation = has_history(base_of(target))
        is_at_fault = bool(storage.saves) or place.line_key in self._ledger.culprits
        may_be_saved = (
            self._records.has_unrecorded_saves
            and is_dense(target)
            and (is_activation or is_at_fault or (self._ledger.has_new_nodes() and not operation.in_backward))
            and is_shared(target)
            and not self._adopt_nearby(operation, target, storage)
        )
        # What is no activation may be the user's data, which a repaired write must not change for good.
        may_be_data = not (is_activation or operation.in_backward or storage.owner is Owner.BUFFER)
        may_be_data = may_be_data and (is_at_fault or could_be_a_harmless_write_to_data(target))
        if (may_be_saved or may_be_data) and (is_at_fault or is_activation or not self._log.is_full):
            self._log.keep(operation, target, storage, may_be_saved)

    def adopt_stale_saves(self, backward: BackwardPass) -> None:
        for node in executed_nodes(backward):
            for slot in list(stale_slots_of(node)):
                storage = self._ledger.storage_of(slot.tensor)
                values = self._log.rebuild(slot.tensor, storage, slot.saved_version, node_number(node))
                if values is not None and (save := self._adopt_after_the_write(node, slot, storage, backward)):
                    save.first_write = next(iter(writes_since(slot, storage, {}, save.serial)), None)
                    save.backup = Backup(values, Cost(storage_bytes(values)))
                    save.shape = values.shape

    def _adopt_nearby(self, operation: Operation, target: Tensor, storage: Storage) -> bool:
        """Most savers have made the target, or the value that is written to it. Returns whether no other is left."""
        if self._batch != self._ledger.batch_start:
            self._batch = self._ledger.batch_start
            self._nodes_searched = 0
        base = base_of(target)
        oldest = node_number(node) if (node := node_of(base)) is not None else self._ledger.node_after_backward
        nodes = [node_of(each) for each in (base, *operation.tensors) if each is base or each is not target]
        if not has_history(base) and torch.is_grad_enabled() and any(each.requires_grad for each in operation.tensors):
            # The write will give it a history, and then no save of it can be adopted any more. So this looks further.
            nodes += map(node_of, _tensors_in_callers())
        seen = {None}
        aliases = 0
        for node in nodes:  # it grows
            if node in seen or node_number(node) < oldest or self._nodes_searched >= _MOST_NODES_SEARCHED:
                continue
            seen.add(node)
            self._nodes_searched += 1
            for slot in list(intact_slots_on(node, target)):
                self._adopt(node, slot, storage)
                aliases += slot.tensor is not target and slot.tensor is not base
            if storage.saves and not is_shared(target, aliases):
                return True
            nodes += (child for child, _ in node.next_functions) if node_number(node) > oldest else ()
        return False

    def _adopt_after_the_write(
        self, node: Any, slot: SaveSlot, storage: Storage, backward: BackwardPass
    ) -> Save | None:
        """Hooks note an input's place in the graph as it is now, which is wrong for any gradient of this gradient."""
        has_other_history = has_history(slot.tensor) and not slot.is_result
        if has_other_history and backward.keeps_graph:
            self._records.need(Level.RECORDED)
        try:
            save = self._adopt(node, slot, storage)
        except RuntimeError:  # the write has given a history to what was saved as a leaf
            return None
        save.has_other_history = has_other_history
        return save

    def _adopt(self, node: Any, slot: SaveSlot, storage: Storage) -> Save:
        number = node_number(node)
        place = self._records.journal.place_of(number)
        if place is None:
            earlier = (write.serial for write in (storage.writes or {}).values() if write.version <= slot.saved_version)
            serial = max([self._ledger.serial_of(number), *earlier])
            place = Place(CallSite.unknown(node.name()), serial, number, number + 1)
        save = save_of(slot, place, storage)
        self._hooks.hook(slot.raw, save)
        self._ledger.note_save(save)
        return save


def _tensors_in_callers() -> list[Tensor]:
    frames = (frame for frame, _ in walk_stack(None) if not is_plumbing(frame.f_code.co_filename))
    return [value for frame in frames for value in list(frame.f_locals.values()) if type(value) is Tensor]


def could_be_a_harmless_write_to_data(target: Tensor) -> bool:
    return torch.is_grad_enabled() and target.dim() > 0 and viewed_bytes(target) <= _MOST_BYTES_OF_A_HARMLESS_WRITE
