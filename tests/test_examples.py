"""Each example fails for the reason that it gives, and trains once it is fixed."""

import linecache
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from processes import apply_diff, forked_command

from lightning_inplace import InplaceError, InplaceWarning, Report, track

EXAMPLES = Path(__file__).parents[1] / "examples"
CONFIG = ["fit", "--config", str(EXAMPLES / "lightning_cli" / "config.yaml")]

# Each script's arguments, the one that switches repair on, and the line at fault.
TRAINERS = {
    "transformer_dropout.py": ([], "--fix", "hidden = self.hidden_dropout(hidden)"),
    "detector_head.py": ([], "--fix", "predicted = self.head("),
    "span_labels.py": ([], "--fix", "position += QUESTION_LENGTH"),
    "encoder_unsqueeze.py": ([], "--fix", "context.unsqueeze_(0)"),
    "lane_rows.py": ([], "--fix", "features[:, :, [row]] = "),
    "huggingface_head.py": ([], "--fix", "pooled /= self.temperature"),
    "lightning_cli/train.py": (CONFIG, "--trainer.callbacks.fix=true", "hidden *= self.value(inputs)"),
}


@pytest.fixture
def run(monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_example


def run_in_own_process(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)


def report(version=0):
    return Report.load(f"lightning_logs/version_{version}/inplace")


def added_lines(diff):
    return re.findall(r"^\+ +(.*)$", diff, re.MULTILINE)


def assert_blames(conflicts, source):
    (line,) = {linecache.getline(conflict.write.file, conflict.write.line).strip() for conflict in conflicts}
    assert line.startswith(source)


@pytest.mark.parametrize("name", TRAINERS)
def test_it_is_diagnosed_and_then_repaired(run, name):
    arguments, fix, culprit = TRAINERS[name]
    with pytest.raises(InplaceError) as raised:
        run(name, *arguments)
    assert_blames(raised.value.conflicts, culprit)
    run(name, *arguments, fix)
    assert report(version=1).status == "repaired"


def test_the_library_is_named_as_the_saver_along_with_the_users_line(run):
    with pytest.raises(InplaceError) as raised:
        run("huggingface_head.py")
    (conflict,) = raised.value.conflicts
    assert conflict.save.module == "bert.pooler.activation"
    assert [Path(frame.file).name for frame in conflict.save.frames] == ["modeling_bert.py", "huggingface_head.py"]


def test_lost_messages_get_a_warning_and_no_patch(run):
    with pytest.warns(InplaceWarning, match="temporary copy"):
        run("lane_rows.py", "--add", "--fix")
    assert_blames(report().conflicts, "features[:, :, [row]].add_(message)")
    assert (report().status, report().patches) == ("warned", [])


def test_plain_loop(run):
    with pytest.raises(InplaceError) as raised:
        run("plain_loop.py")
    assert_blames(raised.value.conflicts, "out += x")
    run("plain_loop.py", "--fix")
    repaired = Report.load("inplace")
    assert (repaired.status, repaired.tracked_batches) == ("repaired", 10)
    assert added_lines(Path("inplace/fix.diff").read_text()) == ["out = out + x"]


@pytest.mark.slow
def test_the_actor_critic_is_not_patched_and_learns_once_it_is_solved(run, capsys):
    with pytest.raises(InplaceError):
        run("actor_critic.py")
    failed = Report.load("inplace")
    assert (failed.status, failed.patches) == ("failed", [])
    assert {(each.kind, each.carrier, each.cure) for each in failed.conflicts} == {
        ("optimizer_step", "advantage", "detach")
    }
    Path("followed.py").write_text((EXAMPLES / "actor_critic.py").read_text())
    assert forked_command("solve", "--dirpath", "solved", "followed.py")[0] == 0
    assert "advantage.detach()" in apply_diff("solved/fix.diff")[0]
    run(Path("followed.py").resolve())
    first, last = re.search(r"The mean reward rose from (\S+) to (\S+)", capsys.readouterr().out).groups()
    assert float(first) < 0.4 < 0.8 < float(last)
    assert Report.load("inplace").status == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "outcome"), [([], {"passed": 1}), (["--inplace"], {"failed": 1})])
def test_the_padding_test_fails_only_when_it_is_tracked(pytester, flags, outcome):
    pytester.makepyfile(test_padding=(EXAMPLES / "test_padding.py").read_text())
    pytester.runpytest_subprocess(*flags).assert_outcomes(**outcome)


def test_the_deep_blocks_are_offered_a_checkpoint():
    source = (EXAMPLES / "deep_blocks.py").read_text()
    Path("smaller.py").write_text(source.replace("32768", "1024"))
    with track() as tracker:
        runpy.run_path("smaller.py")
    assert "replace `block(x)` by `checkpoint(block, x, use_reentrant=False)`" in tracker.report.savings[0].advice


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 does not start on Python 3.14")
def test_hydra():
    """Hydra takes over the process's logging, so it gets a process of its own."""
    assert run_in_own_process("hydra_config/train.py").returncode == 1
    assert_blames(report().conflicts, "code.add_(")
    repaired = run_in_own_process("hydra_config/train.py", "guard.fix=true")
    assert repaired.returncode == 0, repaired.stdout
    assert report(version=1).status == "repaired"


@pytest.mark.slow
def test_the_plain_script_fails_on_its_own():
    plain = run_in_own_process("plain_script.py")
    assert plain.returncode == 1
    assert "modified by an inplace operation" in plain.stdout
    assert "lightning_inplace" not in (EXAMPLES / "plain_script.py").read_text()


@pytest.mark.slow
def test_the_demo_solves_a_gan_and_repairs_a_lightning_model():
    demo = run_in_own_process("demo.py")
    assert demo.returncode == 0, demo.stdout
    _, gan, lightning, tensorboard = re.split(r"^\d\. ", demo.stdout, flags=re.MULTILINE)
    assert added_lines(gan) == ["fake_scores = discriminator(fakes)"]
    assert added_lines(lightning) == ["self.hidden_dropout = nn.Dropout(0.1, inplace=False)"]
    first, last = re.search(r"The loss fell from (\S+) to (\S+)", lightning).groups()
    assert float(last) < float(first) / 2
    assert "tensorboard --logdir lightning_logs" in tensorboard
    assert "Traceback" not in demo.stdout
    assert len(demo.stdout.splitlines()) <= 90
    assert (report().status, Report.load("lightning_logs/gan").solutions[0].name) == ("repaired", "fix.diff")
