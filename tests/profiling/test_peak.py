"""The peak, against the allocator's own events in an untracked run."""

import gc
from contextlib import nullcontext

import lightning as L
import memory_models
import pytest
import torch
from allocations import allocations_of, peak_of
from memory_models import report_of, train, true_peak
from support import QUIET
from torch import nn
from torch.utils.data import DataLoader

from lightning_inplace import InplaceGuard, Report, track

MODELS = [memory_models.mlp, memory_models.convnext, memory_models.transformer, memory_models.wide]
MIB = 1 << 20


def parts_of(memory):
    names = ("parameter", "gradient", "optimizer", "activation", "other")
    return {name: getattr(memory, f"{name}_bytes") for name in names}


@pytest.mark.parametrize("build", MODELS)
def test_the_peak_of_a_plain_loop(build):
    memory = report_of(build).memory
    assert memory.peak_bytes == pytest.approx(true_peak(build), rel=0.05)
    assert memory.phase == ("optimizer" if build is memory_models.wide else "backward")
    assert sum(parts_of(memory).values()) == memory.peak_bytes == max(each.total_bytes for each in memory.timeline)
    assert list(dict.fromkeys(each.phase for each in memory.timeline)) == ["forward", "backward", "optimizer"]


def test_the_parts_in_adamws_step():
    weights = sum(each.nbytes for each in memory_models.wide()[0].parameters())
    parts = parts_of(report_of(memory_models.wide).memory)
    assert (parts["parameter"], parts["gradient"], parts["activation"]) == (weights, weights, 0)
    assert parts["optimizer"] == pytest.approx(2 * weights, abs=100)


class Wrapper(L.LightningModule):
    def __init__(self, net, make_optimizer, is_manual):
        super().__init__()
        self.net, self.make_optimizer, self.automatic_optimization = net, make_optimizer, not is_manual

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.net(batch).square().mean()
        self.optimizers().zero_grad()
        self.manual_backward(self.net(batch).square().mean())
        return self.optimizers().step()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=1e-3)


def fit(build, *callbacks, is_manual=False, **options):
    net, shape, make_optimizer = build()
    data = DataLoader(range(4), batch_size=None, collate_fn=lambda _: torch.randn(shape))
    L.Trainer(callbacks=list(callbacks), **QUIET | options).fit(Wrapper(net, make_optimizer, is_manual), data)


@pytest.mark.parametrize("options", [{}, {"is_manual": True}, {"accumulate_grad_batches": 2}], ids=str)
@pytest.mark.parametrize("build", [memory_models.convnext, memory_models.wide])
def test_the_peak_under_a_trainer_leaves_out_what_is_kept_for_a_replay(build, options):
    fit(build, guard := InplaceGuard(fix=True), **options)
    assert guard.report.memory.peak_bytes == pytest.approx(peak_of(lambda: fit(build, **options)), rel=0.05)


@pytest.mark.parametrize("long_step", [6, 14])
def test_the_worst_batch_is_found_and_stands_beside_the_median(long_step):
    def work(context):
        model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with context as tracker:
            for step in range(16):
                optimizer.zero_grad()
                model(torch.randn(4096 if step == long_step else 64, 64)).square().mean().backward()
                optimizer.step()
        return tracker

    report = work(track()).report
    assert report.memory.step == long_step
    assert report.memory.peak_bytes == pytest.approx(peak_of(lambda: work(nullcontext())), rel=0.05)
    gelu = next(layer for layer in report.layers if layer.module_class == "GELU")
    assert (gelu.saved_bytes, gelu.worst_saved_bytes) == (64 * 256 * 4, 4096 * 256 * 4)
    assert "64.0 KiB      4.0 MiB" in str(report)


@pytest.mark.parametrize(("change", "measured"), [("none", []), ("kept", [6]), ("saved", [6]), ("optimizer", [6])])
def test_after_two_steps_only_one_that_holds_more_is_measured(change, measured):
    model, head, kept, seen = nn.Linear(64, 64), nn.Linear(64, 1), [], []
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, head)]
    model.weight.register_hook(lambda _: seen.append(torch.autograd._profiler_enabled()))
    with track(nn.ModuleList([model, head])):
        for step in range(10):
            hidden = model(torch.ones(256, 64))
            if step == 5 and change == "kept":
                kept.append(torch.ones(MIB))
            head(hidden.tanh().tanh() if step >= 5 and change == "saved" else hidden).sum().backward()
            del hidden
            for optimizer in optimizers[: 2 if step >= 5 and change == "optimizer" else 1]:
                optimizer.step()
    assert [step for step in range(10) if seen[step]] == [0, 1, *measured]


def test_a_longer_input_of_as_many_bytes_is_measured():
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    with track(model) as tracker:
        for step in range(16):
            model(torch.randn((2, 256, 8) if step == 14 else (32, 16, 8))).sum().backward()
            torch.optim.SGD(model.parameters()).step()
    assert tracker.report.memory.step == 14


def test_a_worse_batch_that_was_not_measured_is_owned_up_to():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters())
    with track(model) as tracker:
        for step in range(16):
            x = model(torch.randn(256, 64))
            for _ in range(10 if step == 13 else 0):
                x = x.tanh()
            x.sum().backward()
            optimizer.step()
    assert "The true peak may be higher" in str(tracker.report)


def test_a_slice_of_a_data_set_counts_its_own_bytes_from_the_first_step():
    model = nn.Linear(8, 1)
    with track(model) as tracker:
        data = torch.randn(2000, 32, 8)
        model(data[0]).sum().backward()
    assert tracker.report.layers[0].saved_bytes == data[0].nbytes
    assert data[0].nbytes < tracker.report.memory.peak_bytes < 2 * data[0].nbytes


