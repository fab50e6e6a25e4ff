"""Keeps the process small while torch's profiler runs.

The profiler's small records settle at the edges of tensors on glibc's heap. A freed tensor then leaves a hole that is
just too small for the next one of its size. Backward through `out[t] = h` makes a whole `out` for each `t`, and would
leave gigabytes of such holes.
"""

import _thread
import ctypes
import mmap
import sys
import time
import weakref
from math import inf
from pathlib import Path
from typing import Any

_MOST_GROWTH = 32 << 20
_POLL_SECONDS = 0.01
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


class Trimmer:
    """For as long as it lives, hands the holes' pages back to the system whenever the process has grown.

    It needs a thread, since a long backward pass may run no Python at all. A `threading.Thread` would not do: it has a
    callback that runs as it is freed, and Ctrl-C is lost if it strikes there.
    """

    def __init__(self) -> None:
        if hasattr(_LIBC, "malloc_trim"):
            _thread.start_new_thread(_trim_while_alive, (weakref.ref(self),))


def _trim_while_alive(trimmer: weakref.ref[Trimmer]) -> None:
    lowest = inf
    time.sleep(_POLL_SECONDS)
    while trimmer() is not None:
        resident = _resident_bytes()
        if resident > lowest + _MOST_GROWTH:
            _LIBC.malloc_trim(0)
            lowest = _resident_bytes()
        else:
            lowest = min(lowest, resident)
        time.sleep(_POLL_SECONDS)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
