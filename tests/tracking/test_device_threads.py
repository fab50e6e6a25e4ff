"""On a GPU, backward runs on the engine's own threads, one for each device."""

import sys
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import marked
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, track

pytestmark = pytest.mark.cuda
on_two_devices = pytest.mark.cuda(devices=2)
both_kinds = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
PATIENCE = 60  # seconds, and only to turn a hang into a failure


def test_a_hook_runs_on_another_thread_with_no_frame_beneath_it():
    seen = []
    leaf = torch.ones(2, device="cuda", requires_grad=True)
    leaf.register_hook(lambda gradient: seen.append((threading.get_ident(), sys._getframe().f_back)))
    (3 * leaf).sum().backward()
    ((thread, beneath),) = seen
    assert thread != threading.get_ident()
    assert beneath is None
    assert leaf.grad.tolist() == [3, 3]


@on_two_devices
def test_two_roots_run_on_two_threads_at_once():
    meeting, threads = threading.Barrier(2, timeout=PATIENCE), set()

    def meet(gradient):
        threads.add(threading.get_ident())
        meeting.wait()

    leaves = [torch.ones(2, device=f"cuda:{index}", requires_grad=True) for index in range(2)]
    for leaf in leaves:
        leaf.register_hook(meet)
    torch.autograd.backward([leaf.sum() for leaf in leaves])
    assert len(threads - {threading.get_ident()}) == 2


class Layer(nn.Module):
    """When it is recomputed, it waits for its twin in the other branch, so that the two threads take turns."""

    def __init__(self, is_faulty, meeting):
        super().__init__()
        self.linear, self.is_faulty, self.meeting = nn.Linear(16, 16), is_faulty, meeting

    def forward(self, x):
        hidden = self.linear(x).tanh()  # saves
        if threading.current_thread() is not threading.main_thread():
            self.meeting.wait()
        return hidden.mul_(2) if self.is_faulty else hidden.mul(2)  # writes


def train_branches(reentrant, is_faulty=False, **options):
    torch.manual_seed(0)
    meeting = threading.Barrier(2, timeout=PATIENCE)
    branches = nn.ModuleList(
        nn.Sequential(*(Layer(is_faulty, meeting) for _ in range(3)), nn.Linear(16, 16)).cuda(index)
        for index in range(2)
    )
    optimizer = torch.optim.SGD(branches.parameters(), lr=0.1)
    recomputed = partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=False)
    with track(branches, **options) if options else nullcontext() as tracker:
        for _ in range(6):
            optimizer.zero_grad()
            inputs = [torch.randn(8, 16, device=f"cuda:{index}", requires_grad=True) for index in range(2)]
            losses = [recomputed(each, x).square().mean() for each, x in zip(branches, inputs, strict=True)]
            torch.autograd.backward(losses)
            optimizer.step()
    return branches.state_dict(), tracker and tracker.report


@on_two_devices
@both_kinds
@pytest.mark.parametrize("fix", [False, True])
def test_two_healthy_branches_are_left_alone(reentrant, fix):
    weights, report = train_branches(reentrant, fix=fix)
    torch.testing.assert_close(weights, train_branches(reentrant)[0], rtol=0, atol=0)
    assert (report.status, report.conflicts, report.unchecked) == ("ok", [], [])


@on_two_devices
@both_kinds
@pytest.mark.parametrize("steps", [None, 2])
def test_two_faulty_branches_are_repaired(reentrant, steps):
    weights, report = train_branches(reentrant, is_faulty=True, fix=True, steps=steps)
    torch.testing.assert_close(weights, train_branches(reentrant)[0], rtol=0, atol=0)
    assert report.status == "repaired"
    assert {each.write.line for each in report.conflicts} == marked(Layer, "writes")
    assert {each.save.line for each in report.conflicts} == marked(Layer, "saves")
    layers = {f"{branch}.{index}" for branch in range(2) for index in range(3)}
    assert {(each.save.module, each.write.module) for each in report.conflicts} == {(name, name) for name in layers}


@pytest.mark.parametrize("hook", [torch.sign, partial(torch.mul, other=0.5)], ids=["builtin", "partial"])
def test_a_gradient_hook_with_no_python_frame(hook):
    def gradient(context):
        torch.manual_seed(0)
        layer = nn.Linear(4, 4).cuda()
        layer.weight.register_hook(hook)
        with context:
            layer(torch.randn(3, 4, device="cuda")).square().sum().backward()
        return layer.weight.grad

    tracker = track(fix=True)
    assert torch.equal(gradient(tracker), gradient(nullcontext()))
    assert (tracker.report.status, tracker.report.unchecked) == ("ok", [])


def test_a_fault_in_recomputed_stock_modules_is_placed_in_the_users_file():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(4, 4)).cuda()
    x = torch.ones(3, 4, device="cuda", requires_grad=True)
    with pytest.raises(InplaceError) as caught, track(model):
        checkpoint(model, x, use_reentrant=True).sum().backward()  # runs
    (conflict,) = caught.value.conflicts
    (line,) = marked(test_a_fault_in_recomputed_stock_modules_is_placed_in_the_users_file, "runs")
    assert (conflict.save.module, conflict.save.file, conflict.save.line) == ("1", __file__, line)
    assert (conflict.write.module, conflict.write.file, conflict.write.line) == ("2", __file__, line)
