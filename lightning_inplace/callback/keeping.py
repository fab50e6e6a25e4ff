"""Chooses how much of a Trainer's state to keep before a step."""

from typing import Any

from lightning.pytorch import Trainer
from torch.nn import Module

from lightning_inplace.callback import internals
from lightning_inplace.repair.randomness import keep_generator
from lightning_inplace.repair.snapshot import OPTIMIZER_STATE, Snapshot


def generators_of(model: Module) -> list[object]:
    return [value for module in model.modules() for value in vars(module).values() if keep_generator(value)]


def for_diagnosis(trainer: Trainer, batch: Any, generators: list[object]) -> Snapshot:
    """Just enough for a replay to take the same path. It is taken before every step, so it must be cheap."""
    model = trainer.lightning_module
    snapshot = Snapshot(trainer.strategy.root_device, skip=trainer, exact=False)
    snapshot.keep_batch(batch)
    snapshot.keep_bindings(model)
    for generator in generators:
        snapshot.keep(generator)
    if not model.automatic_optimization:
        for parameter in model.parameters():  # toggling changes their requires_grad
            snapshot.keep_parameter(parameter)
    return snapshot


def for_retry(trainer: Trainer, batch: Any, batch_index: int | None, optimizers: bool) -> Snapshot:
    """Everything. `optimizers` adds what a step of theirs changes. With no `batch_index`, all gradients are copied."""
    model = trainer.lightning_module
    manual = not model.automatic_optimization
    snapshot = Snapshot(trainer.strategy.root_device, skip=trainer, copy_optimizers=manual and optimizers)
    snapshot.keep_batch(batch)
    snapshot.keep(model)
    internals.keep_loop_state(trainer, snapshot)
    if trainer.strategy.model is not model:
        snapshot.keep_bindings(trainer.strategy.model)
    dropped = set()
    if batch_index is not None and internals.drops_gradients_first(trainer, model, batch_index):
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        dropped = {id(parameter) for group in groups for parameter in group["params"]}
    if manual:
        for optimizer in trainer.optimizers:
            snapshot.keep(optimizer)
        for config in trainer.lr_scheduler_configs:
            snapshot.keep(vars(config.scheduler))
        if optimizers:
            snapshot.copy_parameters()
        else:
            snapshot.watch_count(lambda: trainer.global_step, OPTIMIZER_STATE)
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        snapshot.keep(vars(scaler))
    snapshot.keep_gradients(dropped)
    return snapshot
