"""Chooses how much of a Trainer's state to keep, so that a step can run again."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from lightning_inplace.integrations.lightning import internals
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.repair.retry.bookmark import Bookmark
from lightning_inplace.repair.retry.kept_tensor import Part
from lightning_inplace.repair.retry.randomness import GENERATORS, CheapRandomness, keep_generator
from lightning_inplace.repair.retry.snapshot import Snapshot


class Bookmarks:
    """Makes one before every step of a `fit`, so it must be cheap. The model is searched only once."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._model = trainer.lightning_module
        self._randomness = CheapRandomness(trainer.strategy.root_device)
        values = (value for module in self._model.modules() for value in vars(module).values())
        self._generators = [value for value in values if issubclass(type(value), GENERATORS)]

    def make(self, batch: object) -> Bookmark:
        restorers = self._randomness.keep()
        restorers += map(keep_generator, self._generators)
        if not self._model.automatic_optimization:  # the step may toggle them
            parameters = _optimized(self._trainer)
            restorers.append(partial(_set_requires_grad, parameters, [each.requires_grad for each in parameters]))
        return Bookmark(batch, self._model, restorers)


def in_full(trainer: Trainer, batch: object, batch_index: int, is_worth_copying: Callable[[], bool]) -> Snapshot:
    """Enough for a retry to count as the step itself, or to know that it cannot."""
    model = trainer.lightning_module
    snapshot = Snapshot(trainer.strategy.root_device, trainer, is_worth_copying)
    snapshot.keep(batch, Part.BATCH)
    # First, so that they are kept as what they are even if the model holds them too.
    for optimizer in trainer.optimizers:
        # In automatic optimization the step can change a rate, but not the optimizer's state.
        snapshot.keep(optimizer.param_groups if model.automatic_optimization else optimizer, Part.OPTIMIZER)
    for config in trainer.lr_scheduler_configs:
        snapshot.keep(config.scheduler)
    snapshot.keep(model)
    internals.keep_loop_state(trainer, snapshot)
    if trainer.strategy.model is not model:
        snapshot.keep_bindings(trainer.strategy.model)
        snapshot.kept.add(id(trainer.strategy.model))
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        snapshot.keep(vars(scaler))
    if not model.automatic_optimization:
        snapshot.watch_optimizer_steps(lambda: trainer.global_step)
    drops_gradients = internals.drops_gradients_first(trainer, model, batch_index)
    snapshot.keep_gradients(set(map(id, _optimized(trainer))) if drops_gradients else ())
    return snapshot


def _optimized(trainer: Trainer) -> list[Tensor]:
    return [each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]]


def _set_requires_grad(parameters: list[Tensor], flags: list[bool]) -> None:
    for parameter, flag in zip(parameters, flags, strict=True):
        parameter.requires_grad_(flag)
