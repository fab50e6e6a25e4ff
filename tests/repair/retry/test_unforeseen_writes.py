"""An operator that writes although its schema does not say so. Only a retry has a backup for it."""

import time

import torch
from retried import refusal_of
from support import Net
from twins import actions, repaired_like_twin

LIBRARY = torch.library.Library("unforeseen", "DEF")
LIBRARY.define("doubled(Tensor hidden) -> Tensor")
LIBRARY.impl("doubled", lambda hidden: hidden.mul_(2).clone(), "CompositeImplicitAutograd")


def build(fixed, scale=lambda: 1):
    def step(self, x, y):
        self.count += 1
        hidden = self.first(x).sigmoid()
        return self.loss(hidden * 2 if self.fixed else torch.ops.unforeseen.doubled(hidden), y * self.count) * scale()

    return Net(step, fixed=fixed, count=0)


def test_it_is_repaired_and_nothing_runs_eagerly():
    *_, report = repaired_like_twin(build, steps=1)
    assert actions(report) == ["copy_saved"]


def test_a_retry_that_gives_another_loss_is_refused():
    assert "the step gave another loss" in refusal_of(lambda fixed: build(fixed, lambda: time.perf_counter() % 1))
