"""A retry counts as the step itself: ordinary programs and state in unusual places end like their corrected twins."""

import gc
import logging
import random
import runpy
from collections import deque
from pathlib import Path

import lightning as L
import numpy
import pytest
import torch
import torchmetrics
import twins
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from retried import retried_like_twin, shift, shifted
from support import Net, batches, fit, needs_eager_retry
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from twins import Meter, Sample

from lightning_inplace import InplaceGuard

pytestmark = needs_eager_retry


def plain_step(self, x, y):
    return self.loss(shifted(self, self.first(x)), y)


class Gan(twins.Gan):
    """The second optimizer's turn has the fault, after the first has stepped."""

    def __init__(self, fixed):
        super().__init__(fixed, start=1)

    def loss(self, hidden, y):
        return super().loss(shifted(self, hidden) if self.first.weight.requires_grad else hidden, y)


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.Adam(self.param_groups)

    def step(self, closure=None):
        return self.inner.step(closure)


def test_nested_optimizers_and_schedulers():
    class Nested(Gan):
        def configure_optimizers(self):
            optimizers = [Wrapping(layer.parameters()) for layer in (self.last, self.first)]
            stages = [[lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, 6)] for each in optimizers]
            return optimizers, [lr_scheduler.SequentialLR(each[0].optimizer, each, [2]) for each in stages]

    retried_like_twin(Nested)


def test_an_optimizer_that_the_trainer_does_not_know():
    def step(self, x, y):
        self.probe(x).square().sum().backward()
        self.own.step()
        return self.loss(shifted(self, self.first(x)), y)

    def build(fixed):
        probe = nn.Linear(4, 1)
        return Net(step, fixed=fixed, start=1, probe=probe, own=torch.optim.Adam(probe.parameters(), lr=0.1))

    retried_like_twin(build)


def test_the_gradient_of_the_batch():
    def step(self, x, y):
        self.loss(x.requires_grad_(), y).backward(inputs=[x])
        return self.loss(shifted(self, self.first(x.detach() + 5 * x.grad)), y)

    retried_like_twin(lambda fixed: Net(step, fixed=fixed))


def test_the_accumulated_gradient_of_a_leaf_that_is_no_parameter():
    def build(fixed):
        model = Net(lambda self, x, y: self.loss(shifted(self, self.first(x)), y) * self.gain, fixed=fixed, start=1)
        model.gain = torch.ones((), requires_grad=True)
        model.configure_optimizers = lambda: torch.optim.SGD([*model.parameters(), model.gain], lr=0.1)
        return model

    retried_like_twin(build, accumulate_grad_batches=2)


class Bare:
    total = 0


class InheritedMeter(Meter):
    pass


@pytest.mark.parametrize("holder", [Bare, InheritedMeter, lambda: nn.Parameter(torch.ones(1))])
def test_attributes_of_other_objects(holder):
    def step(self, x, y):
        self.holder.total = getattr(self.holder, "total", 0) + 1
        return self.loss(shifted(self, self.first(x * self.holder.total)), y)

    retried_like_twin(lambda fixed: Net(step, fixed=fixed, holder=holder()))


def test_a_hook_is_not_registered_twice():
    def step(self, x, y):
        if self.index == 0:
            self.first.weight.register_hook(lambda gradient: gradient / 2)
        return self.loss(shifted(self, self.first(x)), y)

    retried_like_twin(lambda fixed: Net(step, fixed=fixed))


def test_running_statistics_held_as_parameters():
    def step(self, x, y):
        return self.loss(shifted(self, F.batch_norm(self.first(x), *self.statistics, training=True)), y)

    def build(fixed):
        statistics = nn.ParameterList(nn.Parameter(torch.ones(4), requires_grad=False) for _ in range(2))
        return Net(step, fixed=fixed, statistics=statistics)

    retried_like_twin(build)


class Tagged(torch.Tensor):
    pass


