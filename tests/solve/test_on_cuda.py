"""The parts of a trial that meet a device."""

import pytest
import torch
from torch import nn

from lightning_inplace.solve.gradients import Gradients
from lightning_inplace.solve.record import difference
from lightning_inplace.solve.reference import SameMasks

pytestmark = pytest.mark.cuda


def test_dropout_draws_the_same_mask_with_either_flag():
    def dropped(inplace):
        torch.manual_seed(0)
        ones = torch.ones(64, 64, device="cuda")
        return nn.Dropout(inplace=inplace)(ones), ones

    expected, _ = dropped(inplace=True)
    with SameMasks():
        found, given = dropped(inplace=False)
    assert torch.equal(found.cpu(), expected.cpu())
    assert given.cpu().eq(1).all()


def test_a_gradient_on_a_device_compares_with_one_on_the_cpu():
    def record(device, scale):
        weight = nn.Parameter(torch.zeros(100, device=device))
        weight.grad = (scale * torch.arange(100.0)).to(device)
        gradients = Gradients()
        gradients.note_step(torch.optim.SGD([weight], 0.1))
        return gradients.record(since=0)

    assert difference(record("cpu", 1), record("cuda", 1), of_graphs=True) < 1e-6
    assert difference(record("cpu", 1), record("cuda", 1.001), of_graphs=True) > 5e-4
