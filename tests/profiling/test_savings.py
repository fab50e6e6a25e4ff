"""Each saving is checked against torch.profiler, in an untracked run with the saving applied."""

import functools
import random
import re
from types import SimpleNamespace

import memory_models
import numpy
import pytest
import torch
from following import outcome, run, written
from memory_models import report_of, true_peak
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import track


@pytest.mark.parametrize(
    ("build", "actions"),
    [
        (memory_models.mlp, {"checkpoint"}),
        (memory_models.convnext, {"checkpoint"}),
        (memory_models.transformer, {"checkpoint"}),
        (memory_models.residual, {"checkpoint"}),
        (memory_models.leaky, {"inplace"}),
        (memory_models.normalised, {"inplace"}),
    ],
)
def test_each_saving_is_what_the_profiler_measures(build, actions):
    savings, before = report_of(build).savings, true_peak(build)
    assert {saving.action for saving in savings} == actions
    assert savings == sorted(savings, key=lambda saving: -saving.peak_bytes_saved)
    for saving in savings:
        assert saving.peak_bytes_saved == pytest.approx(before - true_peak(build, saving), rel=0.2)
        assert (saving.extra_ms > 0) == (saving.action == "checkpoint")


def test_nothing_is_offered_when_the_peak_is_in_the_optimizer():
    report = report_of(memory_models.wide)
    assert report.savings == []
    assert "No checkpoint or in-place flag was found" in str(report)


SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.act = nn.LeakyReLU()
        self.drop = nn.Dropout(0.0, inplace=DROP)

    def forward(self, x, step):
        BODY


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, step):
        for block in self.blocks:
            x = block(x, step)
        return x


torch.manual_seed(0)
net = Net()
optimizer, seen = torch.optim.SGD(net.parameters(), lr=0.01), []
for step in range(3):
    optimizer.zero_grad()
    loss = net(torch.randn(1024, 32), step).square().mean()
    loss.backward()
    optimizer.step()
    seen.append(loss.item())
