"""Reports for a script that calls `track` itself. Its blocks are hidden from the command's own tracking."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from torch.nn import Module
from torch.optim import Optimizer

from lightning_inplace.errors import inplace_error_behind
from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.integrations import plain
from lightning_inplace.integrations.loop import Loop, new_publisher
from lightning_inplace.options import Options, absolute_folder
from lightning_inplace.output import notices
from lightning_inplace.output.findings import line_of
from lightning_inplace.report import Report, Status
from lightning_inplace.run.failure import describe_error
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.text import short_path
from lightning_inplace.tracking.reach import BackwardPass

if TYPE_CHECKING:
    from lightning_inplace.output.publisher import Publisher

_Item = TypeVar("_Item")
_WORST_LAST = [Status.OK.value, Status.REPAIRED.value, Status.WARNED.value, Status.FAILED.value]
_SEVERAL = "The script made several trackers. This report has the faults of all, and each layer's latest figures."
_PARTIAL_DIFF = "The diff has only the last tracker's edits. Apply it and run again for the others."


class OwnTrackers:
    """Gathers the reports of the script's `track` blocks into one run in the command's folder.

    Most scripts have one long block, so the first tracker with no folder writes there as it goes. The others are added
    as they end.
    """

    def __init__(self, dirpath: str | None, home: str, rank: int | None) -> None:
        self._dirpath = dirpath
        self.home = home
        self._rank = rank
        self._publisher: Publisher | None = None
        self._report: Report | None = None
        self._diff = b""
        self._steps = 0
        self._trackers = 0
        self._explained: int | None = None  # the id of the latest fault, whose traceback must not be kept alive
        self._has_news_to_tell = False
        self.has_writer = False
        self.were_used = False
        self.scripts_loop: ScriptsLoop | None = None

    def listen(self) -> None:
        """From now on, each tracker that the script makes reports here."""
        plain.loop_factory = lambda *arguments: _TrackersLoop(self, *arguments)

    def publisher(self) -> "Publisher":
        self._publisher = self._publisher or new_publisher(self._dirpath, self.home, self._rank)
        return self._publisher

    def have_explained(self, error: BaseException | None) -> bool:
        return id(inplace_error_behind(error)) == self._explained

    def add(self, loop: "_TrackersLoop", error: BaseException | None) -> None:
        run = loop.run
        if (fault := inplace_error_behind(error)) is not None:
            self._explained = id(fault)
        own_folder = run.options.folder and absolute_folder(run.options.folder)
        if run.ranks.rank or (own_folder and self._dirpath in (None, own_folder)):
            return  # it has been written where the user will look
        report = run.report
        earlier = self._report
        batches, steps = loop.counted or (0, 0)
        self._trackers += loop.counted is None
        loop.counted = report.tracked_batches, run.steps_done
        self._steps += run.steps_done - steps
        self._report = _joined(earlier or Report(), report, report.tracked_batches - batches)
        self._has_news_to_tell = earlier is not None or not loop.is_writer
        if report.diff:
            written = self._publisher.latest_diff if loop.is_writer and self._publisher else b""
            self._diff = written or report.diff.encode(errors="surrogateescape")
        # A script may have a block for each step, so only news is written at once. The writer has just said "ended".
        if earlier is None or loop.is_writer or _news_in(earlier) != _news_in(self._report):
            self._publish(self._report)

    def close(self, error: BaseException | None) -> None:
        report = self._report
        self._report = None
        if report is None:
            return
        report.has_ended = True
        if error is not None and not self.have_explained(error):
            report.status = Status.FAILED.value
            report.error = describe_error(error)
        folder = self._publish(report)
        path = folder and f"{folder}/report.json"
        if self._has_news_to_tell and report.status != Status.FAILED:
            notices.say(notices.verdict(report, self._steps, path))
        elif self._has_news_to_tell and path:
            notices.say(f"the report is in {short_path(path)}")

    def _publish(self, report: Report) -> str | None:
        if self._trackers > 1 and _SEVERAL not in report.notes:
            report.notes.append(_SEVERAL)
        with logging_io_errors("prepare its folder"):
            return self.publisher().publish(report, self._diff, self._steps)
        return None


class ScriptsLoop(Loop):
    """The command's own tracking, which must not count the steps of a tracker's batches as empty steps of its own."""

    def __init__(self, trackers: OwnTrackers, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trackers = trackers
        self._saw_backward = False
        trackers.scripts_loop = self

    @property
    def is_displaced(self) -> bool:
        """Whether the script's trackers have had all the training."""
        return self._trackers.were_used and not self._saw_backward

    def backward_ended(self, backward: BackwardPass, completed: bool) -> None:
        self._saw_backward |= backward.accumulates
        super().backward_ended(backward, completed)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if not self.is_displaced:
            super().optimizer_stepped(optimizer)

    def _note_activity(self) -> None:
        if not self.is_displaced:
            super()._note_activity()


