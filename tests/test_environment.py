"""The LIGHTNING_INPLACE variables, through Lightning's real entry points."""

import subprocess
import sys
import warnings
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from support import QUIET, batches
from torch import nn
from torch.utils.data import DataLoader

from lightning_inplace import InplaceError, InplaceGuard, Report


@pytest.fixture(params=[lightning.pytorch, pytorch_lightning], ids=lambda package: package.__name__)
def package(request):
    return request.param


def faulty_model(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.5, inplace=True))

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Model()


def train(package, callbacks=None, ckpt_path=None, **options):
    trainer = package.Trainer(callbacks=callbacks, **QUIET | options)
    trainer.fit(faulty_model(package), DataLoader(batches(), batch_size=None), ckpt_path=ckpt_path)
    return trainer


def guards_of(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, InplaceGuard)]


def reports():
    return sorted(str(path.parent) for path in Path().rglob("report.json"))


def assert_unguarded(package, callbacks):
    with pytest.raises(RuntimeError, match="modified by an inplace operation") as raised:
        train(package, callbacks)
    assert not isinstance(raised.value, InplaceError)


@pytest.mark.parametrize(
    ("spelling", "fix"),
    [*((on, False) for on in ("1", "true", "True", "YES", "y", "On", " on ")), ("fix", True), ("FIX", True)],
)
def test_spellings_of_on(monkeypatch, spelling, fix):
    monkeypatch.setenv("LIGHTNING_INPLACE", spelling)
    (guard,) = guards_of(lightning.Trainer(**QUIET))
    assert (guard.fix, guard.steps, guard.dirpath) == (fix, 10, None)


@pytest.mark.parametrize("spelling", ["", "0", "false", "False", "NO", "n", "Off"])
def test_spellings_of_off(monkeypatch, spelling):
    monkeypatch.setenv("LIGHTNING_INPLACE", spelling)
    monkeypatch.setenv("LIGHTNING_INPLACE_STEPS", "not read")
    assert guards_of(lightning.Trainer(**QUIET)) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LIGHTNING_INPLACE", "repair"),
        ("LIGHTNING_INPLACE", "2"),
        ("LIGHTNING_INPLACE_STEPS", "-1"),
        ("LIGHTNING_INPLACE_STEPS", "1.5"),
        ("LIGHTNING_INPLACE_STEPS", "ten"),
        ("LIGHTNING_INPLACE_EVERY", "0"),
        ("LIGHTNING_INPLACE_WATCH", "maybe"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv("LIGHTNING_INPLACE", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"^{name} must .* not '{value}'$"):
        lightning.Trainer(**QUIET)


def test_on_diagnoses(monkeypatch, package):
    monkeypatch.setenv("LIGHTNING_INPLACE", "1")
    with pytest.raises(InplaceError) as raised:
        train(package)
    assert [conflict.write.module for conflict in raised.value.conflicts] == ["net.2"]


def test_fix_repairs_with_the_given_steps_and_folder(monkeypatch, package):
    monkeypatch.setenv("LIGHTNING_INPLACE", "fix")
    monkeypatch.setenv("LIGHTNING_INPLACE_STEPS", "2")
    monkeypatch.setenv("LIGHTNING_INPLACE_DIRPATH", "out")
    assert train(package).global_step == 4
    report = Report.load("out")
    assert (report.status, report.tracked_batches) == ("repaired", 2)


def test_an_explicit_guard_wins(monkeypatch, package):
    monkeypatch.setenv("LIGHTNING_INPLACE", "fix")
    with pytest.raises(InplaceError):
        train(package, [InplaceGuard(dirpath="explicit")])
    assert reports() == ["explicit"]


def test_an_explicit_guard_wins_when_it_is_disabled(monkeypatch, package):
    monkeypatch.setenv("LIGHTNING_INPLACE", "fix")
    assert_unguarded(package, [InplaceGuard(enabled=False)])
    assert reports() == []


def test_a_reused_callback_list_follows_the_variable_as_it_is_now(monkeypatch, package):
    callbacks = [package.Callback()]  # Lightning appends to this very list
    monkeypatch.setenv("LIGHTNING_INPLACE", "fix")
    train(package, callbacks)
    train(package, callbacks)
    assert reports() == ["inplace", "inplace/run_2"]

    monkeypatch.setenv("LIGHTNING_INPLACE", "1")
    with pytest.raises(InplaceError):
        train(package, callbacks)

    monkeypatch.delenv("LIGHTNING_INPLACE")
    assert_unguarded(package, callbacks)
    assert len(reports()) == 3


def test_the_variable_resumes_what_an_explicit_guard_saved(monkeypatch, package):
    train(package, [InplaceGuard(fix=True)]).save_checkpoint("saved.ckpt")
    monkeypatch.setenv("LIGHTNING_INPLACE", "fix")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="(?s).*callbacks used to create the checkpoint")
        trainer = train(package, ckpt_path="saved.ckpt", max_epochs=2)
    assert trainer.global_step == 8
    (guard,) = guards_of(trainer)
    assert [patch.site.module for patch in guard.report.patches] == ["net.2"]


def test_unset_adds_no_callback(package):
    assert guards_of(package.Trainer(**QUIET)) == []


@pytest.mark.slow
def test_unset_imports_nothing_heavy():
    program = """
import sys
from importlib.metadata import entry_points

groups = "lightning.pytorch.callbacks_factory", "pytorch_lightning.callbacks_factory"
ours = [entry_points(group=group)["lightning_inplace"] for group in groups]
before = set(sys.modules)
assert [entry.load()() for entry in ours] == [[], []]
print(*sorted(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert imported == ["lightning_inplace", "lightning_inplace.environment", "lightning_inplace.options"]


def test_the_watch_and_every_come_from_their_variables(monkeypatch):
    monkeypatch.setenv("LIGHTNING_INPLACE", "1")
    monkeypatch.setenv("LIGHTNING_INPLACE_WATCH", "yes")
    monkeypatch.setenv("LIGHTNING_INPLACE_EVERY", "50")
    (guard,) = guards_of(lightning.Trainer(**QUIET))
    assert (guard.watch, guard.every) == (True, 50)
