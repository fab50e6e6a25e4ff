"""Tracks a script that has no Lightning Trainer.

Whatever needs torch is imported only after the script has imported torch itself, so that variables which the script
sets first, such as OMP_NUM_THREADS, still take effect.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from lightning_inplace.errors import InplaceError, inplace_error_behind
from lightning_inplace.gaps import has_ended_well
from lightning_inplace.integrations.import_hook import after_import
from lightning_inplace.options import Options
from lightning_inplace.output.message import describe
from lightning_inplace.output.notices import say
from lightning_inplace.report import Conflict, Report
from lightning_inplace.run.front_end import FrontEnd, end_listeners

if TYPE_CHECKING:
    from lightning_inplace.integrations.command.own_trackers import OwnTrackers, ScriptsLoop

_COMMAND = FrontEnd("lightning-inplace --fix", "--steps {0} would track it.", ignore_option="--ignore {0}")
_GUARD = "lightning_inplace.callback.guard"
# If it is our own code that brings torch in, that code is only half loaded when torch is ready.
_BRING_TORCH_IN = ["torch", "lightning_inplace.integrations.plain", "lightning_inplace.repair.outside", _GUARD]


class TrackedScript:
    """A context manager around the script, or around the `torch.multiprocessing.spawn` worker of this rank."""

    def __init__(self, options: Options, rank: int | None = None) -> None:
        self._options = options
        self._rank = rank
        self._home = os.getcwd()
        self._process = os.getpid()
        self._loop: ScriptsLoop | None = None
        self._trackers: OwnTrackers | None = None
        self._has_trainer = False
        self._has_workers = False
        self._silent: list[Conflict] = []

    def __enter__(self) -> None:
        # The first Trainer loads the guard, through Lightning's entry point.
        after_import([_GUARD], self._yield_to_guard)
        after_import(_BRING_TORCH_IN, self._start)
        end_listeners.append(self._note_silent_faults)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != self._process:  # a forked child comes this way too
            return
        ended_well = has_ended_well(error)
        try:
            has_report = self._stop(None if ended_well else error)
        except InplaceError as strict_error:  # it is no consequence of the script's own exit
            raise strict_error.with_traceback(None) from None
        if self._trackers is not None and self._trackers.were_used:
            self._trackers.close(None if ended_well else error)
        elif ended_well and not (has_report or self._has_trainer or self._has_workers):
            say("no step was tracked")  # one may have failed all the same, on another thread
        if ended_well and self._options.strict and self._silent:
            say(f"the run is strict, and the script went on past a silent fault\n\n{describe(self._silent)}")
            raise SystemExit(1)
        if ended_well and self._options.strict and self._has_trainer:
            say("once a script has a Trainer, only its training steps and `track` blocks are checked")

    def _note_silent_faults(self, report: Report) -> None:
        self._silent = self._silent or [each for each in report.conflicts if each.silent and each.is_open]

    def _start(self) -> None:
        import torch.multiprocessing  # noqa: F401

        from lightning_inplace.integrations.command.own_trackers import OwnTrackers, ScriptsLoop

        if self._has_trainer:
            return
        spawning = vars(sys.modules["torch.multiprocessing.spawn"])
        spawning["start_processes"] = partial(self._start_workers, spawning["start_processes"])
        self._trackers = OwnTrackers(self._options.folder, self._home, self._rank)
        self._trackers.listen()
        self._loop = ScriptsLoop(self._trackers, self._options, None, _COMMAND, self._home, self._rank)
        self._loop.open()

    def _stop(self, error: BaseException | None) -> bool:
        """Returns whether there was anything to report."""
        loop = self._loop
        self._loop = None
        if loop is None:
            return False
        is_explained = inplace_error_behind(error) is None or (self._trackers and self._trackers.have_explained(error))
        if (loop.is_idle or loop.is_displaced) and not loop.run.report.conflicts and is_explained:
            loop.run.abandon()
            loop.run.withdraw()
            return False
        loop.close(error)
        return True

    def _start_workers(self, start: Callable[..., Any], fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_workers = True
        return start(partial(_run_worker, self._options, fn), *args, **kwargs)

    def _yield_to_guard(self) -> None:
        self._has_trainer = True
        loop = self._loop
        if loop is not None and not (loop.has_trained or loop.run.report.conflicts):
            loop.is_idle = True  # a trial call of the model is no loop of the script's own
        self._stop(None)


def _run_worker(options: Options, work: Callable[..., object], index: int, *args: object) -> None:
    with TrackedScript(options, rank=index):
        work(index, *args)
