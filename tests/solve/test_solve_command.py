"""What `solve` prints and writes, and when it claims nothing."""

import subprocess
from pathlib import Path

import pytest
from processes import forked_command, forked_python
from solving import HEADER, assert_trains_like, solve, solve_command
from stale_programs import ACTOR_CRITIC, GAN, MODEL, UNROLLED, UPDATE

slow = pytest.mark.slow
HEALTHY = MODEL + "for _ in range(3):\n    loss = model(torch.randn(5, 3)).sum()" + UPDATE


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments], check=True)


def test_a_healthy_script_gets_no_files():
    solved = solve(HEALTHY)
    assert (solved.status, Path("out").exists()) == (0, False)
    assert "no in-place fault" in solved.text


def test_apply_edits_only_what_git_holds():
    git("init", "--quiet")
    refused = solve(ACTOR_CRITIC, "--apply")
    assert (refused.status, refused.names) == (1, ["fix.diff"])
    assert "git does not hold the present text of train.py" in refused.text
    assert Path("train.py").read_text() == HEADER + ACTOR_CRITIC
    git("add", "train.py")
    solved = solve(ACTOR_CRITIC, "--apply")
    assert solved.status == 0
    assert "The same gradients as your code as written, over 3 updates." in solved.text
    assert "* surprise.detach())" in Path("train.py").read_text()
    report = solved.report
    assert (report.status, report.conflicts[0].carrier, report.attempts[0].passed) == ("failed", "surprise", True)
    shown = forked_python("-m", "lightning_inplace", "show", "out").stdout
    assert "detach `surprise`" in shown
    assert "over 3 updates" in " ".join(shown.split())


@slow
def test_apply_refuses_a_file_with_changes_that_git_lacks():
    git("init", "--quiet")
    Path("train.py").write_text("# an earlier text\n")
    git("add", "train.py")
    assert solve(ACTOR_CRITIC, "--apply").status == 1
    assert Path("train.py").read_text() == HEADER + ACTOR_CRITIC


@slow
def test_a_later_call_leaves_no_choice_of_an_earlier_one():
    assert solve(UNROLLED.format(flag="")).names == ["choice_1.diff", "choice_2.diff"]
    assert solve(ACTOR_CRITIC).names == ["fix.diff"]
    assert len(list(Path("out").glob("earlier_*/choice_*.diff"))) == 2


@slow
def test_several_faults_in_several_files_after_a_warm_up():
    Path("project").mkdir()
    Path("project/__init__.py").touch()
    layers = """from torch import nn
class Gate(nn.Module):
    def forward(self, x):
        y = x.tanh()
        y *= 2
        return y
"""
    Path("project/layers.py").write_text(layers)
    late = """
    if _ >= 30:
        for_probe.zero_grad()
        probe(forged).square().mean().backward()
        for_probe.step()
"""
    set_up = (
        "from project.layers import Gate\nprobe = nn.Linear(3, 1)\nfor_probe = torch.optim.SGD(probe.parameters(), 0.1)"
    )
    source = set_up + GAN.replace("range(3)", "range(35)").replace("6), nn.Tanh()", "6), Gate()") + late
    Path("project/train.py").write_text(HEADER + source)
    solved = solve_command("-m", "project.train")
    assert solved.status == 0, solved.text
    git("apply", "out/fix.diff")
    assert Path("project/layers.py").read_text() == layers.replace("y *= 2", "y = y * 2")
    edited = source.replace("probe(forged)", "probe(forged.detach())")
    edited = edited.replace("    painter_loss = ", "    verdict = judge(forged)\n    painter_loss = ")
    assert Path("project/train.py").read_text() == HEADER + edited


@slow
def test_the_scripts_own_repair_does_not_hide_its_fault():
    loop = HEALTHY.replace(
        "loss = model(torch.randn(5, 3)).sum()", "y = model(torch.randn(5, 3)).exp()\n    y += 1\n    loss = y.sum()"
    )
    source = "import lightning_inplace\n" + "def main():\n" + "".join(f"    {line}\n" for line in loop.splitlines())
    solved = solve(source + "with lightning_inplace.track(fix=True):\n    main()\n")
    assert "y = y + 1" in solved.diffs[0].read_text()


@slow
def test_arguments_reach_the_script_and_a_swallowed_error_is_found():
    source = ACTOR_CRITIC.replace(
        "    policy_loss.backward()", "    with suppress(RuntimeError):\n        policy_loss.backward()"
    )
    checks = """import sys
from contextlib import suppress
assert __name__ != "__main__" or sys.argv[1:] == ["--apply", "1"]
"""
    solved = solve(checks + source, arguments=["--apply", "1"])
    assert solved.status == 0, solved.text
    assert_trains_like(solved.diffs[0], checks + source, ("* surprise)", "* surprise.detach())"))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("print('loading')\n1 / 0\n", [], ["loading", "ZeroDivisionError"]),
        pytest.param("import time\ntime.sleep(100)\n", ["--timeout", "1"], ["after 1 seconds"], marks=slow),
        pytest.param("import time\ntorch.manual_seed(time.time_ns())" + ACTOR_CRITIC, [], ["Two runs"], marks=slow),
    ],
    ids=["another error", "a hang", "a seed from the clock"],
)
def test_nothing_is_claimed_of_a_script_that_cannot_be_checked(source, options, words):
    solved = solve(source, *options)
    assert (solved.status, solved.names) == (1, [])
    assert all(word in solved.text for word in ["nothing is claimed", *words]), solved.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["torchrun", "train.py"], "Leave the launcher out"),
        (["--timeout", "0", "train.py"], "above 0"),
        (["missing.py"], "cannot find the script"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    status, text = forked_command("solve", *arguments)
    assert status == 2
    assert words in text


def test_the_plain_error_gives_the_command_to_paste():
    Path("my train.py").write_text(HEADER + GAN)
    _, text = forked_command("my train.py", "--name", "a b")
    assert "  solve    lightning-inplace solve 'my train.py' --name 'a b'\n" in text
