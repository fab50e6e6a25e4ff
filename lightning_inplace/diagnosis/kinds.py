"""Decides what kind of fault a clash is, and whether a patch may settle it."""

import dis

from lightning_inplace.errors import refusal_kind
from lightning_inplace.report import Kind
from lightning_inplace.tracking.records import Clash, Owner, Write

# A copy of stale weights, or of an earlier step's tensors, would hide the error and leave the algorithm wrong.
_FOR_THE_AUTHOR = {Kind.PARAMETER, Kind.OPTIMIZER_STEP, Kind.KEPT_GRAPH, Kind.UNCOUNTED_WRITE, Kind.LOST_WRITE}


def kind_of(clash: Clash, write: Write | None, step: int) -> Kind:
    save = clash.save
    if save is None:
        return refusal_kind(clash.refusal) or (Kind.LOST_WRITE if clash.silent else Kind.UNSEEN)
    owner = save.memory.owner
    if save.step < step:
        return Kind.KEPT_GRAPH
    if write is None:
        return Kind.UNCOUNTED_WRITE if clash.silent else Kind.UNSEEN
    if owner is Owner.PARAMETER or (write.to_leaf and owner is not Owner.BATCH):
        return Kind.OPTIMIZER_STEP if write.place.in_optimizer else Kind.PARAMETER
    if not write.counted:
        return Kind.UNCOUNTED_WRITE
    if write.shape_only:
        return Kind.SHAPE_ONLY
    if owner is not Owner.STEP:
        return Kind.BATCH if owner is Owner.BATCH else Kind.BUFFER
    return Kind.SIBLING_VIEW if clash.beside else spelling_of(write)


def spelling_of(write: Write) -> Kind:
    op = write.place.op
    if write.by_argument or write.by_module_flag:
        return Kind.INPLACE_FLAG
    if write.by_out:
        return Kind.OUT_ARGUMENT
    if op == "__setitem__":
        return Kind.SLICE_ASSIGNMENT
    code, offset = write.place.innermost
    if dis.opname[code.co_code[offset]] == "BINARY_OP":
        return Kind.AUGMENTED_ASSIGNMENT
    return Kind.UNDERSCORE_METHOD if op.endswith("_") else Kind.OPAQUE_CALL


def is_patchable(clash: Clash, step: int) -> bool:
    if clash.save is None:
        return bool(clash.refusal) and any(write.by_argument or write.by_module_flag for write in clash.writes)
    kinds = {kind_of(clash, write, step) for write in clash.writes or [None]}  # type: ignore[list-item, unused-ignore]
    return not (clash.save.is_read_again or clash.save.memory.owner is Owner.PARAMETER or kinds & _FOR_THE_AUTHOR)
