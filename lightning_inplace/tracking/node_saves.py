"""What a node of the graph has saved. On torch 2.8, the only way to look is to unpack it."""

from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from torch import Tensor
from torch._C._autograd import SavedTensor

_SHOWS_DATA = hasattr(SavedTensor, "data")

# While this is set, our unpack hook only adds its argument to the list.
peeked: ContextVar[list[object] | None] = ContextVar("peeked", default=None)


def parcels_of(node: Any) -> list[object]:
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


def plain_saves_of(custom_node: Any) -> Iterator[tuple[Any, Tensor]]:
    """Each slot of a custom Function that ran under no hooks, with its tensor."""
    slots = custom_node._raw_saved_tensors
    tensors = [raw and raw.data for raw in slots] if _SHOWS_DATA else custom_node.saved_tensors
    return ((raw, tensor) for raw, tensor in zip(slots, tensors, strict=True) if tensor is not None)


def _is_custom(node: Any) -> bool:
    return hasattr(type(node), "saved_tensors")


@cache
def _slots(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
