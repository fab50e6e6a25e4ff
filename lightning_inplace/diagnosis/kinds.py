"""Decides what kind of fault a fault is, and whether a patch may settle it."""

import dis

from lightning_inplace.errors import refusal_kind
from lightning_inplace.report import Kind
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Fault, Owner, Write

# A copy of stale weights, or of an earlier step's tensors, would hide the error and leave the algorithm wrong.
_FOR_THE_AUTHOR = {Kind.PARAMETER, Kind.OPTIMIZER_STEP, Kind.KEPT_GRAPH, Kind.UNCOUNTED_WRITE, Kind.LOST_WRITE}
# For these, the lines to show are those that carry the stale part into the loss.
STALE_KINDS = {Kind.PARAMETER, Kind.OPTIMIZER_STEP, Kind.KEPT_GRAPH, Kind.FREED_GRAPH}
_INITIALISERS = ("__init__", "reset_parameters", "init_weights", "_init_weights", "initialize_weights")


def kind_of(fault: Fault, write: Write | None) -> Kind:
    save = fault.save
    if fault.is_freed:
        return Kind.FREED_GRAPH
    if save is None:
        return refusal_kind(fault.refusal) or (Kind.LOST_WRITE if fault.silent else Kind.UNSEEN)
    owner = save.storage.owner
    if fault.from_earlier_batch and fault.from_earlier_update:
        return Kind.KEPT_GRAPH
    if write is None:
        return Kind.UNCOUNTED_WRITE if fault.silent else Kind.UNSEEN
    if owner is Owner.PARAMETER or (write.to_leaf and owner is not Owner.BATCH):
        return Kind.OPTIMIZER_STEP if write.place.in_optimizer else Kind.PARAMETER
    if not write.counted:
        return Kind.UNCOUNTED_WRITE
    if write.shape_only:
        return Kind.SHAPE_ONLY
    if owner is not Owner.STEP:
        return Kind.BATCH if owner is Owner.BATCH else Kind.BUFFER
    return Kind.SIBLING_VIEW if fault.beside else spelling_of(write)


def spelling_of(write: Write) -> Kind:
    op = write.place.op
    if is_flagged(write):
        return Kind.INPLACE_FLAG
    if write.by_out:
        return Kind.OUT_ARGUMENT
    if op == "__setitem__":
        return Kind.SLICE_ASSIGNMENT
    code, offset = write.place.innermost
    if dis.opname[code.co_code[offset]].startswith(("BINARY_OP", "INPLACE_")):  # the second is Python 3.10's
        return Kind.AUGMENTED_ASSIGNMENT
    return Kind.UNDERSCORE_METHOD if op.endswith("_") else Kind.OPAQUE_CALL


def is_flagged(write: Write) -> bool:
    return write.by_argument or write.by_module_flag


def is_in_initialiser(place: Place) -> bool:
    return place.innermost[0].co_name in _INITIALISERS


def is_write_to_a_piece(fault: Fault) -> bool:
    """True for a refused write to one of the views from `chunk`, `split` or `unbind`, or to a view of one."""
    return (
        "returns multiple views" in fault.refusal
        and "is being modified inplace" in fault.refusal
        and not fault.to_parameter
    )


def is_patchable(fault: Fault) -> bool:
    if fault.obstacle:
        return False
    if fault.save is None:
        is_to_a_slice = is_write_to_a_piece(fault) and not any(write.to_leaf for write in fault.writes)
        return is_to_a_slice or bool(fault.refusal and any(map(is_flagged, fault.writes)))
    if fault.from_earlier_update or fault.save.is_read_again or fault.save.storage.owner is Owner.PARAMETER:
        return False
    kinds = {kind_of(fault, write) for write in fault.writes} or {kind_of(fault, None)}
    return not kinds & _FOR_THE_AUTHOR


def would_be_patchable(fault: Fault) -> bool:
    """Whether it might have been mended in a tracked step."""
    return is_patchable(fault) or (fault.save is not None and fault.save.has_other_history)


def why_not_repaired(fault: Fault) -> str:
    """Why `fix=True` lets this fault stand. Empty if it would have been mended, had the step not failed on another."""
    if fault.obstacle:
        return fault.obstacle
    if fault.is_freed:
        return "only you can say which weights this loss is meant to train"
    if fault.save is None and not fault.refusal:
        return "the saved tensor was not seen, so no copy of it was kept"
    if fault.save is None and is_patchable(fault):
        return ""
    if fault.save is None:
        return "PyTorch refuses this write, and only you can say who is meant to see it"
    if not is_patchable(fault):
        return "a copy would make the error vanish, and train on values that are out of date"
    return "" if fault.had_backup or fault.possible else "the write was not seen in time to keep a copy"
