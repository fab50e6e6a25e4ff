"""In a trial: tells the repair which batch a Lightning Trainer is on, since no loop of the user's shows it."""

import sys
from functools import partial
from typing import Any

from lightning_inplace._torch.state import without_function_modes
from lightning_inplace.integrations.import_hook import after_import
from lightning_inplace.run.recorders import Recorders


def follow_batches(recorders: Recorders) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import([f"{package}.strategies.strategy"], partial(_hook, f"{package}.strategies.strategy", recorders))


def _hook(module: str, recorders: Recorders) -> None:
    data_set = recorders.repairer.data_set

    def on_train_batch_start(strategy: Any, batch: object, *position: object) -> None:
        with without_function_modes():
            data_set.end_step()
            data_set.loaders = [strategy.lightning_module.trainer.train_dataloader]
            data_set.begin_step(batch)

    # It does nothing in the base class, and unlike a callback it needs no place in the Trainer's list.
    sys.modules[module].Strategy.on_train_batch_start = on_train_batch_start
