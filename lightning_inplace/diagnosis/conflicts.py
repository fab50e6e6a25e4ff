"""Turns faults into the report's conflicts: one for each pair of write site and save site."""

from collections.abc import Mapping
from dataclasses import replace

from lightning_inplace.diagnosis.advice import advice_for
from lightning_inplace.diagnosis.carriers import Cause
from lightning_inplace.diagnosis.kinds import STALE_KINDS, is_patchable, kind_of
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.report import Conflict, Cure, Kind, SavedTensor, Site, StoryLine
from lightning_inplace.tracking.records import Fault, Owner, Save, Write


def conflicts_of(
    faults: list[Fault], sites: Sites, when: str, rank: int | None, edits: Mapping[Fault, str], cause: Cause | None
) -> list[Conflict]:
    """`edits` has the sentence for each fault that can be patched. `cause` explains the stale ones."""
    conflicts: dict[object, Conflict] = {}
    counted: set[object] = set()
    for fault in faults:
        save = fault.save
        patchable = is_patchable(fault)
        writes: list[Write | None] = [*fault.writes] or [None]
        # `x[i] += y` writes twice, and an optimizer many times, on what is one line to the user.
        by_line = {}
        for write in reversed(writes):
            site = sites.of(write.place if write else fault.nearest)
            by_line[site.file, site.line, site.module] = write, site
        for line, (write, site) in reversed(by_line.items()):
            saving = save.place if save else fault.nearest if fault.is_freed and write else None
            saver = sites.of(saving) if saving and saving.call_site.is_known else None
            key = line, saver and (saver.file, saver.line, saver.module, saver.op)
            if key not in conflicts:
                kind = kind_of(fault, write)
                conflicts[key] = Conflict(
                    kind=kind.value,
                    write=site,
                    save=saver,
                    silent=fault.silent,
                    advice=advice_for(kind, fault, write, edits.get(fault, ""), sites),
                    write_seen=write is not None,
                    tensor=_tensor(fault, save) if save else None,
                    when=when,
                    ranks=[] if rank is None else [rank],
                    # These four sum up all of its faults, below.
                    count=0,
                    possible=True,
                    patchable=True,
                    follows=True,
                )
                if cause is not None and kind in STALE_KINDS and not fault.silent:
                    _add_cause(conflicts[key], cause, fault)
                elif fault.origin is not None and (fault.origin.op == "requires_grad_") == (kind is Kind.LEAF):
                    conflicts[key].story = _origin_story(kind, sites.of(fault.origin))
            conflict = conflicts[key]
            conflict.count += 1
            conflict.possible &= fault.possible
            conflict.patchable &= patchable
            conflict.follows &= bool(fault.writes) and write is not fault.writes[0]
            if save and (tensor := (key, save.storage, save.version, fault.nbytes)) not in counted:
                counted.add(tensor)
                conflict.overwritten_bytes += fault.nbytes
    return list(conflicts.values())


def _add_cause(conflict: Conflict, cause: Cause, fault: Fault) -> None:
    conflict.carrier = cause.carrier
    conflict.story = cause.story
    conflict.cure = cause.cure and cause.cure.value
    shown = {line.frame.line for line in cause.story}
    # Weights that were written by hand have advice of their own, unless the loss should not reach them at all.
    if conflict.kind != Kind.PARAMETER or cause.cure is Cure.DETACH:
        conflict.advice = cause.advice
    elif conflict.save is not None and (saver := conflict.save.frames[0]).line not in shown:
        saved = StoryLine("saved", saver, "keeps the weights for backward")
        conflict.story = [*cause.story[:1], saved, *cause.story[1:]]
    if conflict.kind == Kind.PARAMETER and fault.values_are_intact and cause.cure is not Cure.DETACH:
        conflict.cure = None


def _origin_story(kind: Kind, origin: Site) -> list[StoryLine]:
    remark = {Kind.LEAF: "makes it a leaf", Kind.PROTECTED_VIEW: "makes it, as one of several views"}.get(kind)
    return [StoryLine("made", origin.frames[0], remark)] if remark else []


def merge(known: list[Conflict], found: list[Conflict]) -> list[Conflict]:
    """Adds to `known`, and returns what is new. A conflict seen again, later or on another rank, stays one."""
    by_identity = {conflict.identity: conflict for conflict in known}
    new = []
    for conflict in found:
        if earlier := by_identity.get(conflict.identity):
            earlier.ranks = sorted({*earlier.ranks, *conflict.ranks})
            earlier.count = max(earlier.count, conflict.count)
            earlier.possible &= conflict.possible
            earlier.repaired = conflict.repaired
            earlier.ignored &= conflict.ignored
        else:
            new.append(by_identity.setdefault(conflict.identity, replace(conflict)))
    known += new
    return new


def distinct(conflicts: list[Conflict]) -> list[Conflict]:
    return merge([], conflicts)


def open_silent(conflicts: list[Conflict]) -> list[Conflict]:
    return [conflict for conflict in conflicts if conflict.silent and conflict.is_open]


def _tensor(fault: Fault, save: Save) -> SavedTensor:
    dtype = str(save.dtype).removeprefix("torch.")
    return SavedTensor(dtype, list(save.shape), _role(save), save.version, fault.current_version, fault.needed_by)


def _role(save: Save) -> str:
    storage = save.storage
    if storage.owner in (Owner.PARAMETER, Owner.BUFFER):
        return f"the {storage.owner.value} {save.label}" if save.label else f"a {storage.owner.value}"
    made_here = storage.born >= save.place.serial
    if save.is_result or (made_here and storage.is_output):
        return "its output"
    return "an intermediate result" if made_here else "its input"
