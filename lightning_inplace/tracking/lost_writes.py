"""Finds writes to an unnamed copy that the same statement throws away, such as `x[mask].zero_()`."""

import dis
import sys
import weakref
from collections import deque
from functools import partial
from operator import attrgetter
from types import CodeType

from torch import Tensor, UntypedStorage

from lightning_inplace._torch.state import MODES_SEE_INDEXING
from lightning_inplace._torch.tensors import PLAIN_TYPES
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Fault, Storage, Write

_LONGEST_CALL = 16  # bytes from a call instruction, over its caches, to the next one
_COPY_THEIR_DATA = ("tensor", "as_tensor", "asarray")
_instruction_of = attrgetter("f_code", "f_lasti")


class LostWrites(Observer):
    """Notes where the storage of the latest write is freed. Once another operation has run, the value may be in use."""

    def __init__(self) -> None:
        self._watch: object = None
        self._deaths: list[tuple[Write, tuple[CodeType, int]]] = []
        self._faults: list[Fault] = []
        self._factory_calls: deque[int] = deque(maxlen=8)  # the serial numbers of the latest

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        self._judge_deaths()
        untyped = storage()
        may_be_new = storage.born or not MODES_SEE_INDEXING
        if not (may_be_new and operation.targets) or write.by_out or write.shape_only:
            return
        if storage.born in self._factory_calls:  # `torch.empty(3).uniform_()` has no original that it was meant for
            return
        if write.place.in_stock_module:  # a network that is called for its side effects may end in such a layer
            return
        # A storage that borrows its memory, or shares it, can die while the written values live on.
        if type(tensor) in PLAIN_TYPES and isinstance(untyped, UntypedStorage) and untyped.resizable():
            # Ctrl-C is lost if it arrives inside a callback that is written in Python. So this one is a lazy chain of
            # built-ins: when it is called, it notes the instruction that is running.
            instructions = map(_instruction_of, map(sys._getframe, [0]))
            note_death = map(self._deaths.append, zip([write], instructions, strict=True))
            self._watch = weakref.ref(untyped, partial(next, note_death))

    def starting(self, operation: Operation) -> None:
        self._watch = None
        if not (operation.tensors or operation.op.name in _COPY_THEIR_DATA):
            self._factory_calls.append(operation.serial)

    def take_faults(self) -> list[Fault]:
        self._judge_deaths()
        faults, self._faults = self._faults, []
        return faults

    def _judge_deaths(self) -> None:
        while self._deaths:
            write, (running_code, running_offset) = self._deaths.pop()
            code, offset = write.place.innermost
            if running_code is code and 0 <= running_offset - offset <= _LONGEST_CALL:
                instruction = dis.opname[code.co_code[running_offset]]
                if instruction == "POP_TOP" or (running_offset == offset and instruction.startswith("STORE_S")):
                    self._faults.append(Fault(None, [write], write.place, silent=True))
