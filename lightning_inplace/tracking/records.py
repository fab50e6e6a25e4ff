"""What the recorder notes down: blocks of memory, and the saves and writes on each."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from lightning_inplace.tracking.places import Place

if TYPE_CHECKING:
    from torch import Tensor, dtype

# Offset, shape and strides.
Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]


class Owner(Enum):
    STEP = "step"
    BATCH = "batch"
    BUFFER = "buffer"
    PARAMETER = "parameter"


class LiveSaves(list["weakref.ref[Save]"]):
    """Saves in their order, for as long as autograd keeps them."""

    _limit = 16

    def add(self, reference: "weakref.ref[Save]") -> None:
        self.append(reference)
        if len(self) > self._limit:
            self[:] = [each for each in self if each() is not None]
            self._limit = 2 * len(self) + 16

    def __bool__(self) -> bool:
        while len(self) and self[-1]() is None:
            self.pop()
        return len(self) > 0

    def newest_first(self) -> Iterator["Save"]:
        return (save for reference in reversed(self) if (save := reference()) is not None) if self else iter(())


class Memory(weakref.ref[Any]):
    """A weak reference to a storage, with its history. Defaults sit on the class, since most are never set."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    key: int
    born = 0  # the serial number of the operation that made it, or 0 if that was not seen
    is_output = False
    owner = Owner.STEP
    label = ""
    saves: LiveSaves | None = None
    writes: "dict[object, Write] | None" = None  # the latest from each site, while saves are alive
    last_write: "Write | None" = None
    exposure: Place | None = None  # where it was handed to code that writes unseen, such as NumPy
    has_data_alias = False

    def live_saves(self) -> Iterator["Save"]:
        return iter(()) if self.saves is None else self.saves.newest_first()


class Save:
    """A tensor kept for backward. Autograd holds the record in the tensor's stead, so both live equally long."""

    tensor: "Tensor | None" = None  # None if it is the user's hooks, or autograd itself, that hold it
    watched: "weakref.ref[Tensor] | None" = None  # autograd holds and checks it
    geometry: Geometry | None = None  # the user's hooks hold it
    fingerprint: int | None = None
    first_write: "Write | None" = None
    disturbed = False  # a write has come near it
    is_result = False  # an in-place operation saved what it wrote
    in_backward = False
    is_read_again = False  # checkpointing recomputes from the original, so a copy of the save would not help
    shape: tuple[int, ...] = ()
    dtype: "dtype"

    def __init__(self, memory: Memory, place: Place, version: int, serial: int, step: int, slot: int) -> None:
        self.memory = memory
        self.place = place
        self.version = version
        self.serial = serial
        self.step = step
        self.slot = slot

    def held(self) -> "Tensor | None":
        return self.watched() if self.watched else self.tensor

    def later_writes(self) -> list["Write"]:
        now = (self.serial, self.version)
        writes = [write for write in (self.memory.writes or {}).values() if (write.serial, write.version) > now]
        first = self.first_write
        return sorted(writes, key=lambda write: (first is None or write.place.key != first.place.key, write.serial))


@dataclass(eq=False)
class Write:
    """One in-place write. It is `counted` if it moved the version that the saves of this memory are checked by."""

    place: Place
    serial: int = 0
    version: int = 0
    counted: bool = True
    shape_only: bool = False
    by_argument: bool = False  # inplace=True was passed
    by_module_flag: bool = False
    by_out: bool = False
    to_leaf: bool = False
    outside_graph: bool = False  # under no_grad, to a tensor that requires grad
    fresh_saved_bytes: int = 0  # what the operation itself allocated and saved, such as a mask


@dataclass
class Clash:
    """A fault as recorded. With no `save`, a write was refused or lost. With no `writes`, none was seen."""

    save: Save | None
    writes: list[Write]
    nearest: Place
    silent: bool = False
    possible: bool = False
    beside: bool = False  # the save is part of a storage, and its values are intact
    current_version: int = 0
    nbytes: int = 0
    needed_by: str = ""
    refusal: str = ""  # PyTorch's message


@dataclass
class InplaceUse:
    """One in-place site, over all the batches seen."""

    write: Write
    producer: str  # what made the tensor that it overwrites
    was_saved: bool = False
    copies_input: bool = False
    kept: bool = False
    spared_bytes: int = 0
    batch_bytes: int = 0
