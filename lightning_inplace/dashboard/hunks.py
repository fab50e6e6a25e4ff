"""Splits the report's diff, so that each finding's card can show its own part."""

import re
from dataclasses import dataclass, field

from lightning_inplace.report import Frame

_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,(\d+))? ")


@dataclass
class Hunk:
    """`start` and `length` count lines of the file as it is now. `lines` keep their leading sign."""

    file: str
    start: int
    length: int
    lines: list[str] = field(default_factory=list)

    def covers(self, frame: Frame) -> bool:
        # The diff's paths are relative to a folder that the report does not name.
        same_file = f"/{frame.file}".replace("\\", "/").endswith("/" + self.file.lstrip("/"))
        return same_file and self.start <= frame.line < self.start + self.length


def split_diff(diff: str) -> list[Hunk]:
    hunks: list[Hunk] = []
    file = ""
    old_lines_left = 0
    inside = False
    for line in diff.split("\n"):
        # A removed line of source can look like a file header, so headers count only between hunks.
        if old_lines_left <= 0 and line.startswith("--- "):
            file = line[4:].split("\t")[0].removeprefix("a/")
            inside = False
        elif header := _HUNK_HEADER.match(line):
            old_lines_left = int(header[2] or 1)
            inside = True
            hunks.append(Hunk(file, int(header[1]), old_lines_left))
        elif inside and line.startswith((" ", "-", "+")):
            hunks[-1].lines.append(line.removesuffix("\r"))
            old_lines_left -= not line.startswith("+")
    return hunks
