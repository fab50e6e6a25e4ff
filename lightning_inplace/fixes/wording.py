"""Puts edits into words, for the advice. They are the very edits that the diff makes."""

from collections.abc import Callable, Collection
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from lightning_inplace.fixes.changes import Change, Edit
from lightning_inplace.report import Frame
from lightning_inplace.text import location

if TYPE_CHECKING:
    from lightning_inplace.fixes.rewriting import Rewriter

_GISTS = {
    Change.SET_FALSE: "set inplace=False",
    Change.SLICE: "take the pieces as slices",
    Change.EXPAND: "write out of place",
    Change.DROP_UNDERSCORE: "write out of place",
    Change.INSERT_BEFORE: "write to a copy",
}


def in_words(edits: Collection[Edit], rewriter_of: Callable[[str], "Rewriter"]) -> str:
    """`write out of place: model.py:12 becomes `h = h + x`.`"""
    phrases = []
    for path in sorted({edit.file for edit in edits}):
        for first, old_lines, new_lines in rewriter_of(path).statements(edit for edit in edits if edit.file == path):
            changes = SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_opcodes()
            for _, start, end, new_start, new_end in (each for each in changes if each[0] != "equal"):
                new = [f"`{line.strip()}`" for line in new_lines[new_start:new_end]]
                added = len(new) - (end - start)
                # Lines that are put in front of a changed one come first, so that the line numbers stay true.
                if added:
                    phrases.append(f"before {location(Frame(path, first + start))}, add {', '.join(new[:added])}")
                for number, line in enumerate(new[added:], first + start):
                    phrases.append(f"{location(Frame(path, number))} becomes {line}")
    gist = _GISTS.get(min((edit.change for edit in edits), key=lambda change: change.value), "let backward keep a copy")
    return f"{gist}: {', and '.join(phrases)}."
