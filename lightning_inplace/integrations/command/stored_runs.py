"""`lightning-inplace show` and `compare`, which read stored reports and need no torch."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

import fsspec

from lightning_inplace.integrations.command.comparison_text import comparison_text
from lightning_inplace.output import terminal
from lightning_inplace.output.comparison import compare, is_unfinished, standing
from lightning_inplace.output.folders import REPORT
from lightning_inplace.report import Report
from lightning_inplace.text import plural, printable

_RUN = "a report.json, its folder, or the log folder that holds inplace/; local or an fsspec URL"
_UNFINISHED = "This run has not finished: it is still going, or it was killed."


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"lightning-inplace {arguments[0]}", allow_abbrev=False)
    if arguments[0] == "show":
        parser.description, names, render = "Prints a stored report.", ["RUN"], _shown
    else:
        parser.description = "Prints what changed between two runs: faults, peak memory and layers."
        names, render = ["BEFORE", "AFTER"], _compared
    for name in names:
        parser.add_argument(name, help=_RUN)
    paths = list(vars(parser.parse_args(arguments[1:])).values())
    try:
        runs = [(path, _load(path)) for path in paths]
    except ValueError as error:
        parser.error(printable(str(error)))
    try:
        text = render(runs)
    except (AttributeError, TypeError, ValueError) as error:  # loading does not check the type of each figure
        parser.error(printable(f"cannot read {' or '.join(paths)}: its fields are damaged ({error})"))
    try:
        print(terminal.styled(text, sys.stdout), flush=True)
    except BrokenPipeError:  # as under `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _load(path: str) -> Report:
    try:
        filesystem, location = fsspec.url_to_fs(path)
        if not path or not filesystem.exists(location):
            raise ValueError(f"cannot find {path!r}")
        for inside in ("", f"/{REPORT}", f"/inplace/{REPORT}"):
            if filesystem.isfile(location + inside):
                return Report.load(path.rstrip("/") + inside)
        nearby = sorted(
            found for depth in ("*", "*/inplace") for found in filesystem.glob(f"{location}/{depth}/{REPORT}")
        )
        has_events = bool(filesystem.glob(f"{location}/*tfevents*"))
    except (ImportError, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    example = path.rstrip("/") + nearby[-1].removeprefix(location).removesuffix(f"/{REPORT}") if nearby else ""
    elsewhere = ". If the run was given a dirpath, name that folder" if has_events else ""
    raise ValueError(f"{path!r} holds no {REPORT}" + (f". Name one run, such as {example}" if example else elsewhere))


def _shown(runs: list[tuple[str, Report]]) -> str:
    ((path, report),) = runs
    remarks = [_UNFINISHED] if is_unfinished(report) else []
    return "\n".join([_title(path, report), *remarks, *_newer_runs(path), "", str(report)])


def _newer_runs(path: str) -> list[str]:
    """A default folder keeps the first run, which is seldom the one that the user is after."""
    filesystem, location = fsspec.url_to_fs(path)
    with suppress(OSError):
        found = (re.fullmatch(r".*/run_(\d+)/[^/]+", each) for each in filesystem.glob(f"{location}/run_*/{REPORT}"))
        if numbers := [int(match[1]) for match in found if match]:
            return [
                printable(f"This is the first run in this folder. The newest is {path.rstrip('/')}/run_{max(numbers)}.")
            ]
    return []


def _compared(runs: list[tuple[str, Report]]) -> str:
    lines = []
    for side, (path, report) in zip(("before", "after"), runs, strict=True):
        state = f"{printable(standing(report))} ({plural(report.tracked_batches, 'batch')} tracked)"
        lines += [f"{side:8}{_title(path, report)}", f"{'':8}{state}"]
    return "\n".join([*lines, "", comparison_text(compare(runs[0][1], runs[1][1]))])


def _title(path: str, report: Report) -> str:
    what = ", ".join(filter(None, [report.script, report.model]))
    return printable(f"{path} ({what})" if what else path)
