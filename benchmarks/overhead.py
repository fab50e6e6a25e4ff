"""Step time and peak memory at each level of tracking, and under the alternatives."""

import gc
import multiprocessing
import random
import shutil
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from math import inf
from statistics import median, quantiles
from unittest import mock

import lightning as L
import torch
from harness import Task, fit, peak_mib, print_table
from models import MODELS, Gate
from torch.overrides import TorchFunctionMode

from lightning_inplace import InplaceGuard, track

WARM_UP = 2  # turns
FIRST_STEPS = 10


@contextmanager
def anomalies():
    with torch.autograd.set_detect_anomaly(True):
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


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@contextmanager
def empty_mode_and_hooks():
    with EmptyMode(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        yield


def build(model, faulty=False):
    torch.manual_seed(0)
    net, inputs = MODELS[model][0]()
    next(module for module in net.modules() if isinstance(module, Gate)).faulty = faulty
    return net, inputs


def trainer(model, steps, read, callback=lambda: None, context=None, faulty=False):
    net, inputs = build(model, faulty)
    fit(Task(net, context), inputs, steps, callback(), read)


def guard(faulty=False, **options):
    return partial(trainer, callback=partial(InplaceGuard, **options), faulty=faulty)


def measured_in_every_step(*arguments):
    """As in the first two steps. Later ones have their peak measured only if they hold more."""
    with mock.patch.multiple("lightning_inplace.profiling.peak", _EARLY_STEPS=inf, _MOST_EARLY_BATCHES=inf):
        guard(steps=None)(*arguments)


def plain_loop(model, steps, read, around=nullcontext, context=nullcontext):
    """`around` is given the model and wraps the loop. `context` wraps each forward and backward pass."""
    net, inputs = build(model)
    labels, optimizer = torch.zeros(len(inputs), dtype=torch.long), Task(net).configure_optimizers()
    with around(net):
        for _ in range(steps + 1):
            read()
            optimizer.zero_grad()
            with context():
                torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()


def roll_out(model, steps, read, around=nullcontext, context=nullcontext):
    net, inputs = build(model)
    with around(net), context(), torch.no_grad():
        for _ in range(steps + 1):
            read()
            net(inputs)


# In each table, the first row is what the others are divided by.
UNDER_A_TRAINER = {
    "no guard": trainer,
    "no guard, again (the noise)": trainer,
    "an empty callback": partial(trainer, callback=L.Callback),
    "after the tracked steps": guard(steps=1),
    "after them, `fix=True`": guard(steps=1, fix=True),
    "after them, a repair in every step": guard(steps=1, fix=True, faulty=True),
    "an empty function mode and empty saved-tensor hooks": partial(trainer, context=empty_mode_and_hooks),
    "tracked, `profile=False, check_silent=False`": guard(steps=None, profile=False, check_silent=False),
    "tracked, everything on": guard(steps=None),
    "tracked, everything on, in a step whose peak is measured": measured_in_every_step,
    "`detect_anomaly`": partial(trainer, context=anomalies),
    "`allow_mutation_on_saved_tensors`": partial(trainer, context=mutation_allowed),
    "`torch.profiler`": partial(trainer, context=profiled),
}
IN_A_PLAIN_LOOP = {
    "no tracking": plain_loop,
    "an empty function mode": partial(plain_loop, context=EmptyMode),
    "the watch": partial(plain_loop, around=partial(track, steps=1)),
    "`fix=True, watch=False`": partial(plain_loop, around=partial(track, steps=1, fix=True, watch=False)),
    "tracked, everything on": partial(plain_loop, around=track),
}
UNDER_NO_GRAD = {
    "no tracking": roll_out,
    "an empty function mode": partial(roll_out, context=EmptyMode),
    "the watch": partial(roll_out, around=partial(track, steps=0)),
    "tracked": partial(roll_out, around=track),
}
TABLES = {"a Trainer": UNDER_A_TRAINER, "a plain loop": IN_A_PLAIN_LOOP, "forward under `no_grad`": UNDER_NO_GRAD}


class Runner:
    """A loop in a process of its own, which runs only when given a turn. So all variants meet the same noise."""

    def __init__(self, model, turns, train):
        self._steps, self._began, self._count = MODELS[model][1], None, 0
        self._pipe, self._childs_end = multiprocessing.Pipe()
        arguments = model, turns * self._steps, self._between_steps
        self._process = multiprocessing.get_context("fork").Process(target=train, args=arguments, daemon=True)
        self._process.start()
        self._childs_end.close()
        self._pipe.recv()

    def take_turn(self):
        """The mean step time, so that work done now and then counts too."""
        self._pipe.send(None)
        return self._pipe.recv() / self._steps

    def finish(self):
        """Lightning would put off a SIGTERM until the next step, which never comes."""
        self._process.kill()
        self._process.join()

    def _between_steps(self):
        if self._count % self._steps == 0:
            self._childs_end.send(self._began and time.process_time() - self._began)
            self._childs_end.recv()
            self._began = time.process_time()
        self._count += 1


def time_column(model, rounds, variants):
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch, in whichever turn it fell
    folder = tempfile.tempdir = tempfile.mkdtemp()  # a runner that is killed cannot tidy up
    runners = {name: Runner(model, WARM_UP + rounds, train) for name, train in variants.items()}
    order, seconds = random.Random(0), {name: [] for name in variants}
    try:
        for _ in range(WARM_UP + rounds):
            for name in order.sample(list(variants), len(variants)):
                seconds[name].append(runners[name].take_turn())
    finally:
        for runner in runners.values():
            runner.finish()
        tempfile.tempdir = None
        shutil.rmtree(folder)
    untracked, *others = (times[WARM_UP:] for times in seconds.values())
    cells = [f"{1000 * median(untracked):.2f} ms"]
    for times in others:
        low, middle, high = quantiles([each / base for each, base in zip(times, untracked, strict=True)])
        cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
    return cells


def time_tables(rounds, models=MODELS, tables=TABLES):
    for name, variants in tables.items():
        title = f"Step time over untracked, {name}: median and quartiles of {rounds} interleaved rounds"
        columns = [time_column(model, rounds, variants) for model in models]
        print_table(title, ["", *models], zip(variants, *columns, strict=True))


def first_steps_table(fits):
    def median_step(model, callback):
        net, inputs = build(model)
        stamps = fit(Task(net), inputs, FIRST_STEPS, callback, time.process_time)
        return median(end - start for start, end in pairwise(stamps))

    def cell(model):
        return f"{median(median_step(model, InplaceGuard()) / median_step(model, None) for _ in range(fits)):.2f}"

    title = f"The median of the first {FIRST_STEPS} steps over unguarded: median of {fits} pairs of fits"
    print_table(title, ["", *MODELS], [["`InplaceGuard()`", *map(cell, MODELS)]])


def memory_table():
    columns = []
    for model in MODELS:
        cells = []
        for train in UNDER_A_TRAINER.values():
            run = partial(train, model, 5, int)
            run()  # so that imports and caches are not counted
            gc.collect()
            cells.append(f"{peak_mib(run):.1f}")
        columns.append(cells)
    print_table("Peak memory of a fit, MiB", ["", *MODELS], zip(UNDER_A_TRAINER, *columns, strict=True))
