"""What each in-place site buys: how much higher the peak and a batch's time would be if it ran out of place."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from lightning_inplace._torch.devices import is_capturing
from lightning_inplace._torch.state import without_any_modes
from lightning_inplace._torch.tensors import base_of, is_dense, storage_bytes, viewed_bytes
from lightning_inplace.profiling.timeline import InPlaceRun, Timeline
from lightning_inplace.profiling.what_if import WhatIf
from lightning_inplace.tracking.inplace_uses import is_copy_of_input
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Storage, Write

_MOST_WORK = 3_000_000  # sites times points
_MOST_PROBED_BYTES = 32 << 20
_PROBES = 5
# For a write to a view, backward makes and fills three more tensors of the whole's size, and copies into one again.
_NEW_FOR_A_VIEW = 3


def in_place_run(operation: Operation, write: Write, tensor: Tensor, storage: Storage, point: int) -> InPlaceRun | None:
    if write.shape_only or write.to_leaf or not (torch.is_grad_enabled() and tensor.requires_grad and is_dense(tensor)):
        return None
    copies_input = any(is_copy_of_input(save, operation, tensor) for save in operation.saves)
    sizes = viewed_bytes(tensor), storage_bytes(tensor), tensor.element_size()
    addends = operation.storages[1:] if write.place.op.strip("_") in ("add", "iadd") else []
    addend_maker = next((each.maker for each in addends), None)
    is_view = base_of(tensor) is not tensor
    return InPlaceRun(write.place, storage, point, *sizes, tensor.device, is_view, copies_input, addend_maker)


class InPlaceGains:
    """The gains in one measured batch. Sites are given by their places' keys."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._what_if = WhatIf(timeline)
        self._runs: defaultdict[object, list[InPlaceRun]] = defaultdict(list)
        for run in timeline.writes:
            self._runs[run.place.key].append(run)
        self._known: dict[frozenset[object], tuple[int | None, float | None]] = {}

    def of(self, keys: Iterable[object]) -> tuple[int | None, float | None]:
        """Bytes of the peak and milliseconds, with all these sites changed together. None where it is not known."""
        sites = frozenset(keys)
        if sites not in self._known:
            runs = [run for key in sites for run in self._runs.get(key, ())]
            is_affordable = len(sites) > 1 or len(self._runs) * len(self._timeline.points) <= _MOST_WORK
            peak_bytes = -self._what_if.out_of_place(runs) if runs and is_affordable else None
            self._known[sites] = peak_bytes, self.ms_saved(runs) if runs else None
        return self._known[sites]

    def ms_saved(self, runs: list[InPlaceRun]) -> float | None:
        if self._timeline.ran_out or is_capturing():  # the probe would need memory, or become part of a CUDA graph
            return None
        return sum(map(_ms_saved, runs))


def _ms_saved(run: InPlaceRun) -> float:
    new, reused = _pass_ms(run.device, run.whole_bytes)
    if run.nbytes < run.whole_bytes or run.place.op == "__setitem__":  # out of place, the whole is cloned first
        return new
    saved = -reused if run.copies_input else new - reused
    return saved - (_NEW_FOR_A_VIEW * new + reused if run.is_view else 0)


def _pass_ms(device: torch.device, nbytes: int) -> tuple[float, float]:
    """The time of one pass over so many bytes, into new memory and into the same."""
    probed = min(1 << max(nbytes, 4).bit_length() - 1, _MOST_PROBED_BYTES)
    new, reused = _probe(device, probed)
    return new * nbytes / probed, reused * nbytes / probed


@cache
def _probe(device: torch.device, nbytes: int) -> tuple[float, float]:
    """It takes two tensors, each no larger than an activation that the batch has held together with its gradient."""

    def timed(operation: Callable[[Tensor], Tensor]) -> float:
        return median(_ms_of(partial(operation, values), device) for _ in range(_PROBES))

    with without_any_modes():
        values = torch.ones(nbytes // 4, dtype=torch.float32, device=device)
        return timed(Tensor.neg), timed(Tensor.neg_)


def _ms_of(work: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        began = perf_counter()
        work()
        return 1000 * (perf_counter() - began)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(torch.cuda.current_stream(device))
    work()
    end.record(torch.cuda.current_stream(device))
    end.synchronize()
    return float(start.elapsed_time(end))
