"""Two real processes. The time limit only turns a hang into a failure."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import ranks_job
from torch.distributed.fsdp import FSDPModule

from lightning_inplace import Report

pytestmark = pytest.mark.slow

needs_fsdp_reset = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="FSDP2 cannot be reset")


def run(job, strategy, succeeds):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    environment.pop("MASTER_PORT", None)
    command = [sys.executable, ranks_job.__file__, job, strategy]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode == 0) == succeeds, output
    assert "could not" not in output, output
    return " ".join(output.split())


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=needs_fsdp_reset)])
def test_every_rank_ends_like_its_twin(strategy):
    output = run("repairs", strategy, succeeds=True)
    for name, (model, _) in ranks_job.REPAIRS.items():
        assert all(f"rank {rank} equals its twin: {name}" in output for rank in (0, 1))
        assert [conflict.ranks for conflict in Report.load(name).conflicts] == [list(model.get("ranks", (0, 1)))]


@pytest.mark.parametrize(
    ("job", "strategy", "ranks", "words"),
    [
        ("one", "ddp", [1], "batch 1, rank 1)"),
        ("one", "fsdp2", [1], "batch 1, rank 1)"),
        ("both", "ddp", [0, 1], "batch 1, ranks 0, 1)"),
        ("stuck", "ddp", [1], "a view that autograd protects"),
        ("late", "ddp", [1], "only tracked steps are retried"),
        ("late-both", "ddp", [0, 1], "[rank 1] RuntimeError: one of the variables"),
        ("fix", "other", [0, 1], "never run again under OtherStrategy"),
    ],
)
def test_the_job_ends_with_one_diagnosis(job, strategy, ranks, words):
    assert words in run(job, strategy, succeeds=False)
    (path,) = Path().rglob("report.json")
    assert [conflict.ranks for conflict in Report.load(path).conflicts] == [ranks]


@pytest.mark.parametrize(("job", "strategy"), [("late-gather", "ddp"), ("late", "fsdp2")])
def test_a_late_step_that_needs_other_ranks_is_not_replayed(job, strategy):
    output = run(job, strategy, succeeds=False)
    assert "modified by an inplace operation" in output
    assert "steps=3" in output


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