class _TrackersLoop(Loop):
    def __init__(self, trackers: OwnTrackers, options: Options, model: Module | None, front_end: FrontEnd) -> None:
        self._trackers = trackers
        self.is_writer = not (trackers.has_writer or options.folder)
        trackers.has_writer |= self.is_writer
        super().__init__(options, model, front_end, trackers.home if self.is_writer else None)
        self.counted: tuple[int, int] | None = None  # the batches and steps handed over, as it can be entered again

    def open(self) -> None:
        self._trackers.were_used = True
        if (outer := self._trackers.scripts_loop) is not None and outer.is_displaced:
            outer.run.withdraw()
        super().open()

    def close(self, error: BaseException | None) -> None:
        try:
            super().close(error)
        except Exception as raised:  # the run is strict, or the user has made warnings raise
            error = raised
            raise
        finally:
            self._trackers.add(self, error)

    def _open_publisher(self, dirpath: str | None, default_folder: str | None, rank: int | None) -> "Publisher":
        return self._trackers.publisher() if self.is_writer else super()._open_publisher(dirpath, default_folder, rank)


def _news_in(report: Report) -> tuple[str, int]:
    return report.status, len(report.conflicts)


def _joined(earlier: Report, later: Report, new_batches: int) -> Report:
    later = copy.deepcopy(later)  # the tracker goes on changing its own
    worst = max(later, earlier, key=lambda report: report.memory.peak_bytes if report.memory else -1)
    if later.diff and _edits_in(earlier.diff) - _edits_in(later.diff):
        later.notes.append(_PARTIAL_DIFF)
    return dataclasses.replace(
        later,
        conflicts=_union(earlier.conflicts, later.conflicts, lambda each: (each.identity, each.repaired)),
        patches=_union(
            earlier.patches, later.patches, lambda each: (line_of(each.site), each.site.module, each.action)
        ),
        audit=_union(earlier.audit, later.audit, lambda each: (line_of(each.site), each.site.module, each.safe)),
        layers=_union(earlier.layers, later.layers, lambda each: each.name),
        notes=_union(earlier.notes, later.notes, str),
        unchecked=_union(earlier.unchecked, later.unchecked, str),
        status=max(earlier.status, later.status, key=_WORST_LAST.index),
        tracked_batches=earlier.tracked_batches + new_batches,
        whole_step=later.whole_step or earlier.whole_step,
        diff=later.diff or earlier.diff,
        error=later.error or earlier.error,
        memory=worst.memory,
        savings=worst.savings,
        has_ended=False,
    )


def _edits_in(diff: str) -> set[str]:
    return {line for line in diff.split("\n") if line.startswith("-")}


def _union(earlier: list[_Item], later: list[_Item], key: Callable[[_Item], Hashable]) -> list[_Item]:
    return list({key(item): item for item in (*earlier, *later)}.values())
