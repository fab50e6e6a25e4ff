"""Turns a report into what the page draws: repeats folded, culprits marked, and source lines cut at their carets."""

import base64
import shlex
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from lightning_inplace.dashboard.hunks import Hunk, split_diff
from lightning_inplace.output.comparison import (
    NO_END,
    NO_END_REMARK,
    PARTS,
    TIME_PARTS,
    cold_times,
    compare,
    is_unfinished,
    standing,
)
from lightning_inplace.output.findings import Finding, fold
from lightning_inplace.output.message import write_remark
from lightning_inplace.output.repeats import fold_audit, fold_patches
from lightning_inplace.report import Frame, Growth, Memory, Report, Saving, Site, Status
from lightning_inplace.text import fold_names, printable, short_path

View = dict[str, Any]


def run_view(report: Report) -> View:
    """What the picker says of a run."""
    is_empty = report.status == Status.OK and not report.tracked_batches
    state = "nothing tracked" if is_empty else printable(report.status)
    if report.memory is not None and report.memory.ran_out:
        state = "out of memory"
    elif is_unfinished(report):
        state = NO_END if report.status == Status.OK else f"{NO_END}, {state}"
    if ignored := sum(conflict.ignored for conflict in report.conflicts):
        state += f", {ignored:,} ignored"
    return {
        "state": state + (", with gaps" if report.unchecked and report.status != Status.FAILED else ""),
        "tone": _tone(report),
        "outcome": standing(report),
        "open_faults": sum(conflict.is_open for conflict in report.conflicts),
        "script": printable(report.script),
        "model": printable(report.model),
    }


def comparison_view(before: Report, after: Report) -> View:
    comparison = compare(before, after)
    return {
        "before": run_view(before) | {"tracked_batches": before.tracked_batches},
        "after": run_view(after) | {"tracked_batches": after.tracked_batches},
        "warnings": [printable(warning) for warning in comparison.warnings],
        "findings": [{"fate": fate.value, **_finding(finding, [])} for fate, finding in comparison.findings],
        "like_inputs": comparison.like_inputs,
        "totals": [asdict(total) for total in comparison.totals],
        "layers": [asdict(layer) for layer in comparison.layers],
    }


def report_view(report: Report, diff: bytes = b"", folder: str = "") -> View:
    """`diff` is the bytes of the `fix.diff` in `folder`."""
    hunks = split_diff(report.diff)
    findings = sorted(fold(report.conflicts), key=lambda finding: finding.first.ignored)
    return {
        **run_view(report),
        "no_end": is_unfinished(report) and NO_END_REMARK,
        "cold_times": cold_times(report),
        "memory": _memory(report.memory) if report.memory else None,
        "savings": [_saving(saving) for saving in report.savings],
        "error": "\n".join(map(printable, report.error.splitlines())),
        "unchecked": [printable(gap) for gap in report.unchecked],
        "tracked_batches": report.tracked_batches,
        "whole_step": asdict(report.whole_step) if report.whole_step else None,
        "step_time": report.step_time
        and [{"key": key, "title": title, "ms": getattr(report.step_time, key)} for key, title in TIME_PARTS.items()],
        "peak_allocated_bytes": report.peak_allocated_bytes,
        "notes": report.notes,
        "diff": report.diff,
        "diff_base64": base64.b64encode(diff).decode(),
        "apply": _way_to_apply(report.diff_root, folder, "fix.diff"),
        "solutions": [
            {
                "name": printable(each.name),
                "edits": list(map(printable, each.edits)),
                "evidence": printable(each.evidence),
                "diff": each.diff,
                "apply": _way_to_apply(report.diff_root, folder, each.name),
            }
            for each in report.solutions
        ],
        "attempts": [
            {"edit": printable(each.edit), "result": printable(each.result), "passed": each.passed}
            for each in report.attempts
        ],
        "hunks": [asdict(hunk) for hunk in hunks],
        "findings": [_finding(finding, hunks) for finding in findings],
        "layers": _layers(report),
        "patches": [
            {
                "site": _site(group.first.site, group.modules),
                "description": group.first.description or group.first.action,
                "extra_bytes": group.extra_bytes,
            }
            for group in fold_patches(report.patches)
        ],
        "audit": [
            {
                "site": _site(group.first.site, group.modules),
                "count": group.count,
                "checked": group.first.checked,
                "safe": group.first.safe and group.first.checked,
                "built": group.first.site.built and _frame(group.first.site.built),
                "reason": group.first.reason,
                "peak_bytes_saved": group.peak_bytes_saved,
                "ms_saved": group.ms_saved,
                "spared_bytes": group.spared_bytes,
            }
            for group in fold_audit(report.audit)
        ],
    }


def _way_to_apply(root: str, folder: str, name: str) -> View:
    if root and folder and "://" not in folder:
        command = f"cd {shlex.quote(root)} && git apply {shlex.quote(f'{folder}/{name}')}"
        return {"where": "To make it last, run this on the machine that trained:", "command": printable(command)}
    where = f"To make it last, download it to {printable(root) or 'the top of your repository'}, and run this there:"
    return {"where": where, "command": printable(f"git apply {shlex.quote(name)}")}


def _tone(report: Report) -> str:
    """The verdict's colour. It is good only if the run is over, something was checked, and nothing is amiss."""
    if report.status == Status.FAILED or report.error:
        return "bad"
    if report.status == Status.WARNED or report.unchecked or any(each.is_open for each in report.conflicts):
        return "warning"
    if any(each.ignored for each in report.conflicts):
        return "plain"
    has_evidence = (report.tracked_batches or report.conflicts) and not is_unfinished(report)
    return "good" if has_evidence and report.status in (Status.OK, Status.REPAIRED) else "plain"


