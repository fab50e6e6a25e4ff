"""The process group's store, and what DDP and FSDP2 need before a step can run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode


class NeedsOtherRanks(Exception):
    """Code that runs on one rank alone came to a collective, which would wait for good."""


def job_store(prefix: str) -> Any:
    """The keys under `prefix` in the default group's store. None unless there is a group of several ranks."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def sharded_modules(model: Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]


def why_sharding_cannot_reset(model: Module) -> str | None:
    sharded = sharded_modules(model)
    if not hasattr(sharded[0], "reset_iter_state"):
        return f"FSDP2 in torch {torch.__version__} cannot run a step again"
    groups = [group for module in sharded for group in module._get_fsdp_state()._fsdp_param_groups]
    if not all(group.reduce_grads and group.all_reduce_grads for group in groups):
        return "FSDP2 would lose the gradients that it has not yet synchronised"
    return None


def forget_unfinished_pass(wrapper: Module | None, model: Module) -> None:
    """Resets DDP and FSDP2 after a forward or backward pass that was cut short."""
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.reducer._reset_state()  # type: ignore[attr-defined, unused-ignore]
    for module in sharded_modules(model):
        if module._get_fsdp_state()._is_root:
            module.reset_iter_state()


class _NoCollectives(TorchDispatchMode):
    """Raises in place of every collective."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace or function.namespace == "fsdp":
            raise NeedsOtherRanks(function.name())
        return function(*args, **(kwargs or {}))


@contextmanager
def refusing_collectives() -> Iterator[None]:
    with _NoCollectives():  # type: ignore[no-untyped-call]
        yield
