"""`lightning-inplace show` and `compare`, in real processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_inplace.report import Conflict, Layer, Memory, Report, Site

COMMAND = Path(sys.executable).with_name("lightning-inplace")
RELEASED = Path(__file__).parents[2] / "data" / "report-format-1.json"


def run(*arguments, **variables):
    command = [COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def store(folder, text):
    Path(folder).mkdir(parents=True)
    Path(folder, "report.json").write_text(text)


@pytest.mark.parametrize("path", ["show/version_0", "show/version_0/inplace/", "show/version_0/inplace/report.json"])
def test_show_prints_a_stored_report(path):
    store("show/version_0/inplace", RELEASED.read_text())  # a folder of that name is no script
    assert run("show", path).stdout == f"{path}\n\n{Report.load(RELEASED)}\n"


def test_show_says_that_a_run_has_not_finished():
    store("out", Report(tracked_batches=1, has_ended=False, script="train.py").to_json())
    assert run("show", "out").stdout.startswith("out (train.py)\nThis run has not finished")


def test_show_points_from_the_first_run_in_a_folder_to_the_newest():
    for folder in ("inplace", "inplace/run_2", "inplace/run_10"):
        store(folder, Report().to_json())
    assert "The newest is inplace/run_10." in run("show", "inplace/").stdout


def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([COMMAND, "show", RELEASED], stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_compare_prints_the_faults_the_peak_and_the_layers():
    def report(kept, forward_ms, **fields):
        layers = [Layer("act\x1b[2J", forward_ms=forward_ms, saved_bytes=kept), *(Layer(str(i)) for i in range(50))]
        return Report(layers=layers, memory=Memory(peak_bytes=2048 + kept), **fields).to_json()

    fault = Conflict("lost_write", Site("model.py", 3), None, silent=True)
    store("a", report(2048, 250.0, tracked_batches=1, conflicts=[fault], status="warned"))
    store("b", report(1024, 9.0, tracked_batches=9))
    printed = run("compare", "a", "b").stdout
    assert "The times before come from one cold batch" in printed
    assert re.search(r"gone: an in-place write was lost\n +model.py:3", printed)
    assert re.search(r"peak memory +4.0 KiB +3.0 KiB +-1.0 KiB \(-25%\)", printed)
    assert re.search(r"act\\x1b\[2J +2.0 KiB +1.0 KiB +-1.0 KiB \(-50%\) +250.00 -> 9.00", printed)
    assert printed.endswith("... and 39 more layers\n")


def test_an_ignored_fault_is_called_so():
    for name, status in (("open", "warned"), ("ignored", "ok")):
        fault = Conflict("lost_write", Site("model.py", 3), None, silent=True, ignored=name == "ignored")
        store(name, Report([fault], status=status, tracked_batches=3).to_json())
    assert "an in-place write was lost (ignored;" in run("show", "ignored").stdout
    assert "ignored: an in-place write was lost" in run("compare", "open", "ignored").stdout
    assert "open again: an in-place write was lost" in run("compare", "ignored", "open").stdout


@pytest.mark.parametrize("arguments", [["show", RELEASED], ["compare", RELEASED, RELEASED]], ids=["show", "compare"])
def test_neither_imports_torch(arguments):
    result = run(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "lightning_inplace.output.comparison" in imported
    assert not imported & {"torch", "lightning", "tensorboard"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["show"], "required: RUN"),
        (["compare", "logs/good"], "required: AFTER"),
        (["compare", "logs/good", "typo"], "cannot find 'typo'"),
        (["show", "logs"], "holds no report.json. Name one run, such as logs/good"),
        (["show", Path(__file__).parents[2] / "dashboard" / "released"], "given a dirpath, name that folder"),
        (["show", "newer"], "upgrade lightning-inplace"),
        (["show", "cut"], "cut/report.json"),
        (["compare", "logs/good", "damaged"], "damaged"),
        (["show", "nosuchprotocol://run"], "nosuchprotocol"),
    ],
)
def test_bad_input_is_named(arguments, complaint):
    store("logs/good", Report().to_json())
    store("newer", '{"format_version": 99}')
    store("cut", '{"format')
    store("damaged", '{"format_version": 1, "tracked_batches": "many"}')
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "command"), [("show", ["show"]), ("compare/__main__.py", ["compare"]), ("show.py", ["-m", "show"])]
)
def test_a_script_of_either_name_still_runs(file, command):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("import sys\nprint(sys.argv[1:])")
    assert run(*command, "a", "b").stdout == "['a', 'b']\n"
