"""Chooses how much of a Trainer's state to keep, so that a step can run again."""

from collections.abc import Callable

from torch.nn import Module

from lightning_inplace.integrations.lightning import internals
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.repair.retry.randomness import is_generator
from lightning_inplace.repair.retry.snapshot import Snapshot

_MOST_BATCH_BYTES = 64 << 20  # of one tensor


def generators_of(model: Module) -> list[object]:
    return [value for module in model.modules() for value in vars(module).values() if is_generator(value)]


def for_diagnosis(trainer: Trainer, batch: object, generators: list[object]) -> Snapshot:
    """Just enough for a retry to take the same path. It is taken before every step, so it must be cheap."""
    model = trainer.lightning_module
    snapshot = Snapshot(trainer.strategy.root_device, skip=trainer)
    snapshot.keep_batch(batch, most_bytes=0)
    snapshot.keep_bindings(model)
    for generator in generators:
        snapshot.keep(generator)
    if not model.automatic_optimization:
        for parameter in model.parameters():  # toggling changes their requires_grad
            snapshot.keep_parameter(parameter)
    return snapshot


def for_repair(trainer: Trainer, batch: object, batch_index: int, is_worth_copying: Callable[[], bool]) -> Snapshot:
    """Enough for a retry to count as the step itself, or to know that it cannot."""
    snapshot = Snapshot(trainer.strategy.root_device, skip=trainer, is_worth_copying=is_worth_copying)
    snapshot.keep_batch(batch, _MOST_BATCH_BYTES)
    _keep_training_state(snapshot, trainer, batch_index)
    if not trainer.lightning_module.automatic_optimization:
        snapshot.watch_optimizer_steps(lambda: trainer.global_step)
    return snapshot


def after_failure(trainer: Trainer, batch: object, batch_index: int) -> Snapshot:
    """The state to go back to if no retry repairs the step. Large tensors are copied as a retry writes to them."""
    snapshot = Snapshot(trainer.strategy.root_device, skip=trainer)
    snapshot.keep_batch(batch, _MOST_BATCH_BYTES)
    _keep_training_state(snapshot, trainer, batch_index)
    return snapshot


def _keep_training_state(snapshot: Snapshot, trainer: Trainer, batch_index: int) -> None:
    model = trainer.lightning_module
    # First, so that they are kept as what they are even if the model holds them too.
    for optimizer in trainer.optimizers:
        if model.automatic_optimization:  # the step can change a rate, but not the optimizer's state
            snapshot.keep(optimizer.param_groups, whole=True)
        else:
            snapshot.keep(optimizer)
    for config in trainer.lr_scheduler_configs:
        snapshot.keep(config.scheduler)
    snapshot.keep(model)
    internals.keep_loop_state(trainer, snapshot)
    if trainer.strategy.model is not model:
        snapshot.keep_bindings(trainer.strategy.model)
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        snapshot.keep(vars(scaler))
    dropped = set()
    if internals.drops_gradients_first(trainer, model, batch_index):
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        dropped = {id(parameter) for group in groups for parameter in group["params"]}
    snapshot.keep_gradients(dropped)
