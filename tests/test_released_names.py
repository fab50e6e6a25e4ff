"""What users of the last release have written down keeps working: import paths, saved configs and stored patches."""

import json
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from support import DATA, assert_same, fit, needs_eager_retry

from lightning_inplace import InplaceGuard
from lightning_inplace.report import Action


def test_the_guard_lives_where_saved_configs_name_it():
    assert InplaceGuard.__module__ == "lightning_inplace.callback.guard"


def test_the_installed_script_finds_its_entry_point():
    (script,) = entry_points(group="console_scripts", name="lightning-inplace")
    assert script.load() is import_module("lightning_inplace.integrations.command.cli").main


SAVED_CONFIG = """
trainer:
  accelerator: cpu
  max_steps: 3
  logger: false
  enable_checkpointing: false
  callbacks:
  - class_path: lightning_inplace.callback.guard.InplaceGuard
    init_args: {steps: 2, fix: true, profile: true, check_silent: true, dirpath: null, enabled: true}
"""


def test_a_config_that_lightning_cli_saved(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(SAVED_CONFIG)
    trainer = LightningCLI(BoringModel, args=["fit", "--config", "config.yaml"], save_config_callback=None).trainer
    (guard,) = [callback for callback in trainer.callbacks if isinstance(callback, InplaceGuard)]
    assert (guard.report.status, guard.report.tracked_batches) == ("ok", 2)


@pytest.mark.parametrize("steps", [10, 0])
@needs_eager_retry
def test_stored_patches_of_every_action_train_like_the_twin(monkeypatch, steps):
    monkeypatch.syspath_prepend(DATA)
    model = import_module("every_patch").EveryPatch
    stored = json.loads((DATA / "every-patch-format-1.json").read_text())
    assert {rule["action"] for rule in stored["rules"]} == set(Action) - {Action.COPY_VIEW}  # it is newer
    torch.compiler.reset()
    fit(lambda: model(True)).trainer.save_checkpoint("old.ckpt")
    torch.save(torch.load("old.ckpt") | {"lightning_inplace": stored}, "old.ckpt")

    guard, options = InplaceGuard(fix=True, steps=steps), {"ckpt_path": "old.ckpt", "max_epochs": 3}
    assert_same(fit(lambda: model(False), guard, **options), fit(lambda: model(True), **options))
    assert guard.report.status == "repaired"
    actions = {patch.action for patch in guard.report.patches}
    assert Action.RUN_EAGERLY in actions
    assert Action.SWITCH_FLAG not in actions
