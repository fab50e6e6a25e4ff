"""Patches as plain data, so that they can go to other ranks and into checkpoints."""

import os
from dataclasses import dataclass, field

from lightning_inplace.diagnosis.kinds import is_flagged
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.report import Action, Site
from lightning_inplace.tracking.operations import COMPILED_CALL
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Fault, Save

EVERY_SLOT = -1
CHECKPOINT_OPS = ("checkpoint", "CheckpointFunction.apply")


@dataclass(frozen=True)
class Spot:
    """A site, named so that it still matches when the project has moved to another folder.

    `module` owns the code, and must be intercepted to see it.
    """

    module: str
    op: str
    filename: str
    line: int

    @classmethod
    def of(cls, place: Place) -> "Spot":
        return cls(place.call.scope, place.op, os.path.basename(place.innermost[0].co_filename), place.line)

    def matches(self, place: Place) -> bool:
        """True also where the same code is reached in another way, as when checkpointing runs it again."""
        if self.op != place.op:
            return False
        if place.in_stock_module:
            return self.module == place.call.scope or not place.call.module.was_tracked
        return self.line == place.line and self.filename == os.path.basename(place.innermost[0].co_filename)


@dataclass(frozen=True)
class Rule:
    """One thing to do in every step. Its fields are the stored format, so none may be renamed.

    `copy_saved` backs up what `save` saved just before `write` overwrites it. Where that moment cannot be caught,
    `slot` says which of the saving operation's saves to back up at once.
    """

    action: str
    write: Spot
    save: Spot | None = None
    slot: int | None = field(default=None, compare=False)
    save_is_compiled: bool = field(default=False, compare=False)
    write_was_refused: bool = field(default=False, compare=False)
    site: Site = field(default_factory=lambda: Site("", 0), compare=False)
    save_source: str = field(default="", compare=False)  # the text of the saving line

    def covers(self, save: Save) -> bool:
        if save.place.op == COMPILED_CALL.name:
            return self.save_is_compiled
        # A checkpoint saves its inputs in place of what the patched line would have saved.
        return self.save is not None and (save.place.op in CHECKPOINT_OPS or self.save.matches(save.place))


def rule_for(fault: Fault, sites: Sites, copy_at_once: bool = False) -> Rule:
    """Only the first write matters: once the saved tensor is out of its way, it is out of the later ones' too."""
    save, write = fault.save, next(iter(fault.writes), None)
    place = write.place if write else fault.nearest
    spot, site = Spot.of(place), sites.of(place)
    if save is None:
        action = Action.SWITCH_ARGUMENT if write and is_flagged(write) else Action.COPY_VIEW
        return Rule(action.value, spot, write_was_refused=True, site=site)
    write_is_hidden = write is None or place is save.place or place.compiled
    return Rule(
        Action.COPY_SAVED.value,
        spot,
        Spot.of(save.place),
        slot=save.slot if copy_at_once or write_is_hidden else None,
        save_is_compiled=save.place.compiled,
        site=site,
        save_source=sites.of(save.place).frames[0].source,
    )
