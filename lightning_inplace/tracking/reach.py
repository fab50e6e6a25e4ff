"""Walks the graph: which saves a backward pass would read, and which weights a node leads back to.

The graph is walked only once a saved tensor is known to be stale, or a graph to be older than tracking.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inplace._torch.graph import node_number, packed_values_of, stagger_release
from lightning_inplace._torch.tensors import node_of
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Save

WATCHED_SAVES = "lightning_inplace.watched"


@dataclass
class BackwardPass:
    """One run of the autograd engine. Roots and inputs are tensors or gradient edges."""

    roots: Sequence[Any]
    inputs: Sequence[Any]
    accumulates: bool
    keeps_graph: bool = False
    failed_save: Save | None = None
    # For each set of optimizers that have stepped, the nodes known to lead to none of their weights.
    unstepped_nodes: dict[frozenset[int], set[Any]] = field(default_factory=dict)


@dataclass
class FailedPass:
    """A backward pass that has just raised, and where it was called."""

    backward: BackwardPass
    place: Place


@dataclass
class Reader:
    """The node that holds a save. A custom Function may leave its saves unread, so it is not `certain`."""

    node: Any
    certain: bool

    @property
    def name(self) -> str:
        return "" if self.node is None else str(self.node.name())


def readers(passes: Iterable[BackwardPass], saves: list[Save]) -> dict[Save, Reader]:
    """Those of `saves` that the passes would reach."""
    wanted = set(saves)
    found = {}
    sealed: list[Any] = []  # nodes that do not show what they hold
    for backward in passes if saves else ():
        for node in executed_nodes(backward):
            if type(node).__name__ in ("CopySlices", "CppFunction"):
                sealed.append(node)
            for save in _saves_of(node):
                if save in wanted:
                    found[save] = Reader(node, certain=not isinstance(node, BackwardCFunction))
    sealed.sort(key=node_number)
    for save in wanted - found.keys():
        index = bisect_left(sealed, save.place.first_node, key=node_number)
        if index < len(sealed) and node_number(node := sealed[index]) < save.place.end_node:
            found[save] = Reader(node, certain=node.name().endswith("CopySlices") and not save.in_backward)
        elif save.place.op == "checkpoint":  # its inputs are saved on no node
            found[save] = Reader(None, certain=False)
    return found


def leaves_behind(node: Any, visited: set[Any]) -> list[Tensor]:
    """The leaf tensors that gradient flows to from this node. It skips the nodes in `visited`, and adds the rest."""
    reached = nodes_behind([node], visited)
    return [each.variable for each in reached if not each.next_functions and hasattr(each, "variable")]


def nodes_behind(roots: Iterable[Any], visited: set[Any]) -> list[Any]:
    """The roots and all that they lead to. It skips the nodes in `visited`, and adds the rest."""
    reached = []
    pending = list(set(roots) - visited)
    visited.update(pending)
    while pending:
        reached.append(each := pending.pop())
        fresh = {child for child, _ in each.next_functions if child is not None and child not in visited}
        visited.update(fresh)
        pending += fresh
    stagger_release(reached)
    return reached


def _node_of(edge: Any) -> Any:
    """None for a leaf. To ask for its node would take a view of it, which a sparse tensor does not have."""
    return node_of(edge) if isinstance(edge, Tensor) else edge.node


def root_nodes(backward: BackwardPass) -> list[Any]:
    return [node for node in map(_node_of, backward.roots) if node is not None]


def executed_nodes(backward: BackwardPass) -> set[Any]:
    pending = root_nodes(backward)
    parents: dict[Any, list[Any]] = {node: [] for node in pending}
    while pending:
        node = pending.pop()
        for child, _ in node.next_functions:
            if child is not None:
                if child not in parents:
                    parents[child] = []
                    pending.append(child)
                parents[child].append(node)
    stagger_release(parents)
    if not backward.inputs:
        return set(parents)
    leaves = {id(each) for each in backward.inputs}
    pending = [node for node in map(_node_of, backward.inputs) if node in parents]
    pending += [node for node in parents if not node.next_functions and id(getattr(node, "variable", None)) in leaves]
    needed = set(pending) if backward.accumulates else set()
    while pending:
        fresh = [parent for parent in parents[pending.pop()] if parent not in needed]
        needed.update(fresh)
        pending += fresh
    return needed


def reaches_node_before(backward: BackwardPass, number: int) -> bool:
    return any(node_number(node) < number for node in executed_nodes(backward))


def _saves_of(node: Any) -> Iterator[Save]:
    if isinstance(node, BackwardCFunction):
        yield from node.metadata.get(WATCHED_SAVES, ())
    yield from (packed for packed in packed_values_of(node) if isinstance(packed, Save))
