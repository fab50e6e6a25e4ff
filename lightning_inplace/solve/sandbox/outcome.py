"""How a trial ends: with a result or with a reason, which it leaves in its scratch folder for the parent."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

_TAIL_BYTES = 8000
_TAIL_LINES = 30


class Stopped(Exception):
    """A trial gave no result. The message is a sentence for the user."""

    output = ""  # the last lines that the script printed


class TimedOut(Stopped):
    pass


class Crashed(Stopped):
    pass


class SeveralDevices(Stopped):
    pass


@dataclass(frozen=True)
class Trial:
    scratch: str
    pid: int  # of its first process, which leads the process group

    @property
    def temporary(self) -> str:
        return os.path.join(self.scratch, "tmp")


current = Trial("", 0)  # replaced in each process of a trial


def finish(result: object) -> NoReturn:
    """Hands the result to the parent, and ends the trial with no `finally` or `atexit`. A worker only ends itself."""
    if not current.pid:
        raise RuntimeError("finish() was called outside a trial.")
    if os.getpid() != current.pid:
        os._exit(0)
    _leave(result)


def stop(reason: Stopped) -> NoReturn:
    """Ends the trial from any of its processes. The script cannot catch this, and the parent raises the reason."""
    _leave(reason)


def _leave(outcome: object) -> NoReturn:
    try:
        data = pickle.dumps(outcome)
    except Exception as error:
        data = pickle.dumps(Crashed(f"The trial's result could not be pickled: {error}"))
    try:
        _flush()
        with open(os.path.join(current.scratch, os.urandom(8).hex()), "wb") as file:
            file.write(data)
        os.link(file.name, os.path.join(current.scratch, "outcome"))  # whole or not at all, and the first one stands
    finally:
        os.killpg(current.pid, signal.SIGKILL)
        os._exit(1)


def output_tail() -> str:
    """The last lines that the script has printed."""
    _flush()
    return read_tail(current.scratch)


def read_tail(scratch: str) -> str:
    with open(os.path.join(scratch, "output"), "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").rstrip().split("\n")
    # A progress bar redraws its line after a carriage return.
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines[-_TAIL_LINES:])


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # the script may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
