"""Describes faults from the records. It returns what it finds, and raises nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_inplace._torch.graph import has_freed_saves
from lightning_inplace._torch.tensors import (
    base_of,
    is_parameter,
    node_of,
    shape_of,
    storage_bytes,
    version_of,
    viewed_bytes,
)
from lightning_inplace.errors import refusal_kind, version_message
from lightning_inplace.report import Kind
from lightning_inplace.tracking.checksums import checksum, has_changed
from lightning_inplace.tracking.ledger import Ledger, describe_write
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.reach import BackwardPass, FailedPass, Reader, executed_nodes, leaves_behind, readers
from lightning_inplace.tracking.records import Fault, Owner, Save, Storage, Write


def take_checksums(storage: Storage, check_silent: bool) -> None:
    """Notes the values of the saves on a storage that is about to be at risk. Each save is read once at most.

    Without `check_silent`, only saves of a part of the storage are noted, to tell a write beside them from one to them.
    """
    for save in storage.live_saves():
        if save.is_checksummed:
            break
        save.is_checksummed = True
        if not save.is_unused and (check_silent or is_part_of_storage(save)):
            take_checksum(save)


def take_checksum(save: Save) -> None:
    if save.checksum is None and (values := save.values()) is not None:
        save.checksum = checksum(values)


def is_part_of_storage(save: Save) -> bool:
    tensor = save.held()
    return tensor is not None and viewed_bytes(tensor) < storage_bytes(tensor)


def values_have_changed(save: Save) -> bool | None:
    """None if that cannot be told."""
    values = None if save.checksum is None else save.values()
    return None if save.checksum is None or values is None else has_changed(save.checksum, values)


def overwritten_fault(ledger: Ledger, save: Save, reader: Reader, backward: BackwardPass | None) -> Fault:
    """For a save that fails the version check."""
    later = save.later_writes()
    writes = [write for write in later if write.counted]
    # An asynchronous collective may move the version only after its call has returned.
    writes = writes or [replace(write, counted=True) for write in later if write.is_declared]
    fault = _fault_of(ledger, save, reader.node, backward)
    fault.writes = writes
    fault.possible = not reader.certain
    fault.needed_by = reader.name
    is_part = is_part_of_storage(save)
    fault.values_are_intact = (is_part or save.storage.owner is Owner.PARAMETER) and values_have_changed(save) is False
    fault.beside = is_part and fault.values_are_intact
    if (tensor := save.held()) is not None:
        fault.current_version = version_of(tensor)
    else:
        fault.current_version = max((write.version for write in writes), default=save.version + 1)
    return fault


def silent_fault(ledger: Ledger, save: Save, node: Any, backward: BackwardPass | None) -> Fault:
    """For a save whose values have changed, with no check to catch it."""
    fault = _fault_of(ledger, save, node, backward)
    fault.silent = True
    return fault


def faults_in_reach(ledger: Ledger, passes: Sequence[BackwardPass]) -> list[Fault]:
    """The stale saves that a backward pass has just failed on, or would have come to."""
    stale = [save for save in ledger.saves.newest_first() if save.is_stale()][::-1]
    found = readers(passes, stale)
    failed = passes[-1].failed_save if passes else None
    if failed is not None:
        found[failed] = Reader(found[failed].node if failed in found else None, certain=True)
        stale += [] if failed in stale else [failed]
    faults = {save: overwritten_fault(ledger, save, found[save], passes[-1]) for save in stale if save in found}
    for save, fault in faults.items():
        fault.node = found[save].node
    return list(faults.values())


def faults_behind_error(ledger: Ledger, passes: Sequence[BackwardPass], operation: Operation) -> list[Fault]:
    """All that is known of a failed version check, whether ours made it or PyTorch's."""
    faults = faults_in_reach(ledger, passes)
    if passes and passes[-1].failed_save is not None:
        return faults
    # PyTorch's own check has failed, so the tensor is one that we only watched or never saw.
    watched = [fault for fault in faults if fault.save and fault.save.watched]
    if not watched:
        return [*faults, Fault(None, [], operation.place)]
    watched[-1].possible = False  # backward runs from the newest node
    return faults


