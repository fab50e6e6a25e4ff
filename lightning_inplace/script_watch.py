"""Tracks the first steps of a script that has no Lightning Trainer, and publishes what it finds.

Whatever needs torch is imported only after the script has imported torch itself, so that variables which the script
sets first, such as OMP_NUM_THREADS, still take effect.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from lightning_inplace.errors import InplaceError, add_advice, is_inplace_error
from lightning_inplace.import_hook import after_import
from lightning_inplace.output.text import plural, short_path
from lightning_inplace.report import Report, Status

if TYPE_CHECKING:
    from lightning_inplace.output.files import Publisher
    from lightning_inplace.tracker import Tracker

DEFAULT_STEPS = 10

_CANNOT_RETRY = "--fix cannot retry a step of this script, as it has no Lightning Trainer."


class ScriptWatch:
    """A context manager around the script, or around one of its `torch.multiprocessing.spawn` workers."""

    def __init__(self, *, fix: bool, dirpath: str | None, steps: int = DEFAULT_STEPS, rank: int | None = None) -> None:
        self._fix, self._dirpath, self._steps = fix, dirpath, steps
        self._home, self._process = os.getcwd(), os.getpid()
        self._rank = rank
        self._steps_done = 0
        self._tracker: Tracker | None = None
        self._publisher: Publisher | None = None
        self._report = Report()
        self._has_trainer = self._has_workers = self._has_closed_window = False

    def __enter__(self) -> None:
        # The first Trainer loads the guard, through Lightning's entry point.
        after_import(["lightning_inplace.callback.guard"], self._yield_to_guard)
        # If it is our tracker that brings torch in, it is only half loaded when torch is ready.
        after_import(["torch", "lightning_inplace.tracker"], self._start)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._has_trainer or os.getpid() != self._process:  # a forked child comes this way too
            return
        if (fault := _fault_behind(error)) is not None:
            verdict = self._record_failure(fault)
            if fault is error:
                add_advice(fault, verdict)
            else:
                _say(verdict)
        elif not self._has_closed_window:
            self._close_window(error)

    def _start(self) -> None:
        import torch.multiprocessing
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from lightning_inplace.tracker import track

        if self._has_trainer:
            return

        def count_step(*_: object) -> None:
            if not torch.compiler.is_compiling():  # a counter in a compiled optimizer would recompile it every step
                self._count_step()

        register_optimizer_step_post_hook(count_step)
        spawning = vars(sys.modules["torch.multiprocessing.spawn"])
        spawning["start_processes"] = partial(self._start_workers, spawning["start_processes"])
        if self._steps:
            self._tracker = track().__enter__()

    def _start_workers(self, start: Callable[..., Any], fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_workers = True
        options = {"fix": self._fix, "dirpath": self._dirpath, "steps": self._steps}
        return start(partial(_run_worker, options, fn), *args, **kwargs)

    def _count_step(self) -> None:
        if not self._has_trainer and os.getpid() == self._process:
            self._steps_done += 1
            if self._steps_done == self._steps:
                self._close_window(None)

    def _yield_to_guard(self) -> None:
        self._has_trainer = True
        if self._tracker is not None:
            self._stop_tracking(None)
            if self._steps_done or self._report.conflicts:  # a loop of the script's own came first
                _say(self._verdict(self._publish()))

    def _stop_tracking(self, error: BaseException | None) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            try:
                tracker.__exit__(None if error is None else type(error), error, None)
            finally:  # under -W error, a warning raises
                self._report = tracker.report

    def _close_window(self, error: BaseException | None) -> None:
        self._has_closed_window = True
        ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            self._stop_tracking(None if ended_well else error)
        finally:
            if self._report.tracked_batches or self._report.conflicts:
                _say(self._verdict(self._publish()))
            elif ended_well and not self._has_workers:
                _say("no step was tracked, and none failed")

    def _record_failure(self, fault: BaseException) -> str:
        from lightning_inplace.diagnosis.conflicts import merge

        self._stop_tracking(fault)
        report, advice = self._report, []
        report.status = Status.FAILED.value
        if self._steps_done >= self._steps:
            step = self._steps_done + 1
            advice.append(f"this was step {step}, after the tracked steps. --steps {step} would track it.")
        if isinstance(fault, InplaceError):
            merge(report.conflicts, fault.conflicts)
        else:
            report.notes += [str(fault), *advice]
        advice += [_CANNOT_RETRY] if self._fix else []
        if path := self._publish():
            advice.append(f"The report is in {path}" if advice else f"the report is in {path}")
        return "\n".join(advice) or "no report could be written"

    def _verdict(self, path: str | None) -> str:
        report = self._report
        checked = plural(self._steps_done, "step") if self._steps_done else plural(report.tracked_batches, "batch")
        found = plural(len(report.conflicts), "conflict") if report.conflicts else "no fault"
        lines = [f"{found} in {checked} ({plural(len(report.audit), 'in-place site')})"]
        lines[0] += f"; see {path}" if path else ""
        lines += [_CANNOT_RETRY] if self._fix and not self._has_trainer else []
        return "\n".join(lines)

    def _publish(self) -> str | None:
        from lightning_inplace.output.files import Publisher, never_raises

        if self._publisher is None:
            self._publisher = Publisher(None)
            with never_raises("prepare its folder"):
                self._publisher = Publisher(self._claim_folder())
            self._publisher.chart(self._report.layers, self._steps_done)
        path = self._publisher.publish(self._report, self._steps_done)
        return path and short_path(path)

    def _claim_folder(self) -> str:
        """Ranks cannot agree on a folder without a collective, so each has a fixed one."""
        from lightning_inplace.output.files import claim_folder

        dirpath = self._dirpath
        if self._rank is not None:
            dirpath = (dirpath or os.path.join(self._home, "inplace")) + (f"/rank_{self._rank}" if self._rank else "")
        return claim_folder(dirpath, beside=self._home)


def _run_worker(options: dict[str, Any], work: Callable[..., object], index: int, *args: object) -> None:
    with ScriptWatch(**options, rank=index):
        work(index, *args)


def _fault_behind(error: BaseException | None) -> BaseException | None:
    """The in-place error that ended the script, even if a wrapper such as Hydra has turned it into another."""
    while error is not None and not is_inplace_error(error):
        error = error.__context__
    return error


def _say(text: str) -> None:
    print(f"lightning-inplace: {text}", file=sys.stderr)
