"""The lines that a run prints."""

import os
import re
import shlex
import sys

from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.output import terminal
from lightning_inplace.output.memory_text import growth_lines
from lightning_inplace.output.message import describe, patch_text
from lightning_inplace.report import Conflict, Patch, Report, Status
from lightning_inplace.text import location, plural, printable, short_path


def say(text: str) -> None:
    with logging_io_errors("print"):
        # If a tqdm progress bar may be on show, tqdm keeps the text clear of it.
        write = sys.modules["tqdm"].tqdm.write if sys.modules.get("tqdm") else print
        write(terminal.styled(f"lightning-inplace: {text}", sys.stderr), file=sys.stderr)


def verdict(report: Report, steps: int, report_path: str | None) -> str:
    """One line on the tracked steps, and more if memory grows."""
    checked = plural(steps, "step") if steps else plural(report.tracked_batches, "batch")
    checked += f" ({plural(len(report.audit), 'in-place site')})"
    if report.conflicts or report.status == Status.REPAIRED:
        counts = {
            "repaired": sum(conflict.repaired for conflict in report.conflicts),
            "still open": sum(conflict.is_open for conflict in report.conflicts),
            "ignored": sum(conflict.ignored for conflict in report.conflicts),
        }
        found = " and ".join(f"{plural(count, 'conflict')} {state}" for state, count in counts.items() if count)
        text = f"{found or 'nothing new'} in {checked}"
    elif not report.tracked_batches:
        text = "no step was tracked"
    else:
        text = f"{'nothing found' if report.unchecked else 'no in-place fault'} in {checked}"
    if report.unchecked and report.tracked_batches:
        text += ", but not everything was checked"
    text += f"; see {short_path(report_path)}" if report_path else ""
    return "\n  ".join([text, *growth_lines(report.memory.growth if report.memory else None)])


def repair_notice(conflicts: list[Conflict], patches: list[Patch], report_path: str | None, remedy: list[str]) -> str:
    lines = [f"{describe(conflicts)}\n" if conflicts else "a fault was repaired", patch_text(patches)]
    lines.append("  The step has the gradient of its forward pass as written, and training goes on.")
    lines += [f"  report   {short_path(report_path)}"] if report_path else []
    return "\n".join([*lines, *(f"  {printable(line)}" for line in remedy)])


def brief_repair_notice(patches: list[Patch]) -> str:
    lines = dict.fromkeys(location(patch.site) for patch in patches)
    return f"repaired the write at {', '.join(lines)}, and training goes on"


def apply_command(root: str, diff_path: str) -> str:
    """How to apply a diff whose paths start from `root`."""
    if "://" in diff_path:
        return f"download {diff_path}, and run git apply on it in {root}"
    arguments = ["apply", short_path(diff_path)] if os.getcwd() == root else ["-C", root, "apply", diff_path]
    return f"git {' '.join(map(_windows_word if sys.platform == 'win32' else shlex.quote, arguments))}"


def _windows_word(text: str) -> str:
    """cmd.exe knows only double quotes, and Git Bash drops a bare backslash."""
    text = text.replace("\\", "/")
    return text if re.fullmatch(r"[\w./:-]+", text) else f'"{text}"'