def test_a_private_batch_passes_on_what_the_step_puts_in():
    def step(self, batch):
        sample = batch["sample"]
        assert type(sample.x) is Tagged
        hidden = shifted(self, self.first(sample.x.as_subclass(torch.Tensor)))
        target = sample.x * 2
        batch["meter"].total += 1
        batch["prediction"] = sample.y = hidden.detach()
        return (self.loss(hidden, target) / batch["meter"].total).as_subclass(torch.Tensor)

    class Reader(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            module.log("sum", float((batch["prediction"] + batch["sample"].y).sum()))

    def build(fixed):
        model = Net(step, fixed=fixed)
        model.configure_callbacks = Reader
        return model

    def data():
        meter, tables = Meter(), [torch.cat(pair, 1).as_subclass(Tagged) for pair in batches()]
        return [{"sample": Sample(*table.split(4, 1)), "meter": meter} for table in tables]

    retried_like_twin(build, data=data)


def test_the_failed_attempt_holds_no_memory_afterwards():
    class Carried(torch.Tensor):
        pass

    def step(self, x, y):
        self.alive = sum(type(each) is Carried for each in gc.get_objects())
        self.state = torch.zeros(4).as_subclass(Carried)
        return self.loss(shifted(self, self.first(x)), y)

    torch.compiler.reset()
    gc.disable()
    try:
        run = fit(lambda: Net(step, fixed=False, start=1), InplaceGuard(fix=True))
    finally:
        gc.enable()
    assert run.model.alive == 1


def test_large_state_that_stays_the_same_is_no_obstacle():
    def build(fixed):
        large = {"table": numpy.ones((3000, 2000))[:, ::2], "memory": deque((each, [each]) for each in range(5000))}
        return Net(plain_step, fixed=fixed, **large)

    retried_like_twin(build)


@pytest.mark.parametrize("is_known_to_the_trainer", [True, False])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_the_step_advances_counts_once(is_known_to_the_trainer):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return ([optimizer], [self.scheduler]) if is_known_to_the_trainer else optimizer

    def step(self, x, y):
        self.scheduler.step()
        return plain_step(self, x, y)

    run, twin = retried_like_twin(lambda fixed: Scheduled(step, fixed=fixed, start=2))
    assert run.model.scheduler.state_dict() == twin.model.scheduler.state_dict()


class Average(L.Callback):
    """It counts its hooks, averages a weight and logs."""

    def __init__(self):
        self.calls = []
        self.weight = torch.zeros(4, 4)

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.calls.append("zero_grad")
        self.weight.lerp_(module.first.weight.detach(), 0.1)

    def on_before_backward(self, trainer, module, loss):
        self.calls.append("before")
        if not isinstance(module, Whole):  # torch cannot compile `log`
            self.log("calls", float(len(self.calls)), on_epoch=True, reduce_fx="sum")

    def on_after_backward(self, trainer, module):
        self.calls.append("after")

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls.append("step")


def with_callbacks(model, *callbacks):
    model.configure_callbacks = lambda: [Average(), *callbacks]
    return model


def assert_same_average(run, twin):
    ours, theirs = (next(each for each in one.trainer.callbacks if type(each) is Average) for one in (run, twin))
    assert ours.calls == theirs.calls
    torch.testing.assert_close(ours.weight, theirs.weight)


def busy_step(self, x, y):
    logging.getLogger("training").info("batch %d", self.index)
    noise = torch.randn(4) + numpy.random.normal() + random.gauss(0, 1)
    hidden = self.norm(self.first(x + noise))
    self.metric(hidden.detach().float().flatten(), y.flatten())
    self.log_dict({"metric": self.metric, "mean": hidden.mean()}, on_step=True, on_epoch=True, prog_bar=True)
    self.history.append(self.index)
    return self.loss(shifted(self, hidden), y)


ORDINARY = {
    "progress bar": {"enable_progress_bar": True, "enable_checkpointing": True, "logger": lambda: CSVLogger("logs")},
    "accumulation": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "profiler": "simple"},
    "scaler": {"plugins": lambda: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=1))},
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_program(name, backend):
    def build(fixed):
        parts = {"norm": nn.BatchNorm1d(4), "metric": torchmetrics.MeanSquaredError(), "history": []}
        return with_callbacks(Net(busy_step, fixed=fixed, start=1, backend=backend, **parts))

    run, twin = retried_like_twin(build, **ORDINARY[name])
    assert run.model.history == twin.model.history
    assert_same_average(run, twin)


def test_hooks_run_once_in_manual_optimization():
    assert_same_average(*retried_like_twin(lambda fixed: with_callbacks(Gan(fixed))))


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_optimizer_that_steps_before_any_compiled_code_has_run(is_fused):
    class TwoTurns(Net):
        def training_step(self, batch, batch_idx):
            self.index = batch_idx
            for optimizer, has_fault in zip(self.optimizers(), (False, batch_idx == 2), strict=True):
                optimizer.zero_grad()
                self.manual_backward(
                    plain_step(self, *batch) if has_fault else self.loss(self.first(batch[0]), batch[1])
                )
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters(), lr=0.1, fused=is_fused) for layer in (self.last, self.first)]

    retried_like_twin(lambda fixed: TwoTurns(None, fixed=fixed, automatic_optimization=False))


class Whole(Net):
    def __init__(self, fixed, is_automatic):
        super().__init__(None, fixed=fixed)
        self.automatic_optimization = is_automatic

    def training_step(self, batch, batch_idx):
        loss = self.loss(shift(self.first(batch[0]), not self.fixed), batch[1])
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_model_that_is_compiled_as_a_whole(is_automatic):
    def build(fixed):
        return torch.compile(with_callbacks(Whole(fixed, is_automatic)), backend="aot_eager")

    assert_same_average(*retried_like_twin(build))


SCRIPT = """
import lightning as L, logging, numpy, torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

log = logging.getLogger(__name__)
SCALE, features = 2, numpy.ones((50_000, 4), "float32")

@torch.compile(backend="aot_eager")
def gate(hidden):
    return hidden.sigmoid().mul_(SCALE)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        self.rows = list(features)
        return DataLoader(self.rows, batch_size=4, shuffle=True)

class Model(L.LightningModule):
    def __init__(self, width: int = 4):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.compile(torch.nn.Linear(4, width), backend="eager")

    def training_step(self, x, index):
        log.info("step %d of %d", index, len(features))
        self.print(cli.trainer.max_steps, cli.config["seed_everything"])
        self.log("loss", loss := gate(self.layer(x)).mean(), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

arguments = ["--trainer.accelerator=cpu", "--trainer.max_steps=3", "--trainer.callbacks=lightning_inplace.InplaceGuard"]
cli = LightningCLI(Model, Data, run=False, args=[*arguments, "--trainer.callbacks.fix=true"])
cli.trainer.fit(cli.model, datamodule=cli.datamodule)
"""


@pytest.mark.filterwarnings("ignore")
def test_a_module_level_script_with_lightning_cli(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    Path("train.py").write_text(SCRIPT)
    torch.compiler.reset()
    trainer = runpy.run_path("train.py", run_name="__main__")["cli"].trainer
    assert (trainer.global_step, trainer.callbacks[0].report.status) == (3, "repaired")
