"""Time stamps that are cheap to take, and read only after the step."""

from time import perf_counter
from typing import Any

import torch

from lightning_inplace._torch.devices import is_capturing
from lightning_inplace.tracking.observer import Observers


class HostClock:
    """Wall time, less the time that tracking has taken. It knows nothing of an allocator."""

    def __init__(self, observers: Observers) -> None:
        self._observers = observers

    def stamp(self) -> Any:
        """None if no stamp can be taken now."""
        return perf_counter() - self._observers.overhead

    def milliseconds(self, stamps: list[Any]) -> list[float]:
        return [1000 * (stamp - stamps[0]) for stamp in stamps]

    def allocated(self) -> int | None:
        return None

    def peak_allocated(self) -> int | None:
        return None


class CudaClock(HostClock):
    """Events on each device's current stream, with one wait at the end. The allocator's counters are never reset."""

    def __init__(self, observers: Observers, devices: list[torch.device]) -> None:
        super().__init__(observers)
        self._devices = devices

    def stamp(self) -> Any:
        if is_capturing():  # an event that is part of a graph cannot be timed
            return None
        events = [torch.cuda.Event(enable_timing=True) for _ in self._devices]
        for event, device in zip(events, self._devices, strict=True):
            event.record(torch.cuda.current_stream(device))
        return events

    def milliseconds(self, stamps: list[Any]) -> list[float]:
        """Events on two devices cannot be compared, so a moment counts as reached once every device has reached it."""
        if is_capturing():
            return []
        for events in stamps:
            for event in events:
                event.synchronize()
        return [
            max(first.elapsed_time(event) for first, event in zip(stamps[0], events, strict=True)) for events in stamps
        ]

    def allocated(self) -> int | None:
        # `memory_allocated` would first flatten all the statistics, twice for each call of a module.
        statistics = map(torch.cuda.memory_stats_as_nested_dict, self._devices)
        return sum(int(each["allocated_bytes"]["all"]["current"]) for each in statistics)

    def peak_allocated(self) -> int | None:
        """That of the fullest device, which is the one that would run out of memory."""
        return max(map(torch.cuda.max_memory_allocated, self._devices))


def clock_for(observers: Observers, devices: list[torch.device]) -> HostClock:
    on_cuda = [device for device in devices if device.type == "cuda"]
    return CudaClock(observers, on_cuda) if on_cuda else HostClock(observers)


def missing_figures(devices: list[torch.device]) -> list[str]:
    """A sentence for each kind of device that has no clock of its own here."""
    kinds = dict.fromkeys(device.type for device in devices if device.type not in ("cpu", "cuda", "meta"))
    return [
        f"On {kind}, times are the host's and not the device's, and there are no allocator figures." for kind in kinds
    ]
