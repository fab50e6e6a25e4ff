"""What differs on a GPU: events for timing, the allocator, the generator, and backward on another thread."""

import pytest
import torch
from support import Net, assert_located, assert_same, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, InplaceGuard, track

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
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


def test_device_time_and_allocator_figures():
    model = nn.Sequential(nn.Linear(128, 128), Spin(), nn.Tanh()).cuda()
    model(torch.ones(128, 128, device="cuda")).sum().backward()
    torch.empty(1 << 26, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    with track(model) as tracker:
        model(torch.ones(128, 128, device="cuda")).sum().backward()
    layers = {layer.name: layer for layer in tracker.report.layers}
    assert max(layers, key=lambda name: layers[name].own_forward_ms) == "1"
    assert layers["2"].allocated_bytes == 128 * 128 * 4
    assert tracker.report.peak_allocated_bytes == torch.cuda.max_memory_allocated() == peak
