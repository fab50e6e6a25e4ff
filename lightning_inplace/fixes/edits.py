"""Edits to the user's source, as plain data, and the function that makes them.

Example:
    >>> edited(b"loss = a * b\\n", [Edit("train.py", (1, 1, 12, 12), ".detach()")])
    b'loss = a * b.detach()\\n'
"""

import io
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate

from lightning_inplace.tracking.positions import Span


@dataclass(frozen=True)
class Edit:
    """Puts `text` in the place of `span`: the first and last line, and their columns in UTF-8 bytes, as `ast` has them.

    An empty span is an insertion. Insertions at one point are made by rising `nesting`, and then as they are given.
    So an expression's opening bracket has its depth in the tree there, and its closing one the negative of that.
    """

    file: str
    span: Span
    text: str
    nesting: int = 0


@dataclass(frozen=True)
class Candidate:
    """One way to end a fault.

    Attributes:
        summary: What it does, as in "detach `advantage`".
        is_proved: The source and the records show that it keeps every value, so it may be advised without a trial.
        meaning: What it would train, as a sentence. Without one, it is dropped unless a trial settles it.
        doubt: Why not even the gradients of the code as written would settle it. It is then only a choice.
        recomputes: It computes something from newer weights, so it may differ from the code as written by that much.
        is_other_reading: If it runs and trains otherwise, the author may have meant it, so no later one is sure.
        differs_later: It spares the data set a write, so it trains otherwise from the second epoch on.
        control: Other edits, which must give the gradients of the code as written for this one to be sure.
    """

    summary: str
    edits: tuple[Edit, ...]
    is_proved: bool = False
    meaning: str = ""
    doubt: str = ""
    recomputes: bool = False
    is_other_reading: bool = False
    differs_later: bool = False
    control: tuple[Edit, ...] = ()


@dataclass(frozen=True)
class Problem:
    """A fault and its candidates, likeliest first.

    Attributes:
        lines: They tell it from other faults, each as a file and a number.
        stale_nodes: How many nodes of the graph cannot run, if the fault is one of stale weights or a stale graph.
        is_in_data: The write reaches the user's data.
        clearing: An edit that drops the gradient which an earlier loss has left in the weights that this one trains.
    """

    lines: frozenset[tuple[str, int]]
    candidates: tuple[Candidate, ...]
    stale_nodes: int = 0
    clearing: Candidate | None = None
    is_in_data: bool = False


class OverlapError(ValueError):
    """Two edits would change the same text."""


def edited_excerpt(excerpt: str, first_line: int, edits: Iterable[Edit]) -> str:
    """Makes the edits in some lines of a file, the first of which has this number."""
    above = first_line - 1
    shifted = (replace(each, span=(each.span[0] - above, each.span[1] - above, *each.span[2:])) for each in edits)
    return edited(excerpt.encode(), shifted).decode()


def edited(content: bytes, edits: Iterable[Edit]) -> bytes:
    """Makes the edits of one file, and keeps its encoding and line ends. An edit that is given twice counts once."""
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
    source = content.decode(encoding).encode()
    lines = source.splitlines(keepends=True)
    starts = [0, *accumulate(map(len, lines))]
    line_end = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"

    def range_of(edit: Edit) -> tuple[int, int]:
        line, last_line, column, end_column = edit.span
        return starts[line - 1] + column, starts[last_line - 1] + end_column

    pieces = []
    done = 0
    for edit in sorted(dict.fromkeys(edits), key=lambda edit: (range_of(edit), edit.nesting)):
        start, end = range_of(edit)
        if start < done:
            raise OverlapError(f"two edits change line {edit.span[0]} of {edit.file}")
        pieces += [source[done:start], edit.text.encode().replace(b"\n", line_end)]
        done = end
    return b"".join([*pieces, source[done:]]).decode().encode(encoding)
