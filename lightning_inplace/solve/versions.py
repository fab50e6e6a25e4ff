"""The user's program with some edits made, held in memory."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from lightning_inplace.fixes.edits import Edit, edited
from lightning_inplace.fixes.unified_diff import Diff, diff_of


class Verdict(IntEnum):
    """What the trials show of an edit, from the strongest down."""

    SAME = 0  # it gives the gradients of the code as written
    NEWER = 1  # it does so once every step is undone in both
    RUNS = 2  # PyTorch refuses the code as written, so there is nothing to compare it with
    CHOICE = 3  # only the author can say whether it is meant


@dataclass(frozen=True)
class KeptEdit:
    """One edit that has passed. `meaning` says what it trains, unless that is what the code as written trains."""

    summary: str
    verdict: Verdict
    meaning: str = ""
    updates: int = 0


@dataclass(frozen=True)
class Version:
    """`files` has the content of each edited file before and after, by its real path.

    Attributes:
        least_passes: How many backward passes a trial must run to cover each fault so far.
        kept_graphs: The original lines whose `retain_graph=True` had a part in a fault.
        last_run: How its run under plain PyTorch went, once it has had one.
    """

    files: Mapping[str, tuple[bytes, bytes]] = field(default_factory=dict)
    steps: tuple[KeptEdit, ...] = ()
    least_passes: int = 0
    kept_graphs: frozenset[tuple[str, int]] = frozenset()
    last_run: str = ""

    @property
    def sources(self) -> dict[str, bytes]:
        return {path: after for path, (_, after) in self.files.items()}

    @property
    def verdict(self) -> Verdict:
        return max((step.verdict for step in self.steps), default=Verdict.SAME)

    def with_edits(self, edits: Iterable[Edit]) -> "Version":
        """Raises ValueError if they overlap, and SyntaxError if a file is no longer Python."""
        by_path = defaultdict(list)
        for edit in edits:
            by_path[os.path.realpath(edit.file)].append(edit)
        files = dict(self.files)
        for path, own in by_path.items():
            original, present = files.get(path) or (Path(path).read_bytes(),) * 2
            files[path] = original, edited(present, own)
            compile(files[path][1], path, "exec", dont_inherit=True)
        return replace(self, files=files)

    def with_kept(self, step: KeptEdit) -> "Version":
        return replace(self, steps=(*self.steps, step))

    def original_line(self, file: str, line: int) -> tuple[str, int]:
        """Where a line was before the edits. One that was added counts as the line after it."""
        path = os.path.realpath(file)
        before, after = (content.splitlines() for content in self.files.get(path, (b"", b"")))
        for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
            if new_start < line <= new_end:
                return path, max(end - (new_end - line), start + 1)
        return path, line

    def original_lines(self, lines: Iterable[tuple[str, int]]) -> frozenset[tuple[str, int]]:
        return frozenset(self.original_line(*each) for each in lines)

    def renumbered(self, text: str) -> str:
        """A sentence about this version, with the line numbers that the user sees in the files on disk."""
        return re.sub(r"([^\s`]+\.py):(\d+)", lambda at: f"{at[1]}:{self.original_line(at[1], int(at[2]))[1]}", text)

    def diff(self) -> Diff:
        return diff_of({path: pair for path, pair in self.files.items() if pair[0] != pair[1]})
