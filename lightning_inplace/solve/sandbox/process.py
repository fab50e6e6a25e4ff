"""Runs a trial in a fresh process, and leaves neither a process nor a file of it behind."""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar, cast

from lightning_inplace.integrations.command.launcher import run_module, run_script
from lightning_inplace.solve.sandbox.containment import contain
from lightning_inplace.solve.sandbox.outcome import (
    Crashed,
    SeveralDevices,
    Stopped,
    TimedOut,
    Trial,
    finish,
    output_tail,
    read_tail,
    stop,
)

__all__ = ["Crashed", "Script", "SeveralDevices", "Stopped", "TimedOut", "finish", "output_tail", "run_contained"]

T = TypeVar("T")
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_POLL_SECONDS = 0.05
# Its input closes when the parent dies, of whatever signal.
_WATCHDOG = 'read line; kill -s KILL -- "-$1" "$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }'


@dataclass(frozen=True)
class Script:
    target: str  # a path, or a module's name
    arguments: tuple[str, ...]
    is_module: bool

    def run(self) -> None:
        (run_module if self.is_module else run_script)(self.target, list(self.arguments))


def run_contained(work: Callable[[], T], sources: Mapping[str, bytes], timeout: float) -> T:
    """Returns what `work` returns or gives to `finish`, or raises `Stopped`. `sources` has the edited files by path."""
    with ExitStack() as last, ExitStack() as cleanup:
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="inplace-"))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        Path(scratch, "output").touch()
        child = _start(work, dict(sources), scratch)
        cleanup.callback(_kill, child)
        command = ["/bin/sh", "-c", _WATCHDOG, "sh", str(child.pid), scratch]
        watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        last.enter_context(watchdog)
        last.callback(watchdog.kill)
        result = _wait(child, Path(scratch, "outcome"), timeout)
        if isinstance(result, Stopped):
            result.output = read_tail(scratch)
            raise result
        return cast(T, result)


def _start(work: Callable[[], object], sources: dict[str, bytes], scratch: str) -> BaseProcess:
    context = multiprocessing.get_context(_START_METHOD)
    # A script may check that name to tell itself from its workers.
    child: BaseProcess = context.Process(target=_run, args=(work, sources, scratch), name="MainProcess")  # type: ignore[attr-defined]
    with ExitStack() as cleanup:
        if "PYTHONHASHSEED" not in os.environ:  # for whatever is spawned: a fork has the parent's hashes anyway
            os.environ["PYTHONHASHSEED"] = "0"
            cleanup.callback(os.environ.pop, "PYTHONHASHSEED")
        child.start()
    return child


def _wait(child: BaseProcess, outcome: Path, timeout: float) -> object:
    deadline = time.monotonic() + timeout
    while child.is_alive() and time.monotonic() < deadline:
        child.join(_POLL_SECONDS)  # one long wait would miss its end while a worker holds its pipe open
    if outcome.exists():
        return pickle.loads(outcome.read_bytes())
    if child.exitcode is None:
        return TimedOut(f"The script was still running after {timeout:g} seconds. Give it longer with --timeout.")
    if child.exitcode < 0:
        return Crashed(f"The script was ended by signal {-child.exitcode} ({signal.strsignal(-child.exitcode)}).")
    return Crashed(f"The script's process ended early, with exit status {child.exitcode}.")


def _kill(child: BaseProcess) -> None:
    child.kill()  # it may not have its own group yet
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(cast(int, child.pid), signal.SIGKILL)
    child.join()


def _run(work: Callable[[], object], sources: dict[str, bytes], scratch: str) -> None:
    os.setsid()
    gc.freeze()  # a collection would walk, and so copy, all that was imported before the fork
    multiprocessing.set_start_method(None, force=True)  # the script may choose its own
    vars(multiprocessing.current_process())["_config"].pop("tempdir", None)  # workers' sockets go to the scratch folder
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(os.path.join(scratch, "output"), os.O_WRONLY | os.O_APPEND)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(output, descriptor)
        stream = os.fdopen(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
        vars(sys).update({name: stream, f"__{name}__": stream})
    contain(Trial(scratch, os.getpid()), sources)
    pid = os.getpid()
    try:
        finish(work())
    except BaseException:
        if os.getpid() != pid:  # a fork of the script's, on its way out
            raise
        stop(Crashed(f"The trial failed:\n{traceback.format_exc().rstrip()}"))
