"""Time stamps that are cheap to take, and read only after the step."""

from collections.abc import Iterable
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import torch

from lightning_inplace._torch.allocators import Counters, cuda_counters
from lightning_inplace._torch.devices import is_capturing
from lightning_inplace.tracking.observer import Observers

MOST_STAMPS = 20_000  # that wait to be read


class Stamp(NamedTuple):
    """One moment, in seconds. `events` has one for each CUDA device that was followed by then."""

    wall: float
    users: float  # the same, less the time that tracking has taken
    events: list[Any]


class Clock:
    """Wall time without our own work. On CUDA, a moment counts as reached once every device has reached it."""

    def __init__(self, observers: Observers) -> None:
        self._observers = observers
        self._devices: dict[torch.device, None] = {}
        self._on_cuda: list[torch.device] = []

    @property
    def notes(self) -> list[str]:
        """A sentence for each kind of device that has no clock of its own here."""
        kinds = dict.fromkeys(device.type for device in self._devices if device.type not in ("cpu", "cuda", "meta"))
        return [
            f"On {kind}, times are the host's and not the device's, and there are no allocator figures."
            for kind in kinds
        ]

    def follow(self, devices: Iterable[torch.device]) -> None:
        """Later stamps cover these devices too."""
        for device in devices:
            if device.type == "cuda" and device not in self._devices:
                self._on_cuda.append(device)
            self._devices[device] = None

    def stamp(self) -> Stamp | None:
        """None if no stamp can be taken now."""
        events = []
        if self._on_cuda:
            if is_capturing():  # an event that is part of a graph cannot be timed
                return None
            for device in self._on_cuda:
                events.append(torch.cuda.Event(enable_timing=True))
                events[-1].record(torch.cuda.current_stream(device))
        now = perf_counter()
        return Stamp(now, self._observers.users_time(now), events)

    def durations(self, stamps: list[Stamp]) -> list[float]:
        """The milliseconds from each stamp to the next. It waits for the devices to reach them."""
        if self._on_cuda and is_capturing():
            return []
        durations = []
        for (first, lag), (last, next_lag) in pairwise(zip(stamps, self._lags(stamps), strict=True)):
            on_host = last.wall - first.wall
            ours = on_host - (last.users - first.users)
            # Our work holds a device up only once it has run out of the work that was queued before.
            held_up = ours * (1 - lag / on_host) if lag < on_host else 0.0
            durations.append(1000 * max(on_host + next_lag - lag - held_up, 0.0))
        return durations

    def allocated(self) -> int | None:
        counters = self._on_cuda and self._counters()
        return sum(each.current for each in counters) if counters else None

    def peak_allocated(self) -> int | None:
        """That of the fullest device, which is the one that would run out of memory."""
        return max((each.peak for each in self._counters()), default=None)

    def _counters(self) -> list[Counters]:
        return [each for each in map(cuda_counters, self._on_cuda) if each is not None]

    def _lags(self, stamps: list[Stamp]) -> list[float]:
        """How far the slowest device was behind the host at each stamp. Each is taken to have caught up once."""
        lags = [0.0] * len(stamps)
        for device in range(len(self._on_cuda)):
            timed = [(index, each.events[device]) for index, each in enumerate(stamps) if device < len(each.events)]
            for _, event in timed:
                event.synchronize()
            behind = {index: timed[0][1].elapsed_time(event) / 1000 - stamps[index].wall for index, event in timed}
            least = min(behind.values(), default=0.0)
            for index, seconds in behind.items():
                lags[index] = max(lags[index], seconds - least)
        return lags
