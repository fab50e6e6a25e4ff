"""Carries the report from the workers of `ddp_spawn` back to their parent, which Lightning does not."""

import json
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.report import Report


class Handover:
    """A temporary file that a copy of the guard in another process writes, and the original reads."""

    def __init__(self) -> None:
        self._home = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightning-inplace-{uuid.uuid4().hex}.json")
        weakref.finalize(self, _remove, self._path, self._home)

    def send(self, report: Report, patches: dict[str, Any]) -> None:
        if os.getpid() != self._home:
            with logging_io_errors("hand its report to the parent process"):
                self._path.touch(mode=0o600)
                self._path.write_text(json.dumps([report.to_json(), patches]))

    def receive(self) -> tuple[Report, dict[str, Any]] | None:
        if os.getpid() != self._home or not self._path.exists():
            return None
        report, patches = json.loads(self._path.read_text())
        self._path.unlink()
        return Report.from_json(report), patches


def _remove(path: Path, home: int) -> None:
    if os.getpid() == home:
        path.unlink(missing_ok=True)
