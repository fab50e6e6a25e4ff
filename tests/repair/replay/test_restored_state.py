"""State in unusual places is undone before a retry, and what a step shares with others stays shared."""

import gc
import weakref

import lightning as L
import numpy
import pytest
import torch
from support import Net, batches, fit
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from twins import Gan, Meter, Sample, both_windows, repaired_like_twin, shifted

from lightning_inplace import InplaceError, InplaceGuard


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.Adam(self.param_groups)

    def step(self, closure=None):
        return self.inner.step(closure)


def test_nested_optimizers_and_schedulers():
    class Nested(Gan):
        def configure_optimizers(self):
            optimizers = [Wrapping(layer.parameters()) for layer in (self.last, self.first)]
            stages = [[lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, 6)] for each in optimizers]
            return optimizers, [lr_scheduler.SequentialLR(each[0].optimizer, each, [2]) for each in stages]

    repaired_like_twin(Nested)


def test_an_optimizer_that_the_trainer_does_not_know():
    def step(self, x, y):
        self.probe(x).square().sum().backward()
        self.own.step()
        return self.loss(shifted(self, self.first(x)), y)

    def build(fixed):
        probe = nn.Linear(4, 1)
        return Net(step, fixed=fixed, start=1, probe=probe, own=torch.optim.Adam(probe.parameters(), lr=0.1))

    repaired_like_twin(build)


@both_windows
def test_the_gradient_of_the_batch(steps):
    def step(self, x, y):
        self.loss(x.requires_grad_(), y).backward(inputs=[x])
        return self.loss(shifted(self, self.first(x.detach() + 5 * x.grad)), y)

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed), steps)


@both_windows
def test_the_accumulated_gradient_of_a_leaf_that_is_no_parameter(steps):
    def build(fixed):
        model = Net(lambda self, x, y: self.loss(shifted(self, self.first(x)), y) * self.gain, fixed=fixed, start=1)
        model.gain = torch.ones((), requires_grad=True)
        model.configure_optimizers = lambda: torch.optim.SGD([*model.parameters(), model.gain], lr=0.1)
        return model

    repaired_like_twin(build, steps, accumulate_grad_batches=2)


class Bare:
    total = 0


class InheritedMeter(Meter):
    pass


@pytest.mark.parametrize("holder", [Bare, InheritedMeter, lambda: nn.Parameter(torch.ones(1))])
def test_attributes_of_other_objects(holder):
    def step(self, x, y):
        self.holder.total = getattr(self.holder, "total", 0) + 1
        return self.loss(shifted(self, self.first(x * self.holder.total)), y)

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed, holder=holder()))


@both_windows
def test_a_hook_is_not_registered_twice(steps):
    def step(self, x, y):
        if self.index == 0:
            self.first.weight.register_hook(lambda gradient: gradient / 2)
        return self.loss(shifted(self, self.first(x)), y)

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed), steps)


def test_running_statistics_held_as_parameters():
    def step(self, x, y):
        return self.loss(shifted(self, F.batch_norm(self.first(x), *self.statistics, training=True)), y)

    def build(fixed):
        statistics = nn.ParameterList(nn.Parameter(torch.ones(4), requires_grad=False) for _ in range(2))
        return Net(step, fixed=fixed, statistics=statistics)

    repaired_like_twin(build)


class Tagged(torch.Tensor):
    pass


@both_windows
def test_a_private_batch_passes_on_what_the_step_puts_in(steps):
    def step(self, batch):
        sample = batch["sample"]
        assert type(sample.x) is Tagged
        hidden = self.first(sample.x)
        target = sample.x * 2 if self.fixed else sample.x.mul_(2)
        batch["meter"].total += 1
        batch["prediction"] = sample.y = hidden.detach()
        return (self.loss(hidden, target) / batch["meter"].total).as_subclass(torch.Tensor)

    class Reader(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            module.log("sum", float((batch["prediction"] + batch["sample"].y).sum()))

    def build(fixed):
        model = Net(step, fixed=fixed)
        model.configure_callbacks = Reader
        return model

    def data():
        meter, tables = Meter(), [torch.cat(pair, 1).as_subclass(Tagged) for pair in batches()]
        return [{"sample": Sample(*table.split(4, 1)), "meter": meter} for table in tables]

    repaired_like_twin(build, steps, data)


def test_a_flag_stays_on_if_a_later_step_puts_its_input_aside():
    def step(self, x, y):
        hidden = self.first(x).tanh().clone() if self.fixed else self.first(x).tanh()
        kept = hidden if self.index >= 2 else 0
        hidden = self.relu(hidden)
        return self.loss(hidden + kept, y)

    run, *_ = repaired_like_twin(lambda fixed: Net(step, fixed=fixed, relu=nn.ReLU(True)), steps=1)
    assert run.model.relu.inplace


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_takes_the_branch_that_a_modules_generator_chose(seed):
    taken = []

    def step(self, x, y):
        taken.append("add_" if torch.rand((), generator=self.generator) < 0.5 else "mul_")
        return self.loss(getattr(self.first(x).sigmoid(), taken[-1])(2), y)

    with pytest.raises(InplaceError) as caught:
        fit(lambda: Net(step, generator=torch.Generator().manual_seed(seed)), InplaceGuard(steps=0))
    assert [each.write.op for each in caught.value.conflicts] == taken[:1]


@both_windows
def test_the_failed_attempt_holds_no_memory_afterwards(steps):
    carried, alive = [], []

    def step(self, x, y):
        alive.append(sum(each() is not None for each in carried))
        self.state = torch.zeros(4)
        carried.append(weakref.ref(self.state))
        return self.loss(shifted(self, self.first(x)), y)

    gc.disable()
    try:
        fit(lambda: Net(step, fixed=False, start=1), InplaceGuard(fix=True, steps=steps))
    finally:
        gc.enable()
    assert alive[-1] == 1


def with_table(fixed, increment):
    def step(self, x, y):
        self.table[-1, -1] += increment
        return self.loss(shifted(self, self.first(x) + float(self.table[-1, -1])), y)

    return Net(step, fixed=fixed, table=numpy.ones((3000, 2000))[:, ::2])  # 23 MiB, with gaps


def test_a_large_array_that_the_step_changes_stops_only_a_late_repair():
    run, twin, _ = repaired_like_twin(lambda fixed: with_table(fixed, 1))
    assert run.model.table[-1, -1] == twin.model.table[-1, -1]
    with pytest.raises(InplaceError, match=r"changed\s+a\s+large\s+NumPy\s+array"):
        fit(lambda: with_table(False, 1), InplaceGuard(fix=True, steps=0))


@both_windows
def test_a_large_array_that_stays_the_same_does_not(steps):
    repaired_like_twin(lambda fixed: with_table(fixed, 0), steps=steps)
