"""Backups cost memory only where a saved tensor is overwritten. The judge is torch.profiler."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
from allocations import allocations_of, peak_of
from support import fit
from torch import nn

from lightning_inplace import InplaceGuard, track

ROWS, WIDTH, DEPTH = 2048, 32, 16
ACTIVATION_BYTES = ROWS * WIDTH * 4


class Deep(L.LightningModule):
    """Each layer writes twice to a tensor that nothing has saved. One layer may also write to a saved one."""

    def __init__(self, is_faulty):
        super().__init__()
        self.layers, self.is_faulty = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)), is_faulty

    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            hidden = layer(x)
            hidden += x
            x = hidden.tanh_()
            if depth == DEPTH // 2:
                x = x.add_(1) if self.is_faulty else x.add(1)
        return x.mean()

    def training_step(self, batch, batch_idx):
        return self(torch.ones(ROWS, WIDTH))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_lightning(is_faulty, steps=None):
    fit(lambda: Deep(is_faulty), *[InplaceGuard(fix=True, steps=steps)] * bool(steps), data=[0, 1, 2])


def in_a_plain_loop(is_faulty, steps=None):
    model = Deep(is_faulty)
    optimizer = model.configure_optimizers()
    with track(model, fix=True, steps=steps) if steps else nullcontext():
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(ROWS, WIDTH)).backward()
            optimizer.step()


both_loops = pytest.mark.parametrize("train", [under_lightning, in_a_plain_loop])


@both_loops
def test_a_write_to_a_tensor_that_nothing_has_saved_costs_no_copy(train):
    def count(steps):
        return sum(size >= ACTIVATION_BYTES for size in allocations_of(lambda: train(False, steps)))

    assert count(steps=10) == count(steps=None) > 3 * DEPTH


@both_loops
@pytest.mark.parametrize("steps", [1, 10])
def test_the_peak_is_within_a_tenth_of_the_corrected_codes(train, steps):
    corrected = peak_of(lambda: train(False))
    assert corrected > DEPTH * ACTIVATION_BYTES
    assert peak_of(lambda: train(True, steps)) <= 1.1 * corrected


def test_a_replay_does_not_keep_the_failed_attempts_graph():
    corrected = peak_of(lambda: under_lightning(False))
    assert peak_of(lambda: fit(lambda: Deep(True), InplaceGuard(fix=True, steps=0), data=[0, 1, 2])) <= 1.1 * corrected
