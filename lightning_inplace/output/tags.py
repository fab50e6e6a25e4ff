"""The names under which the In-place tab finds its data in an event file."""

import json
from dataclasses import asdict, dataclass

from lightning_inplace.report import from_plain, parse_json

PLUGIN_NAME = "inplace"
# The report's JSON, compressed with zlib: TensorBoard checksums each byte in pure Python.
REPORT_TAG = "inplace/report"
# TensorBoard drops a record that is cut short without a word. This tiny one goes ahead of each report, so the tab
# can tell that a report is missing. It holds an `Announcement`.
ANNOUNCEMENT_TAG = "inplace/report_follows"


@dataclass
class Announcement:
    """What the tab needs that is no part of the report."""

    run_id: str = ""  # the same in every folder that has this run's events
    copy_of: str = ""  # in a logger's folder: the name of the folder that the user chose for the run
    diff_base64: str = ""  # the bytes of fix.diff, if they are not the report's diff in UTF-8
    folder: str = ""  # where fix.diff is

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Announcement":
        """The first release left it empty."""
        try:
            announcement: Announcement = from_plain(cls, parse_json(content))
        except (TypeError, ValueError):
            return cls()
        return announcement
