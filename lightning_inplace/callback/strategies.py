"""What each strategy needs before a step can run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode


class NeedsOtherRanks(Exception):
    """A replay on one rank came to a collective, which would wait for good."""


def cannot_replay(trainer: Trainer) -> str | None:
    """Why not, for any strategy but those that the tests cover."""
    strategy, model = trainer.strategy, trainer.strategy.model
    # By name, since there are two Lightning packages.
    lineage = {cls.__name__ for cls in type(strategy).__mro__}
    if isinstance(model, DistributedDataParallel):
        return "DDP with static_graph=True cannot run a step again" if model.static_graph else None
    if "ModelParallelStrategy" in lineage:
        return _cannot_reset_sharding(trainer)
    if "SingleDeviceStrategy" in lineage and strategy.root_device.type != "xla":
        return None
    return f"steps are never run again under {type(strategy).__name__}"


def _sharded(trainer: Trainer) -> list[Any]:
    return [module for module in trainer.lightning_module.modules() if hasattr(module, "_get_fsdp_state")]


def _cannot_reset_sharding(trainer: Trainer) -> str | None:
    sharded = _sharded(trainer)
    if not sharded:
        return "steps are never run again under tensor parallelism"
    if not hasattr(sharded[0], "reset_iter_state"):
        return f"FSDP2 in torch {torch.__version__} cannot run a step again"
    groups = [group for module in sharded for group in module._get_fsdp_state()._fsdp_param_groups]
    if not all(group.reduce_grads and group.all_reduce_grads for group in groups):
        return "FSDP2 would lose the gradients that it has not yet synchronised"
    return None


def syncs_gradients(trainer: Trainer) -> bool:
    return bool(getattr(trainer.strategy.model, "require_backward_grad_sync", True))


def reset(trainer: Trainer) -> None:
    """Forgets a forward or backward pass that was cut short."""
    model = trainer.strategy.model
    if isinstance(model, DistributedDataParallel):
        model.reducer._reset_state()  # type: ignore[attr-defined, unused-ignore]
    for module in _sharded(trainer):
        if module._get_fsdp_state()._is_root:
            module.reset_iter_state()


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace or function.namespace == "fsdp":
            raise NeedsOtherRanks(function.name())
        return function(*args, **(kwargs or {}))


@contextmanager
def alone(trainer: Trainer) -> Iterator[None]:
    """Runs the step on this rank only: past the wrapper, with `self.log` muted and collectives refused."""
    strategy, model = trainer.strategy, trainer.lightning_module
    wrapper, strategy.model = strategy.model, model
    vars(model)["log"] = lambda *args, **kwargs: None
    try:
        with _NoCollectives():  # type: ignore[no-untyped-call]
            yield
    finally:
        vars(model).pop("log", None)
        strategy.model = wrapper
