"""What the tests share: a small LightningModule around any step function, and a quiet Trainer."""

import inspect
import random
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

DATA = Path(__file__).with_name("data")
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def needs_torch(release, what):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"{what} needs torch {release}")


needs_eager_retry = needs_torch("2.6", "a retry of compiled code")
needs_indexing = needs_torch("2.4", "to see `x[i]`")
needs_fsdp2 = needs_torch("2.6", "FSDP2")


class Net(L.LightningModule):
    """Runs `step(self, x, y)`, with two linear layers and any other modules or buffers that are passed."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def training_step(self, batch, batch_idx):
        self.index = batch_idx
        return self.step(self, *batch) if isinstance(batch, (tuple, list)) else self.step(self, batch)

    def loss(self, hidden, y):
        return nn.functional.mse_loss(self.last(hidden), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@dataclass
class Run:
    model: L.LightningModule
    trainer: L.Trainer
    random_draws: tuple


def batches(count=4):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(6, 4, generator=generator), torch.randn(6, 4, generator=generator)) for _ in range(count)]


def fit(build, *callbacks, data=None, ckpt_path=None, **options):
    """Seeds everything, builds the model by calling `build`, and trains it on a list of ready batches."""
    L.seed_everything(0)
    model = build()
    trainer = L.Trainer(callbacks=list(callbacks), **QUIET | options)
    trainer.fit(model, DataLoader(batches() if data is None else data, batch_size=None), ckpt_path=ckpt_path)
    return Run(model, trainer, (torch.rand(1).item(), numpy.random.rand(), random.random()))


def assert_same(run, reference, tolerance=0.0):
    """Weights, buffers, metrics, the step count and the random generators. Bit for bit by default."""
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict(), **close)
    torch.testing.assert_close(dict(run.trainer.callback_metrics), dict(reference.trainer.callback_metrics), **close)
    assert run.trainer.global_step == reference.trainer.global_step
    assert run.random_draws == reference.random_draws


def assert_survives(stored, loaded):
    """Every value in the plain data `stored` is in `loaded`, which may have new fields too."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in loaded, key
            assert_survives(value, loaded[key])
    elif isinstance(stored, list):
        for pair in zip(stored, loaded, strict=True):
            assert_survives(*pair)
    else:
        assert stored == loaded, (stored, loaded)


def marked(source, mark):
    """The lines of a function or class that end in `# mark`."""
    lines, first = inspect.getsourcelines(source)
    return {number for number, line in enumerate(lines, first) if mark in line.partition("  # ")[2].split()}


def assert_located(conflicts, source):
    """The conflicts name exactly the lines marked `# writes` and `# saves`."""
    assert {conflict.write.line for conflict in conflicts} == marked(source, "writes")
    assert {conflict.save.line for conflict in conflicts if conflict.save} == marked(source, "saves")
