"""What the recorder notes down: storages, and the saves and writes on each."""

import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any

from torch import Tensor, dtype

from lightning_inplace._torch.devices import StreamOrdered
from lightning_inplace._torch.tensors import Geometry, version_of, view_on
from lightning_inplace.tracking.places import Place


class Level(IntEnum):
    """How much of a step is intercepted. Each level sees all that the one before it does."""

    OFF = 0
    TRAPPED = 1  # the writes that are spelt as in-place methods
    WATCHED = 2  # every write, and which line made which node
    RECORDED = 3  # every save
    TRACKED = 4  # the evidence for an edit, the audit and the measurements too

    @property
    def sees_every_operation(self) -> bool:
        return self >= Level.RECORDED


class Owner(Enum):
    """Whose memory a storage is."""

    STEP = "step"
    BATCH = "batch"
    BUFFER = "buffer"
    PARAMETER = "parameter"


_OF_THE_STEP = Owner.STEP  # looking up a member of an enum is slow


class LiveSaves(list["weakref.ref[Save]"]):
    """Weak references to saves, oldest first. Several of the engine's threads may add and read at once."""

    _limit = 16

    def add(self, reference: "weakref.ref[Save]") -> None:
        self.append(reference)
        if (count := len(self)) > self._limit:
            self._limit = 2 * count  # so that no other thread starts to prune as well
            self[:count] = [each for each in self[:count] if each() is not None]
            self._limit = 2 * len(self) + 16

    def __bool__(self) -> bool:
        return any(map(weakref.ref.__call__, reversed(self)))

    def drop_dead_tail(self) -> bool:
        """Whether any is alive. It is quick when asked again, but only safe outside backward."""
        while len(self) and self[-1]() is None:
            self.pop()
        return len(self) > 0

    def newest_first(self) -> Iterator["Save"]:
        return filter(None, map(weakref.ref.__call__, reversed(self)))


class Storage(weakref.ref[Any]):
    """A weak reference to one of torch's storages, with its history."""

    __slots__ = (
        "born", "data_aliases", "exposure", "is_output", "labels", "last_write", "maker", "origin", "overwrite",
        "owner", "saves", "writes",
    )  # fmt: skip
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, untyped: object) -> None:
        self.born = 0  # the serial number of the operation that made it, or 0 if that was not seen
        self.maker: Place | None = None
        self.is_output = False
        self.owner = _OF_THE_STEP
        self.labels: dict[str, int] | None = None  # the parameters and buffers on it, with their ids
        self.saves: LiveSaves | None = None
        self.writes: dict[object, Write] | None = None  # the latest from each site, while a save may need it
        self.last_write: Write | None = None
        self.exposure: Place | None = None  # where it was handed to code that writes unseen, such as NumPy
        self.origin: Place | None = None  # where it was last split into views, or made a leaf
        self.data_aliases: tuple[weakref.ref[Tensor], ...] = ()  # from `.data`, each with a counter of its own
        self.overwrite: Overwrite | None = None

    def label(self, base: int = 0) -> str:
        """The name of the parameter or buffer with this id, since several can share a storage, or else of any."""
        labels = self.labels or {}
        return max(labels, key=lambda name: labels[name] == base, default="")

    def live_saves(self) -> Iterator["Save"]:
        """Newest first."""
        return iter(()) if self.saves is None else self.saves.newest_first()


@dataclass
class Overwrite:
    """The latest write to a storage that backups stand in for. Code that reads the storage directly gets none."""

    place: Place
    is_relied_on: bool  # a patch covers the write, or one of its backups has been used
    was_read_unchecked: bool = False


@dataclass
class Cost:
    """The memory that a set of backups adds to a step. Backups that share memory share this too."""

    nbytes: int


class Backup:
    """A copy of a saved tensor, made before a write could reach it."""

    __slots__ = ("_copy", "_version", "cost", "was_used")

    def __init__(self, tensor: Tensor, cost: Cost) -> None:
        self._copy = StreamOrdered(tensor)
        self._version = version_of(tensor)
        self.cost = cost
        self.was_used = False

    def read(self) -> Tensor | None:
        """None if code that was handed the copy in an earlier backward pass has written to it."""
        return self._copy.read() if version_of(self._copy.tensor) == self._version else None


