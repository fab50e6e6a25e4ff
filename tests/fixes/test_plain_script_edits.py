"""fix.diff for scripts with no framework. Applied with git, it must train like corrected code, with no tool."""

import ast
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from following import run, written
from processes import apply_diff, forked_command

from lightning_inplace import track

SCRIPT = """\
import torch
from torch import nn

torch.manual_seed(0)
{build}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    x = torch.randn(6, 4)
    {forward}
    optimizer.zero_grad()
    out.square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
"""
LAYERS = "nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(0.2, inplace=True), nn.Linear(4, 4)"
FLAG = ("0.2, inplace=True", "0.2, inplace=False")

WITH_A_LIST = f"""
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([{LAYERS}])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

model = Model()"""

LIKE_THE_DEMO = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Linear(4, 4),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2, inplace=True),
        )
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.features(x))

model = Model()"""

# How the model is built, the forward pass, and the one edit that corrects them.
SCRIPTS = {
    "top-level Sequential": (f"model = nn.Sequential({LAYERS})", "out = model(x)", FLAG),
    "top-level +=": ("model = nn.Linear(4, 4)", "out = model(x).tanh()\n    out += x", ("out += x", "out = out + x")),
    "loop over layers": (WITH_A_LIST, "out = model(x)", FLAG),
    "nested Sequential": (LIKE_THE_DEMO, "out = model(x)", FLAG),
    "forward by name": (LIKE_THE_DEMO, "out = model.forward(x)", FLAG),
}


def weights_from(path):
    runpy.run_path(path)
    return torch.load("result.pt")


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_diff_is_the_edit_that_an_author_would_make(name):
    build, forward, edit = SCRIPTS[name]
    faulty = SCRIPT.format(build=build, forward=forward)
    subprocess.run(["git", "init", "-q"], check=True)
    Path("train.py").write_text(faulty)
    Path("twin.py").write_text(faulty.replace(*edit))

    status, stderr = forked_command("--fix", "--steps", "2", "train.py")
    assert status == 0, stderr
    repaired = torch.load("result.pt")
    expected = weights_from("twin.py")
    torch.testing.assert_close(repaired, expected, rtol=0, atol=0)

    apply_diff("inplace/fix.diff")
    assert Path("train.py").read_text() == faulty.replace(*edit)
    torch.testing.assert_close(weights_from("train.py"), expected, rtol=0, atol=0)


def test_a_file_is_parsed_once_however_many_faults_it_has(monkeypatch):
    parses = []
    parse = ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda source, *rest, **named: parses.append(source) or parse(source, *rest, **named)
    )
    path = written("h = torch.ones(4, requires_grad=True)\n" + "h = h.tanh()\nh *= 2\n" * 50 + "h.sum().backward()\n")
    with track(fix=True, profile=False) as tracker:
        run(path)
    assert tracker.report.diff.count("+h = h * 2") == 50
    assert all("`h = h * 2`" in conflict.advice for conflict in tracker.report.conflicts)
    assert sum("h.tanh()" in str(source) for source in parses) == 1
