"""The history of every storage in sight. It keeps no storage alive."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_inplace._torch.graph import node_number
from lightning_inplace._torch.state import next_node_number
from lightning_inplace._torch.tensors import (
    PLAIN_TYPES,
    base_of,
    has_history,
    is_dense,
    is_parameter,
    node_of,
    raw_storage,
    shape_of,
    tensors_in,
    version_of,
)
from lightning_inplace.tracking.operations import Op, Operation
from lightning_inplace.tracking.places import CallSite, Place
from lightning_inplace.tracking.records import LiveSaves, Owner, Save, Storage, Write

_LEAST_STORAGES_TO_PRUNE = 256
_MOST_MOMENTS = 256
_MOST_NODES_ASKED_THEIR_AGE = 100  # a long chain of nodes that Python has touched crashes on release


class _Step(NamedTuple):
    """One step of an optimizer whose writes were not seen one by one, and its weights' versions afterwards."""

    place: Place
    versions: list[int]


class Ledger:
    """The records of one run: each storage with its saves and writes, and where batches and updates begin.

    Time is told by serial numbers. Each operation that is seen, and each optimizer step, takes the next one.
    """

    def __init__(self) -> None:
        self.saves = LiveSaves()
        self.serial = 0
        self.batch_start = 0  # the last serial number before the current batch
        self.update_start = 0  # the same for the current update, which may take several batches
        self.backward_place: Place | None = None  # the latest outermost backward pass
        self.quiet_since = 0  # where the running module call began, if its operations get no records
        self.serial_at_open = 0
        self.node_at_open = 0
        self._nodes_to_ask = 0
        self.has_met_older_graph = False  # a tensor has turned up whose history is from before tracking began
        self.culprits: set[object] = set()  # the `line_key` of each write that has been repaired
        self.node_after_backward = 0  # the number of the first node since the latest backward pass
        self._moments: deque[tuple[int, int]] = deque(maxlen=_MOST_MOMENTS)  # a node's number, and a serial number
        self._optimizer_steps: dict[int, tuple[weakref.ref[Optimizer], int, dict[object, _Step]]] = {}
        # Keyed by the id of torch's storage. An entry outlives that storage until its id is reused or it is pruned.
        self._storages: dict[int, Storage] = {}
        self._most_storages = _LEAST_STORAGES_TO_PRUNE
        self._batch_addresses: list[range] = []

    def open(self) -> None:
        """Tracking begins, or begins again after code that was not seen."""
        self.serial_at_open = self.serial
        self.node_at_open = next_node_number()
        self._nodes_to_ask = _MOST_NODES_ASKED_THEIR_AGE

    def next_serial(self) -> int:
        serial = self.serial + 1
        self.serial = serial
        return serial

    def mark_moment(self) -> None:
        """Call it after anything that a save of which there is no record must be told to be newer than."""
        self._moments.append((next_node_number(), self.serial + 1))

    def serial_of(self, node: int) -> int:
        """A serial number from no later than when this node was made."""
        return next((serial for first_node, serial in reversed(self._moments) if first_node <= node), 0)

    def has_new_nodes(self) -> bool:
        return next_node_number() > self.node_after_backward

    def has_live_saves(self) -> bool:
        return self.saves.drop_dead_tail()

    def living(self) -> list[tuple[Storage, int]]:
        """Each storage that has been met and is still alive, with its size."""
        storages = list(self._storages.values())
        return [(storage, each.nbytes()) for storage in storages if type(each := storage()) is torch.UntypedStorage]

    def find(self, tensor: Tensor) -> Storage | None:
        untyped = raw_storage(tensor)
        storage = self._storages.get(id(untyped))
        return storage if storage is not None and storage() is untyped else None

    def storage_of(self, tensor: Tensor, operation: Operation | None = None) -> Storage:
        """An operation's arguments are known before it runs, so a storage first met in it was made by it."""
        try:
            untyped = tensor.untyped_storage()
        except RuntimeError:
            untyped = raw_storage(tensor)
        storage = self._storages.get(id(untyped))
        if storage is None or storage() is not untyped:
            storage = Storage(untyped)
            self._storages[id(untyped)] = storage
            if self._batch_addresses and self._is_in_batch_array(tensor):
                storage.owner = Owner.BATCH
            elif operation is not None:
                storage.born = operation.serial
                storage.maker = operation.place
            elif is_parameter(tensor):
                storage.owner = Owner.PARAMETER
            elif self.quiet_since and not tensor.requires_grad:
                storage.born = self.quiet_since
            elif self._nodes_to_ask > 0 and has_history(tensor) and (node := node_of(tensor)) is not None:
                self._nodes_to_ask -= 1
                self.has_met_older_graph |= node_number(node) < self.node_at_open
            if len(self._storages) > self._most_storages:
                self._prune()
        return storage

    def label(self, tensor: Tensor, owner: Owner, name: str = "") -> None:
        if type(tensor) in PLAIN_TYPES or not torch.nn.parameter.is_lazy(tensor):
            storage = self.storage_of(tensor)
            storage.owner = owner
            if name:
                storage.labels = storage.labels or {}
                storage.labels[name] = id(tensor)

    def label_batch(self, tensors: list[Tensor], array_addresses: list[range]) -> None:
        """Each `torch.from_numpy` makes a new storage, so the batch's NumPy arrays are known by their addresses."""
        self._batch_addresses = array_addresses
        for tensor in tensors:
            self.label(tensor, Owner.BATCH)

    def add_outputs(self, operation: Operation, result: object) -> None:
        for tensor in (result,) if type(result) is Tensor else tensors_in(result, depth=2):
            storage = self.storage_of(tensor, operation)
            operation.outputs.append(storage)
            if storage.born == operation.serial:
                storage.is_output = True

    def add_save(self, operation: Operation, tensor: Tensor) -> Save:
        storage = self.storage_of(tensor, operation)
        save = Save(storage, operation.place, version_of(tensor), self.serial, len(operation.saves))
        save.shape = shape_of(tensor)
        save.dtype = tensor.dtype
        save.base = id(base_of(tensor))
        if operation.targets and operation.version_before(tensor) not in (None, save.version):
            save.is_result = True
        if operation.statistics and any(tensor is each for each in operation.statistics):
            save.is_unused = True
        if operation.in_backward:
            save.in_backward = True
        operation.saves.append(save)
        self.note_save(save)
        return save

    def note_save(self, save: Save) -> None:
        storage = save.storage
        reference = weakref.ref(save)
        if storage.saves is None:
            storage.saves = LiveSaves((reference,))
        else:
            storage.saves.add(reference)
        self.saves.add(reference)

    def add_write(self, operation: Operation, tensor: Tensor, storage: Storage, counted: bool) -> Write:
        write = describe_write(operation.place, operation.op, operation.kwargs, tensor)
        write.serial = self.serial
        write.version = version_of(tensor)
        write.counted = counted
        storage.last_write = write
        if storage.writes is None:
            storage.writes = {}
        if (earlier := storage.writes.get(write.place.key)) is not None:
            write.weights |= earlier.weights  # an optimizer's loop goes through the weights on one line
        storage.writes[write.place.key] = write
        if storage.saves:
            write.to_leaf = write.to_leaf or self._holds_bare_weights(storage)
            for save in storage.live_saves():
                if save.first_write is not None:
                    break
                if (write.serial, write.version) > (save.serial, save.version):
                    save.first_write = write
        return write

    def add_data_alias(self, storage: Storage, alias: Tensor) -> None:
        storage.data_aliases = (*(each for each in storage.data_aliases if each() is not None), weakref.ref(alias))

    def add_optimizer_step(self, optimizer: Optimizer, site: CallSite | None) -> None:
        """With a `site`, the step is also noted as one write to each of its weights."""
        serial = self.next_serial()
        known = self._optimizer_steps.get(id(optimizer))
        if known is None or known[0]() is not optimizer:
            self._optimizer_steps = {key: each for key, each in self._optimizer_steps.items() if each[0]() is not None}
            known = weakref.ref(optimizer), serial, {}
        self._optimizer_steps[id(optimizer)] = known[0], serial, known[2]
        self.mark_moment()
        if site is not None:
            versions = list(map(version_of, weights_of(optimizer)))
            known[2][site.key] = _Step(Place(site, serial, next_node_number()), versions)

    def optimizers_stepped_after(self, serial: int) -> list[Optimizer]:
        stepped = (reference() for reference, last_step, _ in self._optimizer_steps.values() if last_step > serial)
        return [optimizer for optimizer in stepped if optimizer is not None]

    def optimizer_writes(self) -> dict[Storage, list[Write]]:
        """The latest step from each site, as a write to each weight that it may have changed, oldest first."""
        found: dict[Storage, list[Write]] = {}
        for reference, _, steps in self._optimizer_steps.values():
            weights = [] if (optimizer := reference()) is None else weights_of(optimizer)
            for place, versions in steps.values():
                for weight, version in zip(weights, versions, strict=False):
                    write = Write(place, place.serial, version, to_leaf=True)
                    write.weights = weights_among(weight)
                    found.setdefault(self.storage_of(weight), []).append(write)
        return {storage: sorted(writes, key=lambda write: write.serial) for storage, writes in found.items()}

    def _prune(self) -> None:
        self._most_storages = 2 * len(self._storages)  # so that no other thread starts to prune as well
        for key, storage in list(self._storages.items()):
            if storage() is None and self._storages.get(key) is storage:
                self._storages.pop(key, None)
        self._most_storages = 2 * len(self._storages) + _LEAST_STORAGES_TO_PRUNE

    def _holds_bare_weights(self, storage: Storage) -> bool:
        """True for a leaf that is trained without being a `Parameter`. A write through `detach()` does not show it."""
        newest = next(storage.live_saves(), None)
        saved = None if newest is None else newest.held()
        base = None if saved is None else base_of(saved)
        if base is None or not base.requires_grad or has_history(base):
            return False
        return storage.born <= self.batch_start or base.grad is not None

    def _is_in_batch_array(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and is_dense(tensor) and any(tensor.data_ptr() in each for each in self._batch_addresses)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def weights_among(target: Tensor) -> frozenset[int]:
    return frozenset([id(base_of(target))] if is_parameter(target) else [])


def describe_write(place: Place, op: Op, kwargs: dict[str, Any], tensor: Tensor) -> Write:
    base = base_of(tensor)
    write = Write(place, shape_only=op.shape_only)
    write.by_module_flag = place.call_site.call.flagged_input == id(tensor)
    if kwargs:
        write.by_argument = bool(kwargs.get("inplace"))
        write.by_out = kwargs.get("out") is not None
    write.to_leaf = base.requires_grad and base.is_leaf
    write.weights = weights_among(tensor)
    write.is_declared = bool(op.written)
    return write
