"""Estimates the temporary tensors of an optimizer's step, for an allocator that shows only its records."""

from typing import Any

from torch.optim import Optimizer

from lightning_inplace.profiling.holdings import Holdings

# How many copies of a group's weights are alive at once, where the whole group is handled together.
_COPIES = {
    "Adam": 1, "AdamW": 1, "Adamax": 1, "NAdam": 1, "RAdam": 1, "RMSprop": 1, "Adadelta": 2, "Adagrad": 2, "SGD": 0,
}  # fmt: skip


def temporary_bytes(optimizer: Optimizer, holdings: Holdings) -> int:
    """Zero for an optimizer that is not one of torch's."""
    stock = (kind.__name__ for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim"))
    name = next(stock, "")
    return max((_bytes_for(name, group, holdings) for group in optimizer.param_groups if name in _COPIES), default=0)


def _bytes_for(name: str, group: dict[str, Any], holdings: Holdings) -> int:
    sizes = holdings.sizes(weight for weight in group["params"] if weight.grad is not None).values()
    if group.get("fused") or not sizes:
        return 0
    is_decoupled = name == "AdamW" or group.get("decoupled_weight_decay")
    copies_gradient = group.get("maximize") or (group.get("weight_decay") and not is_decoupled)
    copies = max(_COPIES[name], 1 if copies_gradient else 0)
    return copies * sum(sizes) if group.get("foreach") is not False else (copies + bool(_COPIES[name])) * max(sizes)
