"""Which saves a backward pass would read. The graph is walked only once a saved tensor is known to be stale."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from lightning_inplace.tracking.node_saves import parcels_of
from lightning_inplace.tracking.records import Save

WATCHED_SAVES = "lightning_inplace.watched"
_RELEASE_STRIDE = 101
_SAFE_DEPTH = 2000


@dataclass
class BackwardPass:
    """The engine's arguments. Roots and inputs are tensors or gradient edges."""

    roots: Sequence[Any]
    inputs: Sequence[Any]
    accumulates: bool


@dataclass
class Reader:
    """The node that holds a save. A custom Function may leave its saves unread, so it is not `certain`."""

    name: str
    certain: bool


def readers(passes: Iterable[BackwardPass], saves: list[Save]) -> dict[Save, Reader]:
    """Those of `saves` that the passes would reach."""
    wanted, found = set(saves), {}
    sealed: list[tuple[int, str]] = []  # nodes that do not show what they hold
    for backward in passes if saves else ():
        for node in _executed(backward):
            if type(node).__name__ in ("CopySlices", "CppFunction"):
                sealed.append((node._sequence_nr(), node.name()))
            for save in _saves_of(node):
                if save in wanted:
                    found[save] = Reader(node.name(), certain=not isinstance(node, BackwardCFunction))
    sealed.sort()
    for save in wanted - found.keys():
        index = bisect_left(sealed, (save.place.first_node, ""))
        if index < len(sealed) and sealed[index][0] < save.place.end_node:
            name = sealed[index][1]
            found[save] = Reader(name, certain=name.endswith("CopySlices") and not save.in_backward)
        elif save.place.op == "checkpoint":  # its inputs are saved on no node
            found[save] = Reader("checkpoint", certain=False)
    return found


def _node_of(edge: Any) -> Any:
    return (get_gradient_edge(edge) if isinstance(edge, Tensor) else edge).node


def _executed(backward: BackwardPass) -> set[Any]:
    pending = [_node_of(root) for root in backward.roots if not isinstance(root, Tensor) or root.requires_grad]
    parents: dict[Any, list[Any]] = {node: [] for node in pending}
    while pending:
        node = pending.pop()
        for child, _ in node.next_functions:
            if child is not None:
                if child not in parents:
                    parents[child] = []
                    pending.append(child)
                parents[child].append(node)
    _stagger_release(parents)
    if not backward.inputs:
        return set(parents)
    pending = [node for node in map(_node_of, backward.inputs) if node in parents]
    needed = set(pending) if backward.accumulates else set()
    while pending:
        fresh = [parent for parent in parents[pending.pop()] if parent not in needed]
        needed.update(fresh)
        pending += fresh
    return needed


def _stagger_release(nodes: Iterable[Any]) -> None:
    """Nodes that Python has touched free one another recursively, which overflows the C stack in a deep graph.

    So every hundredth node holds the next hundredth, and the graph goes in short pieces.
    """
    inner = sorted((node for node in nodes if node.next_functions), key=lambda node: -node._sequence_nr())
    if len(inner) > _SAFE_DEPTH:
        keepers = inner[::_RELEASE_STRIDE]
        for keeper, kept in zip(keepers, keepers[1:], strict=False):  # noqa: RUF007
            keeper.metadata["lightning_inplace.next"] = kept


def _saves_of(node: Any) -> Iterator[Save]:
    if isinstance(node, BackwardCFunction):
        yield from node.metadata.get(WATCHED_SAVES, ())
    yield from (parcel for parcel in parcels_of(node) if isinstance(parcel, Save))
