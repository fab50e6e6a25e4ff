"""The little that is kept before every step, so that a retry for a diagnosis takes the same path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from lightning_inplace._torch.tensors import cut_history, has_history
from lightning_inplace.repair.contents import attributes_of, contents_of, is_writable, length_of, refill
from lightning_inplace.repair.retry.kept_tensor import SMALL_BYTES
from lightning_inplace.tracking.own_copies import note_own_copy

_MOST_ITEMS = 256


class Bookmark:
    """The batch's structure, and the objects that the model's attributes name. `restorers` put the generators back.

    Only small tensors of integers are copied: if a step has changed its labels, a retry may index out of range.
    """

    def __init__(self, batch: object, model: object, restorers: list[Callable[[], object]]) -> None:
        self._restorers = restorers
        self._containers: list[tuple[Any, Any]] = [(vars(model), vars(model).copy())]
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        pending: list[Any] = [batch]
        for value in pending:  # it grows
            kind = type(value)
            if issubclass(kind, Tensor):
                if value.layout is torch.strided and not (value.requires_grad or value.is_nested):
                    labels = None if value.is_floating_point() or value.nbytes > SMALL_BYTES else value.clone()
                    self._tensors.append((value, value.data, labels))
                    if labels is not None and labels.is_cuda:
                        note_own_copy(labels)
            elif kind is numpy.ndarray and value.nbytes <= SMALL_BYTES and is_writable(value):
                restorers.append(partial(numpy.copyto, value, value.copy()))
            elif len(pending) + length_of(value) <= _MOST_ITEMS and (items := contents_of(value)):
                pending += items
                if kind is list:
                    self._containers.append((value, items))
                elif table := value if issubclass(kind, dict) else attributes_of(value):
                    self._containers.append((table, dict(dict.items(table))))

    def restore(self) -> None:
        for container, contents in self._containers:
            refill(container, contents)
        for tensor, alias, labels in self._tensors:
            if has_history(tensor):  # the step has written an activation into it
                cut_history(tensor)
            if labels is not None and not torch.equal(alias, labels):
                alias.copy_(labels)
            if tensor.shape != alias.shape or tensor.stride() != alias.stride():
                tensor.data = alias
        for restorer in self._restorers:
            restorer()
