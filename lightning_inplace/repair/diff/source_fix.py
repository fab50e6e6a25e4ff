"""Gathers the evidence of each repaired batch, and makes one diff for all the patches of a run."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from lightning_inplace.repair.diff.batch import BatchLayout, batch_edits
from lightning_inplace.repair.diff.by_hand import instructions_for
from lightning_inplace.repair.diff.edits import Edit
from lightning_inplace.repair.diff.overwrites import Hazard, Overwrites
from lightning_inplace.repair.diff.pieces import piece_edits
from lightning_inplace.repair.diff.switches import argument_edit, clone_at_call, constructor_edits
from lightning_inplace.repair.diff.unified_diff import Diff, diff_of
from lightning_inplace.repair.diff.wording import in_words
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.report import Action
from lightning_inplace.source.flags import idle_callers_look_safe
from lightning_inplace.source.ownership import Ownership
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import NO_FILE, Unprovable
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import location
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.records import Fault, Owner, Save, Write

# For each rule, the edits that make it needless, or else why there are none.
Plan = dict[Rule, list[Edit] | str]

_MOST_EDITS_IN_WORDS = 40
_NO_EVIDENCE = "the patch comes from a checkpoint, or the write itself was not seen"


@dataclass(frozen=True)
class _Mended:
    """What is known of the faults that one rule has mended."""

    write: Write | None
    hazards: dict[object, Hazard]
    is_on_activations: bool


class SourceFix:
    """Works out the source edits for the rules that it is given."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._traces: list[Trace] = []
        self._layouts: list[BatchLayout] = []
        self._mended: dict[Rule, _Mended] = {}
        self._from_other_ranks: Plan = {}

    def add_evidence(self, faults: list[tuple[Rule, Fault]], trace: Trace, layout: BatchLayout | None) -> None:
        if not any(known is trace for known in self._traces):
            self._traces.append(trace)
            self._layouts += [layout] if layout else []
        for rule, fault in faults:
            save, write = fault.save, next(iter(fault.writes), None)
            is_on_activations = save is None or (save.storage.owner is Owner.STEP and not fault.silent)
            mended = self._mended.setdefault(rule, _Mended(write, {}, is_on_activations))
            if save is not None and write is not None:
                hazard = _hazard_of(save, fault.writes, trace)
                mended.hazards.setdefault(hazard.likeness, hazard)

    def add_plan(self, plan: Plan) -> None:
        """Takes in what another rank has worked out for the faults that it met."""
        self._from_other_ranks |= plan

    def plan(self, rules: Collection[Rule]) -> Plan:
        return self._plan(Program(self._names, self._traces), rules)

    def diff(self, rules: Collection[Rule]) -> Diff:
        """One diff that stands in for every patch. A partial one would leave the run failing."""
        from lightning_inplace.repair.diff.rewriting import rewrite  # libcst is slow to import

        program = Program(self._names, self._traces)
        by_file: defaultdict[str, set[Edit]] = defaultdict(set)
        for rule, edits in self._plan(program, rules).items():
            if isinstance(edits, str):
                raise Unprovable(f"for the write at {location(rule.site)}, {edits}")
            for edit in edits:
                by_file[edit.file].add(edit)
        if not by_file:
            raise Unprovable(_NO_EVIDENCE)
        files = [program.file(path) for path in by_file]
        if not all(file.is_on_disk for file in files):
            raise Unprovable(NO_FILE)
        return diff_of({file.path: (file.content, rewrite(file, by_file[file.path])) for file in files})

    def advice(
        self, faults: list[tuple[Rule, Fault]], rules: Collection[Rule], trace: Trace, layout: BatchLayout | None
    ) -> dict[Fault, str]:
        """For each fault, the edit that the diff makes or would make, in words. It changes nothing here."""
        trial = SourceFix(self._names)
        trial._traces, trial._layouts = [*self._traces], [*self._layouts]
        trial._mended = {rule: replace(each, hazards=dict(each.hazards)) for rule, each in self._mended.items()}
        trial.add_evidence(faults, trace, layout)
        sentences = trial._sentences(dict.fromkeys([*rules, *(rule for rule, _ in faults)]))
        return {fault: sentences.get(rule, "") for rule, fault in faults}

    def _sentences(self, rules: Collection[Rule]) -> dict[Rule, str]:
        program, sentences = Program(self._names, self._traces), {}
        worded: dict[frozenset[Edit], str] = {}
        plan = self._plan(program, rules)
        for rule in self._mended:
            # A write to the batch is mended by its own edit together with the one that protects the data set.
            batch_rule = Rule(Action.COPY_BATCH.value, rule.write)
            own, for_batch = plan.get(rule, ""), plan.get(batch_rule, [])
            edits = frozenset(
                [] if isinstance(own, str) else [*own, *([] if isinstance(for_batch, str) else for_batch)]
            )
            try:
                if edits and edits not in worded and len(worded) < _MOST_EDITS_IN_WORDS:
                    worded[edits] = in_words(edits, program)
            except Unprovable:
                pass
            sentences[rule] = worded.get(edits) or self._without_edit(rule)
        return sentences

    def _without_edit(self, rule: Rule) -> str:
        """Both ways named here keep every alias as it is, so neither can change a value."""
        if rule.save is None:
            return ""
        (*_, line) = instructions_for([rule], self._saved_in_hooks(), self._names)
        way = (
            "let fix=True repair it"
            if line.startswith("#")
            else f"call `{line.partition('  #')[0]}`, or let fix=True repair it"
        )
        return f"no edit to these lines is sure to keep every value, as other code may hold the tensor. So {way}."

    def instructions(self, rules: Collection[Rule]) -> list[str]:
        """What to do by hand when there is no diff."""
        return instructions_for(rules, self._saved_in_hooks(), self._names)

    def _saved_in_hooks(self) -> set[Rule]:
        hazards = ((rule, hazard) for rule, mended in self._mended.items() for hazard in mended.hazards.values())
        return {
            rule
            for rule, hazard in hazards
            if not any(code.co_name == "forward" for code, _ in hazard.place.instructions)
        }

    def _plan(self, program: Program, rules: Collection[Rule]) -> Plan:
        ownership = Ownership(program)
        switched = self._needless_flags(program, ownership, rules)
        refused = {rule.write for rule in rules if rule.action == Action.SWITCH_ARGUMENT}
        plan: Plan = {}
        for rule in rules:
            try:
                plan[rule] = self._edits_for(rule, program, Overwrites(program, ownership), switched, refused)
            except Unprovable as reason:
                plan[rule] = str(reason)
            if rule not in self._mended and rule in self._from_other_ranks:
                plan[rule] = self._from_other_ranks[rule]
        return plan

    def _edits_for(
        self, rule: Rule, program: Program, overwrites: Overwrites, switched: Collection[str], refused: set[Spot]
    ) -> list[Edit]:
        module, mended = rule.write.module, self._mended.get(rule)
        if rule.action == Action.RUN_EAGERLY:  # the other edits can be compiled
            return []
        if rule.action == Action.COPY_BATCH:
            if not self._layouts:
                raise Unprovable("it changes the data")
            return batch_edits(program, self._layouts)
        if mended is None or mended.write is None:
            raise Unprovable(_NO_EVIDENCE)
        if rule.action == Action.COPY_VIEW:
            return piece_edits(program, mended.write)
        obstacle = None
        if mended.write.by_module_flag and module in switched:
            try:
                return constructor_edits(program, module, switched, _callers(rule))
            except Unprovable as reason:
                obstacle = reason
        try:
            if rule.action == Action.COPY_SAVED:
                return [edit for hazard in mended.hazards.values() for edit in overwrites.edits_for(hazard)]
            if mended.write.by_module_flag:
                return [clone_at_call(program, module, {spot.module for spot in refused})]
            return [argument_edit(program, rule, refused)]
        except Unprovable as reason:
            raise obstacle or reason from None

    def _needless_flags(self, program: Program, ownership: Ownership, all_rules: Collection[Rule]) -> dict[str, Rule]:
        """The modules that need not work in place, each with one of the rules about its write."""
        by_module: defaultdict[str, list[Rule]] = defaultdict(list)
        for rule, mended in self._mended.items():
            if rule in all_rules and mended.write and mended.write.by_module_flag:
                by_module[rule.write.module].append(rule)
        writes = [
            write for trace in self._traces for each in trace.writes.values() for write in each if write.by_module_flag
        ]
        needless = {}
        for module, rules in by_module.items():
            # One flag rules every call of its module, and a call that does no harm is to stay in place.
            writing_spots = {Spot.of(write.place) for write in writes if write.place.module == module}
            if writing_spots <= {rule.write for rule in rules} and self._can_switch(program, ownership, module, rules):
                needless[module] = rules[0]
        return needless

    def _can_switch(self, program: Program, ownership: Ownership, module: str, rules: list[Rule]) -> bool:
        if not all(self._mended[rule].is_on_activations for rule in rules):
            return False
        try:
            # No run has ever relied on a write that PyTorch refuses, and nothing read its target in this batch.
            was_refused = all(rule.action == Action.SWITCH_ARGUMENT for rule in rules)
            calls = program.calls_of(module)
            is_unread = was_refused or (bool(calls) and all(map(ownership.has_private_input, calls)))
            return is_unread and idle_callers_look_safe(program, module)
        except Unprovable:
            return False


def _hazard_of(save: Save, writes: list[Write], trace: Trace) -> Hazard:
    return Hazard(save.place, save.storage, trace.saver_of(save.place), writes)


def _callers(rule: Rule) -> list[str]:
    return [frame.file for frame in rule.site.stack]
