"""Counts the memory that outlasts a batch: weights, buffers, gradients and the optimizers' state."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_inplace._torch.tensors import local_part, raw_storage, storage_bytes, tensors_in
from lightning_inplace.tracking.ledger import Ledger, weights_of
from lightning_inplace.tracking.naming import Names

# Bytes by the id of their storage, so that tensors which share one count once.
Sizes = dict[int, int]


class Holdings:
    """What the run's models and optimizers hold on one device, whenever it is asked."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self._ledger = ledger
        self._names = names
        self.device = torch.device("cpu")

    def main_device(self) -> torch.device | None:
        """The one with most of the weights. It is an accelerator if any has some, since its memory is the scarcer."""
        counts: Counter[torch.device] = Counter()
        for weight in map(local_part, self.weights()):
            if not weight.is_meta:
                counts[weight.device] += weight.numel()
        return max(counts, key=lambda device: (device.type != "cpu", counts[device]), default=None)

    def optimizers(self) -> list[Optimizer]:
        return self._ledger.optimizers_stepped_after(0)

    def weights(self) -> list[Tensor]:
        found: list[Tensor] = [weight for root in self._names.roots().values() for weight in root.parameters()]
        found += [weight for optimizer in self.optimizers() for weight in weights_of(optimizer)]
        return [weight for weight in {id(each): each for each in found}.values() if not is_lazy(weight)]

    def buffers(self) -> Sizes:
        return self.sizes(each for root in self._names.roots().values() for each in root.buffers() if not is_lazy(each))

    def gradients(self) -> Sizes:
        return self.sizes(weight.grad for weight in self.weights() if weight.is_leaf and weight.grad is not None)

    def state_of(self, optimizers: Iterable[Optimizer]) -> Sizes:
        return self.sizes(tensors_in([list(optimizer.state.values()) for optimizer in optimizers]))

    def sizes(self, tensors: Iterable[Tensor]) -> Sizes:
        here = (tensor for tensor in map(local_part, tensors) if tensor.device == self.device)
        return {id(raw_storage(tensor)): storage_bytes(tensor) for tensor in here}
