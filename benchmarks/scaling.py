"""How the cost grows with the size of a step, and whether memory stays flat over a long run."""

import gc
import itertools
import time
from functools import partial

import torch
from harness import Task, fit, peak_mib, print_table, resident_mib
from models import Gate, mlp
from overhead import plain_loop, roll_out
from torch import nn

from lightning_inplace import InplaceError, InplaceGuard, track


class Chain(nn.Module):
    def __init__(self, length, faulty=False):
        super().__init__()
        self.start, self.length, self.faulty = nn.Linear(4, 4), length, faulty

    def forward(self, x):
        x = self.start(x)
        for _ in range(self.length):
            x = x.tanh().add_(0.1) if self.faulty else x.tanh()
        return x


def stack(modules):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(modules - 1)))


def deep(faulty):
    layers = [layer for _ in range(20) for layer in (nn.Linear(256, 256), nn.Tanh())]
    layers.insert(21, gate := Gate())
    gate.faulty = faulty
    return nn.Sequential(*layers)


def one_step(net, guard):
    began = time.perf_counter()
    try:
        stamps = fit(Task(net), torch.ones(2, 4), 1, guard)
    except InplaceError:
        return time.perf_counter() - began
    return stamps[1] - stamps[0]


def growth_table():
    cases = {f"{count:,} operations": partial(Chain, count) for count in (10_000, 100_000)}
    cases |= {f"{count:,} modules": partial(stack, count) for count in (100, 1000)}
    cases |= {f"one conflict {count:,} times": partial(Chain, count, True) for count in (1000, 10_000)}
    one_step(Chain(10), InplaceGuard())
    rows = []
    for name, build in cases.items():
        row = [name]
        for guard in (lambda: None, InplaceGuard):
            if "conflict" in name and guard is not InplaceGuard:
                row += ["fails", ""]
                continue
            gc.collect()
            peak = peak_mib(lambda: one_step(build(), guard()))  # noqa: B023
            row += [f"{1000 * min(one_step(build(), guard()) for _ in range(3)):.0f}", f"{peak:.0f}"]
        rows.append(row)
    print_table("One step, best of 3", ["", "unguarded ms", "MiB", "tracked ms", "MiB"], rows)


def long_run_table():
    rows = []
    for name, steps in (("tracked", 10_000), ("after the tracked steps", 10)):
        gc.collect()
        net, inputs = mlp()
        readings = fit(Task(net), inputs, 2000, InplaceGuard(steps=steps, fix=True), read=resident_mib)
        rows.append([name, f"{readings[2000] - readings[200]:.1f}"])
    print_table("Growth from step 200 to step 2,000, tiny MLP, `fix=True`", ["", "MiB"], rows)


def watch_table():
    rows = []
    for name, loop in (("training", plain_loop), ("forward under `no_grad`", roll_out)):
        gc.collect()
        counts, readings = itertools.count(), []

        def read():
            if next(counts) in (1000, 100_000):  # noqa: B023
                readings.append(resident_mib())  # noqa: B023

        loop("tiny MLP", 100_000, read, around=partial(track, steps=0))
        rows.append([name, f"{readings[1] - readings[0]:.1f}"])
    print_table("Growth from step 1,000 to step 100,000, tiny MLP under the watch", ["", "MiB"], rows)


def repair_table():
    def peak(faulty, guard):
        run = lambda: fit(Task(deep(faulty)), torch.ones(4096, 256), 3, guard and InplaceGuard(**guard))  # noqa: E731
        run()
        gc.collect()
        return f"{peak_mib(run):.1f}"

    rows = [["corrected code", peak(False, None)], ["repaired in a tracked step", peak(True, {"fix": True})]]
    rows.append(["repaired after the tracked steps", peak(True, {"fix": True, "steps": 0})])
    print_table("Peak memory of 40 layers with one `+=` at fault", ["", "MiB"], rows)