class Save:
    """A tensor kept for backward. Autograd holds this record in the tensor's stead, so both live equally long.

    The tensor is in one of three places. Usually it is in `tensor`. Under the user's own hooks they hold it, and
    `geometry` says where it lies in its storage. A custom Function's node may keep it, and then it is only `watched`.
    """

    tensor: Tensor | None = None
    geometry: Geometry | None = None
    watched: "weakref.ref[Tensor] | None" = None
    node_slot: "tuple[weakref.ref[Any], int] | None" = None  # where the node keeps a watched tensor
    backup: Backup | None = None
    checksum: StreamOrdered | None = None
    first_write: "Write | None" = None
    first_read = 0  # the serial number at which backward first read it
    is_checksummed = False  # a checksum was taken, or found to be needless or impossible
    is_result = False  # an in-place operation saved what it wrote
    is_unused = False  # batch norm saves its running statistics, and has no use for them while training
    is_recomputed = False  # checkpointing drops it, and runs the operation again in backward
    is_read_again = False  # that second run read the original, so a copy of the save would not help
    had_history = False  # `tensor` had a node when it was saved
    has_other_history = False  # it was adopted after the write, so autograd takes it to come from that write
    in_backward = False
    obstacle = ""  # why its backup may not be used
    base = 0  # the id of the tensor, or of the one that it is a view of
    users_packing: tuple[object, Callable[[Any], Tensor]] | None = None  # if the user has hooked this one save
    shape: tuple[int, ...] = ()
    dtype: dtype

    def __init__(self, storage: Storage, place: Place, version: int, serial: int, slot: int) -> None:
        self.storage = storage
        self.place = place
        self.version = version
        self.serial = serial
        self.slot = slot

    @property
    def label(self) -> str:
        return self.storage.label(self.base)

    def held(self) -> Tensor | None:
        """The tensor, if a version check guards it."""
        return self.watched() if self.watched else self.tensor

    def values(self) -> Tensor | None:
        """What backward would read now, wherever it is kept."""
        if self.geometry is not None and (storage := self.storage()) is not None:
            return view_on(storage, self.dtype, self.geometry)
        return self.held()

    def is_stale(self) -> bool:
        """Whether it would fail the version check."""
        tensor = self.held()
        if tensor is None:  # the original is dropped once a write has made a backup necessary
            return self.backup is not None and self.geometry is None
        return version_of(tensor) != self.version

    def later_writes(self) -> list["Write"]:
        """The first write since the save, and then the latest from each other site."""
        now = (self.serial, self.version)
        first = self.first_write
        writes = [write for write in list((self.storage.writes or {}).values()) if (write.serial, write.version) > now]
        if first is not None:
            writes = [first, *(write for write in writes if write.place.key != first.place.key)]
        writes = [write for write in writes if not write.weights or self.base in write.weights] or writes
        return sorted(writes, key=lambda write: (write is not first, write.serial))

    def without_tensors(self) -> "Save":
        """A copy of the record that can be kept with no cost in memory."""
        record = copy.copy(self)
        record.tensor = None
        record.backup = None
        record.checksum = None
        record.users_packing = None
        return record


@dataclass(eq=False)
class Write:
    """One in-place write. It is `counted` if it moved the version that the saves on its storage are checked by."""

    place: Place
    serial: int = 0
    version: int = 0
    counted: bool = True
    shape_only: bool = False
    by_argument: bool = False  # inplace=True was passed
    by_module_flag: bool = False
    by_out: bool = False
    is_declared: bool = False  # by a collective, or by an operator's schema
    to_leaf: bool = False
    to_activation: bool = False  # its target was part of a graph before the write
    has_operand: bool = False  # it takes its values from another tensor
    is_under_grad: bool = True
    to_part: bool = False  # its target is smaller than the storage
    weights: frozenset[int] = frozenset()  # the ids of the parameters that it wrote to, if any
    level: Level = Level.TRAPPED  # the least that would see it in time for a backup


@dataclass(eq=False)
class Fault:
    """One fault as recorded. The report gathers the faults between two lines into one `Conflict`.

    With no `save`, a write was refused or lost. With no `writes`, none was seen, and `nearest` is the closest place.
    """

    save: Save | None
    writes: list[Write]
    nearest: Place
    silent: bool = False
    possible: bool = False
    beside: bool = False  # the save is part of a storage, and its own values are intact
    values_are_intact: bool = False  # the writes have left every value as it was
    origin: Place | None = None  # of a refused or lost write's target
    to_parameter: bool = False  # a refused write's target is one
    needs_clone: bool = False  # a write to a lost write's original would be a fault too
    is_freed: bool = False  # `nearest` saved it, and the backward pass in `writes` has freed it
    node: Any = None  # the node that holds the save, only until the failure is diagnosed
    had_backup: bool = False
    from_earlier_batch: bool = False
    from_earlier_update: bool = False  # the weights that it was computed from have been updated since
    current_version: int = 0
    nbytes: int = 0
    needed_by: str = ""
    refusal: str = ""  # PyTorch's message
    obstacle: str = ""  # why its repair was given up

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for the faults between the same lines."""
        return self.nearest.key, *(write.place.key for write in self.writes)


@dataclass
class InplaceUse:
    """One in-place site, over all the batches seen."""

    write: Write
    producer: str  # what made the tensor that it overwrites
    was_saved: bool = False
    was_tested: bool = False  # a whole backward pass has run since it first overwrote a saved tensor
    is_uncounted: bool = False  # it has written to a saved tensor with no new version
    copies_input: bool = False
    kept: bool = False
    spared_bytes: int = 0
    batch_bytes: int = 0
