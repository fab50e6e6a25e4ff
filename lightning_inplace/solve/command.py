"""The `solve` command: its options, what it prints, and the files that it writes."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_inplace.diagnosis.conflicts import merge, open_silent
from lightning_inplace.integrations.loop import new_publisher
from lightning_inplace.output import terminal
from lightning_inplace.output.folders import CHOICES, DIFF
from lightning_inplace.output.message import describe, labelled
from lightning_inplace.output.notices import apply_command
from lightning_inplace.output.solutions import solution_text
from lightning_inplace.report import Attempt, Conflict, Frame, Report, Site, Solution, Status
from lightning_inplace.solve.judge import Trials
from lightning_inplace.solve.sandbox.process import Script, Stopped
from lightning_inplace.solve.search import Progress, Search
from lightning_inplace.solve.trial import Mode, Outcome
from lightning_inplace.solve.versions import Verdict, Version
from lightning_inplace.text import plural, printable, short_path


class _Printer(Progress):
    """Shows the search as it goes, and gathers the faults that it meets."""

    def __init__(self) -> None:
        self.conflicts: list[Conflict] = []

    def found(self, conflicts: list[Conflict], version: Version) -> None:
        if new := merge(self.conflicts, [_as_written(each, version) for each in conflicts]):
            _say(f"\n{describe(new, with_advice=False)}\n")

    def trying(self, summary: str) -> None:
        _say("\n".join(labelled("trying", summary)))

    def tried(self, attempt: Attempt) -> None:
        _say("\n".join(labelled("", attempt.result)))


def solve(script: Script, dirpath: str | None, timeout: float, applies: bool) -> int:
    """Returns the exit status."""
    trials = Trials(script, timeout)
    printer = _Printer()
    search = Search(trials, printer)
    versions: list[Version] = []
    first = Outcome()
    ending = "no edit has passed."
    _say(f"lightning-inplace: running {printable(script.target)} until it fails, for {timeout:g} seconds at most")
    try:
        first = search.diagnose(Version())
        if not (first.problems or first.has_failed or first.report.conflicts):
            return _end_without_fault(first, trials.run(Version(), Mode.PLAIN) if first.met_compiled else first)
        versions = search.solve(Version()) if first.problems else []
    except Stopped as stopped:
        ending = f"nothing is claimed. {stopped}"
        if not printer.conflicts:
            _say("\n".join(filter(None, [_quoted(stopped.output), f"lightning-inplace: {ending}"])))
            return 1
    printer.found(first.report.conflicts, Version())
    is_sure = bool(versions) and versions[0].verdict is not Verdict.CHOICE
    report = _report_of(first, printer.conflicts, search, versions, [DIFF] if is_sure else CHOICES)
    report.script = os.path.basename(script.target)
    diffs = [version.diff().content for version in versions]
    publisher = new_publisher(dirpath, os.getcwd(), None)
    folder = publisher.publish(report, diffs[0] if is_sure else b"", report.tracked_batches, [] if is_sure else diffs)
    runs = plural(trials.count, "run")
    if is_sure:
        _show(f"lightning-inplace: solved in {runs} of the script")
    elif versions:
        found = "1 edit trains" if len(versions) == 1 else f"{len(versions)} edits train"
        _show(f"lightning-inplace: {found}, after {runs} of the script. Only you can say what is meant.")
    else:
        _show(f"lightning-inplace: {ending}")
        advice = [each.advice for each in printer.conflicts if not each.carrier] if printer.conflicts else [first.error]
        _show("\n".join(line for each in dict.fromkeys(advice) for line in labelled("note", each)))
    for solution in report.solutions:
        _show(
            solution_text(
                solution,
                "" if applies and is_sure else folder and apply_command(report.diff_root, f"{folder}/{solution.name}"),
            )
        )
    is_applied = (
        _apply(versions[0], folder and apply_command(report.diff_root, f"{folder}/{DIFF}"))
        if applies and is_sure
        else False
    )
    silent = open_silent(search.diagnose(versions[0]).report.conflicts) if is_sure else []
    if silent:
        _show(f"These faults raise no error, and are still open:\n\n{describe(silent)}")
    if folder:
        _show("\n".join(labelled("report", short_path(f"{folder}/report.json"))))
    return 0 if is_sure and not silent and (is_applied if applies else folder) else 1


def _end_without_fault(outcome: Outcome, compiled: Outcome) -> int:
    if compiled.has_failed:
        _say(_quoted(f"{compiled.details}\n{compiled.error}"))
        _say("lightning-inplace: no edit was found. The script fails only when it is compiled.")
        return 1
    checked = plural(outcome.passes, "backward pass")
    if outcome.error:
        _say(_quoted(f"{outcome.details}\n{outcome.error}"))
        _say(f"lightning-inplace: nothing is claimed. The script stopped on an error of another kind, after {checked}.")
        return 1
    gaps = [line for gap in outcome.report.unchecked for line in labelled("note", gap)]
    found = "nothing found, but not everything was checked" if gaps else "no in-place fault"
    _show("\n".join([f"lightning-inplace: {found}. The script ran to its end, with {checked}.", *gaps]))
    return 0


def _report_of(
    first: Outcome, conflicts: list[Conflict], search: Search, versions: list[Version], names: Sequence[str]
) -> Report:
    """It describes the script as it is on disk, where nothing has been repaired."""
    is_silent = bool(conflicts) and all(conflict.silent for conflict in conflicts)
    status = Status.WARNED if is_silent else Status.FAILED
    report = dataclasses.replace(first.report, conflicts=conflicts, patches=[], diff="", notes=[], has_ended=True)
    report.status = status.value
    report.error = first.error
    report.attempts = search.attempts
    for name, version in zip(names, versions, strict=False):
        diff = version.diff()
        report.solutions.append(Solution(name, [step.summary for step in version.steps], _evidence(version), diff.text))
        report.diff_root = diff.root
        report.diff = diff.text if name == DIFF else ""
    return report


def _evidence(version: Version) -> str:
    updates = plural(min((step.updates for step in version.steps if step.updates), default=0), "update")
    meanings = list(dict.fromkeys(step.meaning for step in version.steps if step.meaning))
    checked = {
        Verdict.SAME: f"The same gradients as your code as written, over {updates}.",
        Verdict.NEWER: f"With each step undone, the gradients are those of your code as written, over {updates}.",
        Verdict.RUNS: "Your code as written gives no gradients that this could be compared with.",
        Verdict.CHOICE: "",
    }
    last_run = f"Under plain PyTorch, the edited script {version.last_run}."
    return " ".join(filter(None, [*meanings, checked[version.verdict], last_run]))


def _as_written(value: Any, version: Version) -> Any:
    """A copy with the line numbers of the files on disk, and with no repair."""
    if isinstance(value, list):
        return [_as_written(each, version) for each in value]
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {name: _as_written(each, version) for name, each in vars(value).items()}
    if isinstance(value, (Frame, Site)):
        fields["line"] = version.original_line(value.file, value.line)[1]
    return type(value)(**fields | ({"repaired": False} if isinstance(value, Conflict) else {}))


def _apply(version: Version, by_hand: str | None) -> bool:
    """Edits the files, if git can bring each back as it is now."""
    for path, (before, _) in version.files.items():
        if Path(path).read_bytes() != before:
            obstacle = f"{short_path(path)} has changed since it was run. Run solve again."
        elif not _is_in_git(path):
            obstacle = f"git does not hold the present text of {short_path(path)}. Commit or stage it first."
            obstacle += f" Or apply the diff yourself: `{by_hand}`" if by_hand else ""
        else:
            continue
        _show("\n".join(labelled("refused", f"no file was edited, as {obstacle}")))
        return False
    for path, (_, after) in version.files.items():
        Path(path).write_bytes(after)
    _show("\n".join(labelled("edited", ", ".join(map(short_path, version.files)))))
    return True


def _is_in_git(path: str) -> bool:
    """By the hash of its content, since `git diff` believes a file that is marked as unchanged."""
    folder, name = os.path.split(path)
    try:
        held, present = (
            subprocess.check_output(["git", "-C", folder, *arguments], stderr=subprocess.DEVNULL)
            for arguments in (["rev-parse", f":./{name}"], ["hash-object", "--", name])
        )
    except (OSError, subprocess.CalledProcessError):
        return False
    return held == present


def _quoted(output: str) -> str:
    return "\n".join(f"  | {printable(line)}" for line in output.strip("\n").splitlines())


def _say(text: str) -> None:
    print(terminal.styled(text, sys.stderr), file=sys.stderr, flush=True)


def _show(text: str) -> None:
    if text:
        print(terminal.styled(f"\n{text}", sys.stdout), flush=True)
