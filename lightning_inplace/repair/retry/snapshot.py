"""The state before a step, kept so that the step can run again as if for the first time."""

import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from enum import Enum
from functools import partial
from math import inf
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_inplace._torch.modules import own_buffers, own_children, own_parameters
from lightning_inplace._torch.tensors import raw_storage, viewed_bytes
from lightning_inplace.repair.contents import (
    CONTAINERS,
    attributes_of,
    contents_of,
    is_record,
    is_writable,
    refill,
    slots_of,
)
from lightning_inplace.repair.retry.fingerprint import ATOMS, fingerprint
from lightning_inplace.repair.retry.kept_tensor import KeptTensor
from lightning_inplace.repair.retry.randomness import keep_generator, keep_randomness
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import Storage

MOST_ATTRIBUTE_BYTES = 16 << 20
MOST_ITEMS_OPENED = 256
# The labels of a batch are always copied. If a step has changed them, it may index out of range when it runs again.
_MOST_LABEL_BYTES = 64 << 10
_MOST_ITEMS_WATCHED = 4096
_DEEPEST_NESTING = 6
_STATELESS = (type, ModuleType, FunctionType, Enum, logging.Logger)

BATCH = "the batch"
_ATTRIBUTE = "a large tensor attribute"
_WITH_GRAPH = "a tensor that came with the graph of an earlier step"
_PARAMETER = "a parameter"
LAZY_MODULE = "a lazy module"
OPTIMIZER_STATE = "an optimizer's state"