def refused_fault(ledger: Ledger, operation: Operation, message: str) -> Fault:
    """For a call that PyTorch has refused because of a write."""
    if "has been modified inplace" in message:  # a view's base was written earlier, and now the view is used
        storages = [ledger.find(tensor) for tensor in operation.tensors if base_of(tensor) is not tensor]
        steps = ledger.optimizer_writes()
        known = (write for each in storages if each for write in (each.last_write, *steps.get(each, ())) if write)
        writes = sorted(known, key=lambda write: write.serial)[-1:]
    else:
        targets = (operation.targets or operation.tensors)[:1]
        writes = [describe_write(operation.place, operation.op, operation.kwargs, tensor) for tensor in targets]
    fault = Fault(None, writes, operation.place, refusal=message, obstacle=operation.obstacle)
    for target in (operation.targets or operation.tensors)[:1]:
        fault.origin = ledger.storage_of(target).origin
        fault.to_parameter = is_parameter(target)
        fault.node = node_of(target)
        if refusal_kind(message) is Kind.BACKWARD_HOOK:
            fault.origin = ledger.storage_of(target).maker
    return fault


def freed_faults(failed: FailedPass, index: NodeIndex) -> list[Fault]:
    """A fault for each node whose saves an earlier backward pass has freed."""
    faults = []
    for node in executed_nodes(failed.backward):
        place = index.place_of(node)
        # This pass has freed the saves of the nodes that it ran before it failed.
        if (place is None or place.read_by not in (None, failed.place)) and has_freed_saves(node):
            writes = [Write(place.read_by)] if place and place.read_by else []
            faults.append(Fault(None, writes, place or failed.place, is_freed=True, node=node))
    return faults


def unchecked_read_fault(operation: Operation, tensor: Tensor, storage: Storage, obstacle: str) -> Fault:
    """For an operation in backward that reads an overwritten tensor directly. It stands where a save would."""
    writes = [storage.last_write] if storage.last_write else []
    save = Save(storage, operation.place, version_of(tensor) - 1, operation.serial, slot=0)
    save.shape = shape_of(tensor)
    save.dtype = tensor.dtype
    save.is_read_again = True
    fault = Fault(save, writes, operation.place, current_version=version_of(tensor), obstacle=obstacle)
    fault.refusal = version_message(tensor.type(), save.shape, fault.current_version, save.version)
    return fault


def _fault_of(ledger: Ledger, save: Save, node: Any, backward: BackwardPass | None) -> Fault:
    values = save.values()
    if values is None and save.backup is not None:
        values = save.backup.read()
    return Fault(
        save.without_tensors(),
        save.later_writes(),
        nearest=save.storage.exposure or save.place,
        obstacle=save.obstacle,
        had_backup=save.backup is not None,
        from_earlier_batch=save.serial <= ledger.batch_start,
        from_earlier_update=_is_from_earlier_update(ledger, save, node, backward),
        current_version=save.version,
        nbytes=0 if values is None else viewed_bytes(values),
    )


def _is_from_earlier_update(ledger: Ledger, save: Save, node: Any, backward: BackwardPass | None) -> bool:
    """True if an earlier update has used the save already, or has changed the weights that its node leads back to.

    That some optimizer has stepped is not enough: a generator's activations rightly outlive its discriminator's step.
    """
    stepped = ledger.optimizers_stepped_after(save.serial)
    is_older = save.serial <= ledger.batch_start
    if not (stepped or is_older):
        return False
    if node is None or save.storage.owner is Owner.PARAMETER or 0 < save.first_read <= ledger.update_start:
        return is_older
    weights = {id(weight) for optimizer in stepped for group in optimizer.param_groups for weight in group["params"]}
    known = {} if backward is None else backward.unstepped_nodes
    key = frozenset(map(id, stepped))
    visited = known.pop(key, set())
    for leaf in leaves_behind(node, visited):
        storage = ledger.find(leaf)
        last_write = storage.last_write if storage else None
        # Sharding rewrites the weights in every pass, with no change to their values.
        was_written = last_write is not None and last_write.serial > save.serial and not last_write.place.in_sharding
        if id(leaf) in weights or was_written:
            return True
    known[key] = visited
    return False
