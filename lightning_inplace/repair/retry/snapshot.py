"""The state before a step, kept so that the step can run again as if for the first time."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Container
from functools import partial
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
    ATOMS,
    attributes_of,
    container_type,
    contents_of,
    is_record,
    is_users_class,
    is_writable,
    refill,
    slots_of,
)
from lightning_inplace.repair.retry.fingerprint import Named
from lightning_inplace.repair.retry.kept_tensor import SMALL_BYTES, KeptTensor, Part
from lightning_inplace.repair.retry.randomness import GENERATORS, keep_generator, keep_randomness
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import Storage

# These limits keep a replay buffer or a table from slowing a healthy step.
_MOST_BYTES = 64 << 20  # of all tensors that are not small
_MOST_ATTRIBUTE_BYTES = 16 << 20
_FEW_ITEMS = 16  # a container this small is always opened
_MOST_ITEMS = 1024  # of all the others
_DEEPEST_NESTING = 6


class Snapshot(Observer):
    """What a step may change, kept so that `restore` can put it back and `lost` can name what it cannot.

    `skip` is an object never to look into, such as the Trainer. As the observer of a tracked step, it copies a large
    tensor just before a write to it, if there is room or `is_worth_copying` says so.

    Attributes:
        kept: The ids of all that it can put back.
        unkept: What it has come to and cannot put back, such as a function or a library's object.
    """

    def __init__(self, device: torch.device, skip: object, is_worth_copying: Callable[[], bool]) -> None:
        self.kept = {id(skip)}
        self.unkept: list[Named] = []
        self._is_worth_copying = is_worth_copying
        self._restorers = keep_randomness(device)
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[KeptTensor] = []
        self._lazy: list[Tensor] = []
        self._dropped_gradients: dict[int, weakref.ref[Tensor]] = {}
        self._bytes_left = _MOST_BYTES
        self._items_left = _MOST_ITEMS
        self._uncopied: dict[int, list[KeptTensor]] | None = None
        self._optimizer_steps: tuple[Callable[[], int], int] | None = None
        self._in_forward = True
        self._gradient_was_missed = False
        self._has_met_optimizer = False
        self._is_too_late = False
        self._saw_weights_written = False

    def keep(self, value: Any, part: Part = Part.ATTRIBUTE, depth: int = _DEEPEST_NESTING) -> None:
        """Tensors, modules, containers and the user's own objects, with what is in them."""
        kind: Any = type(value)  # a proxy may raise when it is asked for its class
        if kind in ATOMS or id(value) in self.kept:
            return
        if issubclass(kind, Tensor):
            self._keep_tensor(value, part)
        elif depth < 0:
            self.unkept.append(("a deeply nested object", value))
        elif (base := container_type(kind)) is not None:
            self._keep_container(value, base, part, depth)
        elif issubclass(kind, (Module, Optimizer, LRScheduler)):
            self.kept.add(id(value))
            self.keep_bindings(value)
            is_module = issubclass(kind, Module)
            for table in (own_buffers(value), own_children(value), own_parameters(value)) if is_module else ():
                if type(table) in (dict, OrderedDict):  # however large it is. A scripted module has wrappers instead.
                    self.kept.add(id(table))
                    self._containers.append((table, dict(table)))
                for member in list(table.values()):
                    self.keep(member, part)
            for item in (*vars(value).values(), kind):
                self.keep(item, part if is_module else Part.OPTIMIZER)
        elif issubclass(kind, numpy.ndarray):
            if is_writable(value) and self._can_afford(value.nbytes, part):
                self.kept.add(id(value))
                self._restorers.append(partial(numpy.copyto, value, value.copy()))
            else:
                self.unkept.append(("a large NumPy array", value))
        elif issubclass(kind, GENERATORS):
            self.kept.add(id(value))
            self._restorers.append(keep_generator(value))
        elif is_record(kind):
            self.kept.add(id(value))
            self._restorers += [partial(object.__setattr__, value, *slot) for slot in slots_of(value).items()]
            self.keep_bindings(value)
            for item in (*(contents_of(value) or ()), kind):
                self.keep(item, part, depth - 1)
        else:  # a library's object may stand for a file or a server
            self.unkept.append((f"a {kind.__name__} object", value))

    def keep_bindings(self, owner: object) -> None:
        """Which object each attribute names, and nothing about those objects."""
        if (attributes := attributes_of(owner)) is not None:
            self._containers.append((attributes, attributes.copy()))

    def stop_copying(self) -> None:
        """The step is over, or some of it has run unseen. Either way, it is too late to copy what is written to."""
        self._is_too_late = True

    def keep_gradients(self, about_to_be_dropped: Container[int] = ()) -> None:
        """Holding a gradient that zero_grad is about to drop would double the memory for gradients."""
        for parameter in [kept.tensor for kept in self._tensors if _is_leaf(kept)]:
            gradient = parameter.grad
            if gradient is not None and id(parameter) in about_to_be_dropped:
                reference = weakref.ref(gradient)
                self._dropped_gradients[id(parameter)] = reference
                self._restorers.append(partial(_rebind_gradient, parameter, reference))
                continue
            if gradient is not None:
                self._tensors.append(kept := KeptTensor(gradient, Part.GRADIENT))
                kept.copy()
            self._restorers.append(partial(setattr, parameter, "grad", gradient))

    def watch_optimizer_steps(self, count: Callable[[], int]) -> None:
        """A fused optimizer moves no version, so if a step of it was not seen, only the count shows it."""
        self._optimizer_steps = count, count()

    def writing(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        if operation.place.in_optimizer and not self._has_met_optimizer:  # a fused one does not show all its targets
            self.optimizer_started()
        if self._uncopied is None:
            self._uncopied = {}
            for kept in self._tensors:
                if kept.values is None:
                    self._uncopied.setdefault(id(raw_storage(kept.tensor)), []).append(kept)
        for kept in self._uncopied.pop(id(storage()), ()):
            self._before_write(kept)

    def optimizer_started(self) -> None:
        self._has_met_optimizer = True
        for kept in () if self._is_too_late else self._tensors:
            if kept.part is Part.OPTIMIZER or (_is_leaf(kept) and kept.tensor.grad is not None):
                self._before_write(kept)

    def reading_grad(self, tensor: Tensor) -> None:
        if self._in_forward and (reference := self._dropped_gradients.pop(id(tensor), None)) is not None:
            self._restorers.append(partial(setattr, tensor, "grad", reference()))
            self._gradient_was_missed |= self._is_too_late and reference() is None

    def backward_started(self, call: Call) -> None:
        self._in_forward = False

    def lost(self) -> list[Part]:
        """What the step has changed for good, `unkept` aside."""
        lost = [Part.OLD_GRAPH if kept.had_history else kept.part for kept in self._tensors if kept.is_lost()]
        steps = self._optimizer_steps
        if steps and not self._saw_weights_written and steps[0]() != steps[1]:
            lost.append(Part.OPTIMIZER)
        if not all(map(is_lazy, self._lazy)):
            lost.append(Part.LAZY_MODULE)
        if self._gradient_was_missed:
            lost.append(Part.OLD_GRADIENTS)
        return list(dict.fromkeys(lost))

    def restore(self) -> None:
        self._in_forward = True
        for container, contents in self._containers:
            refill(container, contents)
        for kept in self._tensors:
            kept.restore()
        for restorer in self._restorers:
            restorer()

    def _before_write(self, kept: KeptTensor) -> None:
        may_copy = not (kept.written or self._is_too_late)
        if may_copy and (self._is_worth_copying() or self._can_afford(viewed_bytes(kept.tensor), kept.part)):
            kept.copy()
        kept.written = True
        self._saw_weights_written |= kept.part is Part.PARAMETER and kept.values is not None

    def _keep_container(self, container: Any, base: Any, part: Part, depth: int) -> None:
        kind = type(container)
        length = base.__len__(container)
        if length > _FEW_ITEMS and part not in (Part.OPTIMIZER, Part.LOOP):
            if length > self._items_left:
                self.unkept.append(("the items of a large container", container))
                return
            self._items_left -= length
        self.kept.add(id(container))
        contents: Any = ()
        if base is dict:
            contents = dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(container)) if length else {}
        elif length:
            contents = list(base.__iter__(container))
        if base is not tuple:
            self._containers.append((container, contents))
        for item in contents.values() if base is dict else contents:
            self.keep(item, part, depth - 1)
        if kind is not base and is_users_class(kind):  # type: ignore[arg-type, unused-ignore]
            self.keep(attributes_of(container), part, depth)

    def _keep_tensor(self, tensor: Tensor, part: Part) -> None:
        self.kept.add(id(tensor))
        is_plain = type(tensor) is Tensor  # the other two checks are slow
        if not is_plain and is_lazy(tensor):
            self._lazy.append(tensor)
        elif tensor.is_inference() or tensor.is_meta:
            return
        elif not is_plain and isinstance(tensor, Parameter):
            self._tensors.append(KeptTensor(tensor, Part.PARAMETER))
            self.keep_bindings(tensor)
        else:
            self._tensors.append(kept := KeptTensor(tensor, part))
            if part is not Part.OPTIMIZER and self._can_afford(viewed_bytes(tensor), part):
                kept.copy()

    def _can_afford(self, nbytes: int, part: Part) -> bool:
        """If so, the bytes are spent."""
        if nbytes <= SMALL_BYTES:
            return True
        if nbytes > min(self._bytes_left, _MOST_BYTES if part is Part.BATCH else _MOST_ATTRIBUTE_BYTES):
            return False
        self._bytes_left -= nbytes
        return True


def _is_leaf(kept: KeptTensor) -> bool:
    return kept.part is Part.PARAMETER or (kept.requires_grad and not kept.had_history)


def _rebind_gradient(parameter: Tensor, reference: "weakref.ref[Tensor]") -> None:
    parameter.grad = reference()
