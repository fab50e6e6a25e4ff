"""Which operation made each node of the graph. It keeps no node and no tensor, only places."""

from bisect import bisect_right
from collections import deque
from typing import Any

from lightning_inplace._torch.graph import node_number
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import BACKWARD, Operation
from lightning_inplace.tracking.places import Place

_MOST_PLACES_IN_A_BATCH = 200_000


class NodeLog(Observer):
    """The places of the operations that made nodes in this batch, the one before, and the first.

    A graph that is kept too long fails in the very next batch, or else was built once, before the loop.
    """

    def __init__(self) -> None:
        self._batches: list[deque[Place]] = [deque(maxlen=_MOST_PLACES_IN_A_BATCH)]

    def begin_batch(self) -> None:
        if self._batches[-1]:
            # A plain loop's batch is known to have begun only after its first lines, so one more is kept.
            self._batches[1:] = [*self._batches[1:][-2:], deque(maxlen=_MOST_PLACES_IN_A_BATCH)]

    def finished(self, operation: Operation, result: object) -> None:
        # With `create_graph`, a backward pass makes nodes too.
        if made_nodes(operation) or (
            operation.op is BACKWARD and operation.place.end_node > operation.place.first_node
        ):
            self._batches[-1].append(operation.place)

    def places(self) -> list[Place]:
        return [place for batch in self._batches for place in batch]


def made_nodes(operation: Operation) -> bool:
    """False in backward too, where the engine's threads number their nodes apart."""
    return operation.place.end_node > operation.place.first_node and not operation.in_backward


class NodeIndex:
    """Looks up the place that made a node."""

    def __init__(self, places: list[Place]) -> None:
        self.places = sorted(places, key=lambda place: place.first_node)
        self._starts = [place.first_node for place in self.places]

    def place_of(self, node: Any) -> Place | None:
        """None for a node that was made before tracking began, or too long ago."""
        number = node_number(node)
        index = bisect_right(self._starts, number) - 1
        if index >= 0 and number < self.places[index].end_node:
            return self.places[index]
        # Reading `x.T` makes a node but is no recorded operation, so it counts with the one that comes next.
        is_transpose = node.name().startswith(("Permute", "Transpose"))
        return self.places[index + 1] if is_transpose and 0 <= index < len(self.places) - 1 else None
