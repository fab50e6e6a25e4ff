"""A replay counts nothing twice. Where it cannot restore the state, it refuses and says why."""

import itertools
import logging.handlers
import queue

import pytest
import torch
from support import Net, fit
from twins import both_windows, repaired_like_twin, shifted

from lightning_inplace import InplaceError, InplaceGuard


def refusal_of(build):
    guard = InplaceGuard(fix=True, steps=1)
    with pytest.raises(InplaceError) as caught:
        fit(lambda: build(False), guard)
    assert (guard.report.status, guard.report.patches) == ("failed", [])
    assert not any(conflict.repaired for conflict in guard.report.conflicts)
    return " ".join(str(caught.value).split())


def with_hidden_counter(fixed):
    counter = itertools.count(1)
    return Net(lambda self, x, y: self.loss(shifted(self, self.first(x)), y * next(counter)), fixed=fixed, start=2)


def test_a_replay_that_gives_another_loss_is_refused():
    assert "not repaired: the replay gave another loss" in refusal_of(with_hidden_counter)


def with_library_object(fixed, make, change):
    def step(self, x, y):
        change(self.held)
        return self.loss(shifted(self, self.first(x)), y)

    return Net(step, fixed=fixed, start=2, held=make())


def buffering_handler():
    return logging.handlers.BufferingHandler(100)


LIBRARY_OBJECTS = {
    "queue": (queue.Queue, lambda held: held.put(1), lambda held: held.qsize()),
    "handler": (buffering_handler, lambda held: held.emit(1), lambda held: len(held.buffer)),
    "counter": (itertools.count, next, next),
}


@pytest.mark.parametrize("name", LIBRARY_OBJECTS)
def test_a_librarys_object_that_the_loss_does_not_show_is_restored_or_else_stops_the_repair(name):
    make, change, count = LIBRARY_OBJECTS[name]
    guard = InplaceGuard(fix=True, steps=1)
    try:
        run = fit(lambda: with_library_object(False, make, change), guard)
    except InplaceError as error:
        assert "cannot be restored" in " ".join(str(error).split())
        assert (guard.report.status, guard.report.patches) == ("failed", [])
    else:
        assert count(run.model.held) == 4


def test_such_state_is_no_obstacle_in_the_tracked_steps():
    repaired_like_twin(with_hidden_counter)
    make, change, count = LIBRARY_OBJECTS["queue"]
    run, *_ = repaired_like_twin(lambda fixed: with_library_object(fixed, make, change))
    assert count(run.model.held) == 4


@both_windows
@pytest.mark.parametrize("is_known_to_the_trainer", [True, False])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_the_step_advances_counts_once(steps, is_known_to_the_trainer):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return ([optimizer], [self.scheduler]) if is_known_to_the_trainer else optimizer

    def step(self, x, y):
        self.scheduler.step()
        return self.loss(shifted(self, self.first(x)), y)

    run, twin, _ = repaired_like_twin(lambda fixed: Scheduled(step, fixed=fixed, start=2), steps)
    assert run.model.scheduler.state_dict() == twin.model.scheduler.state_dict()
