"""Puts edits into words, for the advice. They are the very edits that the diff makes."""

import difflib
from collections import defaultdict
from importlib.util import decode_source

from lightning_inplace.repair.diff.edits import Change, Edit
from lightning_inplace.report import Frame
from lightning_inplace.source.program import Program
from lightning_inplace.text import location

_GISTS = {
    Change.SET_FALSE: "set inplace=False",
    Change.EXPAND: "write out of place",
    Change.DROP_UNDERSCORE: "write out of place",
    Change.INSERT_BEFORE: "write to a copy",
    Change.INSERT_AFTER: "write to a copy",
}


def in_words(edits: frozenset[Edit], program: Program) -> str:
    """`write out of place: model.py:12 becomes `h = h + x`.`"""
    from lightning_inplace.repair.diff.rewriting import rewrite  # libcst is slow to import

    by_file: defaultdict[str, list[Edit]] = defaultdict(list)
    for edit in edits:
        by_file[edit.file].append(edit)
    phrases = []
    for path, own in sorted(by_file.items()):
        file = program.file(path)
        new_lines = decode_source(rewrite(file, own)).split("\n")
        for _, start, end, new_start, new_end in _changes(file.lines, new_lines):
            new = [f"`{line.strip()}`" for line in new_lines[new_start:new_end]]
            added = len(new) - (end - start)
            # Lines that are put in front of a changed one come first, so that the line numbers stay true.
            phrases += [f"before {location(Frame(path, start + 1))}, add {', '.join(new[:added])}"] if added else []
            phrases += [
                f"{location(Frame(path, number))} becomes {line}" for number, line in enumerate(new[added:], start + 1)
            ]
    gist = _GISTS.get(min((edit.change for edit in edits), key=lambda change: change.value), "let backward keep a copy")
    return f"{gist}: {', and '.join(phrases)}."


def _changes(old: list[str], new: list[str]) -> list[tuple[str, int, int, int, int]]:
    return [
        each for each in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if each[0] != "equal"
    ]
