"""Writes `report.json`, `fix.diff` and the events into a run's folder, local or at an fsspec URL."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import fsspec

from lightning_inplace.output.events import EventLog, FileWriter
from lightning_inplace.report import Layer, Report

log = logging.getLogger("lightning_inplace")

REPORT, DIFF = "report.json", "fix.diff"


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
        self.diff_bytes = b""

    @cached_property
    def _events(self) -> EventLog | None:
        return EventLog(self.folder or "", self._sink) if self.folder or self._sink else None

    def chart(self, layers: list[Layer], step: int) -> None:
        with never_raises("write to TensorBoard"):
            if self._events:
                self._events.write_layers(layers, step)

    def publish(self, report: Report, step: int) -> str | None:
        """Returns the path of `report.json`, if it was written."""
        with never_raises("write to TensorBoard"):
            if self._events:
                self._events.write_report(report, step)
        if self.folder is not None:
            with never_raises(f"write to {self.folder}"):
                if self.diff_bytes:
                    self._write(DIFF, self.diff_bytes)
                self._write(REPORT, report.to_json().encode())
                return f"{self.folder}/{REPORT}"
        return None

    def _write(self, name: str, content: bytes) -> None:
        filesystem, path = fsspec.url_to_fs(f"{self.folder}/{name}")
        with filesystem.open(f"{path}.part", "wb") as file:
            file.write(content)
        filesystem.mv(f"{path}.part", path)
