"""Each part of a step sleeps for a time of its own, so a part that is booked wrongly shows."""

import time
from dataclasses import astuple

import pytest
import torch
from support import Net, batches, fit
from torch import nn
from torch.utils.data import DataLoader

from lightning_inplace import InplaceGuard, track
from lightning_inplace.profiling.clocks import Clock, Stamp
from lightning_inplace.tracking.recorder import Recorder

NAP_MS = 20
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def nap(count=1):
    time.sleep(count * NAP_MS / 1000)


def naps(report):
    """Data, forward, backward, optimizer and other, in whole naps."""
    return tuple(int(part / NAP_MS + 0.1) for part in astuple(report.step_time))


class Slow(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        nap()
        output = super().forward(x)
        if output.requires_grad:
            output.register_hook(lambda _: nap())
        return output


class SlowSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        if closure is not None:
            closure()
        nap()


def slowly(batch):
    nap(2)
    return batch


class SlowList(list):
    def __getitem__(self, index):
        return slowly(super().__getitem__(index))


def loader(count=4):
    return DataLoader(SlowList(batches(count)), batch_size=None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_given", [True, False])
def test_a_plain_loop_with_logging_and_validation(device, is_given):
    model = Slow().to(device)
    optimizer = SlowSGD(model.parameters())
    with track(model if is_given else None) as tracker:
        for x, _ in loader():
            optimizer.zero_grad()
            model.train()(x.to(device)).sum().backward()
            optimizer.step()
            nap()
            with torch.no_grad():
                model.eval()(x.to(device))
    assert naps(tracker.report) == (2, 1, 1, 1, 2)
    assert "data " in str(tracker.report)


@pytest.mark.parametrize("has_closure", [False, True])
def test_any_source_of_batches_is_data_and_none_of_it_is_forward(has_closure):
    model = Slow()
    optimizer = SlowSGD(model.parameters())
    with track(model) as tracker:
        for x, _ in map(slowly, batches(4)):
            if has_closure:
                optimizer.step(lambda x=x: model(x).sum().backward())
            else:
                model(x).sum().backward()
                optimizer.step()
    assert naps(tracker.report) == (2, 1, 1, 1, 0)
    assert NAP_MS <= tracker.report.whole_step.forward_ms < 2 * NAP_MS


def test_a_step_adds_up_its_batches():
    model = Slow()
    optimizer = SlowSGD(model.parameters())
    with track(model) as tracker:
        for index, (x, _) in enumerate(loader(6)):
            model(x).sum().backward()
            if index % 2:
                optimizer.step()
    assert naps(tracker.report) == (4, 2, 2, 1, 0)


def test_a_loop_with_no_module_and_no_optimizer():
    weight = torch.ones(4, requires_grad=True)
    with track() as tracker:
        for x, _ in map(slowly, batches(4)):
            loss = (x * weight).sum()
            nap()
            loss.backward()
            with torch.no_grad():
                nap()
                weight -= weight.grad
    assert naps(tracker.report) == (2, 1, 0, 1, 0)


def test_setting_up_is_no_part_of_a_lone_step():
    with track() as tracker:
        nap(2)
        Slow()(torch.ones(4)).sum().backward()
    assert naps(tracker.report) == (0, 1, 1, 0, 0)


class Automatic(Net):
    def __init__(self):
        super().__init__(lambda self, x, y: self.body(x).sum(), body=Slow())

    def configure_optimizers(self):
        return SlowSGD(self.parameters())


class Validated(Automatic):
    def val_dataloader(self):
        return loader(1)

    def validation_step(self, batch, index):
        self.body(batch[0])


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [SlowSGD(self.body.parameters()), SlowSGD(self.first.parameters())]

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.manual_backward(self.body(batch[0]).sum())
            optimizer.step()


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (Automatic, {"accumulate_grad_batches": 2}, (4, 2, 2, 1, 0)),
        (Validated, {"val_check_interval": 1, "num_sanity_val_steps": 0}, (2, 1, 1, 1, 3)),
        (Manual, {}, (2, 2, 2, 2, 0)),
    ],
)
def test_under_lightning(model, options, expected):
    guard = InplaceGuard()
    fit(model, guard, data=SlowList(batches(4)), **options)
    assert naps(guard.report) == expected
    assert guard.report.whole_step.forward_ms < (3 if model is Manual else 2) * NAP_MS


@pytest.mark.parametrize("device", DEVICES)
def test_our_own_work_is_in_no_figure(device, monkeypatch):
    conclude = Recorder._conclude
    monkeypatch.setattr(Recorder, "_conclude", lambda *details: (nap(), conclude(*details)))
    model = nn.Linear(4, 4).to(device)
    with track(model) as tracker:
        for _ in range(3):
            model(torch.ones(4, device=device)).sum().backward()
    assert tracker.report.step_time.total_ms < NAP_MS
    assert tracker.report.layers[0].forward_ms < NAP_MS / 2


class Reached:
    def __init__(self, seconds):
        self.seconds = seconds

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


def test_our_work_is_not_taken_off_a_device_that_has_work_queued():
    clock = Clock(observers=None)
    clock.follow([torch.device("cuda", 0)])
    # Half of each second on the host is ours. The device falls behind in the second stretch.
    stamps = [Stamp(wall, wall / 2, [Reached(reached)]) for wall, reached in enumerate([0, 1, 11, 13])]
    assert clock.durations(stamps) == pytest.approx([500, 9500, 2000])


@pytest.mark.cuda
@pytest.mark.parametrize("is_given", [True, False])
def test_the_first_batch_has_the_devices_clock_though_the_model_moves_late(is_given):
    model = nn.Sequential(nn.Linear(4, 4))
    with track(model if is_given else None) as tracker:
        model.cuda()(torch.ones(4, device="cuda")).sum().backward()
    assert tracker.report.peak_allocated_bytes
    assert all(layer.allocated_bytes for layer in tracker.report.layers)


@pytest.mark.cuda
def test_an_allocator_with_no_statistics_costs_only_its_own_figures(monkeypatch):
    def refuse(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)).cuda()
    with track(model) as tracker:
        model(torch.ones(4, device="cuda")).sum().backward()
    report = tracker.report
    assert [(layer.calls, layer.allocated_bytes) for layer in report.layers] == [(1, None)] * 3
    assert ([entry.safe for entry in report.audit], report.unchecked) == ([True], [])


def test_a_rare_module_own_parameters_the_input_and_a_peak_in_validation():
    model = nn.ModuleDict({"always": nn.Sequential(nn.Linear(4, 4)), "rare": nn.Linear(4, 4)})
    optimizer = torch.optim.SGD(model.parameters())
    with track(model) as tracker:
        for step in range(5):
            output = model.train()["always"](torch.ones(6, 4))
            (model["rare"](output) if step == 2 else output).sum().backward()
            optimizer.step()
            with torch.no_grad():
                model.eval()["always"](torch.ones(10_000, 4))
    report = tracker.report
    figures = {layer.name: (layer.batches, layer.own_parameter_bytes) for layer in report.layers}
    assert figures == {"always": (5, 0), "always.0": (5, 80), "rare": (1, 80)}
    assert (report.whole_step.batches, report.input_shape, report.memory.phase) == (5, [6, 4], "validation")
