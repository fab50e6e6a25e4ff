"""One tensor's state before a step."""

from enum import Enum

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from lightning_inplace._torch.tensors import (
    cut_history,
    geometry_of,
    gradient_hook_tables,
    has_history,
    is_dense,
    is_freed,
    raw_storage,
    version_of,
    without_repeats,
)
from lightning_inplace.tracking.checksums import bits_of
from lightning_inplace.tracking.own_copies import note_own_copy

SMALL_BYTES = 64 << 10  # a tensor this small costs next to nothing to copy


class Part(Enum):
    """A part of a step's state, in the words of a sentence that says why the step cannot run again."""

    BATCH = "the batch"
    ATTRIBUTE = "a large tensor that the model holds"
    PARAMETER = "a parameter"
    GRADIENT = "a gradient"
    OPTIMIZER = "an optimizer's state"
    LOOP = "a logged value"
    OLD_GRAPH = "a tensor that came with the graph of an earlier step"
    OLD_GRADIENTS = "the last step's gradients, which it reads"
    LAZY_MODULE = "a lazy module"


class KeptTensor:
    """What is needed to put a tensor back. Until it is copied, a change can be noticed, but not undone."""

    def __init__(self, tensor: Tensor, part: Part) -> None:
        self.tensor = tensor
        self.part = part
        self.version = version_of(tensor)
        self.requires_grad = tensor.requires_grad
        self.had_history = has_history(tensor)
        self.first_hook = RemovableHandle.next_id  # PyTorch numbers all hooks in the order of their registration
        self.written = False
        # The alias remembers the storage and the shape, and has a version counter of its own.
        self.alias = tensor.data if is_dense(tensor) and not isinstance(tensor, Parameter) else None
        self.values: Tensor | None = None

    def copy(self) -> None:
        """Does nothing if it has a copy, has changed already, or has no memory."""
        if (
            self.values is None
            and not self.written
            and version_of(self.tensor) == self.version
            and not is_freed(self.tensor)
        ):
            self.alias = self.tensor.data
            self.values = without_repeats(self.alias).clone()
            if self.values.is_cuda:
                note_own_copy(self.values)

    def is_lost(self) -> bool:
        changed = version_of(self.tensor) != self.version
        return (changed and self.had_history) or (self.values is None and (changed or self.written))

    def restore(self) -> None:
        self._restore_values()
        tensor = self.tensor
        if tensor.requires_grad != self.requires_grad and not has_history(tensor):
            tensor.requires_grad_(self.requires_grad)
            if not (self.requires_grad or isinstance(tensor, Parameter)):
                tensor.grad = None
        for hooks in gradient_hook_tables(tensor):
            for key in [key for key in hooks if key >= self.first_hook]:
                del hooks[key]

    def _restore_values(self) -> None:
        tensor = self.tensor
        alias = self.alias
        values = self.values
        # If the step wrote something that requires grad into it, it is tied to a graph that is gone.
        if has_history(tensor) and not self.had_history:
            cut_history(tensor)
        if alias is None or is_freed(alias):
            return
        if values is not None and not is_dense(tensor):
            with torch.no_grad():
                (tensor if tensor.layout is not torch.strided else tensor.data).copy_(values)
            return
        distinct = without_repeats(alias)
        # On the CPU, memory that has not changed is left alone, since it may be mapped read-only.
        if values is not None and not (alias.is_cpu and torch.equal(bits_of(distinct), bits_of(values))):
            distinct.copy_(values)
        if raw_storage(tensor) is not raw_storage(alias) or geometry_of(tensor) != geometry_of(alias):
            tensor.data = alias
