"""Two real processes. The time limit only turns a hang into a failure."""

import sys
from pathlib import Path

import processes
import pytest
import ranks_job
import torch
from support import needs_eager_retry, needs_fsdp2

from lightning_inplace import Report

pytestmark = pytest.mark.slow


def run(job, strategy, succeeds):
    output = processes.run(sys.executable, ranks_job.__file__, job, strategy, succeeds=succeeds)
    assert "could not" not in output, output
    return " ".join(output.split())


def assert_repaired(name, model, output):
    assert all(f"rank {rank} equals its twin: {name}" in output for rank in (0, 1))
    (path,) = Path(name).rglob("report.json")
    report = Report.load(path)
    assert report.status == "repaired"
    assert {(*each.ranks, each.repaired) for each in report.conflicts} == {(*model.get("ranks", (0, 1)), True)}


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2)])
def test_every_rank_ends_like_its_twin(strategy):
    output = run("repairs", strategy, succeeds=True)
    for name, (model, _) in ranks_job.REPAIRS.items():
        assert_repaired(name, model, output)
    # The first rank writes these files, and has not met the fault itself.
    diff = Path("rank 1/fix.diff").read_text()
    assert "+        hidden = hidden + 1" in diff or "+        hidden = hidden.sigmoid().clone()" in diff
    if strategy == "ddp":
        rules = torch.load("rank 1.ckpt")["lightning_inplace"]["rules"]
        assert [(rule["action"], rule["write"]["op"]) for rule in rules] == [("copy_saved", "add_")]


@needs_eager_retry
def test_faults_inside_compiled_code_and_under_unusual_strategies_are_repaired():
    output = run("special_repairs", "ddp", succeeds=True)
    for name, (_, model, _) in ranks_job.SPECIAL_REPAIRS.items():
        assert_repaired(name, model, output)


@pytest.mark.parametrize(
    ("job", "strategy", "ranks", "words"),
    [
        ("one", "ddp", [1], "batch 1, rank 1)"),
        pytest.param("one", "fsdp2", [1], "batch 1, rank 1)", marks=needs_fsdp2),
        ("both", "ddp", [0, 1], "batch 1, ranks 0, 1)"),
        ("stuck", "ddp", [1], "a view that autograd protects"),
        ("stuck-fix", "ddp", [1], "batch 1, rank 1)"),
        ("late", "ddp", [1], "InplaceGuard(steps=3)"),
        ("late-both", "ddp", [0, 1], "[rank 1] RuntimeError: one of the variables"),
    ],
)
def test_the_job_ends_with_one_diagnosis(job, strategy, ranks, words):
    assert words in run(job, strategy, succeeds=False)
    (path,) = Path().rglob("report.json")
    assert [conflict.ranks for conflict in Report.load(path).conflicts] == [ranks]


@pytest.mark.parametrize(
    ("job", "strategy"), [("late-gather", "ddp"), pytest.param("late", "fsdp2", marks=needs_fsdp2)]
)
def test_a_late_step_that_needs_other_ranks_is_not_run_again(job, strategy):
    output = run(job, strategy, succeeds=False)
    assert "modified by an inplace operation" in output
    assert "steps=3" in output


@pytest.mark.parametrize(
    ("strategy", "words"), [("other", "never run again under OtherStrategy"), ("static", "static_graph=True")]
)
def test_a_late_step_is_not_run_again_under_a_strategy_that_cannot_be_reset(strategy, words):
    output = run("late-both", strategy, succeeds=False)
    assert "modified by an inplace operation" in output
    assert words in output


def test_a_late_fault_on_one_rank_of_a_plain_loop_reaches_the_report_and_holds_up_no_rank():
    run("plain_loop", "ddp", succeeds=True)
    for name in ("from 5", "from 19"):
        report = Report.load(name)
        assert (report.status, [conflict.ranks for conflict in report.conflicts]) == ("repaired", [[1]])


def test_another_exception_on_one_rank_ends_the_job():
    assert "ValueError: the user's own" in run("crash", "ddp", succeeds=False)


def test_the_parent_of_ddp_spawn_gets_the_report():
    output = run("spawned", "ddp_spawn", succeeds=True)
    assert "parent: repaired [1] 1" in output
    assert "parent: failed [1] True" in output


def test_a_second_forward_that_rebroadcasts_buffers():
    output = run("second_forward", "ddp", succeeds=True)
    assert "broadcast_buffers=False" in output
    assert output.index("anchor = model(") < output.index("positive = model(")
