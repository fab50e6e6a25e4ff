"""Reads what an allocator does during a short stretch of code, such as one operation or one backward pass.

No other module reads CUDA's counters.
"""

import os
import re
import threading
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from lightning_inplace._torch.devices import is_capturing
from lightning_inplace._torch.heap import Trimmer

_autograd: Any = torch._C._autograd
_running_pass = torch._C._current_graph_task_id
_BACKWARD_FUNCTION = 1  # the profiler's scope for a node of the graph
NO_NODE = -1
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|CU[A-Z]+_(STATUS_)?ALLOC_FAILED|CUDNN_\w+_ALLOCATION_FAILED"
)


class Stretch(NamedTuple):
    """The part of a window in which one node ran. Both figures count from where the window began."""

    node: int
    highest: int
    last: int


class Counters(NamedTuple):
    """The bytes that are allocated on a device, and the most since the user last reset that figure."""

    current: int
    peak: int


def cuda_counters(device: torch.device) -> Counters | None:
    """None if the allocator keeps no statistics, as a pluggable one does not."""
    try:  # `memory_allocated` would first flatten all the statistics
        figures = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    except (RuntimeError, KeyError):
        return None
    return Counters(int(figures["current"]), int(figures["peak"]))


class Allocator:
    """One device's allocator. A window is opened and closed on one thread, and windows do not nest.

    This base class is for a device whose allocator cannot be read.
    """

    def __init__(self, why_closed: str = "The peak is measured only on a CPU and on CUDA.") -> None:
        self.why_closed = why_closed

    def open(self) -> bool:
        """False if it cannot be read now."""
        return False

    def begin_backward(self) -> None:
        """The window that has just been opened is around a whole backward pass."""

    def mark(self, node: int) -> None:
        """Backward has come to this node."""

    def close(self) -> list[Stretch]:
        """Empty if the window was not open, or had to give way."""
        return []

    def allocated(self) -> int | None:
        """The total, if the allocator keeps one."""
        return None

    def record(self) -> int | None:
        """The highest total so far, if a peak below that passes unseen."""
        return None


class _Thread(threading.local):
    is_profiling = False
    opened_in = -1  # the backward pass that was running then, if any
    gave_way_in_backward = False


_thread = _Thread()


class CpuAllocator(Allocator):
    """The CPU's allocator reports only to a profiler, and only of blocks that it allocated while one was on.

    The legacy profiler is used because it belongs to one thread, starts in microseconds, and leaves Kineto alone.
    """

    def __init__(self) -> None:
        super().__init__("The peak was not measured in the batches in which another profiler ran.")
        self._trimmer: Trimmer | None = None

    def open(self) -> bool:
        if _autograd._profiler_enabled():
            return False
        config = _memory_config()
        _start(config)
        return True

    def begin_backward(self) -> None:
        self._trimmer = Trimmer()

    def close(self) -> list[Stretch]:
        self._trimmer = None
        threads = give_way()
        if not threads:
            return []
        events = threads[0] if len(threads) == 1 else sorted(sum(threads, []), key=methodcaller("start_us"))  # noqa: RUF017
        stretches = []
        node = NO_NODE
        highest = 0
        level = 0
        for event in events:
            if change := event.cpu_memory_usage():
                level += change
                highest = max(highest, level)
            elif event.scope() == _BACKWARD_FUNCTION and (number := event.sequence_nr()) >= 0:
                stretches.append(Stretch(node, highest, level))
                node = number
                highest = level
        return [*stretches, Stretch(node, highest, level)]


def _start(config: ProfilerConfig) -> None:
    _thread.is_profiling = True
    _thread.opened_in = _running_pass()
    _autograd._enable_profiler_legacy(config)


def give_way() -> list[list[Any]]:
    """Stops our profiler on this thread, if it is on, and returns each thread's events if they are complete.

    The engine restores the thread's state after each node. So a profiler that is stopped inside backward comes back,
    and must be stopped again. By then it has forgotten its callbacks, which would crash the next profiler.
    """
    events: list[list[Any]] = []
    if _thread.is_profiling and _autograd._profiler_enabled():
        events = _autograd._disable_profiler_legacy()
        if _thread.gave_way_in_backward:
            _autograd._clear_callbacks()
            events = []
    comes_back = _thread.is_profiling and _running_pass() != _thread.opened_in
    _thread.is_profiling = comes_back
    _thread.gave_way_in_backward = comes_back
    return events


@cache
def _memory_config() -> ProfilerConfig:
    """Also uses up the allocator's warning about a block that is older than the profiler.

    It prints that for the first such block, and then for each thousandth, straight to the process's standard error.
    """
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    # The allocator may mistake an old block for one that an earlier profiler saw at its address, so there are several.
    older = [torch.UntypedStorage(size, device="cpu") for size in (1, 777, 77_777)]
    with open(os.devnull, "w") as nowhere:
        stderr = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            _start(config)
            older.clear()
        finally:
            give_way()
            os.dup2(stderr, 2)
            os.close(stderr)
    return config


class CudaAllocator(Allocator):
    """Reads the caching allocator's counters, and never resets them.

    So the highest point inside a stretch is known only if it is a new record. The worst step's peak is one, unless
    the process had used more before.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__("The peak was not measured while a CUDA graph was captured.")
        self._device = device
        self._readings: list[tuple[int, int, int]] = []

    def open(self) -> bool:
        self._readings = [] if is_capturing() else [(NO_NODE, *self._counters())]
        return bool(self._readings)

    def mark(self, node: int) -> None:
        if self._readings and self._readings[-1][0] != node:
            self._readings.append((node, *self._counters()))

    def close(self) -> list[Stretch]:
        readings = self._readings
        self._readings = []
        if not readings:
            return []
        start = readings[0][1]
        stretches = []
        ends = [*readings[1:], (NO_NODE, *self._counters())]
        for (node, before, old_record), (_, after, record) in zip(readings, ends, strict=True):
            highest = record if record > old_record else max(before, after)
            stretches.append(Stretch(node, highest - start, after - start))
        return stretches

    def allocated(self) -> int:
        return self._counters().current

    def record(self) -> int:
        return self._counters().peak

    def _counters(self) -> Counters:
        return cuda_counters(self._device) or Counters(0, 0)


def allocator_of(device: torch.device) -> Allocator:
    if device.type == "cuda" and cuda_counters(device) is None:
        return Allocator("The peak was not measured, because this CUDA allocator keeps no statistics.")
    if device.type == "cuda":
        return CudaAllocator(device)
    return CpuAllocator() if device.type == "cpu" else Allocator()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(_message_of(error)))


def exhausted_device(error: BaseException, likeliest: torch.device) -> torch.device:
    """The device that has run out of memory. cuBLAS and cuDNN do not say which GPU they mean."""
    text = _message_of(error)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return torch.device("cpu")
    if named := re.search(r"\bGPU (\d+)", text):
        return torch.device("cuda", int(named[1]))
    if likeliest.type != "cuda" and re.search("CUDA|_ALLOC_FAILED", text) and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return likeliest


def _message_of(error: BaseException) -> str:
    return error.args[0] if error.args and type(error.args[0]) is str else ""
