"""Orders the candidates that `solve` tries for one line's writes, likeliest first. They need no proof.

1. The write goes out of place, or its flag is switched, or it is made to a clone.
2. The saving code gets a clone, which keeps every value as written.
3. A loop in the user's code mends the modules from outside.
"""

import ast
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from lightning_inplace.fixes.clones import clones_for
from lightning_inplace.fixes.data import MAY_BE_DATA
from lightning_inplace.fixes.edits import Candidate, Edit, OverlapError, edited
from lightning_inplace.fixes.module_loops import COPY, SWITCH, loop_over
from lightning_inplace.fixes.overwrites import OUT_OF_PLACE, SET_FLAG, Hazard, joined
from lightning_inplace.fixes.pieces import likely_slices, split_behind
from lightning_inplace.fixes.redirects import Redirects
from lightning_inplace.fixes.refusals import ways_through, without_leaf
from lightning_inplace.report import Frame
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.text import location
from lightning_inplace.tracking.records import Fault, Owner, Write

_MOST_OF_A_KIND = 3
_NO_REFERENCE = "no run of the code as written shows what its gradient is"


@dataclass
class Case:
    """All that is known of the faults whose first write is on one line.

    Attributes:
        copies: The edits that keep the user's data from the write. None if it may be data, and none is sure.
        proved: The candidate that needs no trial.
    """

    faults: list[Fault] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    copies: list[Edit] | None = field(default_factory=list)
    proved: Candidate | None = None


def ranked(program: Program, case: Case, sightings: list[Sighting]) -> tuple[Candidate, ...]:
    redirects = Redirects(program, sightings, case.copies or [])
    firsts = list({fault.writes[0].place.key: fault.writes[0] for fault in case.faults}.values())
    away = _redirected_writes(program, case, firsts, redirects)
    other = next((each for each in away if each.is_other_reading), None)
    keeping = _value_keeping_edits(
        program, case, redirects.sightings_of(firsts[0]), bool(away), has_readers=other is not None or not away
    )
    proved = [case.proved] if case.proved else []
    switched = _attempt(lambda: _switched_in_a_loop(program, firsts, redirects))
    # A doubtful one comes first only to learn whether the other reading trains otherwise. One of those is enough.
    first = [each for each in away or switched if not each.doubt] or (away or switched)[:1]
    if proved and proved[0].summary in (OUT_OF_PLACE, SET_FLAG):
        order = [*proved, *first, *keeping]
    elif any(hazard.storage.owner is Owner.BUFFER for hazard in case.hazards):  # its update is meant to last
        order = [*proved, *keeping, *(each for each in first if not each.doubt)]
    else:
        unneeded = _attempt(lambda: without_leaf(program, case.faults[0], redirects.sightings_of(firsts[0])))
        order = [*unneeded, *first, *keeping[:1], *proved, *keeping[1:]]
    order += switched if away and other is None else []
    order += _attempt(lambda: _copied_in_a_loop(program, case, sightings))
    place = firsts[0].place
    where = location(Frame(place.innermost[0].co_filename, place.line))
    kept = next((each for each in order if each in (*proved, *keeping)), None)
    found: dict[frozenset[Edit], Candidate] = {}
    for each in filter(partial(_fits, program), order):
        is_proved = any(set(each.edits) == set(one.edits) for one in proved)
        own = proved[0] if is_proved else each
        if other is not None and each is kept and not own.meaning:
            own = replace(own, meaning=f"It keeps the values as written: {other.doubt}.")
        data = ", and clone the data before it" if set(own.edits) & set(case.copies or ()) else ""
        found.setdefault(frozenset(own.edits), replace(own, summary=f"{own.summary}, for the write at {where}{data}"))
    return tuple(found.values())


