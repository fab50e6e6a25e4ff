"""What each strategy needs before a step can run again."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.parallel import DistributedDataParallel

from lightning_inplace._torch import distributed
from lightning_inplace.integrations.lightning.packages import Trainer


def why_no_retry(trainer: Trainer) -> str | None:
    """Why not, for any strategy but those that the tests cover."""
    strategy = trainer.strategy
    model = trainer.strategy.model
    # By name, since there are two Lightning packages.
    lineage = {cls.__name__ for cls in type(strategy).__mro__}
    if isinstance(model, DistributedDataParallel):
        return "DDP with static_graph=True cannot run a step again" if model.static_graph else None
    if "ModelParallelStrategy" in lineage:
        if not distributed.sharded_modules(trainer.lightning_module):
            return "steps are never run again under tensor parallelism"
        return distributed.why_sharding_cannot_reset(trainer.lightning_module)
    if "SingleDeviceStrategy" in lineage and strategy.root_device.type != "xla":
        return None
    return f"steps are never run again under {type(strategy).__name__}"


def why_no_repair_by_retry(trainer: Trainer, batch_index: int) -> str | None:
    """Resetting DDP makes it forget which parameters the window's earlier batches used, so those would go unsynced."""
    model = trainer.strategy.model
    is_mid_window = batch_index % trainer.accumulate_grad_batches != 0
    if isinstance(model, DistributedDataParallel) and model.find_unused_parameters and is_mid_window:
        return "DDP with find_unused_parameters=True would lose track of the gradients accumulated so far"
    return None


def reset(trainer: Trainer) -> None:
    distributed.forget_unfinished_pass(trainer.strategy.model, trainer.lightning_module)


@contextmanager
def alone(trainer: Trainer) -> Iterator[None]:
    """Runs the step on this rank only: past the wrapper, with `self.log` muted and collectives refused."""
    strategy = trainer.strategy
    model = trainer.lightning_module
    wrapper = strategy.model
    strategy.model = model
    vars(model)["log"] = lambda *args, **kwargs: None
    try:
        with distributed.refusing_collectives():
            yield
    finally:
        vars(model).pop("log", None)
        strategy.model = wrapper
