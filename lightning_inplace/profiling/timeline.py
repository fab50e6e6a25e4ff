"""One batch's memory over time, as plain records: the moments, the blocks of memory, and the calls of modules."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lightning_inplace.report import MemoryParts
from lightning_inplace.tracking.places import Call, Place
from lightning_inplace.tracking.records import Storage

NEVER = sys.maxsize
_MOST_POINTS_REPORTED = 240


class Block(weakref.ref[Any]):
    """A weak reference to a storage that a step has allocated. Moments are indices into the timeline's points."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    storage: Storage
    nbytes = 0
    born = -1  # in an earlier batch
    died = NEVER
    is_activation = False
    # The numbers of the first nodes of the oldest and the newest operation that saved it.
    oldest_saver = NEVER
    newest_saver = -1


@dataclass(slots=True)
class Point:
    """One operation, one node of a backward pass, or an optimizer's step. The parts are those at its `highest`."""

    phase: str
    path: tuple[str, ...]
    start: int
    highest: int
    activation_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    node: int = -1


@dataclass(eq=False)
class ModuleRun:
    """One call of a module in a forward pass. It made the points and the nodes from each first to each end."""

    call: Call
    first_point: int
    first_node: int
    first_serial: int
    inputs: list[Storage]
    end_point: int = NEVER
    end_node: int = NEVER
    end_serial: int = NEVER
    outputs: list[Storage] = field(default_factory=list)
    input_could_be_written: bool = False  # autograd would allow a write to its one argument
    input_is_view: bool = False
    side_effect: str = ""  # why its forward cannot run twice, in words
    updates_statistics: bool = False


@dataclass
class InPlaceRun:
    """One in-place write to an activation, made at `point`. `whole_bytes` is the size of all its storage."""

    place: Place
    storage: Storage
    point: int
    nbytes: int
    whole_bytes: int
    element_bytes: int
    device: Any
    is_view: bool
    copies_input: bool  # for backward, so that it spares nothing
    addend_maker: Place | None  # for a sum, the operation that made its other term


@dataclass
class Timeline:
    """What was measured of one batch. `constant_bytes` is held throughout, and is not yet in the points' figures."""

    points: list[Point] = field(default_factory=list)
    blocks: dict[Storage, Block] = field(default_factory=dict)
    runs: list[ModuleRun] = field(default_factory=list)
    writes: list[InPlaceRun] = field(default_factory=list)
    last_writes: dict[Storage, int] = field(default_factory=dict)  # by serial number
    # The serial numbers at which a tensor was read and was made, if it was then written to before backward.
    overwritten_reads: list[tuple[int, int]] = field(default_factory=list)
    parameter_bytes: int = 0
    constant_bytes: int = 0
    unknown_at_end: int = NEVER  # what the allocator then holds beside activations, gradients and optimizer state
    failed_point: int = -1  # the latest at which an allocation failed
    ran_out: bool = False  # that failure has ended the batch

    def peak_index(self) -> int:
        if self.ran_out:
            return self.failed_point
        return max(range(len(self.points)), key=lambda index: self.points[index].highest)

    def peak_bytes(self) -> int:
        return self.parts_at(self.peak_index()).total_bytes

    def parts_at(self, index: int) -> MemoryParts:
        """Within a backward pass, when a tensor comes or goes is an estimate. So each part is held to what is left."""
        point = self.points[index]
        left = max(point.highest + self.constant_bytes, 0)
        parts = []
        for nbytes in (self.parameter_bytes, point.optimizer_bytes, point.gradient_bytes, point.activation_bytes):
            parts.append(min(max(nbytes, 0), left))
            left -= parts[-1]
        parameters, state, gradients, activations = parts
        module = point.path[-1] if point.path else ""
        return MemoryParts(point.phase, module, parameters, gradients, state, activations, left)

    def count_unseen_as_activations(self) -> None:
        """For compiled code, whose saves have no record: what rises above the batch's lowest level is activations."""
        unknown = [
            each.start - each.activation_bytes - each.gradient_bytes - each.optimizer_bytes for each in self.points
        ]
        lowest = min(*unknown, self.unknown_at_end)
        for point, nbytes in zip(self.points, unknown, strict=True):
            point.activation_bytes += nbytes - lowest if point.phase != "optimizer" else 0

    def activations_at(self, index: int) -> Counter[str | None]:
        """The bytes of the activations that are alive, by the module that made them. None is the loop's own code."""
        found: Counter[str | None] = Counter()
        for block in self.blocks.values():
            if block.is_activation and 0 <= block.born <= index < block.died:
                path = self.points[block.born].path
                found[path[-1] if path else None] += block.nbytes
        return found

    def thinned(self) -> list[MemoryParts]:
        """The highest point of each run of neighbours. An optimizer's step is too short to lose that way."""
        stride = -(-len(self.points) // _MOST_POINTS_REPORTED)
        points = self.points
        chosen: dict[tuple[int, str], int] = {}
        for index, point in enumerate(points):
            key = index // stride, point.phase
            if key not in chosen or point.highest > points[chosen[key]].highest:
                chosen[key] = index
        return [self.parts_at(index) for index in sorted({*chosen.values(), self.peak_index()})]
