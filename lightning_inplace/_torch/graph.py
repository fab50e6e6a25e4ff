"""Reading the autograd graph: its nodes, and what each has saved."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import pairwise
from traceback import walk_tb
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import SavedTensor

from lightning_inplace._torch.tensors import raw_storage, shape_of

# Without this, as on torch 2.8, the only way to look at a save is to unpack it.
_SHOWS_DATA = hasattr(SavedTensor, "data")
# Whether one save can be put to PyTorch's version check on its own.
CAN_CHECK_SAVES = _SHOWS_DATA and hasattr(SavedTensor, "unpack") and hasattr(SavedTensor, "unpack_hook")
_RELEASE_STRIDE = 101
_SAFE_DEPTH = 2000
_FREED = "a second time"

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
                getattr(node, _unpacking_name(node, slot))
    peeked.reset(token)
    return found


class SaveSlot(NamedTuple):
    """A tensor that a node holds with no hooks. If it is stale, PyTorch's version check fails with this `message`."""

    name: str  # as in the derivative's formula, such as "self" or "result"
    tensor: Tensor
    saved_version: int
    message: str
    raw: Any  # torch's own object for the save

    @property
    def is_result(self) -> bool:
        """It is an output of the node's operation, and not an input."""
        return self.name.startswith("result")


def intact_slots_on(node: Any, tensor: Tensor) -> Iterator[SaveSlot]:
    """The node's single saves on this tensor's storage that would still pass the version check."""
    for slot in _slots(node.__class__) if CAN_CHECK_SAVES and not hasattr(type(node), "saved_tensors") else ():
        try:
            raw = getattr(node, slot)
        except RuntimeError:  # this node has run, and has freed its saves
            return
        held = None if raw is None or isinstance(raw, (tuple, list)) or raw.unpack_hook is not None else raw.data
        is_on_storage = held is not None and raw_storage(held) is raw_storage(tensor)
        if held is not None and is_on_storage and not _error_of(partial(getattr, node, _unpacking_name(node, slot))):
            yield SaveSlot(slot.removeprefix("_raw_saved_"), held, held._version, "", raw)


def stale_slots_of(node: Any) -> Iterator[SaveSlot]:
    for slot in _slots(node.__class__):
        if not CAN_CHECK_SAVES:
            yield from _stale_by_hooking(node, slot)
            continue
        try:
            saves = _unhooked_saves(node, slot)
        except RuntimeError:  # this node has run, and has freed its saves
            continue
        written = [(save, tensor) for save in saves if (tensor := save.data) is not None and tensor._version]
        # A saved output can be checked only through its node, which stops at the first stale tensor in a list.
        through_node = _error_of(partial(getattr, node, _unpacking_name(node, slot))) if written else ""
        for save, tensor in written if through_node else ():
            message = _error_of(save.unpack) if len(saves) > 1 else through_node
            if message and "expected version" not in message and _fits(tensor, through_node):
                message = through_node
            if expected := re.search(r"expected version (\d+)", message):
                yield SaveSlot(slot.removeprefix("_raw_saved_"), tensor, int(expected[1]), message, save)
                through_node = "" if message == through_node else through_node


def _stale_by_hooking(node: Any, slot: str) -> Iterator[SaveSlot]:
    """An older torch shows a saved tensor only to a pack hook. Hooks end its check, so ours raise in its stead."""
    token = peeked.set([])
    message = _error_of(partial(getattr, node, _unpacking_name(node, slot)))
    peeked.reset(token)
    if expected := re.search(r"expected version (\d+)", message):
        raw = getattr(node, slot)
        tensors = node.metadata.setdefault(f"lightning_inplace.{slot}", [])
        for save in raw if isinstance(raw, (tuple, list)) else [raw]:
            with suppress(RuntimeError, AttributeError):  # it has hooks already, or is None
                save.register_hooks(tensors.append, partial(_raise, message))
        fitting = [tensor for tensor in tensors if _fits(tensor, message)]
        if len(fitting) == 1:
            yield SaveSlot(slot.removeprefix("_raw_saved_"), fitting[0], int(expected[1]), message, None)


def _fits(tensor: Tensor, message: str) -> bool:
    return f" {list(shape_of(tensor))}]" in message and f"at version {tensor._version};" in message


def _raise(message: str, packed: object) -> Tensor:
    raise RuntimeError(message)


def has_freed_saves(node: Any) -> bool:
    """True once a backward pass without `retain_graph` has run this node, if it had saved a tensor."""
    token = peeked.set([])
    try:
        for slot in _slots(node.__class__):
            if not CAN_CHECK_SAVES:
                getattr(node, _unpacking_name(node, slot))
            elif any(_FREED in _error_of(each.unpack) for each in _unhooked_saves(node, slot) if each.data is None):
                return True
    except RuntimeError as error:
        return _FREED in str(error)
    finally:
        peeked.reset(token)
    return False


def _unhooked_saves(node: Any, slot: str) -> list[Any]:
    """To unpack any other would run the user's hook, or all of a checkpointed block."""
    raw = getattr(node, slot)
    saves = [save for save in (raw if isinstance(raw, (tuple, list)) else [raw]) if save is not None]
    return saves if all(save.unpack_hook is None for save in saves) else []


def _error_of(unpack: Callable[[], object]) -> str:
    try:
        unpack()
    except RuntimeError as error:
        return str(error)
    return ""


def roots_of_failed_pass(traceback: TracebackType | None) -> tuple[Any, tuple[Any, ...]] | None:
    """The roots and the inputs of the innermost backward pass that an error has come out of."""
    for frame, _ in reversed(list(walk_tb(traceback))):
        if frame.f_code.co_name == "_engine_run_backward" and "t_outputs" in frame.f_locals:
            return frame.f_locals["t_outputs"], frame.f_locals["args"][3]
    return None


def plain_saves_of(custom_node: Any) -> Iterator[tuple[int, Tensor]]:
    """The index and the tensor of each save of a custom Function that ran under no hooks."""
    slots = custom_node._raw_saved_tensors
    tensors = [raw and raw.data for raw in slots] if _SHOWS_DATA else custom_node.saved_tensors
    return ((index, tensor) for index, tensor in enumerate(tensors) if tensor is not None)


def raw_save(custom_node: Any, index: int) -> Any:
    """Torch's own object for one save of a custom Function."""
    return custom_node._raw_saved_tensors[index]


def hook_save(raw: Any, pack: Any, unpack: Any) -> None:
    """Puts one save under hooks, after the fact. `pack` is called at once."""
    raw.register_hooks(pack, unpack)


def stagger_release(nodes: Iterable[Any]) -> None:
    """Keeps the release of a deep graph from overflowing the C stack.

    Nodes that Python has touched free one another recursively. So about one node in a hundred is made to hold the
    next such node, and the graph is freed in short pieces.
    """
    inner = sorted((node for node in nodes if node.next_functions), key=node_number, reverse=True)
    if len(inner) > _SAFE_DEPTH:
        for keeper, kept in pairwise(inner[::_RELEASE_STRIDE]):
            keeper.metadata["lightning_inplace.next"] = kept


def _unpacking_name(node: Any, slot: str) -> str:
    is_custom = slot == "_raw_saved_tensors" and hasattr(type(node), "saved_tensors")
    return "saved_tensors" if is_custom else slot.removeprefix("_raw")


@cache
def _slots(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
