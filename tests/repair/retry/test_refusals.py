"""A retry counts nothing twice. Where it cannot put the state back, it refuses and says why."""

import itertools
import logging.handlers
import queue
import sys
from collections import deque
from functools import partial
from types import SimpleNamespace

import lightning as L
import numpy
import pytest
import torch
from retried import refusal_of, shifted
from support import Net, batches, fit, needs_eager_retry
from torch.utils.data import DataLoader
from twins import repaired_like_twin

from lightning_inplace import InplaceGuard

pytestmark = needs_eager_retry

STATE = {"iteration": 0}
TOTAL = numpy.float32(0)
TABLE = numpy.zeros(1 << 20)
LATEST = 0
THIS_MODULE = sys.modules[__name__]


def changing(change, **parts):
    def step(self, x, y):
        change(self)
        return self.loss(shifted(self, self.first(x)), y)

    return lambda fixed: Net(step, fixed=fixed, **parts)


class Schedule:
    count = 0

    @staticmethod
    def advance(model):
        Schedule.count += 1

    def __call__(self, model):
        STATE["iteration"] += 1


def add_to_a_scalar(model):
    global TOTAL
    TOTAL += 1


def count_in_a_default(model, calls=[]):  # noqa: B006
    calls.append(1)


def with_closure():
    is_ready = False

    def change(model):
        nonlocal is_ready
        is_ready = True  # only the first attempt changes it

    return change


OUTSIDE = {
    "the global STATE": lambda: lambda model: [STATE.update(iteration=STATE["iteration"] + 1) for _ in "1"],
    "the global STATE,": Schedule,
    "the global TOTAL": lambda: partial(add_to_a_scalar),
    "the global TABLE": lambda: lambda model: numpy.add.at(TABLE, -1, 1),
    "the class attribute Schedule.count": lambda: Schedule.advance,
    "a default of count_in_a_default": lambda: count_in_a_default,
    "the closure's variable is_ready": with_closure,
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_state_outside_the_model_is_named(name):
    assert f"it changes {name}" in refusal_of(changing(OUTSIDE[name]()))


def test_a_global_that_is_reached_through_its_module():
    build = changing(lambda model: setattr(THIS_MODULE, "LATEST", model.index + 1))
    assert "it changes the global LATEST" in refusal_of(build)


def test_a_callback_that_the_step_changes():
    class Collector(L.Callback):
        def __init__(self):
            self.seen = []

    build = changing(lambda model: model.trainer.callbacks[0].seen.append(1))
    assert "it changes the callback Collector" in refusal_of(build, Collector())


def test_a_data_module_that_the_step_changes():
    class Curriculum(L.LightningDataModule):
        level = 0

    class Attach(L.Callback):
        def on_train_start(self, trainer, module):
            trainer.datamodule = Curriculum()

    def change(model):
        model.trainer.datamodule.level += 1

    assert "it changes the data module" in refusal_of(changing(change), Attach())


def table_of_classes():
    return {label: [] for label in range(5000)}


HELD = {
    "a Queue object": (queue.Queue, lambda held: held.put(1)),
    "a BufferingHandler object": (lambda: logging.handlers.BufferingHandler(100), lambda held: held.emit(1)),
    "a count object": (itertools.count, next),
    "a list_iterator object": (lambda: iter([0] * 9), next),
    "a generator object": (lambda: (each for each in range(9)), next),
    "a _SingleProcessDataLoaderIter object": (lambda: iter(DataLoader(batches())), next),
    "the items of a large container": (table_of_classes, lambda held: held[7].append(1)),
    "the items of a large container,": (lambda: deque(range(5000), 5000), lambda held: held.append(1)),
    "a large NumPy array": (lambda: numpy.ones((3000, 2000))[:, ::2], lambda held: numpy.add.at(held, (-1, -1), 1)),
    "a large tensor that the model holds": (
        lambda: SimpleNamespace(big=torch.ones(5 << 20)),
        lambda held: torch.compile(torch.Tensor.neg_, backend="eager")(held.big),
    ),
}


@pytest.mark.parametrize("name", HELD)
def test_what_the_model_holds_and_no_snapshot_keeps(name):
    make, change = HELD[name]
    assert f"it changes {name}" in refusal_of(changing(lambda model: change(model.held), held=make()))


@pytest.mark.parametrize(
    "change",
    [lambda model: model.first.bias.data.mul_(0.9), lambda model: torch.rand(1), lambda model: numpy.random.rand()],
    ids=["weights", "torch's generator", "NumPy's generator"],
)
def test_a_hook_that_changes_what_the_retry_would_undo(change):
    class Changer(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            change(module)

    assert "the model from a callback's hook" in refusal_of(changing(lambda model: None), Changer())


@pytest.mark.parametrize("steps", [10, 1])
def test_no_such_state_is_an_obstacle_where_a_backup_reaches(steps):
    calls = []

    def step(self, x, y):
        calls.append(self.index)
        hidden = self.first(x).sigmoid()
        hidden = hidden.mul_(2) if self.index >= 2 and not self.fixed else hidden * 2
        return self.loss(hidden, y * next(self.counter))

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed, counter=itertools.count()), steps)
    assert calls == [0, 1, 2, 3] * 2


def test_a_late_fault_in_compiled_code_gets_the_steps_that_repair_it():
    build = changing(lambda model: None, start=2)
    assert "InplaceGuard(steps=3)" in refusal_of(build, steps=1)
    fit(lambda: build(False), guard := InplaceGuard(fix=True, steps=3))
    assert guard.report.status == "repaired"
