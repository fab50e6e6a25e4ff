"""Tensor memory on the CPU, as torch.profiler sees it."""

import gc
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def _start(event):
    return event.start_ns() if hasattr(event, "start_ns") else event.start_us()  # as in torch 2.3


def allocations_of(work):
    """The size of each allocation in order, with a negative size for each release."""
    gc.collect()  # otherwise the release of an earlier run's garbage could be counted here
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=_start)]


def peak_of(work):
    return max(accumulate(allocations_of(work)))
