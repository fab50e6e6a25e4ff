"""One tensor's state before a step."""

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_inplace.tracking.tensors import (
    fingerprint,
    geometry_of,
    has_history,
    is_dense,
    storage_of,
    without_repeats,
)


class KeptTensor:
    """Without a copy it is only watched: a change can be noticed, but not undone."""

    __slots__ = ("alias", "had_history", "requires_grad", "tensor", "values", "version", "what", "written")

    def __init__(self, tensor: Tensor, what: str, copy: bool) -> None:
        self.tensor = tensor
        self.what = what
        self.version = tensor._version
        self.requires_grad = tensor.requires_grad
        self.had_history = has_history(tensor)
        self.written = False
        self.alias: Tensor | None = None
        self.values: Tensor | None = None
        if copy:
            self.copy()

    def copy(self) -> None:
        # The alias remembers the storage and the shape, and has a version counter of its own.
        self.alias = self.tensor.data
        self.values = without_repeats(self.alias).clone()

    def is_lost(self) -> bool:
        changed = self.tensor._version != self.version
        return (changed and self.had_history) or (self.values is None and (changed or self.written))

    def restore(self) -> None:
        tensor = self.tensor
        if has_history(tensor) and not self.had_history:
            _cut_history(tensor)
        if self.alias is not None and self.values is not None:
            self._restore_values(self.alias, self.values)
        if tensor.requires_grad != self.requires_grad and not has_history(tensor):
            tensor.requires_grad_(self.requires_grad)
            if not (self.requires_grad or isinstance(tensor, Parameter)):
                tensor.grad = None

    def drop_hooks_from(self, first_id: int) -> None:
        """PyTorch numbers all hooks in the order that they were registered."""
        for hooks in (self.tensor._backward_hooks, self.tensor._post_accumulate_grad_hooks):
            for key in [key for key in hooks or () if key >= first_id]:
                del hooks[key]  # type: ignore[union-attr, unused-ignore]

    def _restore_values(self, alias: Tensor, values: Tensor) -> None:
        tensor = self.tensor
        if not is_dense(tensor):
            with torch.no_grad():
                (tensor if tensor.layout is not torch.strided else tensor.data).copy_(values)
            return
        # Unchanged memory is left alone: it may be mapped read-only.
        if fingerprint(alias) != fingerprint(values):
            without_repeats(alias).copy_(values)
        if storage_of(tensor) is not storage_of(alias) or geometry_of(tensor) != geometry_of(alias):
            tensor.data = alias


def _cut_history(tensor: Tensor) -> None:
    """The step wrote something that requires grad into this tensor, and so tied it to a graph that is gone."""
    if tensor._base is None:
        tensor.detach_()
    else:
        tensor._base.detach_()
        torch._C._swap_tensor_impl(tensor, tensor.detach())  # type: ignore[attr-defined, unused-ignore]
