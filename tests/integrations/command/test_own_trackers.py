"""The command, on a script that calls `track` itself."""

from pathlib import Path

import pytest
from processes import apply_diff, forked_command

from lightning_inplace import Report

START = """
import torch
from lightning_inplace import track

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sigmoid())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def backward(loses_a_write=False):
    output = model(torch.ones(2, 4))
    if loses_a_write:
        output[:, [0]].zero_()
    output.sum().backward()

def train(steps=12):
    for _ in range(steps):
        backward()
        optimizer.step()
"""


def run(rest, *options):
    Path("train.py").write_text(START + rest)
    status, printed = forked_command(*options, "train.py")
    return status, printed, {str(path.parent): Report.load(path) for path in Path().rglob("report.json")}


def test_the_run_holds_what_the_tracker_saw():
    status, printed, reports = run("model(torch.ones(1, 4))\nwith track(model):\n    train()\n", "--dirpath", "out")
    assert (status, list(reports)) == (0, ["out"]), printed
    report = reports["out"]
    assert (report.tracked_batches, report.unchecked, report.has_ended) == (12, [], True)
    assert {"0", "1"} <= {layer.name for layer in report.layers}
    assert printed == "lightning-inplace: no in-place fault in 12 steps (0 in-place sites); see out/report.json\n"
    assert list(Path("out").glob("events.out.tfevents.*"))


def test_a_script_that_is_killed_inside_the_block_leaves_its_report_and_its_diff():
    faulty = "def backward():\n    gate = model(torch.ones(2, 4))\n    gate *= 2\n    gate.sum().backward()\n"
    block = "with track(model, steps=3, fix=True):\n    train()\n    import os; os._exit(9)\n"
    status, printed, reports = run(faulty + block)
    report = reports["inplace"]
    assert (status, report.status, report.tracked_batches, report.has_ended) == (9, "repaired", 3, False)
    assert "git apply inplace/fix.diff" in printed
    assert apply_diff("inplace/fix.diff") == ["gate = gate * 2"]


def test_a_block_for_each_step_makes_one_run_that_keeps_its_fault_and_its_error():
    loop = "for step in range(12):\n    with track(model):\n        backward(step == 1)\n    optimizer.step()\n"
    status, _, reports = run(loop + "raise KeyError('later')\n")
    assert (status, list(reports)) == (1, ["inplace"])
    report = reports["inplace"]
    assert (report.tracked_batches, report.status, report.error) == (12, "failed", "KeyError: 'later'")
    assert [conflict.kind for conflict in report.conflicts] == ["lost_write"]


@pytest.mark.parametrize("second", ["double", "triple"])
def test_a_diff_that_lacks_an_earlier_trackers_edit_says_so(second):
    step = "def {}():\n    gate = model(torch.ones(2, 4))\n    gate *= {}\n    gate.sum().backward()\n"
    loop = f"for step in double, {second}:\n    with track(model, fix=True):\n        step()\n"
    status, printed, reports = run(step.format("double", 2) + step.format("triple", 3) + loop)
    assert status == 0, printed
    assert any("only the last tracker's edits" in note for note in reports["inplace"].notes) == (second == "triple")


def test_a_tracker_with_a_folder_of_its_own_leaves_no_empty_run_beside_it():
    _, _, reports = run("with track(model, dirpath='own'):\n    train()\n")
    assert {folder: report.tracked_batches for folder, report in reports.items()} == {"own": 12}


def test_training_outside_the_block_is_still_tracked():
    _, _, reports = run("with track(model):\n    train(1)\ntrain(3)\n")
    assert sorted(report.tracked_batches for report in reports.values()) == [1, 3]
