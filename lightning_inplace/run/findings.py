"""Takes what tracking notices and what the repairer mends, and settles it into conflicts and patches."""

import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass

from lightning_inplace.diagnosis.audit import audit_of
from lightning_inplace.diagnosis.carriers import Cause
from lightning_inplace.diagnosis.conflicts import conflicts_of, distinct, merge, open_silent
from lightning_inplace.diagnosis.ignoring import is_ignored, pattern_for
from lightning_inplace.diagnosis.kinds import why_not_repaired, would_be_patchable
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.errors import InplaceError, version_message
from lightning_inplace.options import Options
from lightning_inplace.output import terminal
from lightning_inplace.output.findings import fold
from lightning_inplace.output.message import describe, error_text
from lightning_inplace.repair.patch_set import patches_of
from lightning_inplace.repair.repairer import Repair
from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import AuditEntry, Conflict, Report, Status
from lightning_inplace.run.diagnosis import Evidence, diagnose_failure
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.patching import Patching
from lightning_inplace.run.recorders import Recorders
from lightning_inplace.tracking.reach import FailedPass
from lightning_inplace.tracking.records import Fault, Level

_AFTER_END = "this backward pass ran after the code that tracked its graph, so no other save was checked or repaired."
_NO_BACKWARD = "No backward pass ran in the tracked code, so no saved tensor was checked."


@dataclass
class Failure:
    """The latest error that was diagnosed. It is held weakly, since its traceback holds the step's tensors.

    `refusals` say why `fix=True` has let its faults stand, and `hints` what else the graph shows.
    """

    error: "weakref.ref[InplaceError]"
    faults: list[Fault]
    refusals: list[str]
    hints: list[str]


@dataclass
class _LateRepair:
    """One that was first made after the tracked steps. A tracked step would add its saving line and its edit."""

    rules: dict[Rule, int]
    conflicts: list[Conflict]


