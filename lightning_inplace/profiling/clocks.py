"""Time stamps that are cheap to take, and read only after the step."""

from time import perf_counter
from typing import Any

import torch

from lightning_inplace.tracking.recorder import Recorder


class HostClock:
    """Wall time, less the recorder's own."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def stamp(self) -> Any:
        return perf_counter() - self._recorder.overhead

    def milliseconds(self, stamps: list[Any]) -> list[float]:
        return [1000 * (stamp - stamps[0]) for stamp in stamps]

    def allocated(self) -> int | None:
        return None

    def peak_allocated(self) -> int | None:
        return None


class CudaClock(HostClock):
    """Events on the current stream, with one wait at the end. The allocator's counters are read, never reset."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        super().__init__(recorder)
        self._device = device

    def stamp(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def milliseconds(self, stamps: list[Any]) -> list[float]:
        torch.cuda.synchronize(self._device)
        return [stamps[0].elapsed_time(stamp) for stamp in stamps]

    def allocated(self) -> int | None:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]["current"])

    def peak_allocated(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device)


def clock_for(recorder: Recorder, device: torch.device | None) -> HostClock:
    return CudaClock(recorder, device) if device is not None and device.type == "cuda" else HostClock(recorder)
