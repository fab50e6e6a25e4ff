"""Where a copy cannot reach every reader, the repair is refused. Where a patch is in force, it goes on holding."""

from contextlib import nullcontext

import pytest
import torch
from support import Net, batches, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, InplaceGuard, Report, track


def in_a_loop(build, steps=None, **options):
    torch.manual_seed(0)
    model = build()
    optimizer = model.configure_optimizers()
    with track(model, steps=steps, **options) if options else nullcontext():
        for index, batch in enumerate(batches()):
            optimizer.zero_grad()
            model.training_step(batch, index).backward()
            optimizer.step()
    return model.state_dict()


def under_lightning(build, **options):
    return fit(build, *[InplaceGuard(**options)] if options else []).model.state_dict()


both_loops = pytest.mark.parametrize("train", [under_lightning, in_a_loop])


class ScalesByAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.factor, None


def through_a_list(x, gate):
    return checkpoint(lambda x, gates: x * gates[0], x, [gate], use_reentrant=False)


def through_a_list_reentrant(x, gate):
    return checkpoint(lambda x, gates: x * gates[0], x, [gate], use_reentrant=True)


def through_a_ctx_attribute(x, gate):
    return ScalesByAttribute.apply(x, gate)


def read_twice(self, x, y):
    """The product saves the gate, so PyTorch stops this step. The other reader of the gate is checked by nobody."""
    hidden, gate = self.first(x), x.sigmoid()
    hidden = self.reader(hidden, gate) * gate if self.unchecked_first else self.reader(hidden * gate, gate)
    gate.mul_(3)
    return self.loss(hidden, y)


def assert_refused(train, step, **parts):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(lambda: Net(step, **parts))
    model = Net(step, **parts)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(InplaceError, match=r"not\s+repaired"):
        train(lambda: model, fix=True, dirpath="out")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    report = Report.load("out")
    assert (report.status, report.patches, report.diff) == ("failed", [], "")
    assert not any(conflict.repaired for conflict in report.conflicts)


@both_loops
@pytest.mark.parametrize("unchecked_first", [True, False])
@pytest.mark.parametrize("reader", [through_a_list, through_a_list_reentrant, through_a_ctx_attribute])
def test_it_is_refused_when_backward_also_reads_the_tensor_unchecked(train, reader, unchecked_first):
    assert_refused(train, read_twice, reader=reader, unchecked_first=unchecked_first)


def data_write_first(self, x, y):
    hidden = self.first(x).tanh()
    hidden.data.add_(1)
    return self.loss(hidden.mul_(2), y)


@both_loops
def test_it_is_refused_when_a_data_write_came_first(train):
    assert_refused(train, data_write_first)


@pytest.mark.parametrize(
    "update", [lambda weight: weight.detach().sub_(0.1), lambda weight: weight.detach()[0].zero_()]
)
def test_bare_weights_that_are_updated_through_detach_are_not_repaired(update):
    weight, x = torch.ones(4, 4, requires_grad=True), torch.ones(2, 4, requires_grad=True)
    with pytest.raises(InplaceError, match=r"not\s+repaired"), track(fix=True) as tracker:
        loss = (x @ weight).square().sum()
        update(weight)
        loss.backward()
    assert x.grad is None
    assert (tracker.report.status, tracker.report.patches) == ("failed", [])
    assert [conflict.patchable for conflict in tracker.report.conflicts] == [False]


def gated(hidden, gate):
    return hidden * gate


def by_position(hidden, gate):
    return checkpoint(gated, hidden, gate, use_reentrant=False)


def by_keyword(hidden, gate):
    return checkpoint(gated, hidden, gate=gate, use_reentrant=False)


def by_closure(hidden, gate):
    return checkpoint(lambda hidden: gated(hidden, gate), hidden, use_reentrant=False)


def checkpointed_later(self, x, y):
    gate = self.first(x) + 1
    hidden = (self.later if self.index >= 2 else gated)(self.first(y), gate)
    gate = gate.mul_(3) if self.is_faulty else gate.mul(3)
    return self.loss(hidden + gate, y)


@both_loops
@pytest.mark.parametrize("steps", [1, 10], ids=["after the tracked steps", "in them"])
@pytest.mark.parametrize("later", [by_position, by_keyword, by_closure])
def test_a_patch_holds_when_its_tensor_later_reaches_a_checkpoint(train, later, steps):
    weights = train(lambda: Net(checkpointed_later, later=later, is_faulty=True), fix=True, steps=steps)
    corrected = train(lambda: Net(checkpointed_later, later=later, is_faulty=False))
    torch.testing.assert_close(weights, corrected, rtol=0, atol=0)


class Expert(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.linear, self.is_faulty = nn.Linear(4, 4), is_faulty

    def forward(self, x):
        hidden = self.linear(x).tanh()
        return hidden.mul_(2) if self.is_faulty else hidden.mul(2)


def stock_expert(is_faulty):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=is_faulty))


both_experts = pytest.mark.parametrize("expert", [Expert, stock_expert])


def one_expert_a_step(self, x, y):
    return self.loss(self.experts[self.index](self.first(x)), y)


@both_loops
@both_experts
def test_a_patch_holds_in_a_sibling_that_was_idle_in_the_tracked_steps(train, expert):
    def build(is_faulty):
        return Net(one_expert_a_step, experts=nn.ModuleList(expert(is_faulty) for _ in range(4)))

    weights = train(lambda: build(True), fix=True, steps=1)
    torch.testing.assert_close(weights, train(lambda: build(False)), rtol=0, atol=0)


@both_experts
def test_a_patch_holds_in_a_model_that_is_built_after_the_tracked_steps(expert):
    def folds(is_faulty):
        torch.manual_seed(0)
        for _ in range(3):
            model = nn.Sequential(expert(is_faulty), nn.Linear(4, 4))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x, y in batches():
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
            yield model.state_dict()

    with track(fix=True, steps=2) as tracker:
        weights = list(folds(True))
    torch.testing.assert_close(weights, list(folds(False)), rtol=0, atol=0)
    assert (tracker.report.status, tracker.report.tracked_batches) == ("repaired", 2)
