"""A late error gets both its lines from a retry, for which a healthy step keeps next to nothing."""

import random
import threading
import time
import weakref
from collections import deque

import lightning as L
import numpy
import pytest
import torch
from support import Net, assert_located, assert_same, batches, fit
from twins import Gan, shifted

from lightning_inplace import InplaceError, InplaceGuard

DRAWS = {
    "the module's": lambda self: torch.rand((), generator=self.generator),
    "torch": lambda self: torch.rand(()),
    "NumPy": lambda self: numpy.random.rand(),
    "NumPy's spare normal": lambda self: numpy.random.normal(),
    "Python": lambda self: random.random(),
    "Python's spare normal": lambda self: random.gauss(0, 1),
}


def conflicts_of(build, *callbacks, fix=False, **options):
    with pytest.raises(InplaceError) as caught:
        fit(build, *callbacks, InplaceGuard(steps=0, fix=fix), **options)
    return caught.value.conflicts


@pytest.mark.parametrize("start", [1, 2])
@pytest.mark.parametrize("name", DRAWS)
def test_a_retry_draws_the_same_numbers(name, start):
    drawn = []

    def step(self, x, y):
        drawn.append(float(DRAWS[name](self)))
        return self.loss(shifted(self, self.first(x)), y)

    conflicts_of(lambda: Net(step, fixed=False, start=start, generator=torch.Generator().manual_seed(0)))
    assert drawn[start:] == [drawn[start]] * 2


def test_a_step_that_uses_up_its_batch_and_counts_on_the_module():
    def step(self, batch):
        self.count += 1
        labels = batch.pop("labels").sub_(1)
        hidden = self.first(batch["x"].unsqueeze_(0)[0]).sigmoid()  # saves
        if self.count == 2:
            hidden *= 2  # writes
        return torch.nn.functional.cross_entropy(hidden, labels)

    data = [{"x": x, "labels": torch.ones(6, dtype=torch.long)} for x, _ in batches()]
    assert_located(conflicts_of(lambda: Net(step, count=0), data=data), step)


def test_manual_optimization_with_a_toggled_optimizer():
    (conflict,) = conflicts_of(lambda: Gan(False, start=2))
    assert (conflict.save.op, conflict.write.op) == ("sigmoid", "add_")


def test_other_callbacks_hooks_do_not_run_again():
    class Counter(L.Callback):
        calls = 0

        def on_before_backward(self, trainer, module, loss):
            self.calls += 1

    counter = Counter()
    conflicts_of(
        lambda: Net(lambda self, x, y: self.loss(shifted(self, self.first(x)), y), fixed=False, start=2), counter
    )
    assert counter.calls == 3


def test_unless_the_write_is_in_one():
    class Writer(L.Callback):
        def step(self, module, x, y):
            module.hidden = module.first(x).sigmoid()  # saves
            return module.hidden.sum()

        def on_before_backward(self, trainer, module, loss):
            module.hidden.detach().zero_()  # writes

    assert_located(conflicts_of(lambda: Net(Writer().step), Writer()), Writer)


def test_a_write_that_the_trap_cannot_see_gets_its_lines_and_the_steps_that_repair_it():
    def step(self, x, y):
        noise = torch.rand(4)
        hidden = self.first(x) * noise  # saves
        if self.index == 2:
            torch.neg(noise, out=noise)  # writes
        return self.loss(hidden, y)

    with pytest.raises(InplaceError, match=r"steps=3\b") as caught:
        fit(lambda: Net(step), InplaceGuard(steps=0, fix=True))
    assert_located(caught.value.conflicts, step)


def test_with_the_watch_no_step_runs_twice():
    calls = []

    def step(self, x, y):
        calls.append(self.index)
        return self.loss(shifted(self, self.first(x)), y)

    with pytest.raises(InplaceError):
        fit(lambda: Net(step, fixed=False, start=2), InplaceGuard(steps=0, watch=True))
    assert calls == [0, 1, 2]


class Touchy:
    """Any code of its own that runs is an error."""

    def fail(self, *args):
        raise RuntimeError("no context")

    __getattribute__ = __len__ = __iter__ = __next__ = __bool__ = __repr__ = __eq__ = fail
    __dict__ = __class__ = property(fail)
    __hash__ = None


class TouchyList(list):
    __len__ = __iter__ = __getitem__ = Touchy.fail


class Hook(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        pass


def holding(*held):
    return Net(lambda self, x, y: self.loss(self.first(x), y), held=list(held))


@pytest.mark.parametrize("steps", [10, 0])
def test_no_code_of_a_proxy_runs(steps):
    def build():
        return holding(Touchy(), TouchyList([1]), weakref.proxy(Hook()), random.SystemRandom())

    guard = InplaceGuard(fix=True, steps=steps)
    assert_same(fit(build, Hook(), guard), fit(build))
    assert (guard.report.status, guard.report.unchecked) == ("ok", [])


def test_another_thread_may_fill_the_models_containers():
    recent = deque(maxlen=200)
    table = {}
    is_over = threading.Event()

    def fill():
        while not is_over.wait(0.0001):
            recent.append([0])
            table.pop(next(iter(table))) if len(table) > 100 else table.setdefault(object(), [0])

    thread = threading.Thread(target=fill)
    thread.start()
    try:
        fit(lambda: holding(recent, table), Hook(), guard := InplaceGuard(fix=True, steps=None), max_epochs=3)
    finally:
        is_over.set()
        thread.join()
    assert (guard.report.status, guard.report.unchecked) == ("ok", [])


def test_large_state_does_not_slow_a_tracked_step():
    large = [deque([(0, [0])] * 2_000_000), [[[0] * 200] * 200] * 200, numpy.zeros(1 << 25), torch.zeros(1 << 26)]

    def seconds(*held):
        began = time.process_time()
        fit(lambda: holding(*held), Hook(), InplaceGuard(fix=True, profile=False), data=batches(10))
        return time.process_time() - began

    assert seconds(*large) < max(seconds(), seconds()) + 0.5
