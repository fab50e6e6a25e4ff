"""What differs on a GPU: events for timing, the allocator, the generator, and backward on another thread."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from support import Net, assert_located, assert_same, fit
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, InplaceGuard, track

pytestmark = pytest.mark.cuda
GPU = {"accelerator": "cuda", "devices": 1}


def shifted(self, x):
    hidden = nn.functional.dropout(self.first(x)).sigmoid()  # saves
    return hidden + 1 if self.fixed else hidden.add_(1)  # writes


def plain(self, x, y):
    return self.loss(shifted(self, x), y)


def recomputed(self, x, y):
    return self.loss(checkpoint(shifted, self, self.first(x), use_reentrant=True), y)


@pytest.mark.parametrize("steps", [10, 0])
@pytest.mark.parametrize("step", [plain, recomputed])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_diagnosis_and_repair(step, steps, precision):
    options = GPU | {"precision": precision}
    with pytest.raises(InplaceError) as caught:
        fit(lambda: Net(step, fixed=False), InplaceGuard(steps=steps), **options)
    assert_located(caught.value.conflicts, shifted)
    twin = fit(lambda: Net(step, fixed=True), **options)
    assert_same(fit(lambda: Net(step, fixed=True), InplaceGuard(steps=steps), **options), twin)
    assert_same(fit(lambda: Net(step, fixed=False), InplaceGuard(steps=steps, fix=True), **options), twin, 1e-5)


class Spin(nn.Module):
    def forward(self, x):
        torch.cuda._sleep(200_000_000)
        return x + 1


def report_of_a_warm_step(*layers):
    model = nn.Sequential(*layers).cuda()
    model(torch.ones(128, 128, device="cuda")).sum().backward()
    with track(model) as tracker:
        model(torch.ones(128, 128, device="cuda")).sum().backward()
    return tracker.report


@pytest.mark.cuda(real="a kernel that outlasts its call")
def test_a_layers_time_is_the_devices():
    report = report_of_a_warm_step(nn.Linear(128, 128), Spin(), nn.Tanh())
    assert max(report.layers, key=lambda layer: layer.own_forward_ms).name == "1"


def test_the_allocators_figures_are_read_and_never_reset():
    torch.empty(1 << 26, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    report = report_of_a_warm_step(nn.Linear(128, 128), nn.Tanh())
    assert {layer.name: layer.allocated_bytes for layer in report.layers}["1"] == 128 * 128 * 4
    assert report.peak_allocated_bytes == torch.cuda.max_memory_allocated() == peak


def test_running_out_of_memory_is_the_users_error_and_is_reported(limit_cuda_memory):
    def step(self, x, y):
        hidden = self.first(x)
        if self.index == 1:
            limit_cuda_memory(64 << 20)
            hidden = hidden.repeat(1 << 22, 1)
        return hidden.sum()

    guard = InplaceGuard()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fit(lambda: Net(step), guard, **GPU)
    assert (guard.report.memory.ran_out, guard.report.conflicts) == (True, [])


class Doubling(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.linear, self.is_faulty = nn.Linear(64, 64), is_faulty

    def forward(self, x):
        return self.double_it(self.linear(x).tanh())  # saves

    def double_it(self, hidden):
        return hidden.mul_(2) if self.is_faulty else hidden.mul(2)  # writes


def built(kind, is_faulty):
    torch.manual_seed(0)
    return kind(is_faulty).cuda(), torch.randn(32, 64, device="cuda")


def gradients(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    return [each.grad for each in model.parameters()]


class OnASideStream(Doubling):
    """Writes on a stream that is running late. Backward reads what `tanh` saved on the main one, and does not wait."""

    def forward(self, x):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        hidden = self.linear(x).tanh()
        result = hidden + 1
        side.wait_stream(main)
        with torch.cuda.stream(side), torch.no_grad():
            torch.cuda._sleep(200_000_000)
            self.double_it(hidden)
        hidden.record_stream(side)
        return result


@pytest.mark.cuda(real="side streams")
@pytest.mark.parametrize("check_silent", [False, True])
def test_a_backup_made_on_a_side_stream_is_read_only_once_it_is_there(check_silent):
    model, x = built(OnASideStream, is_faulty=True)
    with track(model, fix=True, profile=False, check_silent=check_silent) as tracker:
        repaired = gradients(model, x)
    torch.cuda.synchronize()
    torch.testing.assert_close(repaired, gradients(*built(OnASideStream, is_faulty=False)), rtol=0, atol=0)
    assert tracker.report.status == "repaired"


@pytest.mark.cuda(real="graph capture")
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_step_captured_in_a_cuda_graph(is_faulty):
    (model, x), graph, stream = built(Doubling, is_faulty), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with track(model, fix=True) as tracker:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # capture needs a few steps on a side stream first
            for _ in range(3):
                gradients(model, x)
        torch.cuda.current_stream().wait_stream(stream)
        model.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            captured = gradients(model, x)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(captured, gradients(built(Doubling, is_faulty=False)[0], x))
    assert tracker.report.status == ("repaired" if is_faulty else "ok")
    assert any("CUDA graph" in gap for gap in tracker.report.unchecked)


@contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("profile", [False, True])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_host_never_waits_without_check_silent(is_faulty, profile):
    expected = gradients(*built(Doubling, is_faulty=False))
    model, x = built(Doubling, is_faulty)
    with track(model, fix=True, check_silent=False, profile=profile) as tracker, waiting_is_an_error():
        results = [gradients(model, x) for _ in range(3)]
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0)
    assert tracker.report.unchecked == []


class MaskedAttention(Doubling):
    """The kernel checks that the mask's rows are padded to a multiple of eight, in backward too."""

    def forward(self, x):
        heads = self.linear(x[:13]).view(1, 13, 4, 16).transpose(1, 2)
        mask = torch.linspace(-2, 2, 13 * 16, device=x.device).view(1, 1, 13, 16)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            result = nn.functional.scaled_dot_product_attention(heads, heads, heads, mask[..., :13])
        self.double_it(mask)
        return result


