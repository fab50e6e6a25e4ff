"""`lightning-inplace show` and `compare`, in real processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_inplace.output.folders import claim_folder
from lightning_inplace.output.publisher import Publisher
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
    title, _, rest = run("show", path).stdout.partition("\n")
    assert title.startswith("show/version_0/inplace") and rest == f"\n{Report.load(RELEASED)}\n"


def test_a_run_that_was_killed_reads_as_neither_healthy_nor_running():
    store("out", Report(tracked_batches=1, has_ended=False, script="train.py").to_json())
    assert run("show", "out").stdout.startswith("out (train.py)\nNo end was recorded: the run was killed, or")
    store("early", Report(has_ended=False).to_json())
    before, after = re.findall("no end recorded: (.*) \\(", run("compare", "out", "early").stdout)
    assert (before, after) == ("no conflicts found", "no step was reported")


def scripts_in(*arguments):
    return re.findall(r"\((\w+)\.py\)", run(*arguments).stdout)


def test_a_folder_means_its_newest_run():
    for folder, script in [("inplace", "first"), ("inplace/run_2", "second"), ("inplace/run_10", "tenth")]:
        store(f"a[1]/{folder}", Report(script=f"{script}.py").to_json())
    assert scripts_in("show", "a[1]") == scripts_in("show", "a[1]/inplace/") == ["tenth"]
    assert "The one before it is a[1]/inplace/run_2/report.json" in run("show", "a[1]").stdout
    assert scripts_in("show", "a[1]/inplace/report.json") == ["first"]
    assert scripts_in("compare", "a[1]", "a[1]") == ["second", "tenth"]
    assert scripts_in("compare", "a[1]/inplace", "a[1]/inplace/run_2") == ["first", "second"]
    assert scripts_in("compare", "a[1]", RELEASED)[0] == "tenth"


def test_the_newest_run_is_the_one_that_began_last_whatever_its_name():
    for version in ("version_7", "version_3"):
        Publisher(claim_folder(None, f"logs/{version}")).publish(Report(script=f"{version}.py"), b"", 0)
    assert scripts_in("show", "logs") == scripts_in("show", ".") == ["version_3"]
    Path("links").mkdir()
    Path("links/best").symlink_to("../logs/version_7")
    assert scripts_in("show", "links") == ["version_7"]


def test_the_scripts_own_report_is_passed_over():
    store("out", '{"accuracy": 0.9}')
    store("out/inplace", Report(script="ours.py").to_json())
    assert scripts_in("show", "out") == ["ours"]


@pytest.mark.slow
def test_output_that_is_not_utf_8_gets_escapes():
    store("out", Report(script="训练.py", notes=["naïve"]).to_json())
    variables = os.environ | {"PYTHONIOENCODING": "latin-1"}
    command = [sys.executable, "-m", "lightning_inplace", "show", "out"]
    printed = subprocess.check_output(command, env=variables, timeout=300)
    assert rb"\u8bad\u7ec3.py" in printed and b"na\xefve" in printed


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
        (["show", "newest_is_cut"], "run_2/report.json: it is damaged"),
        (["show", "huge"], "larger than the limit of 128 MiB"),
        (["compare", "deep", "logs/good"], "nested deeper than the limit of 64 levels"),
        (["show", Path(__file__).parents[2] / "dashboard" / "released"], "given a dirpath, name that folder"),
        (["show", "newer"], "upgrade lightning-inplace"),
        (["show", "cut"], "cut/report.json"),
        (["compare", "logs/good", "damaged"], "tracked_batches is damaged"),
        (["show", "nosuchprotocol://run"], "nosuchprotocol"),
    ],
)
def test_bad_input_is_named(arguments, complaint):
    store("logs/good", Report().to_json())
    store("newer", '{"format_version": 99}')
    store("cut", '{"format')
    store("newest_is_cut", Report().to_json())
    store("newest_is_cut/run_2", '{"format')
    store("deep", "[" * 100_000)
    store("huge", "")
    os.truncate("huge/report.json", 2**32)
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
