"""A run has its files from its first step, and one that was cut short never reads as healthy."""

import signal
from pathlib import Path

import pytest
from processes import forked_command, forked_python
from support import Net, fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_inplace import InplaceGuard, Report

SCRIPT = """\
import contextlib, os, signal, sys, torch
from lightning_inplace import track

front_end, name, dies_at = sys.argv[1:]
if name == "handled":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
options = {"track": {"steps": 2, "dirpath": "out"}, "both": {"steps": 2}}.get(front_end)
with track(**options) if options else contextlib.nullcontext():
    for step in range(6):
        loss = model(torch.ones(2, 4)).sum()
        if step == int(dies_at):
            signal.raise_signal(getattr(signal, name, signal.SIGTERM))
        loss.backward()
        optimizer.step()
"""
STOPPED = "SIGTERM: the run was stopped before its end"


def train(front_end, how, dies_at):
    Path("train.py").write_text(SCRIPT)
    command = [] if front_end == "track" else ["-m", "lightning_inplace", "--steps", "2", "--dirpath", "out"]
    return forked_python(*command, "train.py", front_end, how, dies_at).returncode


@pytest.mark.parametrize("front_end", ["track", "command", "both"])
@pytest.mark.parametrize(("name", "dies_at"), [("SIGKILL", 0), ("SIGTERM", 4)])
def test_a_killed_run_has_files_with_no_end(front_end, name, dies_at):
    assert train(front_end, name, dies_at) == -getattr(signal, name)
    report = Report.load("out")
    assert (report.has_ended, report.tracked_batches) == (False, min(dies_at, 2))
    assert str(report).startswith("In-place report: no end recorded")
    assert EventAccumulator("out").Reload().Tensors("inplace/report")


@pytest.mark.parametrize("front_end", ["track", "command", "both"])
def test_a_handler_that_exits_with_0_is_no_healthy_end(front_end):
    assert train(front_end, "handled", 4) == 0
    report = Report.load("out")
    assert (report.status, report.error) == ("failed", STOPPED)


@pytest.mark.parametrize("stops_at", [0, 3], ids=["tracked", "last"])
def test_a_fit_that_sigterm_stops(stops_at):
    def step(self, x, y):
        assert Report.load("out").has_ended is False
        if self.index == stops_at:
            signal.raise_signal(signal.SIGTERM)
        return self.loss(self.first(x), y)

    with pytest.raises(SystemExit):
        fit(lambda: Net(step), InplaceGuard(steps=2, dirpath="out"))
    report = Report.load("out")
    assert report.error == STOPPED
    assert str(report).startswith("In-place report: failed with SIGTERM")


def test_a_trial_call_before_the_scripts_own_tracker_leaves_no_run():
    Path("train.py").write_text(
        "import torch, lightning_inplace\n"
        "model = torch.nn.Linear(4, 1)\n"
        "model(torch.ones(4))\n"
        "with lightning_inplace.track():\n"
        "    model(torch.ones(4)).backward()\n"
        "model(torch.ones(4))\n"
    )
    assert forked_command("train.py")[0] == 0
    assert list(Path().rglob("report.json")) == [Path("inplace/report.json")]
    assert len(list(Path().rglob("events.*"))) == 1
    assert Report.load("inplace").has_ended


def test_training_that_dies_on_a_thread_gets_no_all_clear():
    Path("train.py").write_text(
        "import threading, torch\n"
        "def train():\n"
        "    torch.ones(4, requires_grad=True).exp().add_(1).sum().backward()\n"
        "(thread := threading.Thread(target=train)).start()\n"
        "thread.join()\n"
    )
    printed = forked_command("train.py")[1]
    assert "modified by an inplace operation" in printed
    assert "none failed" not in printed and "no in-place fault" not in printed
