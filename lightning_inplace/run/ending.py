"""Ends a run that an error has stopped: the report names the error, and an in-place error gets its final text."""

from dataclasses import dataclass
from traceback import walk_tb

from lightning_inplace._torch.allocators import is_out_of_memory
from lightning_inplace.diagnosis.conflicts import distinct
from lightning_inplace.errors import InplaceError, add_advice, fault_behind, text_of
from lightning_inplace.gaps import Gaps, stop_behind
from lightning_inplace.options import Options
from lightning_inplace.origins import is_plumbing
from lightning_inplace.output import notices, terminal
from lightning_inplace.output.memory_text import out_of_memory_notice
from lightning_inplace.output.message import with_notes
from lightning_inplace.report import Frame
from lightning_inplace.run.diffs import Diffs
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.instruments import Records
from lightning_inplace.run.mending import Mending
from lightning_inplace.run.ranks import Ranks
from lightning_inplace.run.reporting import Reporting, report_in
from lightning_inplace.text import location, short_path


@dataclass(frozen=True, eq=False)
class Ending:
    """The parts of a run that have a say in its failure."""

    _options: Options
    _records: Records
    _findings: Findings
    _mending: Mending
    _diffs: Diffs
    _reporting: Reporting
    _ranks: Ranks
    _gaps: Gaps

    def fail(self, error: BaseException, notes: list[str], step_label: int, is_tracking: bool) -> None:
        report, fault = self._reporting.report, fault_behind(error)
        if isinstance(fault, InplaceError):
            terminal.style_if_uncaught()
        if fault is not None and not _is_silent(fault):
            notes = self._record_fault(fault, notes)
        has_diff = fault is not None and self._has_made_late_diff(fault)
        report.error = describe_error(fault or error)
        self._findings.send(report.error)
        if fault is not None:
            self._ranks.wait_for_other_failures()
        is_connected = self._findings.receive()
        first_failure = next(iter(self._findings.failed_ranks.items()), None)
        if fault is None and first_failure is not None:  # this rank has only lost its connection to that one
            report.error = first_failure[1]
        is_first = first_failure[0] == self._ranks.rank if is_connected and first_failure else fault is not None
        folder = self._reporting.publish(step_label, for_the_job=is_first)
        path = report_in(folder)
        if has_diff:
            notes.append(f"the edit is proved, so there is a diff: {self._diffs.way_to_apply(folder)}")
        if fault is not None:
            self._complete_message(fault, error, notes, path)
        elif is_tracking and is_out_of_memory(error):
            notices.say(out_of_memory_notice(report, _line_of(error), path and short_path(path)))

    def _has_made_late_diff(self, fault: BaseException) -> bool:
        """For an error that the watch has diagnosed. Any earlier diff stays, unless this one takes its place."""
        failure = self._findings.failure
        if not (self._options.fix and self._records.is_from_watch and failure and failure.error() is fault):
            return False
        with self._gaps.guarding("make fix.diff"):
            source_fix = self._mending.source_fix_for(failure.faults, self._records.trace) if failure.faults else None
            return source_fix is not None and not self._diffs.make(source_fix)
        return False

    def _record_fault(self, fault: BaseException, notes: list[str]) -> list[str]:
        """Returns the notes that the error is to show."""
        self._mending.take_back()
        for conflict in self._findings.new_in_batch:
            conflict.repaired = False
        failure = self._findings.failure
        if failure is not None and failure.error() is fault:
            notes = notes if any(note.startswith("not repaired") for note in notes) else [*failure.notes, *notes]
        elif isinstance(fault, InplaceError):  # from a guard or a tracker inside this one
            self._reporting.record(fault.conflicts)
        self._reporting.add_notes(notes)
        return notes

    def _complete_message(self, fault: BaseException, error: BaseException, notes: list[str], path: str | None) -> None:
        notes = [*notes, f"the report is in {short_path(path)}"] if path else notes
        failure = self._findings.failure
        if isinstance(fault, InplaceError) and failure is not None and failure.error() is fault:
            known = {conflict.identity: conflict for conflict in self._reporting.report.conflicts}
            earlier = [conflict for conflict in self._findings.new_in_batch if not conflict.silent]
            conflicts = [known.get(conflict.identity, conflict) for conflict in (*fault.conflicts, *earlier)]
            fault.conflicts = distinct(conflicts)
            fault.args = (
                self._reporting.error_text(fault.conflicts, fault.torch_message, notes, self._records.is_from_watch),
            )
        elif _is_silent(fault):
            fault.args = (with_notes(str(fault), notes),)
        elif notes and fault is error:
            add_advice(fault, "\n".join(notes))
        if notes and fault is not error:  # the error that replaced it may never show its text
            notices.say("\n".join(notes))


def is_raised_by_torch(error: BaseException) -> bool:
    """True if an in-place fault has stopped the step half way."""
    fault = fault_behind(error)
    return fault is not None and not _is_silent(fault)


def _is_silent(fault: BaseException) -> bool:
    """True for a strict run's error, whose step has run to the end of its backward pass."""
    return isinstance(fault, InplaceError) and bool(fault.conflicts) and not fault.torch_message


def describe_error(error: BaseException) -> str:
    if _is_silent(error):
        return "InplaceError: the run is strict, and has a silent fault"
    text = error.torch_message if isinstance(error, InplaceError) and error.torch_message else text_of(error)
    return stop_behind(error) or ": ".join(filter(None, [type(error).__name__, text]))


def _line_of(error: BaseException) -> str:
    """The innermost line of its traceback that is no framework's."""
    lines = [Frame(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return next((location(each) for each in reversed(lines) if not is_plumbing(each.file)), "")
