"""Finds writes to an unnamed copy that the same statement throws away, such as `x[mask].zero_()`."""

import dis
import sys
import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor, UntypedStorage

from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Clash, Memory, Write
from lightning_inplace.tracking.tensors import PLAIN_TYPES

_LONGEST_CALL = 16  # bytes from a call instruction, over its caches, to the next one


class LostWrites(Observer):
    """Only the latest write is watched: once another operation has run, the value may have been used."""

    def __init__(self, ledger: Ledger, notice: Callable[[Clash], None]) -> None:
        self._ledger = ledger
        self._notice = notice
        self._watch: object = None

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, memory: Memory) -> None:
        storage = memory()
        if not (memory.born and operation.targets) or write.by_out or write.shape_only:
            return
        # A storage that borrows its memory, or shares it, can die while the written values live on.
        if type(tensor) in PLAIN_TYPES and isinstance(storage, UntypedStorage) and storage.resizable():
            self._watch = weakref.ref(storage, partial(self._died, write))

    def _died(self, write: Write, _: object) -> None:
        if self._ledger.serial != write.serial:
            return
        frame, (code, offset) = sys._getframe(1), write.place.innermost
        if frame.f_code is code and 0 <= frame.f_lasti - offset <= _LONGEST_CALL:
            instruction = dis.opname[code.co_code[frame.f_lasti]]
            if instruction == "POP_TOP" or (frame.f_lasti == offset and instruction.startswith("STORE_S")):
                self._notice(Clash(None, [write], write.place, silent=True))
