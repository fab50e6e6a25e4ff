"""Keeps the report's diff up to date, and says how to apply it."""

from lightning_inplace.gaps import Gaps
from lightning_inplace.output import notices
from lightning_inplace.repair.diff.source_fix import SourceFix
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.reporting import Reporting
from lightning_inplace.source.source_file import Unprovable


class Diffs:
    """One run's `fix.diff`, or the note on why it has none."""

    def __init__(self, front_end: FrontEnd, reporting: Reporting, gaps: Gaps) -> None:
        self._front_end, self._reporting, self._gaps = front_end, reporting, gaps
        self._no_diff_note = ""

    def update(self, source_fix: SourceFix) -> None:
        """For a new patch. An earlier diff goes even if there is no new one, since it would not cover that patch."""
        report = self._reporting.report
        report.notes = [note for note in report.notes if note != self._no_diff_note]
        report.diff, self._reporting.diff_bytes, self._no_diff_note = "", b"", ""
        if reason := self.make(source_fix):
            moment = "fit" if self._front_end.model_is_step else "training"
            lines = [f"no fix.diff: {reason}.", f"Keep {self._front_end.fix_option}, or do this before {moment}:"]
            self._no_diff_note = "\n".join([*lines, *(f"  {line}" for line in source_fix.instructions())])
            self._reporting.add_notes([self._no_diff_note])

    def make(self, source_fix: SourceFix) -> str:
        """Returns why there is none, if so."""
        with self._gaps.guarding("make fix.diff"):
            try:
                diff = source_fix.diff()
            except Unprovable as obstacle:
                return str(obstacle)
            self._reporting.report.diff, self._reporting.diff_bytes = diff.text, diff.content
            self._reporting.report.diff_root = diff.root
            self._no_diff_note = ""
            return ""
        return "making it failed"

    def remedy(self, folder: str | None) -> list[str]:
        if self._no_diff_note:
            return self._no_diff_note.splitlines()
        return [f"diff     {self.way_to_apply(folder)}"]

    def way_to_apply(self, folder: str | None) -> str:
        if folder is None:
            return "report.diff has the edit that makes it last. Pass a dirpath to get it as fix.diff."
        return notices.apply_command(self._reporting.report.diff_root, f"{folder}/fix.diff")