@pytest.mark.cuda(real="its attention kernel")
def test_a_repaired_attention_mask_keeps_its_padded_strides():
    model, x = built(MaskedAttention, is_faulty=True)
    with track(model, fix=True) as tracker:
        repaired = gradients(model, x)
    torch.testing.assert_close(repaired, gradients(*built(MaskedAttention, is_faulty=False)))
    assert tracker.report.status == "repaired"


class OnTwoDevices(nn.Module):
    def __init__(self, is_faulty, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.branches = nn.ModuleList(Doubling(is_faulty).cuda(index) for index in range(2))

    def forward(self, x):
        results = []
        for index, branch in enumerate(self.branches):
            own = x.cuda(index).detach().requires_grad_()
            own = branch(own) if self.reentrant is None else checkpoint(branch, own, use_reentrant=self.reentrant)
            results.append(own.sin().cuda(0))
        return sum(results)


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non-reentrant"])
def test_a_model_on_two_devices(reentrant, is_faulty):
    def train(is_faulty, is_tracked):
        torch.manual_seed(0)
        model = OnTwoDevices(is_faulty, reentrant)
        with track(model, fix=True) if is_tracked else nullcontext() as tracker:
            return [gradients(model, torch.randn(32, 64)) for _ in range(5)], tracker

    results, tracker = train(is_faulty, is_tracked=True)
    torch.testing.assert_close(results, train(is_faulty=False, is_tracked=False)[0], rtol=0, atol=0)
    # A non-reentrant checkpoint stops recomputing at the last save, so the write after it never reaches backward.
    needs_repair = is_faulty and reentrant is not False
    assert (tracker.report.status, tracker.report.unchecked) == ("repaired" if needs_repair else "ok", [])
    if needs_repair:
        assert_located(tracker.report.conflicts, Doubling)
        assert {conflict.write.module for conflict in tracker.report.conflicts} == {"branches.0", "branches.1"}


@pytest.mark.cuda(devices=2, real="the copies between devices that DataParallel makes")
def test_data_parallel_is_left_alone_with_a_gap():
    def parallel(is_faulty):
        return nn.DataParallel(Doubling(is_faulty), device_ids=[0, 1])

    model, x = built(parallel, is_faulty=False)
    with track(model, fix=True) as tracker:
        tracked = gradients(model, x)
    torch.testing.assert_close(tracked, gradients(*built(parallel, is_faulty=False)), rtol=0, atol=0)
    assert any("another thread" in gap for gap in tracker.report.unchecked)
    model, x = built(parallel, is_faulty=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), track(model, fix=True):
        gradients(model, x)
