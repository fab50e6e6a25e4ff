"""Gets a run's report to the user: its files, and the lines that it prints."""

from typing import TYPE_CHECKING

from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.output import notices
from lightning_inplace.profiling.profiler import Profiler
from lightning_inplace.repair.patch_set import patches_of
from lightning_inplace.report import Status
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.ranks import Ranks

if TYPE_CHECKING:
    from lightning_inplace.output.publisher import Publisher


class Output:
    """Where one run's files go. In a job with several ranks, only the first writes, unless another fails.

    `step` is the one that events are filed under.
    """

    def __init__(self, front_end: FrontEnd, ranks: Ranks) -> None:
        self.front_end = front_end
        self.step = 0
        self._ranks = ranks
        self._publisher: Publisher | None = None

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

    def withdraw(self) -> None:
        publisher = self._publisher
        self._publisher = None
        if publisher is not None and publisher.folder is not None:
            with logging_io_errors("tidy its folder"):
                publisher.folder.release()

    def chart(self, profiler: Profiler, step: int) -> None:
        """Steps count from 1, as wherever the report is shown."""
        if not self._ranks.rank and (publisher := self._own_publisher()) is not None:
            publisher.chart(profiler.latest_layers, step, profiler.peak.take_latest_bytes(), profiler.timer.latest)

    def write(self, findings: Findings, for_the_job: bool = False) -> str | None:
        """Returns the folder, if the report was written. `for_the_job` has this rank write in the first one's stead."""
        report = findings.complete_report()
        publisher = self._own_publisher() if self.is_writer else self._leaders_publisher() if for_the_job else None
        if self.is_writer or for_the_job:
            self.front_end.on_publish(report, findings.diff_bytes)
        return None if publisher is None else publisher.publish(report, findings.diff_bytes, self.step)

    def _own_publisher(self) -> "Publisher | None":
        if self._publisher is None and self.front_end.open_publisher is not None:
            from lightning_inplace.output.publisher import Publisher

            self._publisher = Publisher(None)
            with logging_io_errors("prepare its folder"):
                self._publisher = self.front_end.open_publisher()
        return self._publisher

    def _leaders_publisher(self) -> "Publisher | None":
        (folder,) = self._ranks.leaders_word()
        if folder is None:
            return None
        from lightning_inplace.output.publisher import Publisher

        return Publisher(folder)


def publish_news(findings: Findings, output: Output) -> None:
    """Writes what the batch has found, and tells of any repair."""
    patches = findings.patching.patches
    conflicts = findings.new_in_batch
    findings.new_in_batch = []
    new_patches = patches_of(patches.uncommitted)
    patches.commit()
    if new_patches and output.is_writer:
        _update_diff(findings, output.front_end)
    if not (conflicts or new_patches):
        return
    folder = output.write(findings)
    repaired = [conflict for conflict in conflicts if conflict.repaired]
    if not (output.is_writer and repaired and new_patches):
        return
    if output.front_end.shows_report:
        notices.say(notices.brief_repair_notice(new_patches))
    else:
        remedy = findings.no_diff_note.splitlines() or [f"diff     {_way_to_apply(findings.report.diff_root, folder)}"]
        notices.say(notices.repair_notice(repaired, new_patches, report_in(folder), remedy))


def publish_verdict(findings: Findings, output: Output, steps: int) -> None:
    """Says how the tracked steps went, unless a repair notice has said it all."""
    folder = output.write(findings)
    report = findings.report
    is_wanted = output.front_end.open_publisher is not None and output.is_writer
    grows = report.memory is not None and report.memory.growth is not None
    if is_wanted and (report.status != Status.REPAIRED or report.unchecked or grows):
        notices.say(notices.verdict(report, steps, report_in(folder)))


def report_in(folder: str | None) -> str | None:
    return folder and f"{folder}/report.json"


def _update_diff(findings: Findings, front_end: FrontEnd) -> None:
    """Makes the diff, or the note on why there is none. An earlier one goes, since it would not cover the new patch."""
    report = findings.report
    patching = findings.patching
    report.notes = [note for note in report.notes if note != findings.no_diff_note]
    diff = patching.diff()
    if not isinstance(diff, str):
        report.diff = diff.text
        report.diff_root = diff.root
        findings.diff_bytes = diff.content
        findings.no_diff_note = ""
        return
    report.diff = ""
    findings.diff_bytes = b""
    lines = [f"no fix.diff: {diff}.", f"Keep {front_end.fix_option}, or do this before training:"]
    lines += [f"  {line}" for line in patching.source_fix.instructions(patching.patches.rules)]
    findings.no_diff_note = "\n".join(lines)
    findings.add_notes([findings.no_diff_note])


def _way_to_apply(root: str, folder: str | None) -> str:
    if folder is None:
        return "report.diff has the edit that makes it last. Pass a dirpath to get it as fix.diff."
    return notices.apply_command(root, f"{folder}/fix.diff")
