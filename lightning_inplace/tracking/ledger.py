"""The history of every storage in sight, held no longer than the storage itself."""

import weakref
from functools import partial

import torch
from torch import Tensor

from lightning_inplace._torch.tensors import (
    PLAIN_TYPES,
    base_of,
    has_history,
    is_dense,
    is_parameter,
    raw_storage,
    shape_of,
    tensors_in,
    version_of,
)
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import LiveSaves, Owner, Save, Storage, Write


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
        self._optimizer_steps: dict[int, tuple[weakref.ref[torch.optim.Optimizer], int]] = {}
        self._storages: dict[int, Storage] = {}
        self._batch_addresses: list[range] = []

    def next_serial(self) -> int:
        self.serial = serial = self.serial + 1
        return serial

    def has_live_saves(self) -> bool:
        return self.saves.drop_dead_tail()

    def find(self, tensor: Tensor) -> Storage | None:
        return self._storages.get(id(raw_storage(tensor)))

    def storage_of(self, tensor: Tensor, operation: Operation | None = None) -> Storage:
        """A storage first met in an operation, and not among its arguments, was made by it."""
        untyped = raw_storage(tensor)
        key = id(untyped)
        storage = self._storages.get(key)
        if storage is None:
            # The callback is not written in Python, because Ctrl-C is lost if it arrives inside one.
            storage = self._storages[key] = Storage(untyped, partial(self._storages.pop, key))
            if self._batch_addresses and self._is_in_batch_array(tensor):
                storage.owner = Owner.BATCH
            elif operation is not None and all(raw_storage(each) is not untyped for each in operation.tensors):
                storage.born = operation.serial
            elif is_parameter(tensor):
                storage.owner = Owner.PARAMETER
        return storage

    def label(self, tensor: Tensor, owner: Owner, name: str = "") -> None:
        if type(tensor) in PLAIN_TYPES or not torch.nn.parameter.is_lazy(tensor):
            storage = self.storage_of(tensor)
            storage.owner, storage.label = owner, name

    def label_batch(self, tensors: list[Tensor], array_addresses: list[range]) -> None:
        """Each `torch.from_numpy` makes a new storage, so the batch's NumPy arrays are known by their addresses."""
        self._batch_addresses = array_addresses
        for tensor in tensors:
            self.label(tensor, Owner.BATCH)

    def add_outputs(self, operation: Operation, result: object) -> None:
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in(result, depth=2):
            storage = self.storage_of(tensor, operation)
            if storage.born == operation.serial:
                storage.is_output = True

    def add_save(self, operation: Operation, tensor: Tensor) -> Save:
        storage = self.storage_of(tensor, operation)
        save = Save(storage, operation.place, version_of(tensor), self.serial, len(operation.saves))
        save.shape, save.dtype = shape_of(tensor), tensor.dtype
        if operation.targets and operation.version_before(tensor) not in (None, save.version):
            save.is_result = True
        if operation.statistics and any(tensor is each for each in operation.statistics):
            save.is_unused = True
        if operation.in_backward:
            save.in_backward = True
        operation.saves.append(save)
        reference = weakref.ref(save)
        if storage.saves is None:
            storage.saves = LiveSaves()
        storage.saves.add(reference)
        self.saves.add(reference)
        return save

    def add_write(self, operation: Operation, tensor: Tensor, storage: Storage, counted: bool) -> Write:
        write = describe_write(operation, tensor)
        write.serial, write.version, write.counted = self.serial, version_of(tensor), counted
        storage.last_write = write
        if not storage.saves:
            storage.saves = storage.writes = None
            return write
        write.to_leaf = write.to_leaf or self._holds_bare_weights(storage)
        if storage.writes is None:
            storage.writes = {}
        storage.writes[write.place.key] = write
        for save in storage.live_saves():
            if save.first_write is not None:
                break
            if (write.serial, write.version) > (save.serial, save.version):
                save.first_write = write
        return write

    def add_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        alive = {key: step for key, step in self._optimizer_steps.items() if step[0]() is not None}
        self._optimizer_steps = alive | {id(optimizer): (weakref.ref(optimizer), self.next_serial())}

    def optimizers_stepped_after(self, serial: int) -> list[torch.optim.Optimizer]:
        stepped = (reference() for reference, last_step in self._optimizer_steps.values() if last_step > serial)
        return [optimizer for optimizer in stepped if optimizer is not None]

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


def describe_write(operation: Operation, tensor: Tensor) -> Write:
    base = base_of(tensor)
    return Write(
        operation.place,
        shape_only=operation.op.shape_only,
        by_argument=bool(operation.kwargs.get("inplace")),
        by_module_flag=operation.call.flagged_input == id(tensor),
        by_out=operation.kwargs.get("out") is not None,
        to_leaf=base.is_leaf and base.requires_grad,
        outside_graph=tensor.requires_grad and not torch.is_grad_enabled(),
        on_cpu=tensor.is_cpu,
    )
