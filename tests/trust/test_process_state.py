"""Nothing of ours changes a generator, a warning filter, a log handler or a signal handler."""

import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

# It needs a fresh interpreter, since an import does its harm only once. What the script itself needs comes first.
SCRIPT = """\
import importlib, logging, pkgutil, random, signal, sys, warnings
import numpy, torch

layer, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
layer(batch).sum().backward(), optimizer.step()


def state():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        "Python's generator": random.getstate(),
        "NumPy's generator": repr([numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2:]]),
        "torch's generator": torch.get_rng_state().tolist(),
        "warning filters": (list(warnings.filters), warnings.showwarning, warnings.formatwarning),
        "log handlers": {name: list(each.handlers) for name, each in loggers.items() if getattr(each, "handlers", 0)},
        "log levels": (logging.root.level, logging.root.manager.disable, logging.getLoggerClass()),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
    }


def check(stage):
    global before
    now = state()
    for name in now:
        if now[name] != before[name]:
            print(f"{stage} changed {name}")
    before = now


def step(fault):
    hidden = layer(batch).tanh()
    if fault == "loud":
        hidden *= 2
    if fault == "silent":
        hidden.data.mul_(2)
    hidden.sum().backward()
    optimizer.step()
    return hidden.sum().detach()


before = state()
from lightning_inplace import InplaceError, InplaceGuard, Report, track
check("importing")
for fault, fix in [("none", False), ("silent", False), ("loud", False), ("loud", True)]:
    try:
        with track(layer, fix=fix, steps=1, dirpath="out") as tracker:
            step(fault), step(fault)
    except InplaceError as error:
        sys.excepthook(type(error), error, error.__traceback__)
    check(f"a run with fault {fault} and fix={fix}")
assert "hidden = hidden * 2" in tracker.report.diff
str(Report.load("out")), tracker.report._repr_html_()
check("showing a report")

import lightning as L


class Net(L.LightningModule):
    def training_step(self, x):
        hidden = self.layer(x).tanh()
        hidden = hidden.mul_(2) if self.is_faulty else hidden.mul(2)
        return hidden.sum()

    def configure_optimizers(self):
        return optimizer


def fit(*guards):
    net = Net()
    net.layer, net.is_faulty = layer, bool(guards)
    trainer = L.Trainer(max_steps=2, accelerator="cpu", enable_checkpointing=False, callbacks=list(guards))
    trainer.fit(net, iter([batch] * 2))


fit()
before = state()
fit(guard := InplaceGuard(fix=True))
assert guard.report.diff
check("a guarded fit")
import lightning_inplace
for module in pkgutil.walk_packages(lightning_inplace.__path__, "lightning_inplace."):
    if not any(host in module.name for host in ("__main__", "dashboard", "pytest", "ipython")):
        importlib.import_module(module.name)
        check(module.name)
import pytorch_lightning
assert isinstance(guard, L.Callback) and isinstance(guard, pytorch_lightning.Callback)
print("checked")
"""


def changes(in_terminal):
    folder = Path(f"terminal_{in_terminal}")
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    reader, writer = pty.openpty() if in_terminal else os.pipe()
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    environment |= {"TERM": "xterm", "COLUMNS": "60"}
    with (folder / "changes.txt").open("w") as out:
        process = subprocess.Popen([sys.executable, "train.py"], stdout=out, stderr=writer, env=environment, cwd=folder)
    os.close(writer)
    shown = b""
    with process, suppress(OSError):  # how a terminal says that the program has ended
        while chunk := os.read(reader, 4096):
            shown += chunk
    os.close(reader)
    assert process.returncode == 0, shown.decode()
    assert (b"\x1b[1;31m  written" in shown) == in_terminal
    lines = (folder / "changes.txt").read_text().splitlines()
    return [line for line in lines if " changed " in line or line.endswith("checked")]


@pytest.mark.slow
def test_imports_messages_reports_and_diffs_leave_the_process_alone():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(changes, [True, False])) == [["checked"], ["checked"]]
