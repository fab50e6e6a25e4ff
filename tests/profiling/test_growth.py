"""Memory that rises with each step, and what holds the memory when a batch that is not measured runs out."""

import gc
import weakref
from collections import deque
from contextlib import nullcontext
from functools import partial
from statistics import median

import lightning as L
import pytest
import torch
from allocations import allocations_of
from support import QUIET
from torch import nn
from torch.utils.data import DataLoader

from lightning_inplace import InplaceGuard, Report, track

MIB = 1 << 20
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def small_model(device="cpu"):
    return nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1)).to(device)


def steps_of(model, count):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(count):
        optimizer.zero_grad()
        model(torch.ones(4, 16, device=model[0].weight.device)).sum().backward()
        optimizer.step()
        yield step


def score_of(model, rows=256):
    return model(torch.ones(rows, 16, device=model[0].weight.device)).mean()


class Meter:
    def __init__(self):
        self.values = {"score": []}

    def add(self, value):
        self.values["score"].append(value)


def in_a_list(model, count):
    history = []
    for _ in steps_of(model, count):
        score = score_of(model)
        history.append(score)
    return history


def in_a_sum(model, count):
    total = 0
    for _ in steps_of(model, count):
        score = score_of(model)
        total += score
    return total


def in_an_object(model, count):
    meter = Meter()
    for _ in steps_of(model, count):
        meter.add(score_of(model))
    return meter


def behind_a_method(model, count):
    log = Meter().add
    for _ in steps_of(model, count):
        log(score_of(model))
    return log


def without_grad(model, count):
    features = []
    for _ in steps_of(model, count):
        with torch.no_grad():
            features.append(model[0](torch.ones(256, 16, device=model[0].weight.device)))
    return features


def joined(model, count):
    seen = torch.empty(0, 256, device=model[0].weight.device)
    for _ in steps_of(model, count):
        seen = torch.cat([seen, torch.ones(256, 256, device=seen.device)])
    return seen


def true_rate(loop):
    """The median of three, since the profiler's sum is now and then off by a whole tensor."""
    return median(one_rate(loop) for _ in range(3))


def one_rate(loop):
    kept = []

    def work(count):
        kept.append(loop(small_model(), count))
        gc.collect()

    gc.collect()
    few, many = (sum(allocations_of(partial(work, count))) for count in (3, 5))
    return (many - few) / 2


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    ("loop", "holder", "edit"),
    [
        (in_a_list, "history", "`score.detach()`, or `score.item()`"),
        (in_a_sum, "total", "`score.detach()`"),
        (in_an_object, "self.values", "`value.detach()`"),
        (behind_a_method, "self.values", "`value.detach()`"),
        (without_grad, "features", "store less at"),
        (joined, "seen", "store less at"),
    ],
)
def test_growth_has_its_rate_its_holder_and_its_edit(loop, holder, edit, device, capsys):
    model = small_model(device)
    with track(model, steps=5, dirpath="out"):
        loop(model, 6)
    report = Report.load("out")
    growth = report.memory.growth
    assert (report.status, growth.holder, growth.site.file) == ("ok", holder, __file__)
    assert growth.bytes_per_step == pytest.approx(true_rate(loop), rel=0.1)
    assert edit in growth.advice
    assert "memory grows by" in capsys.readouterr().err and "memory grows by" in str(report)


@ON_EACH_DEVICE
def test_kept_graphs_are_activations(device):
    model = small_model(device)
    with track(model) as tracker:
        in_a_list(model, 8)
    assert tracker.report.memory.activation_bytes > 7 * MIB / 2


@pytest.mark.parametrize("pattern", ["item", "cache", "window", "emptied", "longer", "data set"])
def test_what_does_not_pile_up_is_no_growth(pattern):
    model = small_model()
    kept = deque(maxlen=4 if pattern == "window" else None)
    data = [torch.ones(512, 16) for _ in range(10)]
    with track(model, steps=10) as tracker:
        for step in steps_of(model, 10):
            score = model(data[step]) if pattern == "data set" else score_of(model, 256 + 64 * step)
            if pattern == "item":
                kept.append(score.item())
            elif pattern in ("window", "emptied") or (pattern == "cache" and step == 3):
                kept.append(score)
            if pattern == "emptied" and step % 4 == 3:
                kept.clear()
    assert tracker.report.memory.growth is None


def test_the_search_keeps_no_variable_alive():
    model = small_model()
    history = []
    with track(model, steps=5):
        scratch = torch.ones(1)
        reference = weakref.ref(scratch)
        for _ in steps_of(model, 6):
            history.append(score_of(model))
        del scratch
        assert reference() is None


class Leaky(L.LightningModule):
    def __init__(self, fails_in=None):
        super().__init__()
        self.net = small_model()
        self.scores = []
        self.fails_in = fails_in

    def training_step(self, batch, batch_idx):
        self.scores.append(score_of(self.net))
        if batch_idx == self.fails_in:
            torch.empty(2**60, dtype=torch.uint8, device=self.device)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("fails_in", [None, 7])
def test_under_a_trainer_an_attribute_is_the_holder(fails_in, capsys):
    guard = InplaceGuard(steps=4)
    with pytest.raises(RuntimeError, match="allocate") if fails_in else nullcontext():
        L.Trainer(callbacks=[guard], **QUIET).fit(Leaky(fails_in), DataLoader(torch.ones(8, 16)))
    memory = guard.report.memory
    assert memory.growth.holder == "self.scores"
    assert memory.growth.bytes_per_step == pytest.approx(true_rate(in_a_list), rel=0.1)
    assert ("held by:\n    `self.scores`" in capsys.readouterr().err) == memory.ran_out == bool(fails_in)


@ON_EACH_DEVICE
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_running_out_after_the_tracked_steps(phase, device, capsys):
    def ask_too_much(*_):
        torch.empty(2**60, dtype=torch.uint8, device=device)

    gc.collect()
    model = small_model(device)
    history = []
    with pytest.raises(RuntimeError, match="allocate"), track(model, steps=2) as tracker:
        history.extend(score_of(model) for step in steps_of(model, 12) if step > 3)
        if phase == "forward":
            model[2].register_forward_pre_hook(ask_too_much)
        else:
            model[2].weight.register_hook(ask_too_much)
        score_of(model, rows=1024).backward()
    memory = tracker.report.memory
    assert (memory.ran_out, memory.phase, memory.device[:4]) == (True, phase, device)
    assert memory.step > 10
    assert (memory.timeline, tracker.report.savings, memory.total_bytes) == ([], [], memory.peak_bytes)
    assert memory.module == ("2" if phase == "forward" else "")
    assert memory.holders[0].name == "history"
    assert memory.holders[0].nbytes == pytest.approx(8 * true_rate(in_a_list), rel=0.05)
    assert memory.activation_bytes > memory.holders[0].graph_bytes + MIB - 1
    assert "`history` 4.1 MiB" in capsys.readouterr().err


def test_a_bounded_memory_of_plain_tensors_is_no_growth():
    model, memory = nn.Linear(8, 8), deque(maxlen=500)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with track(model) as tracker:
        for _ in range(6):
            output = model(torch.ones(4096, 8))
            output.mean().backward()
            optimizer.step()
            memory.append(output.detach())
    assert tracker.report.memory.growth is None
