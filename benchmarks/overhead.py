"""Step time and peak memory under each state of the guard, and under the alternatives."""

import gc
import random
import time
from contextlib import contextmanager
from functools import partial
from queue import Queue
from statistics import median, quantiles
from threading import Thread

import torch
from harness import Task, fit, peak_mib, print_table
from models import MODELS, Gate

from lightning_inplace import InplaceGuard

WARM_UP = 2


@contextmanager
def anomalies(check_nan):
    with torch.autograd.set_detect_anomaly(True, check_nan):
        yield


@contextmanager
def mutation_allowed():
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        yield


@contextmanager
def profiled():
    """Recording only. Reading the events, which the guard's figure includes, would cost far more."""
    with torch.profiler.profile(profile_memory=True):
        yield


VARIANTS = {
    "no guard": {},
    "no guard, again (the noise)": {},
    "after the tracked steps": {"guard": {"steps": 1}},
    "after them, `fix=True`": {"guard": {"steps": 1, "fix": True}},
    "after them, a patch in force": {"guard": {"steps": 1, "fix": True}, "faulty": True},
    "tracked, `profile=False, check_silent=False`": {"guard": {"steps": None, "profile": False, "check_silent": False}},
    "tracked, everything on": {"guard": {"steps": None}},
    "tracked, everything on, `fix=True`": {"guard": {"steps": None, "fix": True}},
    "`detect_anomaly`": {"context": partial(anomalies, True)},
    "`detect_anomaly`, no NaN check": {"context": partial(anomalies, False)},
    "`allow_mutation_on_saved_tensors`": {"context": mutation_allowed},
    "`torch.profiler`": {"context": profiled},
}


def train(model, steps, read, guard=None, context=None, faulty=False):
    torch.manual_seed(0)
    net, inputs = MODELS[model][0]()
    next(module for module in net.modules() if isinstance(module, Gate)).faulty = faulty
    fit(Task(net, context), inputs, steps, guard and InplaceGuard(**guard), read)


class Runner:
    """A fit on a thread of its own, which trains only when given a turn. So all variants meet the same noise."""

    def __init__(self, model, turns, options):
        self._go, self._times = Queue(), Queue()
        self._steps, self._began, self._count = MODELS[model][1], None, 0
        Thread(
            target=train, args=(model, turns * self._steps, self._between_steps), kwargs=options, daemon=True
        ).start()
        self._times.get(timeout=600)

    def take_turn(self):
        """The mean step time, so that work done now and then counts too."""
        self._go.put(None)
        return self._times.get(timeout=600) / self._steps

    def _between_steps(self):
        if self._count % self._steps == 0:
            self._times.put(self._began and time.perf_counter() - self._began)
            self._go.get()
            self._began = time.perf_counter()
        self._count += 1


def time_column(model, rounds, variants):
    runners = {name: Runner(model, WARM_UP + rounds, VARIANTS[name]) for name in variants}
    gc.collect()
    gc.freeze()  # or one variant's turn would pay for a collection of all the others' objects
    order, seconds = random.Random(0), {name: [] for name in variants}
    for _ in range(WARM_UP + rounds):
        for name in order.sample(list(variants), len(variants)):
            seconds[name].append(runners[name].take_turn())
    unguarded = seconds.pop("no guard")[WARM_UP:]
    cells = [f"{1000 * median(unguarded):.2f} ms"]
    for times in seconds.values():
        low, middle, high = quantiles([each / base for each, base in zip(times[WARM_UP:], unguarded, strict=True)])
        cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
    return cells


def time_table(rounds, models=MODELS, variants=VARIANTS):
    title = f"Step time over unguarded: median and quartiles of {rounds} interleaved rounds"
    print_table(title, ["", *models], zip(variants, *(time_column(m, rounds, variants) for m in models), strict=True))


def memory_table():
    columns = []
    for model in MODELS:
        cells = []
        for options in VARIANTS.values():
            run = partial(train, model, 5, int, **options)
            run()  # so that imports and caches are not counted
            gc.collect()
            cells.append(f"{peak_mib(run):.1f}")
        columns.append(cells)
    print_table("Peak memory of a fit, MiB", ["", *MODELS], zip(VARIANTS, *columns, strict=True))
