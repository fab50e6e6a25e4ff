"""Gathers the evidence of each repaired batch, and makes one diff for all the patches of a run."""

import ast
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lightning_inplace.fixes.by_hand import as_script, instructions_for
from lightning_inplace.fixes.data import MAY_BE_DATA, DataCopy
from lightning_inplace.fixes.edits import Candidate, Edit, OverlapError, Problem, edited
from lightning_inplace.fixes.overwrites import SET_FLAG, TO_A_COPY, Hazard, Overwrites, joined, proved
from lightning_inplace.fixes.pieces import AS_SLICES, slice_edits, split_behind
from lightning_inplace.fixes.ranking import Case, ranked
from lightning_inplace.fixes.switches import argument_edit, clone_at_call, constructor_edits
from lightning_inplace.fixes.unified_diff import Diff, diff_of
from lightning_inplace.fixes.wording import in_words
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.report import Action
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.flags import idle_callers_look_safe
from lightning_inplace.source.ownership import Ownership
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import NO_FILE, Unprovable
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import location
from lightning_inplace.tracking.records import Fault, Storage, Write
from lightning_inplace.tracking.state import TrackingState

# For each rule, the proved candidate that makes it needless, or else why there is none.
Plan = dict[Rule, Candidate | str]

_NO_EVIDENCE = "no tracked step of this run has seen the write"
_DATA_OR_STATE = (
    "the tensor outlives the step. If it is data, clone it where the step takes it, or it changes in every epoch, and "
    "give the saving line a `.clone()` too. If it is state that is meant to last, only the second."
)
NOT_TRACKED = (
    "this step was not tracked, so no edit was worked out. Write out of place or to a `.clone()`. If other code must "
    "see the write, and the tensor is not your data, give the saving line a `.clone()` instead."
)


@dataclass(frozen=True)
class _Mended:
    """What is known of the faults that one rule has mended. `copies` keep the data from its writes, if they can."""

    fault: Fault
    hazards: dict[object, Hazard] = field(default_factory=dict)
    copies: dict[Storage, list[Edit] | None] = field(default_factory=dict)

    @property
    def write(self) -> Write | None:
        return next(iter(self.fault.writes), None)


