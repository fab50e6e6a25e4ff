"""Keeps the process small while torch's profiler runs.

The profiler's small records settle at the edges of tensors on glibc's heap. A freed tensor then leaves a hole that is
just too small for the next one of its size. Backward through `out[t] = h` makes a whole `out` for each `t`, and would
leave gigabytes of such holes.
"""

import ctypes
import mmap
import sys
from math import inf

_MOST_GROWTH = 32 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    """Hands the pages of the holes back to the system, each time that the process has grown by some amount."""

    def __init__(self) -> None:
        self._lowest = inf

    def trim_if_grown(self) -> None:
        if _trim is None:
            return
        resident = _resident_bytes()
        if resident > self._lowest + _MOST_GROWTH:
            _trim(0)
            self._lowest = _resident_bytes()
        else:
            self._lowest = min(self._lowest, resident)


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
