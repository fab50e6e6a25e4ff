"""The text of errors, warnings and patch notices."""

import os
import re
import shlex
import sys
import textwrap
import unicodedata
from collections.abc import Iterable

from lightning_inplace.origins import is_users
from lightning_inplace.output.comparison import standing
from lightning_inplace.output.findings import Finding, fold
from lightning_inplace.output.repeats import fold_patches
from lightning_inplace.report import Conflict, Frame, Kind, Patch, Report, Site
from lightning_inplace.text import location, plural, printable, short_path, site_heading, size

WIDTH = 116
MARGIN = " " * 11
_MOST_IN_FULL = 4
_MOST_IN_BRIEF = 12
_VERBS: dict[str, str] = {Kind.SHAPE_ONLY: "reshapes it", Kind.SIBLING_VIEW: "writes next to it"}


def error_text(conflicts: list[Conflict], torch_message: str, notes: Iterable[str], safe_sites: int, offer: str) -> str:
    is_raised = any(not conflict.silent for conflict in conflicts)
    closing = [f"  solve    {printable(command)}"] if is_raised and (command := solve_command()) else []
    if safe_sites:
        were = "was" if safe_sites == 1 else "were"
        closing += labelled("leave", f"{plural(safe_sites, 'other in-place use')} {were} safe in this step")
    for note in notes:
        closing += labelled("note", note)
    parts = [describe(conflicts, offer), "\n".join(closing), torch_message and f"In PyTorch's words: {torch_message}"]
    return "\n\n".join(filter(None, parts))


def solve_command() -> str:
    """The command that would solve this program. Empty in a notebook, under pytest, or at a prompt."""
    main = vars(sys.modules["__main__"])
    if not (is_users(file := main.get("__file__") or "") and os.path.exists(file)):
        return ""
    spec = main.get("__spec__")
    target = ["-m", spec.name.removesuffix(".__main__")] if spec and spec.name != "__main__" else [short_path(file)]
    return shlex.join(["lightning-inplace", "solve", *target, *sys.argv[1:]])


def with_notes(text: str, notes: Iterable[str]) -> str:
    return "\n".join([text, *(line for note in notes for line in labelled("note", note))])


def diagnosis_text(report: Report) -> str:
    """How the run stands, and each finding with its state."""
    findings = f"\n\n{describe(report.conflicts, with_states=True)}" if report.conflicts else ""
    return f"In-place report: {standing(report)}{findings}"


def describe(conflicts: list[Conflict], offer: str = "", with_states: bool = False, with_advice: bool = True) -> str:
    """A headline, then each finding with its two source lines and its advice. `offer` is the way to ask for repair."""

    def state(finding: Finding) -> str:
        return f"[{finding.state}] " if with_states else ""

    def body(finding: Finding) -> list[str]:
        return [*_lines_of(finding), *(["", *_advice_on(finding, offer)] if with_advice else [])]

    findings = fold(conflicts)
    if len(findings) == 1:
        return "\n".join([state(findings[0]) + _title(findings[0]), "", *body(findings[0])])
    lines = [f"{len(findings)} in-place faults"]
    for number, finding in enumerate(findings[:_MOST_IN_FULL], 1):
        lines += ["", f"{number}. {state(finding)}{_title(finding)}", "", *body(finding)]
    if rest := findings[_MOST_IN_FULL:]:
        lines += ["", f"And {len(rest)} more, which the report has in full:"]
        for finding in rest[:_MOST_IN_BRIEF]:
            saved = f", saved {location(finding.first.save)}" if finding.first.save else ""
            lines.append(f"  {state(finding)}written {location(finding.first.write)}{saved}")
    return "\n".join(lines)


def patch_text(patches: list[Patch]) -> str:
    lines = []
    for group in fold_patches(patches):
        lines.append(f"  patched  {site_heading(group.first.site, group.modules)}")
        lines += labelled("", f"{group.first.description} (keeps {size(group.extra_bytes)} more for backward)")
    return "\n".join(lines)


def _title(finding: Finding) -> str:
    context = [finding.first.when] if finding.first.when else []
    if ranks := finding.ranks:
        context.append(f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}")
    if finding.count > len(finding.leading) and not finding.first.carrier:
        context.append(f"{finding.count:,} times")
    title = finding.headline + (", and PyTorch does not notice" if finding.first.silent else "")
    return ("possible: " if finding.first.possible else "") + title + (f" ({', '.join(context)})" if context else "")


