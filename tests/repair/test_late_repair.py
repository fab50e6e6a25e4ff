"""A fault that first comes after the tracked steps is repaired where it is, and nothing runs twice."""

import copy
import pickle
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from support import assert_located, needs_torchscript
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, Report, track
from lightning_inplace._torch.holders import can_find_saves_later

pytestmark = pytest.mark.also_on_device_thread
with_and_without_the_watch = pytest.mark.parametrize("watch", [True, False], ids=["watched", "trapped"])
STEPS, START = 8, 4


def train(step, start=START, **options):
    """With no options, it is the corrected code in plain PyTorch. Returns the results, and the report."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    with track(model, **{"fix": True, "steps": 2} | options) if options else nullcontext() as tracker:
        for index in range(STEPS):
            x = torch.randn(3, 4)
            loss = step(model, x, not options) if index >= start else model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return (model.state_dict(), losses, torch.get_rng_state()), tracker and tracker.report


def saved_output(model, x, fixed):
    hidden = model(x).sigmoid()  # saves
    hidden = hidden.clone() if fixed else hidden
    hidden *= 2  # writes
    return hidden.square().mean()


def saved_input(model, x, fixed):
    hidden = model[0](x)
    update = model[1](hidden)
    hidden = hidden.clone() if fixed else hidden
    hidden += update
    return hidden.square().mean()


def saved_by_a_side_branch(model, x, fixed):
    hidden = model(x)
    side = hidden.sin().sum()
    hidden = hidden.clone() if fixed else hidden
    hidden[:, 0] = 0
    hidden.relu_()
    return side + hidden.sum()


def saved_mask(model, x, fixed):
    mask = x > 0
    first = model(x).masked_fill(mask, 0)
    mask = mask.clone() if fixed else mask
    mask.logical_not_()
    return first.sum() + (model(x) * mask).square().sum()


def written_under_no_grad(model, x, fixed):
    hidden = model(x).tanh()
    loss = hidden.sum()
    with torch.no_grad():
        (hidden.clone() if fixed else hidden).clamp_(min=0)
    return loss


def flagged_dropout(model, x, fixed):
    return F.dropout(model(x).relu(), 0.5, inplace=not fixed).sum()


def flag_on_a_leaf(model, x, fixed):
    return model(F.relu(x.requires_grad_(), inplace=not fixed)).sum()


def piece_with_readers_of_the_whole(model, x, fixed):
    scores = model(x)
    first, second = (scores[:, :2], scores[:, 2:]) if fixed else scores.chunk(2, 1)
    first *= 10
    with torch.no_grad():
        labels = scores.argmax(1)
    return F.cross_entropy(torch.cat([first, second.T.T], 1), labels) + scores.mean()


def gradient_penalty(model, x, fixed):
    hidden = model[0](x.requires_grad_())
    update = hidden.sin()
    hidden = hidden.clone() if fixed else hidden
    hidden += update
    (gradient,) = torch.autograd.grad(model[1](hidden).square().sum(), x, create_graph=True)
    return gradient.square().mean()


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.mark_dirty(value)
        return value.mul_(2)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


def written_by_a_custom_function(model, x, fixed):
    hidden = model(x).tanh()
    return DoubleInPlace.apply(hidden.clone() if fixed else hidden).sum()


def input_of_a_checkpoint(model, x, fixed):
    hidden = model[0](x)
    result = checkpoint(model[1], hidden, use_reentrant=False)
    hidden = hidden.clone() if fixed else hidden
    return result.sum() + hidden.mul_(2).sum()


def beside_the_users_own_hooks(model, x, fixed):
    """PyTorch stops at the first save, and would not have noticed the second."""
    hidden = model(x)
    checked = hidden.sin()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        unchecked = hidden.cos()
    hidden = hidden.clone() if fixed else hidden
    return (checked + unchecked + hidden.mul_(2)).sum()


@with_and_without_the_watch
@pytest.mark.parametrize("start", [START, STEPS - 1], ids=["in mid-run", "in the last step"])
@pytest.mark.parametrize(
    "step",
    [
        saved_output,
        saved_input,
        saved_by_a_side_branch,
        saved_mask,
        written_under_no_grad,
        flagged_dropout,
        flag_on_a_leaf,
        piece_with_readers_of_the_whole,
        gradient_penalty,
        written_by_a_custom_function,
        input_of_a_checkpoint,
        beside_the_users_own_hooks,
    ],
)
def test_it_trains_like_the_corrected_code(step, start, watch):
    results, report = train(step, start, watch=watch)
    torch.testing.assert_close(results, train(step, start)[0], rtol=0, atol=0)
    assert report.status == "repaired"
    assert all(conflict.repaired for conflict in report.conflicts)


@with_and_without_the_watch
def test_a_fault_that_comes_again_gets_both_lines_and_a_diff(watch, capsys):
    _, report = train(saved_output, watch=watch)
    assert_located(report.conflicts, saved_output)
    assert len(report.patches) == 1
    assert "\n+" in report.diff
    assert report.tracked_batches == 2
    assert capsys.readouterr().err.count("training goes on") == 1


def test_a_late_repair_is_on_disk_after_its_own_step():
    statuses = []

    def step(model, x, fixed):
        loss = saved_output(model, x, fixed)
        statuses.append(Report.load("out").status)
        return loss

    train(step, dirpath="out")
    assert statuses[:2] == ["ok", "repaired"]


def write_to_a_weight(model, x, fixed):
    loss = model(x).square().mean()
    with torch.no_grad():
        model[1].weight.clamp_(-0.1, 0.1)
    return loss


def rescaled_embedding(model, x, fixed):
    return model(x).sum() + F.embedding(torch.tensor([0]), model[1].weight, max_norm=0.01).sum()


def read_without_a_save(model, x, fixed):
    hidden = model[0](x)
    results = hidden.sin() + checkpoint(lambda: model[1](hidden), use_reentrant=False)
    return results.sum() + hidden.mul_(2).sum()


def gradient_of_an_input_that_was_adopted_too_late(model, x, fixed):
    hidden = model(x.requires_grad_())
    side = hidden.sin()
    hidden.mul_(2)
    (gradient,) = torch.autograd.grad(side.sum() + hidden.sum(), x, create_graph=True)
    return gradient.square().mean()


def input_read_after_a_refused_write(model, x, fixed):
    result = F.relu(x.requires_grad_(), inplace=True)
    with torch.no_grad():
        scale = x.mean()
    return model(result).sum() * scale


def hidden_write_before_a_seen_one(model, x, fixed):
    hidden = model(x).tanh()
    torch.neg(hidden.detach(), out=hidden.detach())
    return hidden.mul_(2).sum()


@with_and_without_the_watch
@pytest.mark.parametrize(
    "step", [write_to_a_weight, rescaled_embedding, read_without_a_save, input_read_after_a_refused_write]
)
def test_what_cannot_be_exact_still_fails(step, watch):
    with pytest.raises(RuntimeError, match=r"in-?place"):
        train(step, watch=watch)


@pytest.mark.skipif(not can_find_saves_later(), reason="every save is recorded on this torch")
@pytest.mark.parametrize("step", [gradient_of_an_input_that_was_adopted_too_late, hidden_write_before_a_seen_one])
def test_what_the_trap_has_not_seen_in_time_still_fails(step):
    with pytest.raises(RuntimeError, match=r"track\(steps=5\)\s+would"):
        train(step, watch=False)


def test_a_late_error_offers_the_repair():
    with pytest.raises(InplaceError, match=r"let track\(fix=True\) patch it"):
        train(saved_output, fix=False)


def shifted(x):
    hidden = x * 2
    hidden += 1
    return torch.relu_(hidden.add_(1))


class Subclass(torch.Tensor):
    seen: tuple = ()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Subclass.seen += (function,)
        return super().__torch_function__(function, types, args, kwargs)


def with_a_subclass(model, x, fixed):
    Subclass.seen = ()
    x.as_subclass(Subclass).mul_(2)
    assert torch.Tensor.mul_ in Subclass.seen
    assert type(torch.Tensor.mul_) is type(torch.Tensor.mul)
    return model(x).sum()


def copied_and_pickled(model, x, fixed):
    functions = pickle.loads(pickle.dumps([torch.relu_, F.leaky_relu_, torch.Tensor.add_, copy.deepcopy(model)]))
    return model(functions[0](functions[1](x))).sum()


def with_a_warning(model, x, fixed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        line = sys._getframe().f_lineno + 1
        x[:1].expand(3, 4).masked_fill_(x > 9, 0)
    assert {(each.filename, each.lineno) for each in caught} == {(__file__, line)}
    return model(x).sum()


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda model, x, fixed: torch.jit.script(shifted)(model(x)).sum(), marks=needs_torchscript),
        pytest.param(lambda model, x, fixed: torch.jit.trace(shifted, x)(model(x)).sum(), marks=needs_torchscript),
        lambda model, x, fixed: torch.vmap(shifted)(model(x)).sum(),
        lambda model, x, fixed: (model(x) * torch.func.grad(lambda x: shifted(x).sum())(x)).sum(),
        lambda model, x, fixed: torch.compile(shifted, backend="aot_eager", fullgraph=True)(model(x)).sum(),
        lambda model, x, fixed: torch.fx.symbolic_trace(shifted)(model(x)).sum(),
        with_a_subclass,
        copied_and_pickled,
        with_a_warning,
    ],
    ids=["script", "trace", "vmap", "func.grad", "compile", "fx", "subclass", "pickle", "warning"],
)
def test_the_trap_leaves_a_run_that_works_alone(step):
    before = torch.Tensor.add_, torch.Tensor.__iadd__, torch.relu_, torch._C._nn
    results, report = train(step, watch=False)
    torch.testing.assert_close(results, train(step)[0], rtol=0, atol=0)
    assert (report.status, report.conflicts) == ("ok", [])
    assert (torch.Tensor.add_, torch.Tensor.__iadd__, torch.relu_, torch._C._nn) == before
