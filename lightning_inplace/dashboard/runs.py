"""Reads the runs and their reports from TensorBoard's data provider."""

import base64
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensorboard import plugin_util
from tensorboard.data.provider import RunTagFilter
from werkzeug import Request

from lightning_inplace.dashboard.view import View, run_view
from lightning_inplace.output.tags import ANNOUNCEMENT_TAG, PLUGIN_NAME, REPORT_TAG, Announcement
from lightning_inplace.report import MOST_BYTES, Report

# TypeError is for a record that holds no bytes, and RecursionError for a module name with thousands of parts.
DAMAGE = (RecursionError, TypeError, ValueError, zlib.error)

_NO_REPORT = "This run has no report yet. It is still being written, or its event file was cut short."
_OLD_REPORT = (
    "This is an earlier report. The newest is incomplete: it is still being written, or the event file was cut short."
)


@dataclass
class StoredRun:
    """A run's newest report, a `problem` to show, or both. While it is `pending`, a newer report is on its way."""

    report: Report | None = None
    step: int = 0
    diff: bytes = b""
    problem: str = ""
    pending: bool = False
    folder: str = ""


class Runs:
    """The page polls the list, so each report's line in it is worked out once."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self._lines: dict[tuple[str, str], tuple[float, View]] = {}

    def listing(self, request: Request) -> list[View]:
        """Newest first. A run that is in both its logger's folder and one that the user named has the user's name."""
        latest = self._latest(request, ANNOUNCEMENT_TAG)
        announced = {name: Announcement.from_bytes(datum.numpy.item()) for name, datum in latest.items()}
        named = {each.run_id for each in announced.values() if not each.copy_of}
        in_logger = {each.run_id: name for name, each in announced.items() if each.copy_of}
        runs = [
            {
                "name": name,
                "id": each.run_id,
                "alias": each.copy_of or in_logger.get(each.run_id, ""),
                "written": latest[name].wall_time,
                **self._line(request, name, latest[name].wall_time),
            }
            for name, each in announced.items()
            if not (each.copy_of and each.run_id in named)
        ]
        return sorted(runs, key=lambda run: -run["written"])

    def read(self, request: Request, name: str) -> StoredRun:
        announcement = self._latest(request, ANNOUNCEMENT_TAG, [name]).get(name)
        datum = self._latest(request, REPORT_TAG, [name]).get(name)
        if datum is None:
            return StoredRun(problem=_NO_REPORT, pending=True)
        pending = announcement is not None and announcement.wall_time > datum.wall_time
        announced = Announcement.from_bytes(b"" if pending or announcement is None else announcement.numpy.item())
        try:
            report = Report.from_json(zlib.decompressobj().decompress(datum.numpy.item(), MOST_BYTES + 1))
            diff = base64.b64decode(announced.diff_base64) or report.diff.encode(errors="surrogateescape")
        except DAMAGE as error:
            return StoredRun(problem=unreadable(error), pending=pending)
        folder = announced.folder
        # A newer run has moved this one's files since they were announced.
        if folder and (archive := re.search(r"\bearlier_\d+$", name)) and not folder.endswith(archive[0]):
            folder += f"/{archive[0]}"
        return StoredRun(report, datum.step, diff, _OLD_REPORT if pending else "", pending, folder)

    def _line(self, request: Request, name: str, written: float) -> View:
        key = plugin_util.experiment_id(request.environ), name
        if (known := self._lines.get(key)) and known[0] == written:
            return known[1]
        run = self.read(request, name)
        line: View = {"state": "no report yet" if run.pending else "unreadable", "tone": "plain"}
        with suppress(*DAMAGE):
            line = run_view(run.report) if run.report else line
        if not run.pending:
            self._lines[key] = written, line
        return line

    def _latest(self, request: Request, tag: str, runs: list[str] | None = None) -> dict[str, Any]:
        series = self._provider.read_tensors(
            plugin_util.context(request.environ),
            experiment_id=plugin_util.experiment_id(request.environ),
            plugin_name=PLUGIN_NAME,
            downsample=1,  # The last datum is always kept.
            run_tag_filter=RunTagFilter(runs=runs, tags=[tag]),
        )
        return {run: tags[tag][-1] for run, tags in series.items() if tags.get(tag)}


def unreadable(error: Exception) -> str:
    return f"This run's report cannot be read: {error}."
