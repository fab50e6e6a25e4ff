"""Finds writes to an unnamed copy that the same statement throws away, such as `x[mask].zero_()`."""

import dis
import sys
import weakref
from collections import deque
from functools import partial
from operator import attrgetter
from threading import get_ident
from types import CodeType

from torch import Tensor, UntypedStorage, is_grad_enabled

from lightning_inplace._torch.state import MODES_SEE_INDEXING
from lightning_inplace._torch.tensors import PLAIN_TYPES, base_of, is_dense
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Fault, Storage, Write

_LONGEST_CALL = 16  # bytes from a call instruction, over its caches, to the next one
_COPY_THEIR_DATA = ("tensor", "as_tensor", "asarray")
_instruction_of = attrgetter("f_code", "f_lasti")


class LostWrites(Observer):
    """Notes where the storage of the latest write is freed. Once another operation has run, the value may be in use."""

    def __init__(self) -> None:
        self._watch: object = None
        self._deaths: list[tuple[Fault, tuple[CodeType, int]]] = []
        self._faults: list[Fault] = []
        self._factory_calls: deque[int] = deque(maxlen=8)  # the serial numbers of the latest
        # Where a tensor was indexed, its storage, whether it is a leaf that may not be written, and if it is expanded.
        self._indexings: deque[tuple[Place, Storage, bool, bool]] = deque(maxlen=8)

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        self._judge_deaths()
        untyped = storage()
        may_be_new = storage.born or not MODES_SEE_INDEXING
        if not (may_be_new and operation.targets) or write.by_out or write.shape_only or write.is_declared:
            return
        if storage.born in self._factory_calls:  # `torch.empty(3).uniform_()` has no original that it was meant for
            return
        if write.place.in_stock_module:  # a network that is called for its side effects may end in such a layer
            return
        # A storage that borrows its memory, or shares it, can die while the written values live on.
        if type(tensor) in PLAIN_TYPES and isinstance(untyped, UntypedStorage) and untyped.resizable():
            # Ctrl-C is lost if it arrives inside a callback that is written in Python. So this one is a lazy chain of
            # built-ins: when it is called, it notes the instruction that is running. A device's thread may have none.
            frames = map(dict.get, iter(sys._current_frames, None), [get_ident()])
            instructions = map(_instruction_of, filter(None, frames))
            fault = self._fault(operation, write, tensor, storage)
            note_death = map(self._deaths.append, zip([fault], instructions, strict=False))
            self._watch = weakref.ref(untyped, partial(next, note_death))

    def starting(self, operation: Operation) -> None:
        self._watch = None
        if not (operation.tensors or operation.op.name in _COPY_THEIR_DATA):
            self._factory_calls.append(operation.serial)
        elif operation.op.name == "__getitem__" and type(tensor := operation.args[0]) in PLAIN_TYPES:
            is_leaf = is_grad_enabled() and (base := base_of(tensor)).requires_grad and base.is_leaf
            is_expanded = not is_dense(tensor) or 0 in tensor.stride()
            self._indexings.append((operation.place, operation.storages[0], is_leaf, is_expanded))

    def take_faults(self) -> list[Fault]:
        self._judge_deaths()
        faults = self._faults
        self._faults = []
        return faults

    def _fault(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> Fault:
        """Its `origin` is the indexing that made the copy, if an assignment there could take the write's place."""
        fault = Fault(None, [write], write.place, silent=True)
        for place, original, is_leaf, is_expanded in list(self._indexings):
            # An original that has died was a copy too. Unlike a method, an assignment converts no tensor.
            if place.serial == storage.born and original() is not None and original not in operation.storages:
                is_alike = all((each.dtype, each.device) == (tensor.dtype, tensor.device) for each in operation.tensors)
                fault.origin = place if is_alike else None
                fault.to_parameter = is_leaf
                fault.needs_clone = bool(original.saves or is_expanded or (original.origin and not is_leaf))
        return fault

    def _judge_deaths(self) -> None:
        while self._deaths:
            fault, (running_code, running_offset) = self._deaths.pop()
            code, offset = fault.nearest.innermost
            if running_code is code and 0 <= running_offset - offset <= _LONGEST_CALL:
                instruction = dis.opname[code.co_code[running_offset]]
                if instruction == "POP_TOP" or (running_offset == offset and instruction.startswith("STORE_S")):
                    self._faults.append(fault)
