"""Each saving is checked against torch.profiler, in an untracked run with the saving applied."""

import re

import memory_models
import pytest
import torch
from following import outcome, run, written
from memory_models import report_of, true_peak
from torch import nn

from lightning_inplace import track


@pytest.mark.parametrize(
    ("build", "actions"),
    [
        (memory_models.mlp, {"checkpoint"}),
        (memory_models.convnext, {"checkpoint"}),
        (memory_models.transformer, {"checkpoint"}),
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
    assert "No module would lower it" in str(report)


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
