"""`lightning-inplace show` and `compare`, which read stored reports and need no torch."""

import argparse
import io
import os
import posixpath
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import fsspec

from lightning_inplace.integrations.command.comparison_text import comparison_text
from lightning_inplace.output import terminal
from lightning_inplace.output.comparison import NO_END_REMARK, compare, is_unfinished, standing
from lightning_inplace.output.folders import REPORT
from lightning_inplace.report import Report
from lightning_inplace.text import plural, printable

_LEVELS_SEARCHED = 2  # a Lightning logger writes to `save_dir/name/version`
_RUN = "a report.json, or a folder, which means its newest run; local or an fsspec URL"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"lightning-inplace {arguments[0]}", allow_abbrev=False)
    render: Callable[..., str]
    if arguments[0] == "show":
        parser.description = "Prints a stored report."
        names = ["RUN"]
        render = _shown
    else:
        parser.description = "Prints what changed between two runs: faults, peak memory and layers."
        names = ["BEFORE", "AFTER"]
        render = _compared
    for name in names:
        parser.add_argument(name, help=_RUN)
    paths = list(vars(parser.parse_args(arguments[1:])).values())
    try:
        text = render(*paths)
    except (ImportError, OSError, RecursionError, ValueError) as error:
        parser.error(printable(str(error)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(terminal.styled(text, sys.stdout), flush=True)
    except BrokenPipeError:  # as under `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _runs_at(path: str) -> list[str]:
    """The runs that a path may mean, oldest first: those in the folder or, if it has none, the nearest below it."""
    filesystem, location = fsspec.url_to_fs(path)
    if not path or not filesystem.exists(location):
        raise ValueError(f"cannot find {path!r}")
    if not filesystem.isdir(location):
        return [path]

    def names_in(inside: str, without: str = "") -> list[str]:
        with suppress(PermissionError):  # as for lost+found
            entries = filesystem.ls(location + inside, detail=True) if filesystem.isdir(location + inside) else []
            return sorted(posixpath.basename(each["name"].rstrip("/")) for each in entries if each["type"] != without)
        return []

    def runs_in(parent: str) -> list[str]:
        homes = [parent, f"{parent}/inplace"]
        later = [f"{home}/{name}" for home in homes for name in names_in(home) if re.fullmatch(r"run_\d+", name)]
        found = [inside for inside in homes + later if filesystem.isfile(f"{location}{inside}/{REPORT}")]
        if found[:2] == homes:
            try:
                Report.load(path.rstrip("/") + parent)
            except ValueError:  # it is the script's own, and ours went into `inplace`
                return found[1:]
        return found

    def age(inside: str) -> tuple[str, list[int]]:
        """A run's marker has its start in its name, which outlasts a copy of the folder."""
        marker = max((name for name in names_in(inside) if name.startswith(".run-")), default="")
        return marker, [int(number) for number in re.findall(r"\d+", inside)]

    found = runs_in("")
    parents = [""]
    for _ in range(_LEVELS_SEARCHED):
        if not found:
            parents = [f"{parent}/{name}" for parent in parents for name in names_in(parent, without="file")]
            found = [inside for parent in parents for inside in runs_in(parent)]
    if not found:
        has_events = any("tfevents" in name for name in names_in(""))
        raise ValueError(
            f"{path!r} holds no {REPORT}" + ". If the run was given a dirpath, name that folder" * has_events
        )
    return [path.rstrip("/") + inside if inside else path for inside in sorted(found, key=age)]


def _shown(path: str) -> str:
    *earlier, newest = _runs_at(path)
    report = Report.load(newest)
    lines = [_title(newest, report)]
    if earlier:
        previous = f"{earlier[-1].rstrip('/')}/{REPORT}"
        lines.append(printable(f"This is the newest of {len(earlier) + 1:,} runs. The one before it is {previous}."))
    if is_unfinished(report):
        lines.append(NO_END_REMARK)
    return "\n".join([*lines, "", str(report)])


def _compared(before: str, after: str) -> str:
    earlier = _runs_at(before)
    after = _runs_at(after)[-1]
    # A folder that holds the run after means the run before that one.
    locations = [fsspec.url_to_fs(path)[1].removesuffix(f"/{REPORT}") for path in (*earlier, after)]
    before = earlier[locations.index(locations[-1]) - 1]
    reports = [Report.load(before), Report.load(after)]
    lines = []
    for side, path, report in zip(("before", "after"), (before, after), reports, strict=True):
        state = f"{printable(standing(report))} ({plural(report.tracked_batches, 'batch')} tracked)"
        lines += [f"{side:8}{_title(path, report)}", f"{'':8}{state}"]
    return "\n".join([*lines, "", comparison_text(compare(*reports))])


def _title(path: str, report: Report) -> str:
    what = ", ".join(filter(None, [report.script, report.model]))
    return printable(f"{path} ({what})" if what else path)