class Gate(nn.Module):
    def __init__(self, is_fixed):
        super().__init__()
        self.first, self.last, self.is_fixed = nn.Linear(64, 64), nn.Linear(64, 1), is_fixed

    def forward(self, x):
        x = self.first(x).sigmoid()
        if self.is_fixed:
            x = x + 1
        else:
            x += 1
        return self.last(x)


def test_a_patch_counts_as_its_diff_would():
    def corrected():
        return Gate(is_fixed=True), (1024, 64), torch.optim.SGD

    repaired = report_of(lambda: (Gate(is_fixed=False), (1024, 64), torch.optim.SGD), fix=True)
    assert repaired.layers[0].saved_bytes == 3 * 1024 * 64 * 4  # the input, the sigmoid's output, and the sum
    assert repaired.memory.peak_bytes == pytest.approx(true_peak(corrected), rel=0.05)


def test_the_users_profiler_sees_what_it_would_see_without_us():
    def allocations(context):
        model, *rest = memory_models.leaky()
        with context as tracker:
            sizes = allocations_of(lambda: train(model, *rest))
        return [size for size in sizes if size >= MIB], tracker

    sizes, tracker = allocations(track())
    assert sizes == allocations(nullcontext())[0]
    assert tracker.report.memory is None
    assert "another profiler" in " ".join(tracker.report.notes)


def test_a_profiler_may_start_inside_backward():
    model, seen = nn.Linear(4, 1), []
    for weight in model.parameters():
        weight.register_hook(lambda _: seen.extend(allocations_of(lambda: torch.empty(1000))))
    with track(model):
        train(model, (2, 4), torch.optim.SGD, steps=1)
    assert not torch.autograd._profiler_enabled()
    assert seen == 2 * allocations_of(lambda: torch.empty(1000)) == 2 * [4000, -4000]


def ask_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)  # a real failure of the allocator, which takes no memory


class Hungry(nn.Module):
    def __init__(self, phase):
        super().__init__()
        self.phase, self.scale = phase, nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = x * self.scale
        if len(x) > 100 and self.phase == "forward":
            ask_too_much()
        elif len(x) > 100:
            x.register_hook(ask_too_much)
        return x


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_running_out_of_memory(phase, capsys):
    model = nn.Sequential(*(memory_models.Block(32) for _ in range(4)), Hungry(phase))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught, track(model, dirpath="out"):
        for rows in (4, 2048):
            train(model, (rows, 32), torch.optim.SGD)
    assert type(caught.value) is RuntimeError
    report, message = Report.load("out"), capsys.readouterr().err
    memory = report.memory
    assert (report.status, memory.ran_out, memory.step, memory.phase) == ("failed", True, 3, phase)
    assert memory.activation_bytes >= 4 * MIB
    assert memory.largest_activations[0].modules == ["0.act", "1.act", "2.act", "3.act"]
    assert (report.savings[0].action, report.savings[0].modules) == ("checkpoint", ["0", "1", "2", "3"])
    assert f"test_peak.py:{ask_too_much.__code__.co_firstlineno + 1}" in message
    assert "{0,1,2,3}.act (ReLU) 4.0 MiB" in message
    assert "checkpoint {0,1,2,3} (Block)" in message
    if phase == "forward":
        assert "the forward pass of 4 (Hungry)" in message


class Stack(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            if index == 3:
                ask_too_much()
            x = block(x)
        return x


@pytest.mark.parametrize(("last", "edit"), [([], "replace `block(x)`"), ([nn.Tanh()], "for i in range(6)")])
def test_a_stack_that_ran_out_half_way_is_checkpointed_whole(last, edit):
    model = Stack(*(memory_models.Block(32) for _ in range(6)), *last)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"), track(model) as tracker:
        train(model, (2048, 32), torch.optim.SGD)
    best = tracker.report.savings[0]
    assert best.modules == [f"blocks.{index}" for index in range(6)]
    assert edit in best.advice and "before blocks.{3,4,5} had run" in best.advice


def test_running_out_of_memory_and_going_on_leaves_a_note():
    model = nn.Linear(4, 4)
    with track(model) as tracker:
        loss = model(torch.ones(4)).sum()
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
            ask_too_much()
        loss.backward()
    assert (tracker.report.status, tracker.report.memory.ran_out) == ("ok", False)
    assert "An allocation failed" in str(tracker.report)


def test_a_report_keeps_its_memory_figures_on_disk():
    report = report_of(memory_models.mlp, dirpath="out")
    loaded = Report.load("out")
    assert report.savings and (loaded.memory, loaded.savings) == (report.memory, report.savings)


def test_without_profile_nothing_is_measured():
    report = report_of(memory_models.mlp, profile=False)
    assert (report.memory, report.savings) == (None, [])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("build", MODELS)
def test_on_cuda_the_peak_is_the_allocators_and_its_counters_are_not_reset(build):
    def peak(context):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        with torch.device("cuda"):
            model, *rest = build()
            with context as tracker:
                train(model, *rest)
        return torch.cuda.max_memory_allocated(), tracker

    peak(nullcontext())  # the libraries' workspaces are allocated once
    expected, (counter, tracker) = peak(nullcontext())[0], peak(track())
    assert tracker.report.memory.peak_bytes == pytest.approx(expected, rel=0.05)
    assert counter == pytest.approx(expected, rel=0.05)
