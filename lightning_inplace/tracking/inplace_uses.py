"""Tallies each in-place site that touches the graph, for the audit."""

import re
import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.tensors import node_of, viewed_bytes
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import InplaceUse, Save, Storage, Write

# In place these keep their result, which the next layer often keeps too. Out of place they keep their input.
KEEP_INPUT_OUT_OF_PLACE = frozenset({"leaky_relu", "elu", "celu", "selu", "rrelu"})


class InplaceUses(Observer):
    """What each in-place site overwrites, whether that was saved, and how much memory it spares."""

    def __init__(self) -> None:
        self.uses: dict[object, InplaceUse] = {}
        self._last_output: tuple[weakref.ref[Tensor], type | None] | None = None
        self._producer = ""
        self._untested: list[InplaceUse] = []
        self.saw_backward = False
        self._awaiting_saver: tuple[Write, InplaceUse] | None = None

    def begin_batch(self) -> None:
        self._last_output = None
        for use in self.uses.values():
            use.batch_bytes = 0

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        if type(result) is Tensor and not (self._last_output and self._last_output[0]() is result):
            self._last_output = weakref.ref(result), call.module.cls

    def writing(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        if torch.is_grad_enabled() and tensor.requires_grad and operation.place.key not in self.uses:
            self._producer = self._producer_of(tensor)

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        producer = self._producer
        self._producer = ""
        was_saved = any(save.serial < write.serial for save in storage.live_saves())
        if not (was_saved or (tensor.requires_grad and torch.is_grad_enabled() and not write.to_leaf)):
            return
        use = self.uses.get(write.place.key)
        if use is None:
            if write.place.in_sharding or write.place.in_optimizer:
                return
            use = InplaceUse(write, producer)
            self.uses[write.place.key] = use
        if was_saved and not use.was_saved:
            use.was_saved = True
            self._untested.append(use)
        use.is_uncounted |= was_saved and not write.counted
        use.copies_input |= any(is_copy_of_input(save, operation, tensor) for save in operation.saves)
        if not (write.shape_only or use.copies_input):
            use.batch_bytes += viewed_bytes(tensor)
            use.spared_bytes = max(use.spared_bytes, use.batch_bytes)
        if operation.op.name.rstrip("_") in KEEP_INPUT_OUT_OF_PLACE:
            self._awaiting_saver = write, use

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        if self._awaiting_saver and save.storage.last_write is self._awaiting_saver[0]:
            self._awaiting_saver[1].kept = True

    def backward_ended(self, call: Call, completed: bool) -> None:
        self.saw_backward = True
        while completed and self._untested:
            self._untested.pop().was_tested = True

    def _producer_of(self, tensor: Tensor) -> str:
        node = node_of(tensor)
        if self._last_output and self._last_output[0]() is tensor and self._last_output[1]:
            return self._last_output[1].__name__
        return re.sub(r"Backward\d*$|^.*::", "", node.name()) if node else ""


def is_copy_of_input(save: Save, operation: Operation, target: Tensor) -> bool:
    """Some in-place operations clone their input for backward. A random mask only looks like such a clone."""
    made_here = save.storage.born == operation.serial and not save.is_result
    return made_here and save.shape == target.shape and not re.search("dropout|rrelu", operation.op.name)
