"""Turns clashes into the report's conflicts: one for each pair of write site and save site."""

from dataclasses import replace

from lightning_inplace.diagnosis.advice import advice_for
from lightning_inplace.diagnosis.kinds import is_patchable, kind_of
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.report import Conflict, SavedTensor
from lightning_inplace.tracking.records import Clash, Owner, Save, Write


def conflicts_of(clashes: list[Clash], sites: Sites, step: int, when: str) -> list[Conflict]:
    conflicts: dict[object, Conflict] = {}
    counted: set[object] = set()
    for clash in clashes:
        save, patchable = clash.save, is_patchable(clash, step)
        writes: list[Write | None] = [*clash.writes] or [None]
        # `x[i] += y` writes twice, and an optimizer many times, on what is one line to the user.
        by_line = {}
        for write in reversed(writes):
            site = sites.of(write.place if write else clash.nearest)
            by_line[site.file, site.line, site.module] = write, site
        for line, (write, site) in reversed(by_line.items()):
            saver = sites.of(save.place) if save else None
            key = line, saver and (saver.file, saver.line, saver.module, saver.op)
            if key not in conflicts:
                kind = kind_of(clash, write, step)
                advice = advice_for(kind, clash, write)
                conflicts[key] = Conflict(
                    kind.value, site, saver, clash.silent, True, advice, 0, True, write is not None
                )
                conflicts[key].tensor, conflicts[key].when = _tensor(clash, save) if save else None, when
            conflict = conflicts[key]
            conflict.count += 1
            conflict.possible &= clash.possible
            conflict.patchable &= patchable
            if save and (tensor := (key, save.memory, save.version, clash.nbytes)) not in counted:
                counted.add(tensor)
                conflict.overwritten_bytes += clash.nbytes
    return list(conflicts.values())


def merge(known: list[Conflict], found: list[Conflict]) -> list[Conflict]:
    """Adds to `known`, and returns what is new. A conflict seen again, in a retry or on another rank, stays one."""
    by_identity, new = {conflict.identity: conflict for conflict in known}, []
    for conflict in found:
        if earlier := by_identity.get(conflict.identity):
            earlier.ranks = sorted({*earlier.ranks, *conflict.ranks})
            earlier.count = max(earlier.count, conflict.count)
            earlier.possible &= conflict.possible
        else:
            new.append(by_identity.setdefault(conflict.identity, replace(conflict)))
    known += new
    return new


def distinct(conflicts: list[Conflict]) -> list[Conflict]:
    return merge([], conflicts)


def _tensor(clash: Clash, save: Save) -> SavedTensor:
    dtype = str(save.dtype).removeprefix("torch.")
    return SavedTensor(dtype, list(save.shape), _role(save), save.version, clash.current_version, clash.needed_by)


def _role(save: Save) -> str:
    memory = save.memory
    if memory.owner in (Owner.PARAMETER, Owner.BUFFER):
        return f"the {memory.owner.value} {memory.label}" if memory.label else f"a {memory.owner.value}"
    made_here = memory.born >= save.place.serial
    if save.is_result or (made_here and memory.is_output):
        return "its output"
    return "an intermediate result" if made_here else "its input"