def _redirected_writes(program: Program, case: Case, firsts: list[Write], redirects: Redirects) -> list[Candidate]:
    """The later writes follow the first to its new tensor, unless they go by another name, as other pieces do."""
    later = [write for fault in case.faults for write in fault.writes[1:]]
    is_piece = False
    with suppress(Unprovable):
        later += split_behind(program, firsts[0])[2] if not case.hazards else []
        is_piece = not case.hazards
    writes = {write.place.key: write for write in (*firsts, *later)}
    options = {key: redirects.of(write, case.hazards)[:_MOST_OF_A_KIND] for key, write in writes.items()}
    alone = _joined_by_rank(options[write.place.key] for write in firsts)
    together = _joined_by_rank(filter(None, options.values()))[:1] if alone and len(writes) > len(firsts) else []
    if branch := _skippable_branch(program, firsts[0], later):
        return [each for each in alone if all(edit.span[0] <= branch.lineno for edit in each.edits)] or together
    # `w.mul_(2).tanh_()` needs only its first call changed.
    is_one_line = len({write.place.line for write in writes.values()}) == 1
    return [*together, *alone] if is_piece and not is_one_line else [*alone[:1], *together, *alone[1:]]


def _skippable_branch(program: Program, first: Write, later: list[Write]) -> ast.If | None:
    """The outermost branch around the first write that a later one runs without. An edit inside it is not enough."""
    node = program.node_of(first.place)
    branches = [each for each in program.ancestors(node) if isinstance(each, ast.If)] if node else []
    skippable = (each for each in branches[::-1] if not all(program.happens_within(one.place, each) for one in later))
    return next(skippable, None)


def _value_keeping_edits(
    program: Program, case: Case, sightings: list[Sighting], has_other_use: bool, has_readers: bool
) -> list[Candidate]:
    """Those in which the write still reaches all that it does as written."""
    fault = case.faults[0]
    if not case.hazards:
        slices = _attempt(lambda: likely_slices(program, fault))
        return slices + _attempt(lambda: ways_through(program, fault, sightings, has_other_use))
    options = [clones_for(program, hazard, has_readers)[:_MOST_OF_A_KIND] for hazard in case.hazards]
    return [_with_data(each, case) for each in _joined_by_rank(options)]


def _switched_in_a_loop(program: Program, writes: list[Write], redirects: Redirects) -> list[Candidate]:
    if not all(write.by_module_flag for write in writes):
        return []
    modules = [write.place.module for write in writes]
    edits = loop_over(program, modules, SWITCH, redirects.sightings_of(writes[0]))
    classes = set(map(program.names.class_of, modules))
    alike = {name for name, module in program.names.modules().items() if type(module) in classes}
    return [redirects.of_flags(f"{SET_FLAG} in a loop", edits, alike, writes[0])]


def _copied_in_a_loop(program: Program, case: Case, sightings: list[Sighting]) -> list[Candidate]:
    modules = [hazard.covering_module for hazard in case.hazards]
    if not modules or None in modules:
        return []
    edits = loop_over(program, [name for name in modules if name is not None], COPY, sightings)
    return [_with_data(Candidate("have the modules save copies", tuple(edits)), case)]


def _with_data(candidate: Candidate, case: Case) -> Candidate:
    doubt = _NO_REFERENCE if any(fault.obstacle for fault in case.faults) else ""
    if case.copies is None:
        doubt = MAY_BE_DATA
    return replace(candidate, edits=(*(case.copies or ()), *candidate.edits), doubt=candidate.doubt or doubt)


def _joined_by_rank(options: Iterable[list[Candidate]]) -> list[Candidate]:
    """The first of every list together, then the second of each, and so on. Empty if any list is."""
    lists = list(options)
    count = max(map(len, lists), default=0) if all(lists) else 0
    return [joined([each[min(rank, len(each) - 1)] for each in lists]) for rank in range(count)]


def _attempt(propose: Callable[[], list[Candidate]]) -> list[Candidate]:
    with suppress(Unprovable):
        return propose()
    return []


def _fits(program: Program, candidate: Candidate) -> bool:
    try:
        for path in {edit.file for edit in candidate.edits}:
            edited(program.file(path).content, [edit for edit in candidate.edits if edit.file == path])
    except OverlapError:
        return False
    return bool(candidate.edits)