class SourceFix:
    """Works out the source edits for the rules that it is given."""

    def __init__(self, records: TrackingState) -> None:
        self._records = records
        self._names = records.names
        self._traces: list[Trace] = []
        self._mended: dict[Rule, _Mended] = {}
        self._from_other_ranks: Plan = {}
        self._unfinished_additions = 0  # Ctrl-C can cut one short, and an edit from half the evidence could be wrong

    def add_evidence(self, faults: list[tuple[Rule, Fault]], trace: Trace, batch: object) -> None:
        if not trace.runs:
            return
        self._unfinished_additions += 1
        if not any(known is trace for known in self._traces):
            self._traces.append(trace)
        program = Program(self._names, [trace])
        for rule, fault in faults:
            save = fault.save
            write = next(iter(fault.writes), None)
            mended = self._mended.setdefault(rule, _Mended(replace(fault, node=None)))
            if save is None or write is None:
                continue
            storage = save.storage
            hazard = Hazard(save.place, storage, trace.saver_of(save.place), fault.writes)
            mended.hazards.setdefault(hazard.likeness, hazard)
            # Data becomes part of the graph once an activation is written into it, so the first write tells.
            if storage not in mended.copies and not (trace.writes.get(storage) or [write])[0].to_activation:
                mended.copies[storage] = None
                with suppress(Unprovable):
                    mended.copies[storage] = DataCopy(program, self._records.ledger, storage, write).edits(batch)
        self._unfinished_additions -= 1

    def with_evidence(self, faults: list[tuple[Rule, Fault]], trace: Trace, batch: object) -> "SourceFix":
        """A copy that also knows of these faults, which no patch covers."""
        other = SourceFix(self._records)
        other._traces = [*self._traces]
        other._unfinished_additions = self._unfinished_additions
        for rule, each in self._mended.items():
            other._mended[rule] = replace(each, hazards=dict(each.hazards), copies=dict(each.copies))
        other.add_evidence(faults, trace, batch)
        return other

    def add_plan(self, plan: Plan) -> None:
        """Takes in what another rank has worked out for the faults that it met."""
        self._from_other_ranks |= plan

    def plan(self, rules: Collection[Rule]) -> Plan:
        return self._plan(Program(self._names, self._traces), rules)

    def diff(self, rules: Collection[Rule]) -> Diff:
        """One diff that stands in for every patch. A partial one would leave the run failing."""
        program = Program(self._names, self._traces)
        by_file: defaultdict[str, list[Edit]] = defaultdict(list)
        for rule, candidate in self._plan(program, rules).items():
            if isinstance(candidate, str):
                raise Unprovable(f"for the write at {location(rule.site)}, {candidate}")
            for edit in candidate.edits:
                by_file[edit.file].append(edit)
        if not by_file:
            raise Unprovable(_NO_EVIDENCE)
        if not all(program.file(path).is_on_disk for path in by_file):
            raise Unprovable(NO_FILE)
        contents = {path: program.file(path).content for path in by_file}
        try:
            return diff_of({path: (old, edited(old, by_file[path])) for path, old in contents.items()})
        except OverlapError as error:
            raise Unprovable(str(error)) from None

    def problems(
        self, patched: Collection[Rule], unpatched: Collection[Rule], sightings: list[Sighting]
    ) -> list[Problem]:
        """Every candidate for each line that writes, proved or not."""
        program = Program(self._names, self._traces)
        plan = self._plan(program, patched)
        rules = [*patched, *unpatched]
        by_line: defaultdict[tuple[str, int], list[Rule]] = defaultdict(list)
        for rule in dict.fromkeys(rules):
            if rule in self._mended and self._mended[rule].write is not None:
                by_line[rule.site.file, rule.site.line].append(rule)
        problems = []
        for line, own in by_line.items():
            case = Case()
            for rule in own:
                mended = self._mended[rule]
                case.faults.append(mended.fault)
                case.hazards += mended.hazards.values()
            try:
                case.copies = [
                    edit for rule in own for edit in _copies_of(self._mended[rule], data_rule(rule) in rules)
                ]
            except Unprovable:
                case.copies = None
            parts = [each for rule in own if isinstance(each := plan.get(rule), Candidate)]
            case.proved = joined(parts) if len(parts) == len(own) else None
            problems.append(Problem(frozenset([line]), ranked(program, case, sightings), is_in_data=bool(case.copies)))
        return problems

    def advice(self, faults: list[tuple[Rule, Fault]], rules: Collection[Rule]) -> dict[Fault, str]:
        """For each fault, the edit that the diff makes or would make, in words."""
        program = Program(self._names, self._traces)
        own = dict.fromkeys(rule for rule, _ in faults)
        plan = self._plan(program, dict.fromkeys(rules) | own)
        sentences = {rule: in_words(each, program) for rule in own if isinstance(each := plan[rule], Candidate)}
        unproved = [rule for rule in own if rule not in sentences and rule.save is not None]
        sentences |= {rule: self._without_edit(rule, unproved) for rule in unproved}
        return {fault: sentences.get(rule, "") for rule, fault in faults}

    def instructions(self, rules: Collection[Rule]) -> list[str]:
        """What to do by hand when there is no diff."""
        on_data = [data_rule(rule) for rule in rules if self._may_write_to_data(rule)]
        program = Program(self._names, self._traces)
        modules = self._needless_flags(program, Ownership(program), rules)
        switched = {rule for rule in self._flagged(rules) if rule.write.module in modules}
        saved_in_hooks = set(filter(self._is_saved_in_hook, rules))
        return as_script(instructions_for([*rules, *on_data], saved_in_hooks, switched, self._names))

    def _without_edit(self, rule: Rule, unproved: list[Rule]) -> str:
        """`copy_saved_tensors` is spelt out only if that one call covers every fault of the line."""
        if self._may_write_to_data(rule):
            return _DATA_OR_STATE
        alike = [each for each in unproved if (each.site.file, each.site.line) == (rule.site.file, rule.site.line)]
        calls = instructions_for(alike, set(filter(self._is_saved_in_hook, alike)), set(), self._names)
        is_one_call = len(calls) == 1 and calls[0].copies_saves
        way = f" `{calls[0].code}` keeps every alias as it is." if is_one_call else ""
        return f"no edit to these lines is sure to keep every value, as other code may hold the tensor.{way}"

    def _may_write_to_data(self, rule: Rule) -> bool:
        return rule in self._mended and any(edits != [] for edits in self._mended[rule].copies.values())

    def _is_saved_in_hook(self, rule: Rule) -> bool:
        hazards = self._mended[rule].hazards.values() if rule in self._mended else ()
        return any(all(code.co_name != "forward" for code, _ in hazard.place.instructions) for hazard in hazards)

    def _plan(self, program: Program, rules: Collection[Rule]) -> Plan:
        if self._unfinished_additions:
            return dict.fromkeys(rules, "the search for its edit was interrupted")
        ownership = Ownership(program)
        switched = self._needless_flags(program, ownership, rules)
        refused = {rule.write for rule in rules if rule.action == Action.SWITCH_ARGUMENT}
        pieces = Ownership(program, of_pieces=True)
        plan: Plan = {}
        for rule in rules:
            try:
                if rule.action in (Action.RUN_EAGERLY, Action.COPY_BATCH):  # the write's other rule has the edits
                    plan[rule] = proved("", [])
                elif (mended := self._mended.get(rule)) is None or mended.write is None:
                    plan[rule] = self._from_other_ranks.get(rule, _NO_EVIDENCE)
                elif rule.action == Action.COPY_VIEW:
                    plan[rule] = self._for_piece(rule, mended.write, program, pieces)
                else:
                    copies = _copies_of(mended, is_data=data_rule(rule) in rules)
                    own = self._proved_for(rule, Overwrites(program, ownership), switched, refused)
                    plan[rule] = replace(own, edits=(*copies, *own.edits))
            except Unprovable as reason:
                plan[rule] = str(reason)
        return plan

    def _proved_for(
        self, rule: Rule, overwrites: Overwrites, switched: Collection[str], refused: set[Spot]
    ) -> Candidate:
        program = overwrites.program
        module = rule.write.module
        mended = self._mended[rule]
        by_flag = mended.write is not None and mended.write.by_module_flag
        obstacle = None
        if by_flag and module in switched:
            try:
                return proved(SET_FLAG, constructor_edits(program, module, switched, _callers(rule)))
            except Unprovable as reason:
                obstacle = reason
        try:
            if rule.action == Action.COPY_SAVED:
                return joined([overwrites.proved_for(hazard) for hazard in mended.hazards.values()])
            if by_flag:
                return proved(TO_A_COPY, clone_at_call(program, module, {spot.module for spot in refused}))
            return proved(SET_FLAG, argument_edit(program, rule, refused))
        except Unprovable as reason:
            raise obstacle or reason from None

    def _for_piece(self, rule: Rule, write: Write, program: Program, ownership: Ownership) -> Candidate:
        """Writes leave the piece alone if nothing else can read its values. Otherwise the pieces become slices."""
        storage, split, writes = split_behind(program, write)
        overwrites = Overwrites(program, ownership)
        parts = []
        nodes = [program.node_of(each.place) for each in writes]
        # In the run, the first write has made slices of all the pieces, so PyTorch has not refused the later ones.
        for each, node in zip(writes, nodes, strict=True):
            if isinstance(node, ast.Call) and getattr(node.func, "value", None) in set(nodes) - {None}:
                continue  # in `w.mul_(2).tanh_()`, it writes to the result of the call before it
            module = each.place.module
            own = None
            if not each.by_module_flag:
                own = overwrites.away_from(storage, each)
            elif all(map(ownership.has_private_input, program.calls_of(module))):
                with suppress(Unprovable):
                    own = proved(TO_A_COPY, clone_at_call(program, module, [module]))
                with suppress(Unprovable):
                    if idle_callers_look_safe(program, module):
                        own = proved(SET_FLAG, constructor_edits(program, module, [module], _callers(rule)))
            if not own:
                return proved(AS_SLICES, slice_edits(program, split))
            parts.append(own)
        return joined(parts)

    def _flagged(self, rules: Collection[Rule]) -> list[Rule]:
        flagged = (rule for rule, each in self._mended.items() if each.write and each.write.by_module_flag)
        return [rule for rule in flagged if rule in rules and rule.action != Action.COPY_VIEW]

    def _needless_flags(self, program: Program, ownership: Ownership, all_rules: Collection[Rule]) -> set[str]:
        """The modules that need not work in place."""
        by_module: defaultdict[str, list[Rule]] = defaultdict(list)
        for rule in self._flagged(all_rules):
            by_module[rule.write.module].append(rule)
        spots: defaultdict[str, set[Spot]] = defaultdict(set)
        for write in (write for trace in self._traces for each in trace.writes.values() for write in each):
            if write.by_module_flag:
                spots[write.place.module].add(Spot.of(write.place))
        needless = set()
        for module, rules in by_module.items():
            # One flag rules every call of its module, and a call that does no harm is to stay in place.
            if spots[module] <= {rule.write for rule in rules} and self._can_switch(program, ownership, module, rules):
                needless.add(module)
        return needless

    def _can_switch(self, program: Program, ownership: Ownership, module: str, rules: list[Rule]) -> bool:
        try:
            # No run has ever relied on a write that PyTorch refuses, and nothing read its target in this batch.
            was_refused = all(rule.action == Action.SWITCH_ARGUMENT for rule in rules)
            return (was_refused or ownership.has_private_inputs(module)) and idle_callers_look_safe(program, module)
        except Unprovable:
            return False


def data_rule(rule: Rule) -> Rule:
    return Rule(Action.COPY_BATCH.value, rule.write, site=rule.site)


def _copies_of(mended: _Mended, is_data: bool) -> list[Edit]:
    edits = [edit for copies in mended.copies.values() for edit in copies or ()]
    if None in mended.copies.values() or (is_data and not edits):
        raise Unprovable(MAY_BE_DATA)
    return edits


def _callers(rule: Rule) -> list[str]:
    return [frame.file for frame in rule.site.stack]
