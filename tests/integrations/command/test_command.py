"""The `lightning-inplace` command, in real processes. Where it can be, `python` itself is the reference."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from textwrap import dedent

import pytest
from processes import forked_python, torchrun

from lightning_inplace import Report

COMMAND = [str(Path(sys.executable).with_name("lightning-inplace"))]
AS_MODULE = [sys.executable, "-m", "lightning_inplace"]

# Its dropout works in place only in the step that the first argument names.
LOOP = """
import random, sys
random.seed(0)
import torch
from torch import nn

def train(faulty_step, steps=6):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, steps + 1):
        model[2].inplace = step == faulty_step
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    return model
"""
RUN_LOOP = LOOP + "train(int(sys.argv[1]))\n"

LIGHTNING = """
import os
import lightning as L
import torch
from torch import nn

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.5, inplace=True))

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

os.mkdir("elsewhere")
os.chdir("elsewhere")
trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=2))
"""

DESCRIBE_SELF = """
import atexit, os, pickle, sys

class Settings:
    pass

print(sys.argv, sys.path, sorted(globals()), sep="\\n")
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, type(__builtins__))
print(sys.modules["__main__"].__dict__ is globals())
atexit.register(lambda: print(pickle.dumps(Settings())))
"""


def write(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(dedent(source))


def run(*command, **variables):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def forked(*arguments):
    """The command, for a test that is not about how the script starts or ends."""
    return forked_python("-m", "lightning_inplace", *arguments)


def reports():
    return sorted(str(path.parent) for path in Path().rglob("report.json"))


@pytest.mark.parametrize("launcher", [COMMAND, AS_MODULE], ids=["command", "python -m"])
@pytest.mark.parametrize(
    "target",
    [["project/train.py"], ["link.py"], ["project"], ["project.zip"], ["-m", "project.train"], ["-m", "project"]],
    ids=" ".join,
)
def test_the_script_sees_what_it_would_under_python(launcher, target):
    write("project/train.py", DESCRIBE_SELF)
    write("project/__main__.py", DESCRIBE_SELF)
    Path("link.py").symlink_to("project/train.py")
    with zipfile.ZipFile("project.zip", "w") as archive:
        archive.writestr("__main__.py", DESCRIBE_SELF)
    arguments = [*target, "--steps", "many", "-h", "--", "-m", "two words"]
    expected, result = run(sys.executable, *arguments), run(*launcher, "--steps", "3", *arguments)
    assert expected.returncode == result.returncode == 0
    assert result.stdout == expected.stdout


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=" ".join)
@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no data')", 1),
        ("def load():\n    raise ValueError('no data') from KeyError('path')\nload()", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("print('unclosed'", 1),
        ("import sys, traceback\nsys.excepthook = lambda *raised: traceback.print_tb(raised[2])\n1 / 0", 1),
    ],
    ids=["status", "message", "exception", "interrupt", "syntax error", "own excepthook"],
)
def test_a_failure_looks_as_it_does_under_python(target, source, status):
    write("train.py", source + "\n")
    expected, result = run(sys.executable, *target), run(*COMMAND, *target)
    assert result.returncode == expected.returncode == status
    assert result.stderr == expected.stderr


def test_spawned_processes_find_the_scripts_classes():
    write(
        "train.py",
        """
        import multiprocessing

        class Job:
            def run(self):
                return __name__

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(Job().run))
        """,
    )
    assert run(*COMMAND, "train.py").stdout == "__mp_main__\n"


def test_help_does_not_import_torch():
    result = run(*COMMAND, "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "lightning_inplace.integrations.command.cli" in imported
    assert not imported & {"torch", "lightning", "tensorboard", "numpy"}
    assert all(option in result.stdout for option in ("--steps N", "--dirpath DIR", "--fix", "-m MODULE", "torchrun"))


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ([], {}, "name the script to run"),
        (["-m"], {}, "name the module to run"),
        (["trian.py"], {}, "cannot find the script 'trian.py'"),
        (["--steps", "-1", "train.py"], {}, "--steps: must be a whole number, 0 or more, not '-1'"),
        (["--dirpath", "train.py", "train.py"], {}, "dirpath must name a folder, and 'train.py' is a file"),
        (["--repair", "train.py"], {}, "unrecognized arguments: --repair"),
        (["train.py"], {"LIGHTNING_INPLACE_STEPS": "ten"}, "LIGHTNING_INPLACE_STEPS must be a whole number"),
    ],
)
def test_bad_input_is_named_before_the_script_runs(arguments, variables, complaint):
    write("train.py", "print('ran')")
    result = run(*COMMAND, *arguments, **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_a_missing_module_is_named():
    result = run(*COMMAND, "-m", "trian")
    assert result.returncode == 1
    assert result.stderr.endswith("No module named trian\n")


def test_a_script_without_torch_leaves_no_files():
    write("train.py", "import sys\nprint('torch' in sys.modules)")
    result = run(*COMMAND, "--", "train.py")
    assert result.stdout == "False\n"
    assert "no step was tracked" in result.stderr
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize("watch", ["--watch", "--no-watch"])
@pytest.mark.slow
def test_a_clean_script_ends_bit_for_bit_as_under_python(watch):
    write(
        "train.py",
        "import importlib.util, os\nos.environ['OMP_NUM_THREADS'] = '1'\nimportlib.util.find_spec('torch')\n"
        + LOOP
        + "print({name: value.tolist() for name, value in train(None).state_dict().items()})\n"
        + "print(torch.rand(1).item(), random.random(), torch.get_num_threads())\n"
        + ("print(torch._C._len_torch_function_stack())\n" if watch == "--no-watch" else ""),
    )
    expected, result = run(sys.executable, "train.py"), run(*COMMAND, watch, "--steps", "3", "train.py")
    assert result.returncode == 0
    assert result.stdout == expected.stdout
    assert re.fullmatch(
        r"lightning-inplace: no in-place fault in 3 steps \(.*\); see inplace/report.json\n", result.stderr
    )
    report = Report.load("inplace")
    assert (report.status, report.tracked_batches) == ("ok", 3)
    assert {"Sequential", "Sequential.3"} <= {layer.name for layer in report.layers}


@pytest.mark.slow
def test_a_fault_is_diagnosed_and_published():
    write("train.py", RUN_LOOP)
    result = run(*COMMAND, "--dirpath", "out", "train.py", "2")
    assert result.returncode == 1
    assert result.stderr.splitlines()[1].startswith(f'  File "{Path.cwd() / "train.py"}"')
    assert "InplaceError" in result.stderr
    assert "lightning_inplace/" not in result.stderr
    assert "out/report.json" in result.stderr
    report = Report.load("out")
    (conflict,) = report.conflicts
    assert (report.status, conflict.save.module, conflict.write.module) == ("failed", "Sequential.1", "Sequential.2")
    (events,) = Path("out").glob("events.out.tfevents.*")
    assert b"inplace/diagnosis" in events.read_bytes()


def test_a_plain_script_is_repaired():
    write("train.py", LOOP + "print([each.tolist() for each in train(int(sys.argv[1])).state_dict().values()])\n")
    twin, result = forked_python("train.py", "0"), forked("--fix", "--dirpath", "out", "train.py", "2")
    assert result.returncode == 0, result.stderr
    assert result.stdout == twin.stdout
    assert "out/report.json" in result.stderr
    report = Report.load("out")
    assert (report.status, [patch.site.module for patch in report.patches]) == ("repaired", ["Sequential.2"])


def test_a_late_error_names_the_steps_that_would_catch_it():
    write("train.py", RUN_LOOP)
    late = forked("--no-watch", "--steps", "4", "train.py", "5")
    assert late.returncode == 1
    assert "--steps 5 would track it" in late.stderr
    assert (Report.load("inplace").status, Report.load("inplace").conflicts) == ("failed", [])

    forked("--steps", "5", "train.py", "5")
    assert [conflict.write.module for conflict in Report.load("inplace/run_2").conflicts] == ["Sequential.2"]


def test_an_error_that_the_script_turns_into_an_exit_is_still_explained():
    write("train.py", LOOP + "try:\n    train(1)\nexcept RuntimeError:\n    sys.exit(3)\n")
    result = forked("--no-watch", "--steps", "0", "train.py")
    assert result.returncode == 3
    assert "--steps 1 would track it" in result.stderr


def test_the_window_does_not_end_in_the_middle_of_a_graph():
    write(
        "train.py",
        """
        import torch

        critic = torch.nn.Linear(4, 1)
        score = critic(torch.randn(2, 4, requires_grad=True)).sum()
        score.backward(retain_graph=True)
        torch.optim.SGD(critic.parameters(), lr=0.1).step()
        score.backward()
        """,
    )
    result = forked("--steps", "1", "train.py")
    assert result.returncode == 1
    assert "InplaceError" in result.stderr
    report = Report.load("inplace")
    assert (report.status, [conflict.kind for conflict in report.conflicts]) == ("failed", ["optimizer_step"])


def test_a_script_may_have_a_tracker_of_its_own():
    write("train.py", "from lightning_inplace import track\n" + LOOP + "with track():\n    train(1)\n")
    assert forked("train.py").returncode == 1
    assert [conflict.write.module for conflict in Report.load("inplace").conflicts] == ["Sequential.2"]


@pytest.mark.slow
def test_another_error_still_leaves_the_report():
    write("train.py", LOOP + "train(None, steps=2)\nraise ValueError('no more data')\n")
    result = run(*COMMAND, "train.py")
    assert result.stderr.endswith("ValueError: no more data\n")
    assert Report.load("inplace").tracked_batches == 2


@pytest.mark.slow
def test_a_trainers_guard_takes_over():
    write("train.py", LIGHTNING)
    result = run(*COMMAND, "--fix", "--steps", "2", "--dirpath", "out", "train.py")
    assert result.returncode == 0, result.stderr
    assert reports() == ["out"]
    report = Report.load("out")
    assert (report.status, report.tracked_batches) == ("repaired", 2)
    assert [patch.site.module for patch in report.patches] == ["net.2"]


@pytest.mark.slow
def test_each_worker_of_torch_multiprocessing_is_tracked():
    write(
        "train.py",
        LOOP
        + dedent("""
        def work(rank, steps):
            train(None, steps[rank])

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, args=([2, 3],), nprocs=2)
        """),
    )
    result = run(*COMMAND, "train.py")
    assert result.returncode == 0, result.stderr
    assert "no step was tracked" not in result.stderr
    assert {folder: Report.load(folder).tracked_batches for folder in reports()} == {"inplace": 2, "inplace/rank_1": 3}


@pytest.mark.slow
def test_ranks_under_torchrun_share_one_report():
    write(
        "train.py",
        """
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            output = model(torch.randn(2, 4))
            if dist.get_rank() == 1:
                output[[0]].zero_()
            output.sum().backward()
            optimizer.step()
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    torchrun("-m", "lightning_inplace", "train.py")
    assert reports() == ["inplace"]
    report = Report.load("inplace")
    assert (report.status, [(each.kind, each.ranks) for each in report.conflicts]) == ("warned", [("lost_write", [1])])
