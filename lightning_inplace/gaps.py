"""What happens when this package's own code fails: the run goes on, and the report says what was not checked."""

import inspect
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from lightning_inplace.origins import is_ours

log = logging.getLogger("lightning_inplace")

RAISE_VARIABLE = "LIGHTNING_INPLACE_RAISE_INTERNAL"


class InternalError(BaseException):
    """A failure of our own, raised only on request. It is no `Exception`, so no handler hides it from a test."""


class Gaps:
    """The gaps in one run's tracking, each in a sentence."""

    def __init__(self) -> None:
        self.sentences: list[str] = []
        # True once the records may be wrong, and not only incomplete. Then no write can be called safe.
        self.records_are_unreliable = False
        self._failed_tasks: set[str] = set()

    def add(self, sentence: str) -> None:
        if sentence not in self.sentences:
            self.sentences.append(sentence)

    def internal_error(self, task: str) -> None:
        """Call this while handling the exception. `task` completes "could not ..."."""
        error = sys.exc_info()[1]
        if (interruption := _interruption()) is not None:
            self.records_are_unreliable = True
            self.add(f"A signal handler raised {type(interruption).__name__} before lightning-inplace could {task}.")
            raise interruption from None
        if os.environ.get(RAISE_VARIABLE):
            raise InternalError(f"lightning-inplace could not {task}") from error
        self.records_are_unreliable = True
        if task not in self._failed_tasks:
            self._failed_tasks.add(task)
            log.warning("lightning-inplace could not %s", task, exc_info=True)
            self.add(f"lightning-inplace could not {task} ({type(error).__name__}: {error}).")

    def guarding(self, task: str) -> "_Guard":
        """A context in which an exception is an `internal_error`."""
        return _Guard(self, task)


class _Guard:
    """A step enters dozens of these, and `contextmanager` is several times slower."""

    def __init__(self, gaps: Gaps, task: str) -> None:
        self._gaps = gaps
        self._task = task

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._gaps.internal_error(self._task)
        return True


@contextmanager
def logging_io_errors(task: str) -> Iterator[None]:
    """For files, terminals and the network. Their libraries raise errors of many classes, and none may end a run."""
    try:
        yield
    except Exception as error:
        if (interruption := _interruption()) is not None:
            raise interruption from None
        log.warning("lightning-inplace could not %s: %s: %s", task, type(error).__name__, error)


def has_ended_well(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not (error.code or stop_behind(error)))


def stop_behind(error: BaseException) -> str:
    """The report's error for an exit that a signal has caused, whatever its status. Else nothing."""
    if not isinstance(error, SystemExit):
        return ""
    # Lightning's handler only takes note, and its loop raises later.
    is_lightnings = type(error).__name__ == "SIGTERMException"
    number = signal.SIGTERM if is_lightnings else _signal_behind(error) or _signal_behind(error.__context__ or error)
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    return f"{name}: the run was stopped before its end" if number else ""


def _interruption() -> BaseException | None:
    """The Ctrl-C or handler's exception behind the current error. Cleanup code can raise over it."""
    error = sys.exc_info()[1]
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    callers -= {frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])}
    # One that a caller is handling has arrived already.
    while error is not None and not (error.__traceback__ and error.__traceback__.tb_frame in callers):
        if isinstance(error, KeyboardInterrupt) or _signal_behind(error):
            return error
        error = error.__context__
    return None


def _signal_behind(error: BaseException) -> int:
    """A handler runs on top of whatever code the signal interrupts, but its exception is meant for the user's code.

    It may have removed itself by now, so it is known by its arguments: a signal's number and the interrupted frame.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in pairwise(frames):
        if is_ours(frame.f_code):
            continue
        names, starred, _, variables = inspect.getargvalues(frame)
        arguments = [variables.get(name) for name in names]
        if starred and type(variables.get(starred)) is tuple:
            arguments += variables[starred]
        for number, following in pairwise(arguments):
            if isinstance(number, int) and following is interrupted:
                return number
    return 0
