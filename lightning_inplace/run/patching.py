"""Turns the repairs that were made inside a step into patches, and the patches into a diff."""

from collections.abc import Sequence
from typing import Any

from lightning_inplace.diagnosis.kinds import STALE_KINDS, is_patchable, kind_of
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.fixes.edits import Problem
from lightning_inplace.fixes.source_fix import NOT_TRACKED, SourceFix, data_rule
from lightning_inplace.fixes.unified_diff import Diff
from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.repair import stored
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.repair.repairer import Repair
from lightning_inplace.repair.rules import Rule, rule_for
from lightning_inplace.report import Action
from lightning_inplace.run.recorders import Recorders
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.tracking.records import Fault, Level


class Patching:
    """One run's patches, with the evidence for their edits."""

    def __init__(self, recorders: Recorders, sites: Sites) -> None:
        self._recorders = recorders
        self._records = recorders.records
        self._sites = sites
        self.patches = PatchSet()
        self.source_fix = SourceFix(self._records)
        self._resumed: dict[Rule, int] = {}
        self._reported: set[Rule] = set()  # the rules whose faults need no new conflict on this rank

    def resume(self, state: dict[str, Any]) -> None:
        with logging_io_errors("restore the checkpoint's patches"):
            self._resumed = stored.from_stored(state, self._records.names)
            self._records.need(stored.level_of(state) if self._resumed else Level.OFF)
        for rule in self._resumed:
            # No line is ever known by this key. It tells tracking to expect a repair, which may be of a silent fault.
            self._records.ledger.culprits.add(rule)
            if rule.action == Action.RUN_EAGERLY:
                self.patches.add(rule)
        self.patches.commit()

    def stored(self) -> dict[str, Any]:
        return stored.to_stored(self._resumed | self.patches.rules, self._records.least_level)

    def is_new(self, fault: Fault) -> bool:
        if self._records.level is Level.TRACKED or not fault.writes:
            return rule_for(fault, self._sites) not in self._reported
        return fault.writes[0].place.line_key not in self._records.ledger.culprits

    def rules_for(self, repairs: list[Repair], on_data: dict[Fault, int]) -> dict[Rule, int]:
        """With the bytes that each adds. Backups that share memory are paid for by the first rule."""
        rules: dict[Rule, int] = {}
        paid: set[int] = set()
        for repair in repairs:
            rule = rule_for(repair.fault, self._sites)
            rules[rule] = rules.get(rule, 0) + (0 if id(repair.cost) in paid else repair.cost.nbytes)
            paid.add(id(repair.cost))
            if repair.fault in on_data:
                rules[data_rule(rule)] = rules.get(data_rule(rule), 0) + on_data[repair.fault]
        return {rule: max(nbytes, 0) for rule, nbytes in rules.items()}

    def expect_again(self, faults: list[Fault]) -> None:
        """Has later steps intercept enough to repair these as well."""
        for fault in faults:
            self._records.ledger.culprits.update(write.place.line_key for write in fault.writes)
            if fault.silent or self._records.has_met_double_backward:
                self._records.need(Level.RECORDED)
            if fault.save is None:  # what runs after a refused write must be followed
                self._records.need(Level.WATCHED)
            self._records.need(max((write.level for write in fault.writes), default=Level.RECORDED))

    def add(self, rules: dict[Rule, int], faults: list[Fault]) -> None:
        """`faults` are all that the rules' backward pass has mended."""
        for rule, extra_bytes in rules.items():
            self.patches.add(rule, extra_bytes)
        self._reported.update(rules)
        pairs = [(rule_for(fault, self._sites), fault) for fault in faults]
        self.source_fix.add_evidence(pairs, self._recorders.trace, self._recorders.repairer.data_set.batch)

    def rollback(self) -> None:
        self._reported -= self.patches.uncommitted.keys()
        self.patches.rollback()

    def advice(self, faults: list[Fault]) -> dict[Fault, str]:
        """The edit for each fault that a patch can mend. A refused flag has one only once the step has run on."""
        pairs = [(rule_for(fault, self._sites), fault) for fault in faults if is_patchable(fault) and fault.writes]
        pairs = [pair for pair in pairs if pair[0].action != Action.SWITCH_ARGUMENT or pair[0] in self.patches.rules]
        if not (pairs and self._recorders.trace.runs):
            return {fault: NOT_TRACKED for _, fault in pairs if fault.save is not None}
        return self._knowing(pairs).advice(pairs, self.patches.rules)

    def prepare_for_trials(self) -> None:
        """Records which variables hold each written tensor, as `solve` needs. Call it before the first step."""
        self._recorders.aliases.is_on = True

    def problems(self, faults: Sequence[Fault] = ()) -> list[Problem]:
        """One for each line whose write has been repaired so far, or is among these faults, whose step has failed."""
        own = [fault for fault in faults if fault.writes and kind_of(fault, fault.writes[0]) not in STALE_KINDS]
        pairs = [(rule_for(fault, self._sites), fault) for fault in own]
        unpatched = [rule for rule, _ in pairs]
        return self._knowing(pairs).problems(self.patches.rules, unpatched, self._recorders.aliases.sightings)

    def diff(self) -> Diff | str:
        """The diff for all patches, or a sentence on why there is none."""
        with self._records.gaps.guarding("make fix.diff"):
            try:
                return self.source_fix.diff(self.patches.rules)
            except Unprovable as obstacle:
                return str(obstacle)
        return "making it failed"

    def _knowing(self, pairs: list[tuple[Rule, Fault]]) -> SourceFix:
        trace = self._recorders.trace
        for rule, fault in pairs:
            if rule.action == Action.COPY_VIEW and rule not in self.patches.rules:
                trace = trace.with_refused(fault.writes[0])
        return self.source_fix.with_evidence(pairs, trace, self._recorders.repairer.data_set.batch)
