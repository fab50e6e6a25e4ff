"""The watch's record of which call site made each node of the graph. Its size never changes."""

from array import array
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from lightning_inplace._torch.graph import node_number
from lightning_inplace.tracking.node_log import made_nodes
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import CallSite, Place
from lightning_inplace.tracking.reach import BackwardPass, root_nodes

MOST_OPERATIONS = 1 << 17
_MOST_PASSES = 64


class FreeingPass(NamedTuple):
    """A backward pass that freed its graph, and the number of the newest node in that graph."""

    place: Place
    newest_node: int


class Journal(Observer):
    """The latest operations that made nodes, in a ring. An entry is three numbers and a call site that many share."""

    def __init__(self) -> None:
        self._sites: list[CallSite | None] = []
        self._serials = array("q")
        self._first_nodes = array("q")
        self._end_nodes = array("q")
        self._count = 0
        self._count_at_overflow = 0
        self._generation = 0
        self.freeing_passes: deque[FreeingPass] = deque(maxlen=_MOST_PASSES)

    @property
    def is_open(self) -> bool:
        return bool(self._sites)

    def open(self) -> None:
        """Takes the memory, which a run that is never watched does not need."""
        if not self._sites:
            self._sites = [None] * MOST_OPERATIONS
            self._serials = array("q", [0]) * MOST_OPERATIONS
            self._first_nodes = array("q", self._serials)
            self._end_nodes = array("q", self._serials)

    def add(self, site: CallSite, serial: int, first_node: int, end_node: int) -> None:
        index = self._count % MOST_OPERATIONS
        self._sites[index] = None  # until the numbers are in, since Ctrl-C may come between these lines
        self._serials[index] = serial
        self._first_nodes[index] = first_node
        self._end_nodes[index] = end_node
        self._sites[index] = site
        self._count += 1

    def finished(self, operation: Operation, result: object) -> None:
        if self._sites and made_nodes(operation):
            place = operation.place
            self.add(place.call_site, place.serial, place.first_node, int(place.end_node))

    def place_of(self, node: int) -> Place | None:
        """That of the operation that made this node."""
        counts = range(max(self._count - MOST_OPERATIONS, 0), self._count)
        position = bisect_right(counts, node, key=lambda count: self._first_nodes[count % MOST_OPERATIONS])
        index = counts[position - 1] % MOST_OPERATIONS if position else None
        if index is None or node >= self._end_nodes[index] or (site := self._sites[index]) is None:
            return None
        return Place(site, self._serials[index], self._first_nodes[index], self._end_nodes[index])

    def add_pass(self, place: Place, backward: BackwardPass) -> None:
        if not backward.keeps_graph:
            self.freeing_passes.append(FreeingPass(place, max(map(node_number, root_nodes(backward)), default=-1)))

    def drop_old_sites(self, generation: int) -> None:
        """For a program that keeps meeting new call sites, which the ring would otherwise hold by the thousand."""
        if generation == self._generation:
            return
        self._generation = generation
        for count in range(max(self._count - MOST_OPERATIONS, 0), self._count_at_overflow):
            self._sites[count % MOST_OPERATIONS] = None
        self._count_at_overflow = self._count

    def places(self, oldest_node: int) -> list[Place]:
        """Those of the operations that made this node and the later ones."""
        entries = zip(self._sites, self._serials, self._first_nodes, self._end_nodes, strict=True)
        return [Place(site, serial, first, end) for site, serial, first, end in entries if site and end > oldest_node]
