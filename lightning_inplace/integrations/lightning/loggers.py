"""Tells the Trainer's loggers of faults and repairs. A healthy run gives none of them a row or a step."""

import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.integrations.lightning import internals
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.output.comparison import NO_END, is_unfinished
from lightning_inplace.output.folders import DIFF, REPORT
from lightning_inplace.output.message import diagnosis_text
from lightning_inplace.report import Conflict, Report, Status
from lightning_inplace.text import location, plural

_DIAGNOSIS = "diagnosis.txt"
# By the logger's id, since one need not be hashable: the conflicts of the fits that it has served.
_CONFLICTS: dict[int, dict[tuple[object, ...], Conflict]] = {}


class Loggers:
    """Sends only what has changed since the last report."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._counts: dict[str, float] = {}
        self._facts: dict[str, str | int] = {}
        self._files: dict[str, bytes] = {}

    def publish(self, report: Report, diff: bytes) -> None:
        if not self._trainer.is_global_zero:
            return
        if earlier := self._earlier_faults(report):
            note = (
                f"An earlier fit with this logger left {plural(len(earlier), 'conflict')} open, "
                f"the first at {location(earlier[0].write)}. Its own report has the details."
            )
            report.notes += [] if note in report.notes else [note]
            # A logger has one status for all of its fits.
            has_failed = report.status == Status.FAILED or not all(conflict.silent for conflict in earlier)
            status = (Status.FAILED if has_failed else Status.WARNED).value
            report = replace(report, conflicts=[*report.conflicts, *earlier], status=status)
        has_fault = bool(report.patches) or any(not conflict.ignored for conflict in report.conflicts)
        peak = {"inplace/peak_memory_bytes": report.memory.peak_bytes} if report.memory else {}
        counts = _counts_of(report) if has_fault else {}
        reads_as_healthy = is_unfinished(report) and report.status != Status.WARNED
        facts: dict[str, str | int] = {"inplace/status": NO_END if reads_as_healthy else report.status, **peak}
        facts |= {"inplace/tracked_batches": report.tracked_batches, "inplace/unchecked": len(report.unchecked)}
        # An upload can be slow, or wait for a store that is out of reach, so a healthy run makes none.
        files = _files_of(report, diff) if has_fault else {}
        new_files = {name: content for name, content in files.items() if content != self._files.get(name)}
        for logger in self._trainer.loggers:
            with logging_io_errors(f"write to its {type(logger).__name__}"):
                if counts != self._counts:
                    cost = {"inplace/patch_bytes": sum(patch.extra_bytes for patch in report.patches)}
                    logger.log_metrics({**counts, **cost, **peak}, step=internals.logging_step(self._trainer))
                if is_a(logger, "WandbLogger"):
                    _send_to_wandb(logger, facts if facts != self._facts else {}, new_files)
                elif is_a(logger, "MLFlowLogger"):
                    _send_to_mlflow(logger, facts if facts != self._facts else {}, new_files)
        self._counts = counts
        self._facts = facts
        self._files = files

    def _earlier_faults(self, report: Report) -> list[Conflict]:
        """Notes this fit's conflicts. Returns the open ones of the loggers' earlier fits that this one has not met."""
        own = {conflict.identity: conflict for conflict in report.conflicts}
        known: dict[tuple[object, ...], Conflict] = {}
        for logger in self._trainer.loggers:
            if id(logger) not in _CONFLICTS:
                weakref.finalize(logger, _CONFLICTS.pop, id(logger), None)
            _CONFLICTS.setdefault(id(logger), {}).update(own)
            known |= _CONFLICTS[id(logger)]
        return [conflict for identity, conflict in known.items() if conflict.is_open and identity not in own]


def is_a(logger: object, class_name: str) -> bool:
    """By name, since there are two Lightning packages."""
    return any(cls.__name__ == class_name for cls in type(logger).__mro__)


def _counts_of(report: Report) -> dict[str, float]:
    return {
        "inplace/open_conflicts": sum(conflict.is_open for conflict in report.conflicts),
        "inplace/repaired_conflicts": sum(conflict.repaired for conflict in report.conflicts),
        "inplace/patches": len(report.patches),
    }


def _files_of(report: Report, diff: bytes) -> dict[str, bytes]:
    diagnosis = f"{diagnosis_text(report)}\n".encode(errors="backslashreplace")
    files = {_DIAGNOSIS: diagnosis, REPORT: report.to_json().encode(), DIFF: diff}
    return {name: content for name, content in files.items() if content}


def _send_to_wandb(logger: Any, facts: dict[str, str | int], files: dict[str, bytes]) -> None:
    """The summary and the run's files, since anything that is logged advances W&B's step."""
    run = logger.experiment
    diagnosis = {"inplace/diagnosis": files[_DIAGNOSIS].decode()} if _DIAGNOSIS in files else {}
    if facts or diagnosis:
        run.summary.update(facts | diagnosis)
    for name, content in files.items():
        path = Path(run.dir, "inplace", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        run.save(str(path), base_path=run.dir, policy="now")


def _send_to_mlflow(logger: Any, facts: dict[str, str | int], files: dict[str, bytes]) -> None:
    for name, value in facts.items():
        logger.experiment.set_tag(logger.run_id, name, value)
    if files:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            logger.experiment.log_artifacts(logger.run_id, folder, "inplace")
