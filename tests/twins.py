"""Models with a faulty and a corrected form, and the check that the repaired one trains like the other."""

from dataclasses import dataclass

import pytest
import torch
from support import Net, assert_same, batches, fit

from lightning_inplace import InplaceGuard

both_windows = pytest.mark.parametrize("steps", [10, 0], ids=["tracked", "late"])


def shifted(self, hidden):
    """The fault, from batch `self.start` on."""
    hidden = hidden.sigmoid()
    if self.index < getattr(self, "start", 0):
        return hidden
    if self.fixed:
        return hidden + 0.5
    hidden += 0.5
    return hidden


def repaired_like_twin(build, steps=10, data=batches, **options):
    guard = InplaceGuard(fix=True, steps=steps)
    fresh = lambda: {name: value() if callable(value) else value for name, value in options.items()}  # noqa: E731
    run = fit(lambda: build(False), guard, data=data(), **fresh())
    twin = fit(lambda: build(True), data=data(), **fresh())
    assert_same(run, twin, 1e-6)
    assert guard.report.status == "repaired"
    return run, twin, guard.report


def actions(report):
    return sorted(patch.action for patch in report.patches)


class Meter:
    def __init__(self):
        self.total = 0


@dataclass(slots=True)
class Sample:
    x: torch.Tensor
    y: torch.Tensor


class Gan(Net):
    def __init__(self, fixed, start=0):
        super().__init__(None, fixed=fixed, start=start)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        (x, y), self.index = batch, batch_idx
        for optimizer, scheduler, fault in zip(self.optimizers(), self.lr_schedulers(), (False, True), strict=True):
            self.toggle_optimizer(optimizer)

            def closure(fault=fault, optimizer=optimizer):
                optimizer.zero_grad()
                hidden = self.first(x + torch.randn(4))
                self.manual_backward(self.loss(shifted(self, hidden) if fault else hidden, y))

            optimizer.step(closure=closure)
            scheduler.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(layer.parameters(), lr=0.1) for layer in (self.last, self.first)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
