"""What the audit says that a site buys is checked against untracked runs, with the site in and out of place."""

import pytest
import torch
from allocations import peak_of
from torch import nn
from torch.nn import functional as F

from lightning_inplace import track


class Residual(nn.Module):
    def __init__(self, inplace):
        super().__init__()
        self.inplace_sum, self.layer = inplace, nn.Linear(256, 256)

    def forward(self, x):
        y = self.layer(x)
        return y.add_(x) if self.inplace_sum else y + x


def stack(activation, depth=1):
    def build(inplace):
        middle = [each for _ in range(depth) for each in (nn.Linear(256, 256), activation(inplace=inplace))]
        return nn.Sequential(nn.Linear(8, 256), *middle, nn.Linear(256, 8))

    return build


def train(model, shape, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(shape, device=device)).square().mean().backward()
        optimizer.step()


def report_of(model, shape, device="cpu"):
    with track(model) as tracker:
        train(model, shape, device)
    return tracker.report


@pytest.mark.parametrize("shape", [(4096, 8), (32, 128, 8)], ids=["2-D", "3-D"])
@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Hardtanh, nn.Dropout, Residual])
def test_the_change_in_the_peak_is_what_the_profiler_measures(activation, depth, shape):
    build = stack(activation, depth)
    out_of_place, in_place = (peak_of(lambda flag=flag: train(build(flag), shape)) for flag in (False, True))
    entry = report_of(build(True), shape).audit[0]
    expected = pytest.approx(out_of_place - in_place, rel=0.2, abs=0.02 * in_place)
    assert entry.line_peak_bytes_saved == expected
    assert depth > 1 or entry.peak_bytes_saved == expected


def test_a_flag_that_costs_is_named_at_its_line_and_can_be_switched_off():
    def build(inplace):
        return nn.Sequential(nn.Linear(8, 256), nn.ReLU(inplace=True) if inplace else nn.ReLU(), nn.Linear(256, 8))

    report = report_of(build(True), (32, 128, 8))
    (saving,) = (each for each in report.savings if each.action == "out_of_place")
    peaks = [peak_of(lambda flag=flag: train(build(flag), (32, 128, 8))) for flag in (True, False)]
    assert saving.peak_bytes_saved == pytest.approx(peaks[0] - peaks[1], rel=0.2)
    assert saving.modules == ["1"]
    assert report.audit[0].ms_saved < 0  # backward copies the gradient of a view several times
    assert "in place, it raises the peak by 8.0 MiB" in str(report)


def test_a_flag_whose_write_another_line_reads_is_left_on():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.act, self.last = nn.Linear(8, 256), nn.ReLU(inplace=True), nn.Linear(256, 8)

        def forward(self, x):
            hidden = self.first(x)
            self.act(hidden)
            return self.last(hidden)

    report = report_of(Reader(), (32, 128, 8))
    assert report.audit[0].peak_bytes_saved < 0
    assert "out_of_place" not in {each.action for each in report.savings}


def test_a_small_run_gets_no_list_of_safe_sites_and_no_advice_on_memory():
    text = str(report_of(stack(nn.ReLU)(True), (2, 8)))
    assert "All are safe" in text
    assert "What would lower the peak" not in text


@pytest.mark.cuda
def test_in_place_dropout_costs_memory_on_cuda():
    def peak(inplace):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train(stack(nn.Dropout, 4)(inplace).cuda(), (4096, 8), "cuda")
        return torch.cuda.max_memory_allocated() - before

    expected = peak(False) - peak(True)
    assert expected < 0
    torch.cuda.reset_peak_memory_stats()
    report = report_of(stack(nn.Dropout, 4)(True).cuda(), (4096, 8), "cuda")
    assert report.audit[0].line_peak_bytes_saved == pytest.approx(expected, rel=0.2)
    assert "out_of_place" in {each.action for each in report.savings}
    torch.cuda.reset_peak_memory_stats()
    unflagged = report_of(stack(nn.Dropout, 4)(False).cuda(), (4096, 8), "cuda")
    assert "inplace" not in {each.action for each in unflagged.savings}


def test_a_model_that_is_gone_by_the_end_of_the_run_has_its_savings():
    def main():
        train(
            nn.Sequential(*(nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(4))),
            (1024, 8),
        )

    with track() as tracker:
        main()
    assert tracker.report.savings[0].action == "checkpoint"


SCALE = 1.0


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down, self.heat = nn.Linear(32, 256), nn.Dropout(0.1), nn.Linear(256, 32), 1.0

    def forward(self, x):
        return self.down(self.drop(F.gelu(self.up(x) * self.heat * SCALE)))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: None,
        lambda model, patch: setattr(model[1], "heat", 2.0),
        lambda model, patch: model.eval(),
        lambda model, patch: setattr(model[1].drop, "p", 0.5),
        lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    ],
    ids=["nothing", "an attribute", "the mode", "a child's attribute", "a global"],
)
def test_no_checkpoint_is_offered_for_a_block_that_changes_before_backward(change, monkeypatch, request):
    model = nn.Sequential(*(Tempered() for _ in range(4)))
    with track(model) as tracker:
        loss = model(torch.ones(1024, 32)).sum()
        change(model, monkeypatch)
        loss.backward()
    offered = {name for each in tracker.report.savings if each.action == "checkpoint" for name in each.modules}
    assert ("1" in offered) == ("nothing" in request.node.name)


@pytest.mark.slow
def test_a_hugging_face_model_is_told_of_its_own_switch():
    from transformers import GPT2Config, GPT2LMHeadModel

    def step(model):
        tokens = torch.ones(8, 64, dtype=torch.long)
        model(tokens, labels=tokens).loss.backward()

    def build(checkpoints=False):
        model = GPT2LMHeadModel(GPT2Config(n_layer=6, n_head=2, n_embd=32, vocab_size=16, n_positions=64))
        if checkpoints:
            model.gradient_checkpointing_enable()
        return model

    with track(model := build()) as tracker:
        step(model)
    best = tracker.report.savings[0]
    assert "call `model.gradient_checkpointing_enable()`" in best.advice
    saved = peak_of(lambda: step(build())) - peak_of(lambda: step(build(checkpoints=True)))
    assert best.peak_bytes_saved == pytest.approx(saved, rel=0.2)


class Scaled(Tempered):
    def forward(self, x, state):
        return super().forward(x) * state["scale"]


@pytest.mark.parametrize("changes", [False, True])
def test_no_checkpoint_is_offered_for_a_block_whose_argument_the_caller_changes(changes):
    class Stack(nn.ModuleList):
        def forward(self, x):
            state = {"scale": 1.0}
            for number, block in enumerate(self, 1):
                x = block(x, state)
                state["scale"] = 1 / (number + 1) if changes else 1.0
            return x

    savings = report_of(Stack(Scaled() for _ in range(4)), (1024, 32)).savings
    assert any(each.module_class == "Scaled" for each in savings) != changes


def test_a_flag_whose_module_is_called_twice_has_one_figure():
    class Twice(nn.Module):
        def __init__(self, inplace):
            super().__init__()
            self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)
            self.act = nn.LeakyReLU(inplace=inplace)

        def forward(self, x):
            hidden = self.second(self.act(self.first(x)))
            return self.act(hidden + x)

    build = stack(Twice, depth=3)
    out_of_place, in_place = (peak_of(lambda flag=flag: train(build(flag), (2048, 8))) for flag in (False, True))
    for entry in report_of(build(True), (2048, 8)).audit:
        assert entry.line_peak_bytes_saved == pytest.approx(out_of_place - in_place, rel=0.2)
