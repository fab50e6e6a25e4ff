"""Keeps the process small while torch's profiler runs.

The profiler's small records settle at the edges of tensors on glibc's heap. A freed tensor then leaves a hole that is
just too small for the next one of its size. Backward through `out[t] = h` makes a whole `out` for each `t`, and would
leave gigabytes of such holes.
"""

import ctypes
import mmap
import sys
import threading
import weakref
from math import inf
from pathlib import Path
from typing import Any

_MOST_GROWTH = 32 << 20
_POLL_SECONDS = 0.01
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


class Trimmer:
    """Hands the pages of the holes back to the system, each time that the process has grown by some amount.

    It needs a thread, since a long backward pass may run no Python at all.
    """

    def __init__(self) -> None:
        self._is_over = threading.Event()
        self._thread = threading.Thread(
            target=_trim_until, args=(self._is_over,), name="lightning-inplace", daemon=True
        )
        weakref.finalize(self, self._is_over.set)  # Ctrl-C may come before `stop`
        if hasattr(_LIBC, "malloc_trim"):
            self._thread.start()

    def stop(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()


def _trim_until(is_over: threading.Event) -> None:
    lowest = inf
    while not is_over.wait(_POLL_SECONDS):
        if _resident_bytes() > lowest + _MOST_GROWTH:
            _LIBC.malloc_trim(0)
            lowest = inf
        lowest = min(lowest, _resident_bytes())


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
