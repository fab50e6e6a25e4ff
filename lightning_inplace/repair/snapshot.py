"""The state before a step, kept so that the step can run again as if for the first time."""

import weakref
import zlib
from collections.abc import Callable, Container
from functools import partial
from math import inf
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from lightning_inplace.repair.contents import CONTAINERS, contents_of, is_record, refill, slots_of
from lightning_inplace.repair.kept_tensor import KeptTensor
from lightning_inplace.repair.randomness import keep_generator, keep_randomness
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Memory
from lightning_inplace.tracking.tensors import storage_of, tensors_in, viewed_bytes

MOST_BATCH_BYTES = 64 << 20
MOST_ATTRIBUTE_BYTES = 16 << 20
MOST_ITEMS_OPENED = 256
_DEEPEST_NESTING = 6
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})

BATCH = "the batch"
_ATTRIBUTE = "a large tensor attribute"
_PARAMETER = "a parameter"
_ARRAY = "a large NumPy array"
OPTIMIZER_STATE = "an optimizer's state"


class Snapshot(Observer):
    """Large tensors are not copied up front. A tracked step copies each just before it writes to it."""

    def __init__(self, device: torch.device, skip: object, exact: bool = True, copy_optimizers: bool = False) -> None:
        self._restorers = keep_randomness(device, exact)
        self._most_optimizer_bytes = inf if copy_optimizers else 0
        self._first_hook = RemovableHandle.next_id
        self._containers: list[tuple[Any, Any]] = []
        self._empties: list[Any] = []
        self._tensors: list[KeptTensor] = []
        self._leaves: list[Tensor] = []
        self._counts: list[tuple[Callable[[], int], int, str]] = []
        self._lazy: list[Tensor] = []
        self._large_arrays: list[NDArray[Any]] = []
        self._seen = {id(skip)}
        self._uncopied: dict[int, list[KeptTensor]] | None = None
        self._dropped_gradients: dict[int, weakref.ref[Tensor]] = {}
        self._gradient_was_missed = False
        self._in_forward = True
        self.has_missed_a_run = False  # the step has run untracked, so it is too late to copy

    def keep_batch(self, batch: object) -> None:
        first = len(self._tensors)
        self._keep(batch, BATCH, 0, _DEEPEST_NESTING, inf)
        budget = MOST_BATCH_BYTES
        for nbytes, _, kept in sorted((viewed_bytes(kept.tensor), id(kept), kept) for kept in self._tensors[first:]):
            budget -= nbytes
            if budget >= 0:
                kept.copy()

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

    def copy_parameters(self) -> None:
        for kept in self._tensors:
            if kept.what is _PARAMETER:
                kept.copy()

    def keep_gradients(self, about_to_be_dropped: Container[int] = ()) -> None:
        """Holding a gradient that zero_grad is about to drop would double the memory for gradients."""
        for parameter in self._leaves:
            gradient = parameter.grad
            if gradient is not None and id(parameter) in about_to_be_dropped:
                self._dropped_gradients[id(parameter)] = reference = weakref.ref(gradient)
                self._restorers.append(partial(_rebind_gradient, parameter, reference))
                continue
            if gradient is not None:
                self._tensors.append(KeptTensor(gradient, "a gradient", copy=True))
            self._restorers.append(partial(setattr, parameter, "grad", gradient))

    def watch_count(self, count: Callable[[], int], what: str) -> None:
        """`what` is lost once the count has moved."""
        self._counts.append((count, count(), what))

    def watch_arrays(self) -> None:
        """NumPy's writes are never seen, and reading large arrays is too slow for a step that is not tracked."""
        while self._large_arrays:
            self.watch_count(partial(_checksum, self._large_arrays.pop()), _ARRAY)

    def writing(self, operation: Operation, tensor: Tensor, memory: Memory) -> None:
        self._before_write(memory.key)

    def starting(self, operation: Operation) -> None:
        """Batch norm updates its statistics with no new version. They are copied already if they are buffers."""
        if operation.op.name == "batch_norm" and operation.kwargs.get("training"):
            for tensor in tensors_in(operation.args[1:3]):
                self._before_write(id(storage_of(tensor)))

    def reading_grad(self, tensor: Tensor) -> None:
        if self._in_forward and (reference := self._dropped_gradients.pop(id(tensor), None)) is not None:
            self._restorers.append(partial(setattr, tensor, "grad", reference()))
            self._gradient_was_missed |= self.has_missed_a_run and reference() is None

    def backward_started(self) -> None:
        self._in_forward = False

    def lost(self) -> list[str]:
        """What the step has changed for good."""
        lost = [kept.what for kept in self._tensors if kept.is_lost()]
        lost += [what for count, before, what in self._counts if count() != before]
        if not all(map(is_lazy, self._lazy)):
            lost.append("a lazy module")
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
            kept.drop_hooks_from(self._first_hook)
        for restorer in self._restorers:
            restorer()

    def _before_write(self, storage_id: int) -> None:
        if self._uncopied is None:
            self._uncopied = {}
            for kept in self._tensors:
                if kept.values is None:
                    self._uncopied.setdefault(id(storage_of(kept.tensor)), []).append(kept)
        for kept in self._uncopied.pop(storage_id, ()):
            if self.has_missed_a_run or kept.tensor._version != kept.version:
                kept.written = True
            else:
                kept.copy()

    def _keep(self, value: Any, what: str, most_bytes: float, depth: int, most_items: float) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        items: Any = ()
        if isinstance(value, Tensor):
            self._keep_tensor(value, what, most_bytes)
        elif isinstance(value, Module):
            for buffer in value._buffers.values():
                if buffer is not None:
                    self._keep(buffer, "a buffer", inf, 0, 0)
            self.keep_bindings(value)
            items, depth = (
                [*value._modules.values(), *value._parameters.values(), *vars(value).values()],
                _DEEPEST_NESTING,
            )
        elif isinstance(value, (Optimizer, LRScheduler)):
            self.keep_bindings(value)
            items, what, depth = vars(value).values(), OPTIMIZER_STATE, _DEEPEST_NESTING
            most_bytes, most_items = self._most_optimizer_bytes, inf
        elif isinstance(value, CONTAINERS):
            self._containers.append((value, list(value.items()) if isinstance(value, dict) else list(value)))
            if len(value) <= most_items:
                items = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            items = value if len(value) <= most_items else ()
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.nbytes <= MOST_ATTRIBUTE_BYTES:
                self._restorers.append(partial(numpy.copyto, value, value.copy()))
            elif value.flags.writeable and not isinstance(value, numpy.memmap):  # a file may be of any size
                self._large_arrays.append(value)
        elif is_record(value.__class__):
            slots = slots_of(value)
            self._restorers += [partial(object.__setattr__, value, *slot) for slot in slots.items()]
            if hasattr(value, "__dict__"):
                self.keep_bindings(value)
            items = contents_of(value)
        elif restorer := keep_generator(value):
            self._restorers.append(restorer)
        for item in items if depth else ():
            if type(item) in _ATOMS:
                continue
            if isinstance(item, CONTAINERS) and not item:  # every module has a dozen empty hook tables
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
            self._tensors.append(KeptTensor(tensor, _PARAMETER, copy=False))
            self.keep_bindings(tensor)
        else:
            copy = most_bytes == inf or (most_bytes > 0 and viewed_bytes(tensor) <= most_bytes)
            self._tensors.append(kept := KeptTensor(tensor, what, copy))
            if kept.requires_grad and not kept.had_history:
                self._leaves.append(tensor)


def _checksum(array: NDArray[Any]) -> int:
    checksum = 0
    for piece in numpy.nditer(array, ["external_loop", "buffered", "refs_ok"], buffersize=1 << 16):
        checksum = zlib.crc32(numpy.asarray(piece).tobytes(), checksum)
    return checksum


def _rebind_gradient(parameter: Tensor, reference: "weakref.ref[Tensor]") -> None:
    parameter.grad = reference()
