"""Keeps a run's report up to date, and gets it to the user."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from lightning_inplace.diagnosis.audit import audit_of
from lightning_inplace.diagnosis.conflicts import merge
from lightning_inplace.diagnosis.ignoring import is_ignored, pattern_for
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.errors import InplaceError
from lightning_inplace.gaps import Gaps, logging_io_errors
from lightning_inplace.options import Options
from lightning_inplace.output import terminal
from lightning_inplace.output.findings import fold
from lightning_inplace.output.message import describe, error_text
from lightning_inplace.profiling.profiler import Profiler
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.report import AuditEntry, Conflict, Report, Status
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.ranks import Ranks, is_first_rank
from lightning_inplace.tracking.inplace_uses import InplaceUses

if TYPE_CHECKING:
    from lightning_inplace.output.publisher import Publisher

_NO_BACKWARD = "No backward pass ran in the tracked code, so no saved tensor was checked."


class Reporting:
    """One run's `Report`, and its files. In a job with several ranks, only the first writes, unless another fails."""

    def __init__(
        self,
        front_end: FrontEnd,
        options: Options,
        sites: Sites,
        patches: PatchSet,
        uses: InplaceUses,
        profiler: Profiler,
        ranks: Ranks,
        gaps: Gaps,
    ) -> None:
        self._front_end, self._sites, self._patches, self._uses = front_end, sites, patches, uses
        self._profiler, self._ranks, self._gaps = profiler, ranks, gaps
        self._offer, self._check_silent = "" if options.fix else front_end.fix_option, options.check_silent
        self._ignore, self._is_strict = options.ignore, options.strict
        self._publisher: Publisher | None = None
        self.report = Report(script=os.path.basename(sys.argv[0]) if sys.argv else "", has_ended=False)
        self.diff_bytes = b""

    @property
    def is_writer(self) -> bool:
        """A rank also writes for itself if the first rank is not tracking."""
        return not self._ranks.rank or not self._ranks.leaders_word()

    def open_folder(self) -> None:
        """Done early, so that the other ranks can be told where it is, and a later run knows that it is taken."""
        if self._ranks.rank == 0:
            publisher = self._own_publisher()
            self._ranks.lead(publisher and publisher.folder)
        else:
            self.withdraw()  # it may have begun before there was a group

    def publish_start(self, step: int) -> None:
        if self._front_end.open_publisher is not None and is_first_rank():
            self.publish(step)

    def withdraw(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None and publisher.folder is not None:
            with logging_io_errors("tidy its folder"):
                publisher.folder.release()

    def record(self, conflicts: list[Conflict]) -> list[Conflict]:
        """Returns those that are new."""
        for conflict in conflicts:
            conflict.ignored |= conflict.silent and conflict.is_open and is_ignored(conflict.write, self._ignore)
        return merge(self.report.conflicts, conflicts)

    def add_notes(self, notes: Iterable[str]) -> None:
        self.report.notes += [note for note in dict.fromkeys(notes) if note not in self.report.notes]

    def error_text(self, conflicts: list[Conflict], torch_message: str, notes: Sequence[str], is_watched: bool) -> str:
        """The watch has checked no other write, and only a replay could repair what it finds."""
        if is_watched:
            return error_text(conflicts, torch_message, notes, 0, self._offer if self._front_end.replays else "")
        safe_sites = sum(entry.safe for entry in self._audit([*self.report.conflicts, *conflicts]))
        return error_text(conflicts, torch_message, notes, safe_sites, self._offer)

    def warn_of(self, conflicts: list[Conflict]) -> None:
        for finding in fold(open_silent(conflicts)):
            site = finding.first.write
            terminal.warn(describe(finding.conflicts, self._offer) + "\n", site.file, site.line, finding.conflicts)

    def strict_error(self, conflicts: list[Conflict]) -> InplaceError:
        note = "the run is strict, so this is an error."
        if pattern := pattern_for(conflicts[0].write):
            note += f" If the write is meant, `{self._front_end.ignore_option.format(pattern)}` lets it pass."
        return InplaceError(error_text(conflicts, "", [note], 0, self._offer), conflicts)

    def complete(self) -> Report:
        report = self.report
        with self._gaps.guarding("complete its report"):
            report.patches = self._patches.patches()
            self._profiler.fill_in(report)
            report.audit = self._audit(report.conflicts)
            self.add_notes(self._profiler.notes)
        lacks_backward = report.tracked_batches and not (self._uses.saw_backward or report.error)
        report.unchecked = [*self._gaps.sentences, *([_NO_BACKWARD] if lacks_backward else [])]
        report.status = _status_of(report, self._is_strict).value
        return report

    def chart(self, step: int) -> None:
        if not self._ranks.rank and (publisher := self._own_publisher()) is not None:
            publisher.chart(self._profiler.latest_layers, step, self._profiler.peak.take_latest_bytes())

    def publish(self, step: int, for_the_job: bool = False) -> str | None:
        """Returns the folder, if the report was written. `for_the_job` has this rank write in the first one's stead."""
        self.complete()
        publisher = self._own_publisher() if self.is_writer else self._leaders_publisher() if for_the_job else None
        if self.is_writer or for_the_job:
            self._front_end.on_publish(self.report, self.diff_bytes)
        return None if publisher is None else publisher.publish(self.report, self.diff_bytes, step)

    def _audit(self, conflicts: list[Conflict]) -> list[AuditEntry]:
        uses, is_reliable = list(self._uses.uses.values()), not self._gaps.records_are_unreliable
        return audit_of(uses, conflicts, self._patches.patches(), self._sites, is_reliable, self._check_silent)

    def _own_publisher(self) -> "Publisher | None":
        if self._publisher is None and self._front_end.open_publisher is not None:
            from lightning_inplace.output.publisher import Publisher

            self._publisher = Publisher(None)
            with logging_io_errors("prepare its folder"):
                self._publisher = self._front_end.open_publisher()
        return self._publisher

    def _leaders_publisher(self) -> "Publisher | None":
        (folder,) = self._ranks.leaders_word()
        if folder is None:
            return None
        from lightning_inplace.output.publisher import Publisher

        return Publisher(folder)


def open_silent(conflicts: list[Conflict]) -> list[Conflict]:
    return [conflict for conflict in conflicts if conflict.silent and conflict.is_open]


def _status_of(report: Report, is_strict: bool) -> Status:
    """A strict job has failed as soon as any rank has a silent fault, before that rank has raised."""
    still_open = [conflict for conflict in report.conflicts if conflict.is_open]
    if report.error or any(is_strict or not conflict.silent for conflict in still_open):
        return Status.FAILED
    if still_open:
        return Status.WARNED
    return Status.REPAIRED if report.patches else Status.OK


def report_in(folder: str | None) -> str | None:
    return folder and f"{folder}/report.json"