def _lines_of(finding: Finding) -> list[str]:
    conflict = finding.first
    tensor = finding.first.tensor
    lines = []
    for line in conflict.story:
        lines += [f"  {line.label:<8} {location(line.frame)}", *_underlined(line.frame, line.remark)]
    if not conflict.carrier:
        if conflict.save and tensor:
            remark = f"keeps {tensor.role}, {tensor.dtype}{tensor.shape}, for backward"
            lines += _excerpt("saved", conflict.save, finding.save_modules, remark)
        lines += _excerpt(finding.write_label, conflict.write, finding.write_modules, write_remark(conflict))
    shown = {location(line.frame) for line in conflict.story}
    writes = (
        [conflict.write, *finding.other_writes] if conflict.carrier and conflict.write_seen else finding.other_writes
    )
    if others := [location(site) for site in writes if location(site) not in shown]:
        more = f" and {len(others) - _MOST_IN_BRIEF} more" if len(others) > _MOST_IN_BRIEF else ""
        lines += labelled("also at", ", ".join(others[:_MOST_IN_BRIEF]) + more)
    return lines


def _advice_on(finding: Finding, offer: str) -> list[str]:
    conflict = finding.first
    lines = []
    if conflict.possible:
        lines += labelled("note", "backward stopped before it came to this tensor, and might never read it")
    lines += labelled("fix", conflict.advice)
    # A refused write can be repaired only if no later line reads its input, unless that is a piece of a whole.
    is_sure = conflict.tensor is not None or (conflict.kind == Kind.PROTECTED_VIEW and bool(conflict.story))
    if offer and conflict.patchable and is_sure and conflict.kind != Kind.UNSEEN:
        cost = f" (keeps up to {size(finding.overwritten_bytes)} more)" if finding.overwritten_bytes else ""
        lines += labelled("or", f"let {offer} patch it{cost}")
    return lines


def write_remark(conflict: Conflict) -> str:
    tensor = conflict.tensor
    if not conflict.write_seen:
        return "the write itself was not seen; this is the nearest known line"
    if conflict.kind == Kind.LOST_WRITE:
        return "writes to a temporary copy, which is then thrown away"
    if conflict.kind == Kind.FREED_GRAPH:
        return "frees what the graph had saved"
    if tensor is None:
        return "PyTorch refuses this write"
    if tensor.current_version == tensor.saved_version:
        return "changes its values, with no check to catch it"
    verb = _VERBS.get(conflict.kind, "overwrites it")
    return f"{verb}: version {tensor.saved_version} -> {tensor.current_version} (a version counts writes)"


def _excerpt(label: str, site: Site, modules: str, remark: str) -> list[str]:
    own, *callers = site.frames
    lines = [f"  {label:<8} {site_heading(site, modules)}", *_underlined(own, remark)]
    for caller in callers:
        lines += [f"    called from {location(caller)}", *_underlined(caller, "")]
    if site.built:
        lines += [f"    built at {location(site.built)}", *_underlined(site.built, "")]
    return lines


def _underlined(frame: Frame, remark: str) -> list[str]:
    indent = " " * 6
    if not frame.source.strip():
        return [f"{indent}(no source) {remark}".rstrip()]
    pieces = frame.source[: frame.start].lstrip(), frame.source[frame.start : frame.end], frame.source[frame.end :]
    before, marked, after = (printable(piece.replace("\t", " ")) for piece in pieces)
    carets = indent + " " * columns(before) + "^" * max(columns(marked), 1)
    fits = len(carets) + len(remark) < WIDTH or not remark
    remarks = [f"{carets} {remark}".rstrip()] if fits else [carets, indent + remark]
    return [(indent + before + marked + after).rstrip(), *remarks]


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in text)


def labelled(label: str, text: str) -> list[str]:
    paragraphs = map(printable, text.splitlines())
    first, *rest = [line for paragraph in paragraphs for line in wrapped(paragraph, WIDTH - len(MARGIN))] or [""]
    return [f"  {label:<8} {first}", *(MARGIN + line for line in rest)]


def wrapped(paragraph: str, room: int) -> list[str]:
    """Code in backticks stays on one line, so that it can be copied."""
    glued = re.sub("`.*?`", lambda code: code[0].replace(" ", "\0"), paragraph)
    lines = textwrap.wrap(glued, room, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
