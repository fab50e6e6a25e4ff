"""Patches as plain data, so that they can go to other ranks and into checkpoints."""

import os
from dataclasses import dataclass, field

from lightning_inplace.diagnosis.kinds import is_patchable
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.diagnosis.source import is_read_on_a_branch
from lightning_inplace.report import Action, Site
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Clash, Owner, Write

EVERY_SLOT = -1


@dataclass(frozen=True)
class Spot:
    """A site, named so that it still matches when the project has moved to another folder."""

    module: str
    op: str
    filename: str
    line: int

    @classmethod
    def of(cls, place: Place) -> "Spot":
        return cls(place.module, place.op, os.path.basename(place.innermost[0].co_filename), place.line)


@dataclass(frozen=True)
class Rule:
    """One thing to do in every step.

    `copy_saved` copies what `save` saved just before `write` overwrites it. Where that moment cannot be caught,
    `slot` says which of the operation's saves to copy at once.
    """

    action: str
    write: Spot
    save: Spot | None = None
    slot: int | None = None
    save_is_compiled: bool = False
    write_was_refused: bool = False
    site: Site = field(default_factory=lambda: Site("", 0), compare=False)
    saved_in_place: int = field(default=0, compare=False)  # bytes that the in-place form allocated and saved

    @property
    def is_switch(self) -> bool:
        return self.action in (Action.SWITCH_FLAG, Action.SWITCH_ARGUMENT)


@dataclass(frozen=True)
class Remedy:
    """The ways to settle one clash: the switch if it passes its trial, else the copies. With neither, there is none."""

    switch: Rule | None = None
    copies: tuple[Rule, ...] = ()
    silent: bool = False


def remedies_for(clashes: list[Clash], all_writes: list[Write], sites: Sites, step: int) -> list[Remedy]:
    culprits = {write.place.key for clash in clashes for write in clash.writes}
    # One flag rules every call of its module, and harmless calls are to stay in place.
    shared = {write.place.module for write in all_writes if write.place.key not in culprits}
    # A possible clash is patched only if its operation and write are sure to clash elsewhere. Else a retry will tell.
    certain = {_likeness(clash) for clash in clashes if not clash.possible}
    remedies = (
        _remedy(clash, shared, sites) if is_patchable(clash, step) else Remedy(silent=clash.silent)
        for clash in clashes
        if _likeness(clash) in certain
    )
    return list(dict.fromkeys(remedies))


def _likeness(clash: Clash) -> tuple[object, ...]:
    place = clash.writes[0].place if clash.writes else clash.nearest
    return clash.save and clash.save.place.op, place.innermost[0].co_filename, place.line, place.op


def _remedy(clash: Clash, shared: set[str], sites: Sites) -> Remedy:
    """Only the first write matters: once the saved tensor is out of its way, it is out of the later ones' too."""
    save, write = clash.save, next(iter(clash.writes), None)
    place = write.place if write else clash.nearest
    spot, site = Spot.of(place), sites.of(place)
    if save is None:
        action = Action.SWITCH_FLAG if write and write.by_module_flag else Action.SWITCH_ARGUMENT
        return Remedy(Rule(action.value, spot, write_was_refused=True, site=site))
    switch = None
    may_switch = place.module not in shared and save.memory.owner is Owner.STEP and not clash.silent
    if write and write.by_module_flag and may_switch and not is_read_on_a_branch(place.innermost):
        switch = Rule(Action.SWITCH_FLAG.value, spot, site=site, saved_in_place=write.fresh_saved_bytes)
    slot = save.slot if write is None or place is save.place or place.compiled else None
    if clash.silent:  # slots shift when a layer is frozen, and here no error would show that the patch had missed
        slot = EVERY_SLOT
    copies = [Rule(Action.COPY_SAVED.value, spot, Spot.of(save.place), slot, save.place.compiled, site=site)]
    if save.memory.owner is Owner.BATCH:
        copies.append(Rule(Action.COPY_BATCH.value, spot, site=site))
    return Remedy(switch, tuple(copies), clash.silent)
