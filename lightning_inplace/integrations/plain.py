"""`track`: the front end for any loop that is not a Lightning Trainer's."""

import os
from collections.abc import Callable
from threading import get_ident
from types import TracebackType
from typing import Any

from torch.nn import Module

from lightning_inplace import environment
from lightning_inplace.diagnosis.conflicts import open_silent
from lightning_inplace.errors import InplaceError, is_inplace_error, shortened
from lightning_inplace.integrations.loop import Loop
from lightning_inplace.options import Options, Patterns, patterns_of
from lightning_inplace.report import Report
from lightning_inplace.run.front_end import FrontEnd, end_listeners

# The command replaces it, so that it hears from the trackers in its script.
loop_factory: Callable[..., Loop] = Loop


class Tracker:
    """The context manager that `track` returns. It can be entered again, and then adds to the same report.

    Example:
        >>> with track(model) as tracker:
        ...     model(inputs).sum().backward()
        >>> tracker.report.status
        'ok'
    """

    _FRONT_END = FrontEnd("track(fix=True)", "track(steps={0}) would track it.")

    def __init__(
        self,
        model: Module | None,
        *,
        steps: int | None = None,
        watch: bool = True,
        ignore: Patterns = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._loop = loop_factory(
            Options(steps=steps, watch=watch, ignore=patterns_of(ignore), **options), model, self._FRONT_END
        )
        self._is_running = False
        self._thread = 0

    @property
    def report(self) -> Report:
        """What has been found and measured so far."""
        return self._loop.run.report

    def __enter__(self) -> "Tracker":
        if self._is_running:
            raise RuntimeError("this tracker is already running")
        if environment.is_trial():
            return self
        try:
            self._is_running = True
            self._thread = get_ident()
            end_listeners.append(self._hear_of_inner_run)
            self._loop.open()
        except BaseException:  # Ctrl-C, after which `__exit__` would not be called
            self._stop()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._is_running:
            return
        try:
            self._loop.close(None if isinstance(error, GeneratorExit) else error)
        except InplaceError as strict_error:
            strict_error.__traceback__ = None
            raise
        finally:
            self._stop()
        if error is not None and is_inplace_error(error):
            error.__traceback__ = shortened(error.__traceback__, error)

    def _stop(self) -> None:
        self._is_running = False
        if self._hear_of_inner_run in end_listeners:
            end_listeners.remove(self._hear_of_inner_run)
        self._loop.run.abandon()

    def _hear_of_inner_run(self, report: Report) -> None:
        """A strict block answers for a guard or a tracker that runs inside it."""
        if self._loop.run.options.strict and get_ident() == self._thread:
            self._loop.run.findings.take_from_inner_run(open_silent(report.conflicts))


def track(
    model: Module | None = None,
    *,
    steps: int | None = None,
    fix: bool = False,
    profile: bool = True,
    check_silent: bool = True,
    dirpath: str | os.PathLike[str] | None = None,
    watch: bool = True,
    every: int | None = None,
    strict: bool = False,
    ignore: Patterns = None,
) -> Tracker:
    """Tracks the code in a `with` block: one step, or a whole loop, in plain PyTorch or any framework.

    Args:
        model: Gives the modules their names. Any other top-level model is named by its class.
        steps: How many steps to track in full. None is all of them. Repair goes on to the end of the block.
        fix: Repair what can be repaired safely, and make the diff.
        profile: Measure memory and time for each layer.
        check_silent: Warn of faults that PyTorch lets through.
        dirpath: Where `report.json`, `fix.diff` and the TensorBoard events go. With None, no file is written.
        watch: After the tracked steps, keep a light record, so that a later error is still diagnosed.
        every: Also track one step in each `every` in full, to find a silent fault that begins later.
        strict: Make a silent fault an error.
        ignore: Patterns for the packages, files or modules whose silent faults are known. They stay in the report.

    Example:
        >>> with track(model, fix=True, steps=10, dirpath="out") as tracker:
        ...     train(model)
        >>> print(tracker.report)
    """
    return Tracker(
        model,
        steps=steps,
        fix=fix,
        profile=profile,
        check_silent=check_silent,
        dirpath=dirpath,
        watch=watch,
        every=every,
        strict=strict,
        ignore=ignore,
    )
