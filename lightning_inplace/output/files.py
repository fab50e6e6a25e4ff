"""Writes `report.json`, `fix.diff` and the events into a run's folder, local or at an fsspec URL."""

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import fsspec

from lightning_inplace.output.events import EventLog, FileWriter
from lightning_inplace.report import Layer, Report

log = logging.getLogger("lightning_inplace")

REPORT, DIFF = "report.json", "fix.diff"
_CHART_SECONDS = 1.0
_MOST_UNCHARTED = 20


@contextmanager
def never_raises(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("lightning-inplace could not %s: %s: %s", task, type(error).__name__, error)


def claim_folder(dirpath: str | None, beside: str) -> str:
    """A folder whose files are this run's alone.

    A folder that the user has named stays the place for the newest run, and an earlier run's files move to
    `earlier_N` inside it. Otherwise it is `inplace` in `beside`, or `run_N` inside that if it is taken.
    """
    wanted = dirpath or os.path.join(beside, "inplace")
    wanted = wanted if "://" in wanted else os.path.abspath(os.path.expanduser(wanted))
    filesystem, path = fsspec.url_to_fs(wanted)

    def claim(names: Iterator[str]) -> str:
        for name in names:
            if not filesystem.exists(path + name):
                with suppress(FileExistsError):  # a run that started at the same moment
                    filesystem.makedirs(path + name, exist_ok=False)
                    return name
        raise AssertionError

    if dirpath is None:
        return wanted + claim(itertools.chain([""], (f"/run_{number}" for number in itertools.count(2))))
    filesystem.makedirs(path, exist_ok=True)
    if earlier := [name for name in (REPORT, DIFF) if filesystem.exists(f"{path}/{name}")]:
        archive = claim(f"/earlier_{number}" for number in itertools.count(1))
        for name in earlier:
            filesystem.mv(f"{path}/{name}", f"{path}{archive}/{name}")
    return wanted


class Publisher:
    """Events go to the writer that `sink` returns, or else into the folder. With no folder, no file is written."""

    def __init__(self, folder: str | None, sink: Callable[[], FileWriter] | None = None) -> None:
        self.folder = folder
        self._sink = sink
        self._uncharted: list[tuple[list[Layer], int]] = []
        self._charted_at = time.monotonic()
        self.diff_bytes = b""

    @cached_property
    def _events(self) -> EventLog | None:
        return EventLog(self.folder or "", self._sink) if self.folder or self._sink else None

    def chart(self, layers: list[Layer], step: int) -> None:
        """Steps that come quickly are written together, which spares the writer's thread a wake-up for each."""
        self._uncharted.append((layers, step))
        if time.monotonic() - self._charted_at > _CHART_SECONDS or len(self._uncharted) >= _MOST_UNCHARTED:
            self._write_charts()

    def publish(self, report: Report, step: int) -> str | None:
        """Returns the path of `report.json`, if it was written."""
        self._write_charts()
        with never_raises("write to TensorBoard"):
            if self._events:
                self._events.write_report(report, step)
        if self.folder is not None:
            with never_raises(f"write to {self.folder}"):
                self._write(DIFF, self.diff_bytes)
                self._write(REPORT, report.to_json().encode())
                return f"{self.folder}/{REPORT}"
        return None

    def _write_charts(self) -> None:
        due, self._uncharted, self._charted_at = self._uncharted, [], time.monotonic()
        with never_raises("write to TensorBoard"):
            for layers, step in due:
                if self._events:
                    self._events.write_layers(layers, step)

    def _write(self, name: str, content: bytes) -> None:
        """With no content there is to be no file: an earlier diff would leave a newer fault in."""
        filesystem, path = fsspec.url_to_fs(f"{self.folder}/{name}")
        if not content:
            with suppress(FileNotFoundError):
                filesystem.rm_file(path)
            return
        with filesystem.open(f"{path}.part", "wb") as file:
            file.write(content)
        filesystem.mv(f"{path}.part", path)
