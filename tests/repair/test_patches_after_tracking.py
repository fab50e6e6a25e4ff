"""Patches hold after the tracked steps, with no mode and no hooks."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
from support import batches, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceGuard, track
from lightning_inplace._torch.holders import can_find_saves_later
from lightning_inplace._torch.hook_stack import top_hooks

pytestmark = pytest.mark.also_on_device_thread


def is_intercepted():
    has_hooks = top_hooks() is not None
    return has_hooks or torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack() > 0


class Block(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.linear, self.is_faulty, self.intercepted = nn.Linear(4, 4), is_faulty, []

    def forward(self, x):
        self.intercepted.append(is_intercepted())
        hidden = self.linear(x).tanh()
        hidden = hidden.mul_(2) if self.is_faulty else hidden.mul(2)
        return hidden.sin()


class Model(L.LightningModule):
    """From the third step on, the middle block runs under checkpointing, if `reentrant` names a kind."""

    def __init__(self, is_faulty, reentrant=None):
        super().__init__()
        self.before, self.middle, self.after = Block(False), Block(is_faulty), Block(False)
        self.reentrant, self.intercepted = reentrant, []

    def forward(self, x, y):
        self.intercepted.append(is_intercepted())
        hidden = self.before(x)
        if self.reentrant is not None and len(self.intercepted) > 2:
            hidden = checkpoint(self.middle, hidden, use_reentrant=self.reentrant)
        else:
            hidden = self.middle(hidden)
        return (self.after(hidden) - y).square().mean()

    def training_step(self, batch, batch_idx):
        return self(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_lightning(is_faulty, **options):
    callbacks = [InplaceGuard(fix=True, steps=1)] if is_faulty else []
    return fit(lambda: Model(is_faulty, **options), *callbacks).model


def in_a_plain_loop(is_faulty, watch=False, **options):
    torch.manual_seed(0)
    model = Model(is_faulty, **options)
    optimizer = model.configure_optimizers()
    with track(model, fix=True, steps=1, watch=watch) if is_faulty else nullcontext():
        for batch in batches():
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
    return model


def under_the_watch(is_faulty, **options):
    return in_a_plain_loop(is_faulty, watch=True, **options)


@pytest.mark.skipif(not can_find_saves_later(), reason="every save is recorded on this torch")
@pytest.mark.parametrize("train", [under_lightning, in_a_plain_loop])
def test_later_steps_are_repaired_with_no_mode(train):
    model = train(True)
    torch.testing.assert_close(model.state_dict(), train(False).state_dict(), rtol=0, atol=0)
    assert [part.intercepted for part in (model, model.middle)] == [[True, False, False, False]] * 2
    assert not is_intercepted()


@pytest.mark.parametrize("train", [under_lightning, in_a_plain_loop, under_the_watch])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_patch_holds_when_its_line_later_runs_under_checkpointing(train, reentrant):
    torch.testing.assert_close(train(True, reentrant=reentrant).state_dict(), train(False).state_dict(), rtol=0, atol=0)
