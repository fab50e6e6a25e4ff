"""What reaches the loggers. W&B runs offline, and MLflow writes to a local folder."""

import csv
import json
import sys
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger
from processes import run
from support import Net, assert_same, fit

from lightning_inplace import InplaceError, InplaceGuard, InplaceWarning, Report


def healthy(self, x, y):
    self.log("loss", loss := self.loss(self.first(x).tanh() + 1, y))
    return loss


def faulty(self, x, y):
    hidden = self.first(x).tanh()
    hidden += 1
    self.log("loss", loss := self.loss(hidden, y))
    return loss


def silent(self, x, y):
    hidden = self.first(x).tanh()
    hidden.data.round_()
    self.log("loss", loss := self.loss(hidden, y))
    return loss


def rows(step, *guards):
    logger = CSVLogger("logs")
    fit(lambda: Net(step), *guards, logger=logger, log_every_n_steps=1)
    return rows_of(logger)


def rows_of(logger):
    with open(logger.experiment.metrics_file_path) as file:
        return [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]


def test_a_healthy_run_and_an_ignored_fault_add_no_row():
    assert rows(healthy, InplaceGuard(fix=True)) == rows(healthy)
    assert rows(silent, InplaceGuard(ignore="test_loggers")) == rows(silent)


def test_a_repair_adds_one_row():
    ours, *others = rows(faulty, InplaceGuard(fix=True))
    assert others == rows(healthy)
    assert (ours["step"], ours["inplace/repaired_conflicts"], ours["inplace/open_conflicts"]) == ("0", "1", "0")
    assert int(ours["inplace/peak_memory_bytes"]) > 0


def test_an_error_and_a_warning_are_logged():
    with pytest.raises(InplaceError):
        fit(lambda: Net(faulty), InplaceGuard(), logger=(logger := CSVLogger("logs")))
    assert [row["inplace/open_conflicts"] for row in rows_of(logger)] == ["1"]
    with pytest.warns(InplaceWarning):
        assert rows(silent, InplaceGuard())[0]["inplace/open_conflicts"] == "1"


def test_a_logger_that_fails_costs_a_log_line(caplog):
    class Broken(Logger):
        name, version = "broken", 0

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            if "inplace/patches" in metrics:
                raise ConnectionError("the server is down")

    assert_same(fit(lambda: Net(faulty), InplaceGuard(fix=True), logger=Broken()), fit(lambda: Net(healthy)))
    assert "could not write to its Broken: ConnectionError" in caplog.text


@pytest.mark.slow
def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    def logged(step):
        logger = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
        fit(lambda: Net(step), InplaceGuard(fix=True, dirpath="out"), logger=logger, log_every_n_steps=1)
        return logger.experiment, logger.run_id, logger.experiment.get_run(logger.run_id).data

    client, run_id, data = logged(healthy)
    assert (set(data.metrics), client.list_artifacts(run_id)) == ({"loss", "epoch"}, [])
    assert data.tags["inplace/status"] == "ok"
    assert int(data.tags["inplace/peak_memory_bytes"]) == Report.load("out").memory.peak_bytes

    client, run_id, data = logged(faulty)
    assert (data.metrics["inplace/repaired_conflicts"], data.tags["inplace/status"]) == (1, "repaired")
    folder = Path(client.download_artifacts(run_id, "inplace"))
    assert (folder / "fix.diff").read_bytes() == Path("out/fix.diff").read_bytes()
    assert Report.load(folder) == Report.load("out")
    assert "hidden += 1" in (folder / "diagnosis.txt").read_text()


WANDB = """
import json, sys
sys.path[:0] = {paths!r}
import wandb
from lightning.pytorch.loggers import WandbLogger
from test_loggers import InplaceGuard, Net, faulty, fit, healthy

found = {{}}
for name, step, guards in [("plain", healthy, []), ("healthy", healthy, [InplaceGuard(fix=True)]),
                           ("faulty", faulty, [InplaceGuard(fix=True, dirpath="out")])]:
    logger = WandbLogger(offline=True)
    fit(lambda: Net(step), *guards, logger=logger, log_every_n_steps=1)
    run = logger.experiment
    summary = {{key: run.summary[key] for key in run.summary.keys() if key.startswith("inplace/")}}
    found[name] = {{"step": run.step, "summary": summary, "folder": run.dir}}
    wandb.finish()
json.dump(found, open("found.json", "w"))
"""


@pytest.mark.slow
def test_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    here = Path(__file__).parent
    run(sys.executable, "-c", WANDB.format(paths=[str(here), str(here.parents[1])]))
    found = json.loads(Path("found.json").read_text())
    assert found["healthy"]["step"] == found["plain"]["step"] == 4
    assert found["healthy"]["summary"]["inplace/status"] == "ok"
    summary, folder = found["faulty"]["summary"], Path(found["faulty"]["folder"], "inplace")
    assert (summary["inplace/status"], summary["inplace/repaired_conflicts"]) == ("repaired", 1)
    assert summary["inplace/peak_memory_bytes"] == Report.load("out").memory.peak_bytes
    assert "hidden += 1" in summary["inplace/diagnosis"]
    assert (folder / "fix.diff").read_bytes() == Path("out/fix.diff").read_bytes()
    assert Report.load(folder) == Report.load("out")
