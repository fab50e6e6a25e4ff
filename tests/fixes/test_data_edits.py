"""No edit may hide the error and leave a write changing the user's data."""

import subprocess
from pathlib import Path

import pytest
import torch
from following import corrected, edits_in, failure, followed, outcome, run, written
from processes import apply_diff

from lightning_inplace import track

TRAINING = """
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
data, labels = torch.randn(8, 4), torch.randn(8, 4)
seen = []

def loss_of(x):
    prediction = model(x)
    first_column = x[:, :1]
    x += 1
    return (prediction - first_column * x).square().mean()

{prepare}
for epoch in range(2):
    {loop}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.detach())
seen.append(data)
"""
CORRECTION = ("prediction = model(x)", "prediction = model(x.clone())")
BY_START = "for start in (0, 4):"
BOX = "import types; box = types.SimpleNamespace(data=data)"


def training(*loop, prepare=""):
    return TRAINING.format(prepare=prepare, loop="\n        ".join(loop))


# The program, the correction that keeps its data, and the line that the diff adds for that.
LOOPS = {
    "the loop's variable": (
        training("for rows, goal in zip(data.split(4), labels.split(4)):", "loss = loss_of(rows) + rows.mean()"),
        ("data.split(4)", "data.clone().split(4)"),
        "rows = rows.clone()",
    ),
    "an unpacked batch": (
        training("for batch in [(data, labels)]:", "rows, goal = batch", "loss = loss_of(rows) + goal.mean()"),
        ("[(data, labels)]", "[(data.clone(), labels)]"),
        "rows = rows.clone()",
    ),
    "an item by key": (
        training("for batch in [dict(x=data, y=labels)]:", "loss = loss_of(batch['x']) + batch['y'].mean()"),
        ("x=data", "x=data.clone()"),
        "loss = loss_of(batch['x'].clone()) + batch['y'].mean()",
    ),
    "two variables on one storage": (
        training("for rows, goal in [(data[:-1], data[1:])]:", "loss = loss_of(rows) * goal.mean().item()"),
        ("[(data[:-1], data[1:])]", "[((own := data.clone())[:-1], own[1:])]"),
        "goal, rows = deepcopy((goal, rows))",
    ),
    "a slice in the call": (
        training(BY_START, "loss = loss_of(data[start : start + 4]) / len(data)"),
        ("loss_of(data[", "loss_of(data.clone()["),
        "loss = loss_of(data[start : start + 4].clone()) / len(data)",
    ),
    "a slice with a name": (
        training(BY_START, "rows = data[start : start + 4]", "loss = loss_of(rows) + rows.mean()"),
        ("rows = data[", "rows = data.clone()["),
        "rows = rows.clone()",
    ),
    "a NumPy array": (
        training(BY_START, "rows = torch.from_numpy(data.numpy()[start : start + 4])", "loss = loss_of(rows)"),
        ("data.numpy()", "data.clone().numpy()"),
        "rows = rows.clone()",
    ),
    "next": (
        training(BY_START, "rows = next(feed)", "loss = loss_of(rows)", prepare="feed = iter(data.split(4) * 2)"),
        ("next(feed)", "next(feed).clone()"),
        "rows = rows.clone()",
    ),
}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", LOOPS)
def test_the_diff_clones_the_data_where_the_step_takes_it(name):
    source, correction, line = LOOPS[name]
    path = written(source)
    subprocess.run(["git", "init", "-q"], check=True)
    with track(fix=True, profile=False, dirpath="out") as tracker:
        run(path)
    assert tracker.report.diff, tracker.report.notes
    assert line in apply_diff("out/fix.diff")
    assert f"`{line}`" in tracker.report.conflicts[0].advice
    assert_same(outcome(path), outcome(corrected(source, correction, CORRECTION)))


@pytest.mark.parametrize("name", LOOPS)
def test_the_advice_of_a_plain_error_keeps_the_data_too(name):
    source, correction, _ = LOOPS[name]
    path = written(source)
    assert_same(outcome(followed(path, failure(path))), outcome(corrected(source, correction, CORRECTION)))


@pytest.mark.parametrize(
    "source",
    [
        training(BY_START, "loss = loss_of(data)"),
        training(BY_START, "loss = loss_of(model.table[start : start + 4])", prepare="model.table = data"),
        training("for rows in data.split(4):", "loss = loss_of(rows) + data.mean()"),
        training(
            "for rows in data.split(4):", "loss = loss_of(rows) + mean()", prepare="def mean(): return data.mean()"
        ),
        training(BY_START, "rows = box.data[start : start + 4]", "loss = loss_of(rows) + box.data.mean()", prepare=BOX),
    ],
    ids=[
        "data or state",
        "a table on the module",
        "the loop reads the whole",
        "a function reads the whole",
        "an attribute",
    ],
)
def test_where_no_clone_is_sure_both_readings_are_named(source):
    advice = failure(written(source)).conflicts[0].advice
    assert not edits_in(advice)
    assert "If it is data" in advice
    assert "If it is state" in advice


def test_a_tensor_from_before_a_single_step_gets_no_diff():
    variables = run(written(TRAINING.partition("{prepare}")[0]))
    with track(fix=True, profile=False) as tracker:
        variables["loss_of"](variables["data"]).backward()
    assert (tracker.report.status, tracker.report.diff) == ("repaired", "")
    assert "overwrites data, clone that" in tracker.report.notes[-1]


def test_a_batch_that_the_loop_makes_anew_gets_no_copy():
    source = training("for rows in torch.utils.data.DataLoader(data, 4):", "loss = loss_of(rows)")
    assert [code for *_, code in edits_in(failure(written(source)).conflicts[0].advice)] == [(CORRECTION[1],)]


@pytest.mark.parametrize("reads_afterwards", [False, True])
def test_for_a_loop_in_another_project_the_function_makes_the_copy(tmp_path_factory, reads_afterwards):
    loop = tmp_path_factory.mktemp("runner") / "runner.py"
    body = "loss_of(rows) + rows.mean()" if reads_afterwards else "loss_of(rows)"
    loop.write_text(f"def train(loss_of, batches):\n    for rows in batches:\n        ({body}).backward()\n")
    subprocess.run(["git", "init", "-q"], check=True)
    path = written(TRAINING.partition("{prepare}")[0])
    variables = run(path)
    with track(fix=True, profile=False, dirpath="out"):
        run(loop)["train"](variables["loss_of"], variables["data"].split(4))
    if reads_afterwards:
        assert not Path("out/fix.diff").exists()
    else:
        assert apply_diff("out/fix.diff") == ["x = x.clone()", CORRECTION[1]]


def test_a_late_error_says_that_its_step_was_not_tracked():
    advice = failure(written(LOOPS["next"][0]), steps=0).conflicts[0].advice
    assert "was not tracked" in advice
    assert "fix=True" not in advice
