"""The guard's arguments, its files, and what happens when they cannot be written."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from support import DATA, Net, assert_same, assert_survives, fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_inplace import InplaceError, InplaceGuard, Report


def clean():
    return Net(lambda self, x, y: self.loss(self.first(x).relu_(), y))


def faulty():
    return Net(shifts)


def shifts(self, x, y):
    hidden = self.first(x).exp()
    hidden += 1
    return self.loss(hidden, y)


@pytest.mark.parametrize(
    "arguments",
    [
        {"steps": -1},
        {"steps": 1.5},
        {"steps": True},
        {"every": 0},
        {"every": 2.5},
        {"watch": "yes"},
        {"fix": "no"},
        {"profile": None},
        {"check_silent": 1},
        {"enabled": "0"},
        {"dirpath": 3},
        {"dirpath": __file__},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} must"):
        InplaceGuard(**arguments)


def test_a_clean_run_prints_one_line(capsys):
    fit(clean, InplaceGuard(steps=3))
    lines = [line for line in capsys.readouterr().err.splitlines() if "inplace" in line.partition(":")[0]]
    assert lines == ["lightning-inplace: no in-place fault in 3 steps (1 in-place site); see inplace/report.json"]


def test_a_disabled_guard_does_nothing(capsys):
    with pytest.raises(RuntimeError) as caught:
        fit(faulty, InplaceGuard(enabled=False, fix=True))
    assert type(caught.value) is RuntimeError
    assert not list(Path().iterdir())
    assert "lightning-inplace:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("logger", "folder", "events"),
    [
        (lambda: True, "lightning_logs/version_0/inplace", "lightning_logs/version_0"),
        (lambda: False, "inplace", "inplace"),
        (lambda: CSVLogger("csv"), "csv/lightning_logs/version_0/inplace", "csv/lightning_logs/version_0/inplace"),
        (lambda: [CSVLogger("csv"), TensorBoardLogger("tb", "")], "tb/version_0/inplace", "tb/version_0"),
    ],
    ids=["default", "none", "another", "several"],
)
def test_the_diagnosis_is_on_disk_when_the_error_leaves_fit(logger, folder, events):
    guard = InplaceGuard()
    with pytest.raises(InplaceError, match=f"{folder}/report.json"):
        fit(faulty, guard, logger=logger())
    assert Report.load(folder) == Report.load(Path(folder, "report.json")) == guard.report
    *_, text = EventAccumulator(events).Reload().Tensors("inplace/diagnosis")
    assert b"hidden += 1" in text.tensor_proto.string_val[0]


def test_runs_do_not_overwrite_each_other():
    fit(faulty, InplaceGuard(fix=True))
    fit(clean, InplaceGuard())
    assert [Report.load(folder).status for folder in ("inplace", "inplace/run_2")] == ["repaired", "ok"]


def test_a_named_folder_holds_the_newest_run_and_no_stale_diff():
    fit(faulty, InplaceGuard(fix=True, dirpath=Path("out")))
    fit(clean, InplaceGuard(dirpath="out/"))
    assert [Report.load(folder).status for folder in ("out", "out/earlier_1")] == ["ok", "repaired"]
    assert not Path("out/fix.diff").exists()


def test_a_remote_log_folder(tmp_path):
    url = f"memory://{tmp_path.name}"
    fit(faulty, InplaceGuard(fix=True), logger=TensorBoardLogger(url, ""))
    assert Report.load(f"{url}/version_0/inplace").status == "repaired"
    assert fsspec.filesystem("memory").glob(f"{url}/version_0/events.*")


@pytest.mark.parametrize("obstacle", ["no folder", "file in its place"])
def test_a_report_that_cannot_be_written_costs_a_log_line(obstacle, caplog):
    class Sabotaged(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if obstacle == "file in its place" and batch_idx == 1:  # the run has claimed its folder by now
                shutil.rmtree("out/inside")
                Path("out/inside").touch()

    if obstacle == "no folder":
        Path("out").touch()
    run = fit(lambda: Sabotaged(shifts), InplaceGuard(fix=True, dirpath="out/inside"))
    assert_same(run, fit(lambda: Net(lambda self, x, y: self.loss(self.first(x).exp() + 1, y))), 1e-6)
    assert "lightning-inplace could not" in caplog.text


def test_a_missing_source_file_still_gives_the_lines():
    scope = {}
    exec(
        compile("def step(self, x, y):\n  h = self.first(x).exp()\n  h += 1\n  return h.sum()", "gone.py", "exec"),
        scope,
    )
    with pytest.raises(InplaceError, match=r"(?s)gone\.py:2.*no source.*gone\.py:3"):
        fit(lambda: Net(scope["step"]), InplaceGuard())


def test_without_a_private_name_the_guard_retries_nothing_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("lightning_inplace.integrations.lightning.internals._NEEDED", ("fit_loop.renamed",))
    with pytest.raises(InplaceError, match="hidden \\+= 1"):
        fit(faulty, InplaceGuard())
    assert "has no trainer.fit_loop.renamed" in capsys.readouterr().err
    assert Report.load("inplace").status == "failed"

    twin = fit(lambda: Net(lambda self, x, y: self.loss(self.first(x).exp() + 1, y)))
    assert_same(fit(faulty, InplaceGuard(fix=True, steps=2)), twin)
    assert_same(fit(faulty, InplaceGuard(fix=True, steps=0)), twin)
    with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
        fit(faulty, InplaceGuard(steps=0))
    assert type(caught.value) is RuntimeError


def test_the_stored_format_1_report_opens_whole():
    path = DATA / "report-format-1.json"
    stored = json.loads(path.read_text())
    assert all(stored[part] for part in ("conflicts", "patches", "layers", "audit"))
    assert_survives(stored, json.loads(Report.load(path).to_json()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 99}', "upgrade"),
        ("[]", "not a lightning-inplace report"),
        ('{"format', "Unterminated"),
        ('{"format_version": 1, "layers": [3]}', "damaged"),
    ],
)
def test_an_unreadable_report_names_the_cause(text, cause):
    Path("report.json").write_text(text)
    with pytest.raises(ValueError, match=f"report.json.*{cause}"):
        Report.load("report.json")
