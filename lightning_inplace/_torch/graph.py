"""Reading the autograd graph: its nodes, and what each has saved."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import SavedTensor

# Without this, as on torch 2.8, the only way to look at a save is to unpack it.
_SHOWS_DATA = hasattr(SavedTensor, "data")
_RELEASE_STRIDE = 101
_SAFE_DEPTH = 2000

# While this is set, our unpack hook only adds its argument to the list.
peeked: ContextVar[list[object] | None] = ContextVar("peeked", default=None)


def node_number(node: Any) -> int:
    """Each thread numbers its nodes in the order that it makes them."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def running_node() -> Any:
    """The node that the engine is running on this thread, or None."""
    return torch._C._current_autograd_node()  # type: ignore[attr-defined, unused-ignore]


def packed_values_of(node: Any) -> list[object]:
    """What pack hooks have made for this node, among other things."""
    found: list[object] = []
    token = peeked.set(found)
    for slot in _slots(node.__class__):
        with suppress(RuntimeError):  # this node has run, and has freed its saves
            if _SHOWS_DATA:
                raw = getattr(node, slot)
                found += [each.data for each in (raw if isinstance(raw, tuple) else (raw,)) if each is not None]
            else:
                getattr(node, "saved_tensors" if slot == "_raw_saved_tensors" and _is_custom(node) else slot[4:])
    peeked.reset(token)
    return found


def has_freed_saves(node: Any) -> bool:
    """True once a backward pass without `retain_graph` has run this node, if it had saved a tensor."""
    token = peeked.set([])
    try:
        for slot in _slots(node.__class__):
            getattr(node, "saved_tensors" if slot == "_raw_saved_tensors" and _is_custom(node) else slot[4:])
    except RuntimeError as error:
        return "a second time" in str(error)
    finally:
        peeked.reset(token)
    return False


def plain_saves_of(custom_node: Any) -> Iterator[tuple[int, Tensor]]:
    """The index and the tensor of each save of a custom Function that ran under no hooks."""
    slots = custom_node._raw_saved_tensors
    tensors = [raw and raw.data for raw in slots] if _SHOWS_DATA else custom_node.saved_tensors
    return ((index, tensor) for index, tensor in enumerate(tensors) if tensor is not None)


def hook_save(custom_node: Any, index: int, pack: Any, unpack: Any) -> None:
    """Puts one save of a custom Function under hooks, after the fact. `pack` is called at once."""
    custom_node._raw_saved_tensors[index].register_hooks(pack, unpack)


def stagger_release(nodes: Iterable[Any]) -> None:
    """Keeps the release of a deep graph from overflowing the C stack.

    Nodes that Python has touched free one another recursively. So about one node in a hundred is made to hold the
    next such node, and the graph is freed in short pieces.
    """
    inner = sorted((node for node in nodes if node.next_functions), key=node_number, reverse=True)
    if len(inner) > _SAFE_DEPTH:
        for keeper, kept in pairwise(inner[::_RELEASE_STRIDE]):
            keeper.metadata["lightning_inplace.next"] = kept


def _is_custom(node: Any) -> bool:
    return hasattr(type(node), "saved_tensors")


@cache
def _slots(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
