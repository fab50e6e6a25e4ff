"""Patches as plain data, so that they can go to other ranks and into checkpoints."""

import os
from dataclasses import dataclass, field

from lightning_inplace.diagnosis.kinds import is_write_to_a_piece
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.report import Action, Site
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Fault


@dataclass(frozen=True)
class Spot:
    """A site, named so that it is the same when the project has moved to another folder. An unknown line is 0."""

    module: str
    op: str
    filename: str
    line: int

    @classmethod
    def of(cls, place: Place) -> "Spot":
        if not place.call_site.is_known:
            return cls("", place.op, "", 0)
        return cls(place.call.scope, place.op, os.path.basename(place.innermost[0].co_filename), place.line)


@dataclass(frozen=True)
class Rule:
    """The record that one write is being repaired. Its fields are the stored format, so none may be renamed."""

    action: str
    write: Spot
    save: Spot | None = None
    save_is_compiled: bool = field(default=False, compare=False)
    site: Site = field(default_factory=lambda: Site("", 0), compare=False)
    save_source: str = field(default="", compare=False)  # the text of the saving line


def rule_for(fault: Fault, sites: Sites) -> Rule:
    """Only the first write matters: once the saved tensor is out of its way, it is out of the later ones' too."""
    save = fault.save
    place = fault.writes[0].place if fault.writes else fault.nearest
    spot = Spot.of(place)
    site = sites.of(place)
    if save is None:
        is_slice = is_write_to_a_piece(fault) and not fault.writes[0].to_leaf
        return Rule((Action.COPY_VIEW if is_slice else Action.SWITCH_ARGUMENT).value, spot, site=site)
    source = sites.of(save.place).frames[0].source if save.place.call_site.is_known else ""
    return Rule(Action.COPY_SAVED.value, spot, Spot.of(save.place), save.place.compiled, site, source)
