"""Puts a candidate into words, for the advice. Its edits are the very ones that the diff makes."""

from itertools import groupby

from lightning_inplace.fixes.edits import Candidate, edited_excerpt
from lightning_inplace.report import Frame
from lightning_inplace.source.program import Program
from lightning_inplace.text import location


def in_words(candidate: Candidate, program: Program) -> str:
    """`write out of place: model.py:12 becomes `h = h + x`.`"""
    phrases = []
    in_order = sorted(candidate.edits, key=lambda edit: (edit.file, edit.span[0]))
    for (path, first), group in groupby(in_order, key=lambda edit: (edit.file, edit.span[0])):
        edits = list(group)
        old = program.file(path).lines[first - 1 : max(edit.span[1] for edit in edits)]
        *added, new = (f"`{line.strip()}`" for line in edited_excerpt("\n".join(old), first, edits).split("\n"))
        where = location(Frame(path, first))
        if added:
            phrases.append(f"before {where}, add {', '.join(added)}")
        if new != f"`{old[0].strip()}`":
            phrases.append(f"{where} becomes {new}")
    return f"{candidate.summary}: {', and '.join(phrases)}."