class Findings:
    """A run's faults, from the moment that they are met, and its report.

    Attributes:
        conflicts: Those that are settled.
        new_in_batch: The ones among them that the user has not been told of.
        unsent: Those that the other ranks have not been told of.
        late_repairs: By the line that wrote. They are in the report, but wait for a tracked step before they settle.
        when: The present batch, in words.
        next_step: Its number, for the advice on how to track it.
    """

    def __init__(self, options: Options, front_end: FrontEnd, recorders: Recorders) -> None:
        self._options = options
        self._front_end = front_end
        self._recorders = recorders
        self._records = recorders.records
        self.sites = Sites(self._records.names)
        self.patching = Patching(recorders, self.sites)
        self.report = Report(script=os.path.basename(sys.argv[0]) if sys.argv else "", has_ended=False)
        self.diff_bytes = b""
        self.no_diff_note = ""
        self.conflicts: list[Conflict] = []
        self.new_in_batch: list[Conflict] = []
        self.unsent: list[Conflict] = []
        self.late_repairs: dict[object, _LateRepair] = {}
        self.failure: Failure | None = None
        self.when = ""
        self.next_step = 1
        self.rank: int | None = None
        self._raised: list[Conflict] = []
        self._unwarned: list[Conflict] = []
        self._mended_in_batch: list[Fault] = []
        self._silent_reported: set[object] = set()

    @property
    def has_news(self) -> bool:
        return bool(
            self._records.silent_faults
            or self._recorders.repairer.repairs
            or self._raised
            or self.new_in_batch
            or self.unsent
        )

    @property
    def steps_advice(self) -> str:
        return self._front_end.steps_advice.format(self.next_step)

    def add_notes(self, notes: Iterable[str]) -> None:
        self.report.notes += [note for note in dict.fromkeys(notes) if note not in self.report.notes]

    def record(self, conflicts: list[Conflict]) -> list[Conflict]:
        """Returns those that are new."""
        for conflict in conflicts:
            conflict.ignored |= (
                conflict.silent and conflict.is_open and is_ignored(conflict.write, self._options.ignore)
            )
        return merge(self.conflicts, conflicts)

    def take_from_inner_run(self, conflicts: list[Conflict]) -> None:
        """Takes in what a run inside this one has found, and has warned of already."""
        known = {conflict.identity for conflict in self.conflicts}
        self.record([copy(each) for each in distinct(conflicts) if each.identity not in known])

    def explain(self, faults: list[Fault], torch_message: str, failed: FailedPass | None) -> InplaceError:
        return self.error_for(self.diagnose(faults, torch_message, failed), torch_message)

    def diagnose(self, faults: list[Fault], torch_message: str, failed: FailedPass | None) -> Evidence:
        if self._records.level is not Level.TRACKED:
            self._recorders.label_batch(self._recorders.repairer.data_set.batch)
        return diagnose_failure(self._recorders, self.sites, faults, torch_message, failed)

    def error_for(self, evidence: Evidence, torch_message: str) -> InplaceError:
        """The error for a step that has failed. What was mended earlier in the same pass is part of the diagnosis."""
        faults = evidence.faults
        is_new = self.patching.is_new
        mended = [
            repair.fault for repair in self._take_repairs() if repair.fault not in faults and is_new(repair.fault)
        ]
        unmended = [fault for fault in faults if fault.obstacle or not fault.had_backup or is_new(fault)] or faults
        conflicts = distinct(self._conflicts_of([*unmended, *mended], evidence.cause))
        reasons = dict.fromkeys(filter(None, map(why_not_repaired, faults if self._options.fix else [])))
        refusals = [f"not repaired: {reason}" for reason in reasons]
        hints = [*evidence.hints, *([_AFTER_END] if self.report.has_ended else [])]
        if refusals and self._records.level < Level.RECORDED and any(map(would_be_patchable, faults)):
            hints.append(self.steps_advice)
        error = InplaceError(self.error_text(conflicts, torch_message, [*refusals, *hints]), conflicts, torch_message)
        self._raised += conflicts
        self.failure = Failure(weakref.ref(error), faults, refusals, hints)
        return error

    def error_text(self, conflicts: list[Conflict], torch_message: str, notes: Sequence[str]) -> str:
        """Only a tracked step has checked the other writes."""
        audit = self._audit([*self.conflicts, *conflicts]) if self._records.level is Level.TRACKED else []
        return error_text(conflicts, torch_message, notes, sum(entry.safe for entry in audit), self._offer)

    def discard(self) -> None:
        """Forgets an attempt at a step that is going to run again."""
        self._recorders.lost_writes.take_faults()
        self._records.silent_faults.clear()
        self._take_repairs()
        self._raised = []
        self.failure = None

    def reinstate(self, failure: Failure, error: InplaceError) -> None:
        """The step fails after all, with the error of an earlier attempt."""
        self.discard()
        self._raised = list(error.conflicts)
        self.failure = failure

    def settle(self) -> None:
        """Brings the conflicts and the patches up to date. It raises if a repair must be refused after all."""
        repairer = self._recorders.repairer
        gaps = self._records.gaps
        for fault in self._recorders.lost_writes.take_faults():
            self._records.notice(fault)
        if not (self._records.silent_faults or repairer.repairs or self._raised):
            return
        try:
            on_data = repairer.data_set.protect([repair.fault for repair in repairer.repairs])
        except Exception as error:
            gaps.internal_error("check that a repair is safe")
            raise InplaceError("lightning-inplace could not check that its repair of this step is safe") from error
        if refused := [repair.fault for repair in repairer.repairs if repair.fault.obstacle and repair.fault.save]:
            raise self.explain(refused, _message_for(refused[0]), None)
        silent = self._records.silent_faults
        self._records.silent_faults = []
        raised = self._raised
        self._raised = []
        with gaps.guarding("diagnose a fault"):
            repaired = self._patch(self._take_repairs(), on_data)
            self._add([*raised, *self._conflicts_of(self._unreported(silent)), *repaired])
        repairer.data_set.put_back_arrays()
        repairer.update_following()

    def settle_late_repairs(self) -> None:
        """Settles the late repairs that no tracked step has met again."""
        late = self.late_repairs
        self.late_repairs = {}
        for each in late.values():
            self.patching.add(each.rules, [])
            self._add(each.conflicts)

    def revise_advice(self) -> None:
        """The rest of the batch may have changed which edit is safe, and the advice must agree with the diff."""
        faults = self._mended_in_batch
        self._mended_in_batch = []
        revised = {conflict.identity: conflict.advice for conflict in self._conflicts_of(faults)}
        for conflict in self.new_in_batch:
            conflict.advice = revised.get(conflict.identity, conflict.advice)

    def warn(self) -> None:
        """Warns of new silent faults. It is separate from `settle`, because it raises in a strict run."""
        conflicts = open_silent(self._unwarned)
        self._unwarned = []
        if conflicts and (error := self.strict_error()) is not None:
            raise error
        for finding in fold(conflicts) if conflicts else ():
            site = finding.first.write
            terminal.warn(describe(finding.conflicts, self._offer) + "\n", site.file, site.line, finding.conflicts)

    def strict_error(self) -> InplaceError | None:
        """The error that a strict run must end with, if it has a silent fault that is still open."""
        conflicts = open_silent(self.conflicts) if self._options.strict else []
        if not conflicts:
            return None
        note = "the run is strict, so this is an error."
        if pattern := pattern_for(conflicts[0].write):
            note += f" If the write is meant, `{self._front_end.ignore_option.format(pattern)}` lets it pass."
        return InplaceError(error_text(conflicts, "", [note], 0, self._offer), conflicts)

    def complete_report(self) -> Report:
        report = self.report
        recorders = self._recorders
        late = self.late_repairs.values()
        report.conflicts = distinct([*self.conflicts, *(each for one in late for each in one.conflicts), *self._raised])
        with self._records.gaps.guarding("complete its report"):
            late_rules = {rule: nbytes for each in late for rule, nbytes in each.rules.items()}
            report.patches = patches_of(self.patching.patches.rules | late_rules)
            recorders.profiler.fill_in(report)
            report.audit = self._audit(report.conflicts)
            self.add_notes(recorders.profiler.notes)
        lacks_backward = report.tracked_batches and not (recorders.uses.saw_backward or report.error)
        report.unchecked = [*self._records.gaps.sentences, *([_NO_BACKWARD] if lacks_backward else [])]
        report.status = _status_of(report, self._options.strict).value
        return report

    @property
    def _offer(self) -> str:
        return "" if self._options.fix else self._front_end.fix_option

    def _take_repairs(self) -> list[Repair]:
        repairs = self._recorders.repairer.repairs
        self._recorders.repairer.repairs = []
        return repairs

    def _add(self, found: list[Conflict]) -> None:
        self.unsent += found if self.rank is not None else []
        new = self.record(found)
        self._unwarned += new
        self.new_in_batch += new

    def _patch(self, repairs: list[Repair], on_data: dict[Fault, int]) -> list[Conflict]:
        """Makes patches of the repairs of a backward pass. Returns the conflicts that are settled by this."""
        new = [repair for repair in repairs if self.patching.is_new(repair.fault)]
        if not new:
            return []
        faults = [repair.fault for repair in new]
        self.patching.expect_again(faults)
        if self._records.level is not Level.TRACKED:
            self._recorders.label_batch(self._recorders.repairer.data_set.batch)
            for line in dict.fromkeys(map(_line_of, faults)):
                same = [repair for repair in new if _line_of(repair.fault) == line]
                conflicts = self._repaired_conflicts([repair.fault for repair in same])
                self.late_repairs[line] = _LateRepair(self.patching.rules_for(same, on_data), conflicts)
            return []
        self.patching.add(self.patching.rules_for(new, on_data), [repair.fault for repair in repairs])
        self._mended_in_batch += faults
        conflicts = self._repaired_conflicts(faults)
        for fault in faults:
            if (late := self.late_repairs.pop(_line_of(fault), None)) is not None:
                for conflict in conflicts:
                    conflict.when = late.conflicts[0].when
        return conflicts

    def _repaired_conflicts(self, faults: list[Fault]) -> list[Conflict]:
        conflicts = self._conflicts_of(faults)
        for conflict in conflicts:
            conflict.repaired = True
        return conflicts

    def _unreported(self, silent: list[Fault]) -> list[Fault]:
        """A silent fault comes again in every step, and working out its advice is slow."""
        fresh = [fault for fault in silent if fault.key not in self._silent_reported]
        self._silent_reported.update(fault.key for fault in silent)
        return fresh

    def _conflicts_of(self, faults: list[Fault], cause: Cause | None = None) -> list[Conflict]:
        edits = {}
        with self._records.gaps.guarding("work out an edit"):
            edits = self.patching.advice(faults)
        return conflicts_of(faults, self.sites, self.when, self.rank, edits, cause)

    def _audit(self, conflicts: list[Conflict]) -> list[AuditEntry]:
        uses = self._recorders.uses.uses.values()
        patches = patches_of(self.patching.patches.rules)
        is_reliable = not self._records.gaps.records_are_unreliable
        gains = self._recorders.profiler.peak.gains
        return audit_of(uses, conflicts, patches, self.sites, is_reliable, self._options.check_silent, gains.of)


def _line_of(fault: Fault) -> object:
    return (fault.writes[0].place if fault.writes else fault.nearest).line_key


def _message_for(fault: Fault) -> str:
    """What PyTorch would have said."""
    assert fault.save is not None
    return version_message(str(fault.save.dtype), fault.save.shape, fault.current_version, fault.save.version)


def _status_of(report: Report, is_strict: bool) -> Status:
    """A strict job has failed as soon as any rank has a silent fault, before that rank has raised."""
    still_open = [conflict for conflict in report.conflicts if conflict.is_open]
    if report.error or any(is_strict or not conflict.silent for conflict in still_open):
        return Status.FAILED
    if still_open:
        return Status.WARNED
    return Status.REPAIRED if report.patches else Status.OK
