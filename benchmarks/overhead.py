"""Step time and peak memory under each state of the guard, and under the alternatives."""

import gc
import random
from contextlib import contextmanager
from functools import partial
from statistics import median, quantiles

import torch
from harness import Task, fit, peak_mib, print_table
from models import MODELS, Gate

from lightning_inplace import InplaceGuard

WARM_UP = 2
ALWAYS = 1_000_000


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
    "tracked, `profile=False, check_silent=False`": {
        "guard": {"steps": ALWAYS, "profile": False, "check_silent": False}
    },
    "tracked, everything on": {"guard": {"steps": ALWAYS}},
    "tracked, everything on, `fix=True`": {"guard": {"steps": ALWAYS, "fix": True}},
    "`detect_anomaly`": {"context": partial(anomalies, True)},
    "`detect_anomaly`, no NaN check": {"context": partial(anomalies, False)},
    "`allow_mutation_on_saved_tensors`": {"context": mutation_allowed},
    "`torch.profiler`": {"context": profiled},
}


def step_seconds(model, guard=None, context=None, faulty=False):
    build, steps = MODELS[model]
    torch.manual_seed(0)
    net, inputs = build()
    next(module for module in net.modules() if isinstance(module, Gate)).faulty = faulty
    stamps = fit(Task(net, context), inputs, WARM_UP + steps, guard and InplaceGuard(**guard))
    return (stamps[-1] - stamps[WARM_UP]) / steps  # a mean, so that work done now and then counts too


def time_table(rounds, models=MODELS, variants=VARIANTS):
    columns, order = [], random.Random(0)
    for model in models:
        seconds = {name: [] for name in variants}
        for _ in range(rounds):
            for name in order.sample(list(variants), len(variants)):
                gc.collect()
                seconds[name].append(step_seconds(model, **VARIANTS[name]))
        unguarded = median(seconds["no guard"])
        cells = [f"{1000 * unguarded:.2f} ms"]
        for name in list(variants)[1:]:
            low, middle, high = (each / unguarded for each in quantiles(seconds[name], method="inclusive"))
            cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
        columns.append(cells)
    title = f"Step time over unguarded: median and quartiles of {rounds} interleaved rounds"
    print_table(title, ["", *models], zip(variants, *columns, strict=True))


def memory_table():
    columns = []
    for model in MODELS:
        cells = []
        for options in VARIANTS.values():
            step_seconds(model, **options)  # so that imports and caches are not counted
            gc.collect()
            cells.append(f"{peak_mib(partial(step_seconds, model, **options)):.1f}")
        columns.append(cells)
    print_table("Peak memory of a fit, MiB", ["", *MODELS], zip(VARIANTS, *columns, strict=True))
