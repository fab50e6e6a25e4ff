"""Reads the graph of a failed backward pass, for the saves that were not recorded when they were made.

PyTorch's own check says which are stale. The node's number leads to the line that saved, and the storage to the writes.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.autograd.function import BackwardCFunction

from lightning_inplace._torch.graph import SaveSlot, has_freed_saves, node_number, stale_slots_of
from lightning_inplace._torch.tensors import base_of, has_history, shape_of, version_of
from lightning_inplace.tracking.faults import overwritten_fault
from lightning_inplace.tracking.journal import FreeingPass
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.places import Call, Place
from lightning_inplace.tracking.reach import WATCHED_SAVES, BackwardPass, Reader, executed_nodes
from lightning_inplace.tracking.records import Fault, Save, Storage, Write


class StaleSave(NamedTuple):
    """A stale save in the graph. It holds a node and a tensor, so it must not outlive one diagnosis."""

    node: Any
    slot: SaveSlot
    has_failed: bool  # it is the one that PyTorch's error is about


def stale_saves(backward: BackwardPass, torch_message: str) -> list[StaleSave]:
    """Oldest first. Backward runs from the newest node, so of those that fit the message, the newest has failed."""
    nodes = sorted(executed_nodes(backward), key=node_number)
    found = [StaleSave(node, slot, False) for node in nodes if not _is_recorded(node) for slot in stale_slots_of(node)]
    fitting = [index for index, each in enumerate(found) if _versions_in(each.slot.message) in torch_message]
    for index in fitting[-1:]:
        found[index] = found[index]._replace(has_failed=True)
    return found


def faults_of(
    stale: Iterable[StaleSave], backward: BackwardPass, index: NodeIndex, ledger: Ledger
) -> tuple[list[Fault], list[StaleSave]]:
    """A fault for each save whose line is known, and the rest as they are."""
    faults = []
    unplaced = []
    steps = ledger.optimizer_writes()
    for each in stale:
        place = index.place_of(each.node)
        if place is None:
            unplaced.append(each)
            continue
        save = save_of(each.slot, place, ledger.storage_of(each.slot.tensor))
        writes = writes_since(each.slot, save.storage, steps, place.serial)
        save.first_write = next(iter(writes), None)
        is_certain = each.has_failed or not isinstance(each.node, BackwardCFunction)
        fault = overwritten_fault(ledger, save, Reader(each.node, is_certain), backward)
        fault.writes = writes
        fault.node = each.node
        faults.append(fault)
    return faults, unplaced


def writes_since(slot: SaveSlot, storage: Storage, steps: dict[Storage, list[Write]], serial: int = 0) -> list[Write]:
    """The latest write from each site that has moved this save's version, oldest first."""
    own_steps = [write for write in steps.get(storage, ()) if id(base_of(slot.tensor)) in write.weights]
    by_version = {write.version: write for write in reversed(own_steps or steps.get(storage, []))}
    seen = [write for write in (storage.writes or {}).values() if write.counted]
    # A step that left this weight alone has the version of the write before it.
    candidates = [*seen, *(by_version[version] for version in by_version.keys() - {write.version for write in seen})]
    versions = range(slot.saved_version + 1, version_of(slot.tensor) + 1)
    writes = [write for write in candidates if write.version in versions and write.serial >= serial]
    base = base_of(slot.tensor)
    writes = [write for write in writes if not write.weights or id(base) in write.weights] or writes
    if base.requires_grad and not has_history(base) and base.grad is not None:  # a write through `detach()` hides this
        for write in writes:
            write.to_leaf = True
    return sorted(writes, key=lambda write: write.serial)


def surely_freed_faults(
    backward: BackwardPass, index: NodeIndex, passes: Iterable[FreeingPass], batch_start: int
) -> list[Fault]:
    """Faults for the nodes that an earlier pass is sure to have freed, newest first.

    The failed pass has freed the nodes that it ran, which look the same. It ran them from the newest down, so it has
    not come to the oldest freed node, nor to the graph of an earlier batch.
    """
    faults = []
    freed = sorted(filter(has_freed_saves, executed_nodes(backward)), key=node_number)
    with_oldest = _same_module_call(index.place_of(freed[0]), index) if freed else set()
    for node in freed:
        place = index.place_of(node)
        if place is not None and (backward.keeps_graph or place in with_oldest or place.serial <= batch_start):
            later = [each for each in passes if each.place.serial > place.serial]
            reaching = {each.place.key: each.place for each in later[::-1] if each.newest_node >= node_number(node)}
            if reaching:
                writes = [Write(each) for each in reaching.values()] if len(reaching) == 1 else []
                faults.append(Fault(None, writes, place, is_freed=True, node=node))
    return faults[::-1]


def _same_module_call(first: Place | None, index: NodeIndex) -> set[Place]:
    """This place, and the rest of the call around it. A pass that reached it came through that call's one result."""
    if first is None:
        return set()
    around = [call for call in _calls_around(first) if call.returns_one_tensor][-1:]
    found = {first}
    for place in index.places[index.places.index(first) + 1 :] if around else ():
        if around[0] not in _calls_around(place) or place.call_site is first.call_site:
            break
        found.add(place)
    return found


def _calls_around(place: Place) -> Iterator[Call]:
    """Innermost first."""
    call: Call | None = place.call
    while call is not None:
        yield call
        call = call.parent


def save_of(slot: SaveSlot, place: Place, storage: Storage) -> Save:
    save = Save(storage, place, slot.saved_version, place.serial, slot=0)
    save.tensor = slot.tensor
    save.shape = shape_of(slot.tensor)
    save.dtype = slot.tensor.dtype
    save.had_history = has_history(slot.tensor)
    save.base = id(base_of(slot.tensor))
    if slot.is_result and slot.saved_version:
        save.is_result = True
    elif slot.is_result and not storage.born:
        storage.born = place.serial
        storage.is_output = True
    return save


def _is_recorded(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and WATCHED_SAVES in node.metadata


def _versions_in(message: str) -> str:
    """The part of PyTorch's message that says which tensor is at which version."""
    return message.partition(" instead")[0]