def _memory(memory: Memory) -> View:
    moments = memory.timeline or [memory]
    # Several moments may hold as much. The one to mark is the one that the report names.
    peak = max(moments, key=lambda each: (each.total_bytes, (each.phase, each.module) == (memory.phase, memory.module)))
    if memory.ran_out and moments[-1].total_bytes == memory.peak_bytes:
        peak = moments[-1]
    return {
        "peak_bytes": memory.peak_bytes,
        "phase": printable(memory.phase),
        "module": printable(memory.module),
        "module_class": printable(memory.module_class),
        "device": printable(memory.device),
        "step": memory.step,
        "ran_out": memory.ran_out,
        "withheld": [printable(sentence) for sentence in memory.withheld],
        "largest_activations": [
            {"modules": printable(fold_names(each.modules)), "module_class": each.module_class, "bytes": each.nbytes}
            for each in memory.largest_activations
        ],
        "growth": _growth(memory.growth) if memory.growth else None,
        "parts": [{"key": part, "title": title, "bytes": getattr(memory, part)} for part, title in PARTS.items()],
        "peak_index": next(index for index, each in enumerate(moments) if each is peak),
        "timeline": [
            {"phase": each.phase, "module": printable(each.module), "bytes": [getattr(each, part) for part in PARTS]}
            for each in moments
        ],
    }


def _growth(growth: Growth) -> View:
    return {
        "bytes_per_step": growth.bytes_per_step,
        "holder": printable(growth.holder),
        "advice": printable(growth.advice),
        "lines": [_frame(frame) for frame in growth.site.frames] if growth.site else [],
    }


def _saving(saving: Saving) -> View:
    return asdict(saving) | {
        "modules": printable(fold_names(saving.modules)),
        "lines": [_frame(frame) for frame in saving.lines],
    }


def _finding(finding: Finding, hunks: list[Hunk]) -> View:
    conflict = finding.first
    # A fix edits the write itself, or the line that built the module that writes.
    editable = [frame for each in finding.conflicts for frame in (*each.write.frames, each.write.built) if frame]
    return {
        "headline": finding.headline,
        "kind": conflict.kind,
        "count": finding.count,
        "ranks": finding.ranks,
        "when": conflict.when,
        "repaired": conflict.repaired,
        "ignored": conflict.ignored,
        "silent": conflict.silent,
        "possible": conflict.possible,
        "patchable": conflict.patchable,
        "write_seen": conflict.write_seen,
        "write_remark": write_remark(conflict),
        "advice": conflict.advice,
        "carrier": conflict.carrier and printable(conflict.carrier),
        "cure": conflict.cure,
        "story": [
            {"label": printable(line.label), "frame": _frame(line.frame), "remark": printable(line.remark)}
            for line in conflict.story
        ],
        "also_at": [_frame(site.frames[0]) for site in _writes_not_shown(finding)],
        "tensor": asdict(conflict.tensor) if conflict.tensor else None,
        "save": _site(conflict.save, finding.save_modules) if conflict.save else None,
        "write": _site(conflict.write, finding.write_modules),
        "stacks": {
            name: [_frame(frame) for frame in site.stack]
            for name, site in (("save", conflict.save), ("write", conflict.write))
            if site and len(site.stack) > 1
        },
        "hunks": [asdict(hunk) for hunk in hunks if conflict.patchable and any(map(hunk.covers, editable))],
    }


def _writes_not_shown(finding: Finding) -> list[Site]:
    conflict = finding.first
    shown = {(line.frame.file, line.frame.line) for line in conflict.story}
    writes = [conflict.write] if conflict.carrier and conflict.write_seen else []
    return [site for site in (*writes, *finding.other_writes) if (site.file, site.line) not in shown]


def _layers(report: Report) -> list[View]:
    # Where a carrier is named, the training code is at fault, and no layer is.
    layer_faults = [conflict for conflict in report.conflicts if not (conflict.carrier or conflict.ignored)]
    marked = {
        "writes": {conflict.write.module for conflict in layer_faults if conflict.write_seen},
        "saves": {conflict.save.module for conflict in layer_faults if conflict.save},
        "patched": {patch.site.module for patch in report.patches},
        "ignored": {conflict.write.module for conflict in report.conflicts if conflict.ignored and conflict.write_seen},
    }
    batches = report.whole_step and report.whole_step.batches
    return [
        vars(layer) | {"marks": [mark for mark, names in marked.items() if layer.name in names], "of_batches": batches}
        for layer in report.layers
    ]


def _site(site: Site, modules: str) -> View:
    return {
        "modules": printable(modules),
        "module_class": printable(site.module_class),
        "op": site.op,
        "frames": [_frame(frame) for frame in site.frames],
        "built": _frame(site.built) if site.built else None,
    }


def _frame(frame: Frame) -> View:
    """Cuts the line here, because JavaScript counts characters differently."""
    before = frame.source[: frame.start]
    running = frame.source[frame.start : frame.end]
    after = frame.source[frame.end :]
    parts = (before.lstrip(), running, after.rstrip()) if running else (frame.source.strip(), "", "")
    return {
        "file": frame.file,
        "label": _file_label(frame.file),
        "line": frame.line,
        "function": frame.function,
        "source": [printable(part.replace("\t", " ")) for part in parts],
    }


def _file_label(file: str) -> str:
    """The run may come from another machine, so a path that cannot be shortened keeps only its end."""
    path = PurePath(short_path(file))
    return printable("/".join(path.parts[-2:]).replace("//", "/") if path.is_absolute() else str(path)) if file else ""
