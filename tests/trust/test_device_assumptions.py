"""What a GPU needs of us, checked on the CPU: no hidden wait for the device, and copies with aligned strides."""

from contextlib import nullcontext

import pytest
import torch
from support import Net, batches, fit
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceGuard, copy_saved_tensors, track
from lightning_inplace.tracking import checksums, faults

# On a GPU, each of these makes the host wait.
WAITS = {"aten::equal", "aten::_local_scalar_dense", "aten::nonzero", "aten::allclose", "aten::is_nonzero"}


def dead_branch(self, x, y):
    """Overwrites a saved tensor that backward never reads."""
    hidden = self.first(x)
    self.unused = hidden.sin()
    return self.loss(hidden.mul_(2), y)


def through_data(self, x, y):
    hidden = self.first(x).sigmoid()
    hidden.data.clamp_(0, 1)
    return self.loss(hidden, y)


def through_numpy(self, x, y):
    hidden = self.first(x).sigmoid()
    hidden.detach().numpy()
    return self.loss(hidden, y)


def recomputed(self, x, y):
    return self.loss(checkpoint(lambda x: self.first(x).relu_(), x, use_reentrant=False), y)


def under_hooks(self, x, y):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        return dead_branch(self, x, y)


def normalised(self, x, y):
    return self.loss(self.norm(self.norm(self.first(x)).relu_()), y)


def repaired(self, x, y):
    hidden = self.first(x).tanh()
    return self.loss(hidden.mul_(2) if self.is_faulty else hidden.mul(2), y)


@pytest.fixture
def checksummed(monkeypatch):
    shapes, original = [], checksums.checksum
    for module in (checksums, faults):
        monkeypatch.setattr(module, "checksum", lambda tensor: shapes.append(tensor.shape) or original(tensor))
    return shapes


def waits_in(step, **options):
    build = lambda: Net(step, norm=nn.BatchNorm1d(4), is_faulty=options.get("fix", False))  # noqa: E731
    with torch.autograd.profiler.profile() as profile:
        fit(build, *[InplaceGuard(**options)] if options else [], data=batches(2))
    return sorted(event.name for event in profile.function_events if event.name in WAITS)


@pytest.mark.parametrize("fix", [False, True])
@pytest.mark.parametrize(
    "step", [dead_branch, through_data, through_numpy, recomputed, under_hooks, normalised, repaired]
)
def test_no_value_is_summed_or_compared_without_check_silent(step, fix, checksummed):
    assert waits_in(step, check_silent=False, fix=fix) == waits_in(step)
    assert checksummed == []


def test_values_are_summed_and_compared_with_check_silent(checksummed):
    assert waits_in(through_data, check_silent=True).count("aten::equal") > waits_in(through_data).count("aten::equal")
    assert (6, 4) in checksummed


class Kernel(torch.autograd.Function):
    """Notes the layout in which backward gets its mask, which CUDA's attention kernels check."""

    @staticmethod
    def forward(ctx, x, mask, seen):
        ctx.save_for_backward(mask)
        ctx.seen = seen
        return x * mask.sum()

    @staticmethod
    def backward(ctx, upstream):
        (mask,) = ctx.saved_tensors
        ctx.seen.append((mask.stride(), mask.data_ptr(), mask.clone()))
        return upstream * mask.sum(), None, None


class Attention(nn.Module):
    def __init__(self, views, overwrites):
        super().__init__()
        self.views, self.overwrites, self.seen = views, overwrites, []

    def forward(self, x):
        padded = F.pad(torch.arange(2.0 * 13 * 13).reshape(2, 1, 13, 13), (0, 3))
        result = sum(Kernel.apply(x, view(padded), self.seen) for view in self.views)
        if self.overwrites:
            padded.neg_()
        return result


VIEWS = {
    "padded": [lambda mask: mask[..., :13]],
    "expanded": [lambda mask: mask[..., :13].expand(2, 4, 13, 13)],
    "transposed": [lambda mask: mask[..., :13].transpose(-1, -2)],
    "cropped": [lambda mask: mask[1:, :, 2:7, :5]],
    "two views": [lambda mask: mask[..., :13], lambda mask: mask[:, :, 1:, :11]],
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("copier", ["fix=True", "copy_saved_tensors"])
def test_a_copy_keeps_its_strides_aligned(views, copier):
    plain, faulty = Attention(views, overwrites=False), Attention(views, overwrites=True)
    plain(torch.ones(2, requires_grad=True)).sum().backward()
    with track(faulty, fix=True) if copier == "fix=True" else nullcontext(copy_saved_tensors(faulty)):
        faulty(torch.ones(2, requires_grad=True)).sum().backward()
    assert len(faulty.seen) == len(views)
    for (strides, address, values), (expected_strides, _, expected) in zip(faulty.seen, plain.seen, strict=True):
        assert torch.equal(values, expected)
        assert address % 16 == 0
        for size, stride, original in zip(values.shape, strides, expected_strides, strict=True):
            assert size == 1 or (stride == original if original < 2 else stride % 8 == original % 8 == 0)
