"""Writes a run's `report.json`, `fix.diff` and events. A file that cannot be written costs a log line."""

import posixpath
import uuid
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from time import monotonic
from typing import TYPE_CHECKING

from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.output import notices
from lightning_inplace.output.folders import Folder
from lightning_inplace.output.tags import Announcement
from lightning_inplace.report import Layer, Report, StepTime

if TYPE_CHECKING:
    from lightning_inplace.output.events import EventLog, FileWriter

_NO_EVENTS = "TensorBoard is not installed, so no events were written. report.json has the same findings."
_CHART_SECONDS = 1.0
_MOST_UNCHARTED = 20
_COLD_STEPS = 2  # the layers to chart are picked from a later one


class Publisher:
    """Events go to the writer that `sink` returns, or else into the folder. With no folder, no file is written.

    With `to_both`, the folder gets the events even though there is a sink.
    """

    def __init__(
        self, folder: Folder | None, sink: Callable[[], "FileWriter"] | None = None, to_both: bool = False
    ) -> None:
        self.folder = folder
        self.latest_diff = b""
        has_tensorboard = find_spec("tensorboard") is not None
        self._logs = _event_logs(folder, sink, to_both) if has_tensorboard and (folder or sink) else []
        self._skips_events = folder is not None and not has_tensorboard
        self._uncharted: list[tuple[list[Layer], int, int | None, StepTime | None]] = []
        self._steps = 0
        self._charted_at = monotonic()

    def chart(
        self, layers: list[Layer], step: int, peak_bytes: int | None = None, time: StepTime | None = None
    ) -> None:
        """Steps that come quickly are written together, which spares the writer's thread a wake-up for each."""
        self._uncharted.append((layers, step, peak_bytes, time))
        self._steps += 1
        is_due = monotonic() - self._charted_at > _CHART_SECONDS or len(self._uncharted) >= _MOST_UNCHARTED
        if is_due and self._steps > _COLD_STEPS:
            self._write_charts()

    def publish(self, report: Report, diff: bytes, step: int, choices: Sequence[bytes] = ()) -> str | None:
        """Returns the path of the folder, if the report was written to it."""
        self.latest_diff = diff
        if self._skips_events and _NO_EVENTS not in report.notes:
            report.notes.append(_NO_EVENTS)
            notices.say(_NO_EVENTS)
        if self._steps > _COLD_STEPS or report.has_ended is not False or report.error:
            self._write_charts()
        written = None
        if self.folder is not None:
            with logging_io_errors(f"write to {self.folder.path}"):
                written = self.folder.write(report.to_json().encode(), diff, choices)
        # The tab takes the diff to move with the events, and one that has made way for someone else's file does not.
        announced = self.folder.path if self.folder and written == self.folder.path else ""
        for log in self._logs:
            with logging_io_errors("write to TensorBoard"):
                log.write_report(report, step, diff, announced)
        return written

    def _write_charts(self) -> None:
        due = self._uncharted
        self._uncharted = []
        self._charted_at = monotonic()
        for log in self._logs:
            with logging_io_errors("write to TensorBoard"):
                log.choose_layers(due[-1][0] if due else [])
                for figures in due:
                    log.write_layers(*figures)


def _event_logs(folder: Folder | None, sink: Callable[[], "FileWriter"] | None, to_both: bool) -> list["EventLog"]:
    from lightning_inplace.output.events import EventLog

    logs = []
    run_id = uuid.uuid4().hex
    if folder is not None and (sink is None or to_both):
        logs.append(EventLog(folder.current_path, None, Announcement(run_id)))
    if sink is not None:
        name = posixpath.basename(folder.path) if folder is not None and to_both else ""
        logs.append(EventLog("", sink, Announcement(run_id, copy_of=name)))
    return logs