"""
SAFE = "return self.second(self.act(self.first(x)))"


def savings_of(body, drop=False):
    path = written(SCRIPT.replace("BODY", body.replace("\n", "\n        ")).replace("DROP", str(drop)))
    with track() as tracker:
        run(path)
    return path, {saving.action: saving for saving in reversed(tracker.report.savings)}


def test_the_advice_can_be_followed_to_the_letter_and_changes_no_value():
    path, savings = savings_of(SAFE)
    source = path.read_text()
    (line,) = savings["inplace"].lines
    assert line.source.strip() == "self.act = nn.LeakyReLU()"
    assert f"pass inplace=True at {path.name}:{line.line}." in savings["inplace"].advice
    old, new = re.search("replace `(.*?)` by `(.*?)`", savings["checkpoint"].advice).groups()
    assert old == "block(x, step)"
    for edited in (source.replace("nn.LeakyReLU()", "nn.LeakyReLU(inplace=True)"), source.replace(old, new)):
        torch.testing.assert_close(outcome(written(edited)), outcome(path), rtol=0, atol=0)


@pytest.mark.parametrize(
    "body",
    [
        "return self.second(self.act(self.first(x).sigmoid()))",
        "x = self.first(x)\nreturn self.second(self.act(x)) + x",
        "self.kept = self.first(x)\nreturn self.second(self.act(self.kept))",
        "x = self.act(self.first(x))\nx += 1\nreturn self.second(x)",
        "x = self.act(self.first(x))\nif step > 100:\n    x *= 2\nreturn self.second(x)",
        "x = self.first(x)\nif step > 100:\n    x = x.tanh()\nreturn self.second(self.act(x))",
        "return self.second(self.act(self.first(x).chunk(1)[0]))",
    ],
)
def test_a_flag_that_could_cause_the_error_or_change_a_value_is_not_offered(body):
    assert "inplace" not in savings_of(body)[1]


def test_a_dropout_that_does_nothing_yet_may_write_later():
    assert "inplace" not in savings_of("return self.second(self.drop(self.act(self.first(x))))", drop=True)[1]


def test_a_block_that_writes_to_its_input_is_not_checkpointed():
    def build():
        blocks = (nn.Sequential(nn.ReLU(inplace=True), memory_models.Block(32)) for _ in range(4))
        return nn.Sequential(nn.Linear(32, 32), *blocks), (2048, 32), torch.optim.SGD

    offered = [saving.modules for saving in report_of(build).savings]
    assert ["1.1", "2.1", "3.1", "4.1"] in offered
    assert ["1", "2", "3", "4"] not in offered


def test_blocks_with_names_and_batch_norm_are_checkpointed_together():
    best = report_of(memory_models.residual).savings[0]
    assert [name.partition(".")[0] for name in best.modules] == ["low", "middle", "high", "top"]
    assert "running statistics twice" in best.advice


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("blocks", [4, 8])
def test_a_line_that_calls_other_modules_too_is_left_alone_and_the_code_given_runs(blocks):
    def build():
        layers = [*(memory_models.Block(32) for _ in range(blocks)), nn.ReLU(inplace=True), nn.Linear(32, 1)]
        return Stack(*layers), (2048, 32), torch.optim.SGD

    def edited():
        model, *rest = build()
        exec(code, {"model": model, "functools": functools, "checkpoint": checkpoint})
        return model, *rest

    best = report_of(build).savings[0]
    code = re.search("run `(.*?)`", best.advice).group(1)
    assert best.peak_bytes_saved == pytest.approx(true_peak(build) - true_peak(edited), rel=0.2)


class Stateful(memory_models.Block):
    def __init__(self, effect):
        super().__init__(32)
        self.effect, self.calls, self.history = effect, 0, []
        self.generator, self.rng = torch.Generator(), numpy.random.default_rng(0)

    def forward(self, x, cache, scale):
        self.effect(self, x, cache)
        return super().forward(x) + scale


class StatefulStack(Stack):
    overwrites_scale = False

    def forward(self, x):
        cache, scale = SimpleNamespace(layers=[[]]), torch.ones(())
        for layer in self.layers:
            x = layer(x, cache=cache, scale=scale)
        if self.overwrites_scale:
            scale.zero_()
        return x


def stateful_report(effect, overwrites_scale=False):
    model = StatefulStack(*(Stateful(effect) for _ in range(4)))
    model.overwrites_scale = overwrites_scale
    return report_of(lambda: (model, (2048, 32), torch.optim.SGD))


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (lambda *_: random.random(), "random numbers"),
        (lambda *_: numpy.random.rand(), "random numbers"),
        (lambda block, *_: torch.rand(1, generator=block.generator), "random numbers"),
        (lambda block, *_: block.rng.random(), "attributes"),
        (lambda block, *_: setattr(block, "calls", block.calls + 1), "attributes"),
        (lambda block, x, _: setattr(block, "kept", x), "attributes"),
        (lambda block, *_: block.history.append(0), "attributes"),
        (lambda _, x, cache: cache.layers[0].append(x), "use_cache=False"),
    ],
)
def test_a_block_that_cannot_run_twice_is_not_checkpointed_and_the_report_says_why(effect, reason):
    report = stateful_report(effect)
    assert not any(saving.module_class == "Stateful" for saving in report.savings)
    assert "layers.{0,1,2,3} is not offered" in report.memory.withheld[0]
    assert reason in str(report)


def test_a_block_whose_keyword_argument_is_overwritten_later_is_not_checkpointed():
    assert stateful_report(lambda *_: torch.rand(1)).savings[0].module_class == "Stateful"
    report = stateful_report(lambda *_: None, overwrites_scale=True)
    assert not any(saving.module_class == "Stateful" for saving in report.savings)
    assert "written to later" in str(report)