class Snapshot(Observer):
    """What a step may change, kept so that `restore` can put it back and `lost` can name what it cannot.

    Large tensors are not copied up front. As the observer of a tracked step, it copies each just before the step
    writes to it, if `is_worth_copying` says so. `skip` is an object never to look into, such as the Trainer.
    """

    def __init__(
        self,
        device: torch.device,
        skip: object,
        is_worth_copying: Callable[[], bool] = lambda: True,
    ) -> None:
        self._restorers = keep_randomness(device)
        self._is_worth_copying = is_worth_copying
        self._containers: list[tuple[Any, Any]] = []
        self._empties: list[Any] = []
        self._tensors: list[KeptTensor] = []
        self._leaves: list[Tensor] = []
        self._watched: list[tuple[Callable[[], object], object, str]] = []
        self._lazy: list[Tensor] = []
        self._skipped = {id(skip)}
        self.seen = {id(skip)}  # the ids of all that is kept
        self._uncopied: dict[int, list[KeptTensor]] | None = None
        self._dropped_gradients: dict[int, weakref.ref[Tensor]] = {}
        self._gradient_was_missed = False
        self._in_forward = True
        self._has_missed_a_run = False
        self._optimizer_steps: tuple[Callable[[], int], int] | None = None
        self._saw_weights_written = False

    def keep_batch(self, batch: object, most_bytes: float) -> None:
        """`most_bytes` is the largest tensor or array to copy at once."""
        self._keep(batch, BATCH, most_bytes, _DEEPEST_NESTING, inf)

    def note_untracked_run(self) -> None:
        """Some of the step has run unseen, so it is too late to copy what it writes to."""
        self._has_missed_a_run = True

    def keep_bindings(self, owner: object) -> None:
        """Which object each attribute names, and nothing about those objects."""
        self._containers.append((vars(owner), vars(owner).copy()))

    def keep(self, value: object, whole: bool = False) -> None:
        """Modules, containers and the user's own objects, with what is in them. `whole` lifts the size limits."""
        self._keep(
            value,
            _ATTRIBUTE,
            inf if whole else MOST_ATTRIBUTE_BYTES,
            _DEEPEST_NESTING,
            inf if whole else MOST_ITEMS_OPENED,
        )

    def keep_parameter(self, parameter: Parameter) -> None:
        self._keep(parameter, _PARAMETER, 0, 0, 0)

    def keep_gradients(self, about_to_be_dropped: Container[int] = ()) -> None:
        """Holding a gradient that zero_grad is about to drop would double the memory for gradients."""
        for parameter in self._leaves:
            gradient = parameter.grad
            if gradient is not None and id(parameter) in about_to_be_dropped:
                self._dropped_gradients[id(parameter)] = reference = weakref.ref(gradient)
                self._restorers.append(partial(_rebind_gradient, parameter, reference))
                continue
            if gradient is not None:
                self._tensors.append(kept := KeptTensor(gradient, "a gradient"))
                kept.copy()
            self._restorers.append(partial(setattr, parameter, "grad", gradient))

    def watch(self, read: Callable[[], object], what: str) -> None:
        """`what` is lost once `read` gives another value."""
        self._watched.append((read, read(), what))

    def watch_optimizer_steps(self, count: Callable[[], int]) -> None:
        """A fused optimizer moves no version, so if a step of it was not seen, only the count shows it."""
        self._optimizer_steps = count, count()

    def writing(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        if self._uncopied is None:
            self._uncopied = {}
            for kept in self._tensors:
                if kept.values is None:
                    self._uncopied.setdefault(id(raw_storage(kept.tensor)), []).append(kept)
        for kept in self._uncopied.pop(id(storage()), ()):
            if not self._has_missed_a_run and self._is_worth_copying():
                kept.copy()
            kept.written = True
            self._saw_weights_written |= kept.what is _PARAMETER and kept.values is not None

    def reading_grad(self, tensor: Tensor) -> None:
        if self._in_forward and (reference := self._dropped_gradients.pop(id(tensor), None)) is not None:
            self._restorers.append(partial(setattr, tensor, "grad", reference()))
            self._gradient_was_missed |= self._has_missed_a_run and reference() is None

    def backward_started(self, call: Call) -> None:
        self._in_forward = False

    def lost(self) -> list[str]:
        """What the step has changed for good."""
        lost = [_WITH_GRAPH if kept.had_history else kept.what for kept in self._tensors if kept.is_lost()]
        lost += [what for read, before, what in self._watched if read() != before]
        if (
            self._optimizer_steps
            and not self._saw_weights_written
            and self._optimizer_steps[0]() != self._optimizer_steps[1]
        ):
            lost.append(OPTIMIZER_STATE)
        if not all(map(is_lazy, self._lazy)):
            lost.append(LAZY_MODULE)
        if self._gradient_was_missed:
            lost.append("the last step's gradients, which it reads")
        return list(dict.fromkeys(lost))

    def restore(self) -> None:
        self._in_forward = True
        for container in self._empties:
            if container:
                container.clear()
        for container, contents in self._containers:
            refill(container, contents)
        for kept in self._tensors:
            kept.restore()
        for restorer in self._restorers:
            restorer()

    def _keep(self, value: Any, what: str, most_bytes: float, depth: int, most_items: float) -> None:
        if id(value) in self.seen:
            return
        self.seen.add(id(value))
        items: Any = ()
        if type(value) in weakref.ProxyTypes:  # it owns nothing, and raises when asked if its object is gone
            return
        if isinstance(value, Tensor):
            self._keep_tensor(value, what, most_bytes)
        elif isinstance(value, Module):
            for buffer in own_buffers(value).values():
                if buffer is not None:
                    self._keep(buffer, "a buffer", inf, 0, 0)
            self.keep_bindings(value)
            items, depth = (
                [*own_children(value).values(), *own_parameters(value).values(), *vars(value).values()],
                _DEEPEST_NESTING,
            )
        elif isinstance(value, (Optimizer, LRScheduler)):
            self.keep_bindings(value)
            items, what, depth = vars(value).values(), OPTIMIZER_STATE, _DEEPEST_NESTING
            most_bytes, most_items = 0, inf
        elif isinstance(value, CONTAINERS):
            # One copy is made and then read, since another thread may be filling a replay buffer.
            contents = (
                list(value.items() if isinstance(value, OrderedDict) else dict.items(value))
                if isinstance(value, dict)
                else list(value)
            )
            self._containers.append((value, contents))
            items = [item for _, item in contents] if isinstance(value, dict) else contents
        elif isinstance(value, tuple):
            items = value
        elif isinstance(value, numpy.ndarray):
            if is_writable(value) and value.nbytes <= max(most_bytes, _MOST_LABEL_BYTES):
                self._restorers.append(partial(numpy.copyto, value, value.copy()))
            elif most_bytes:
                self.watch(partial(fingerprint, [value]), "a large NumPy array")
        elif is_record(value.__class__):
            slots = slots_of(value)
            self._restorers += [partial(object.__setattr__, value, *slot) for slot in slots.items()]
            if attributes_of(value) is not None:
                self.keep_bindings(value)
            items = contents_of(value)
        elif restorer := keep_generator(value):
            self._restorers.append(restorer)
        elif (what is _ATTRIBUTE and not isinstance(value, _STATELESS)) or isinstance(value, Iterator):
            # A library's object may stand for a file or a server, so it is not put back. But a change is noticed.
            self.watch(partial(fingerprint, [value], self._skipped), f"a {type(value).__name__} object")
        if isinstance(value, (tuple, *CONTAINERS)) and len(items) > most_items:
            self.watch(
                partial(fingerprint, items[-_MOST_ITEMS_WATCHED:], self._skipped), "the items of a large container"
            )
            return
        for item in items if depth else ():
            if type(item) in ATOMS:
                continue
            if issubclass(type(item), CONTAINERS) and not item:  # every module has a dozen empty hook tables
                self._empties.append(item)
            else:
                self._keep(item, what, most_bytes, depth - 1, most_items)

    def _keep_tensor(self, tensor: Tensor, what: str, most_bytes: float) -> None:
        plain = type(tensor) is Tensor  # the other two checks are slow
        if not plain and is_lazy(tensor):
            self._lazy.append(tensor)
        elif tensor.is_inference() or tensor.is_meta:
            return
        elif not plain and isinstance(tensor, Parameter):
            self._leaves.append(tensor)
            self._tensors.append(KeptTensor(tensor, _PARAMETER))
            self.keep_bindings(tensor)
        else:
            self._tensors.append(kept := KeptTensor(tensor, what))
            if what is BATCH and not tensor.is_floating_point():
                most_bytes = max(most_bytes, _MOST_LABEL_BYTES)
            if most_bytes == inf or (most_bytes > 0 and viewed_bytes(tensor) <= most_bytes):
                kept.copy()
            if kept.requires_grad and not kept.had_history:
                self._leaves.append(tensor)


def _rebind_gradient(parameter: Tensor, reference: "weakref.ref[Tensor]") -> None:
    parameter.grad = reference()
