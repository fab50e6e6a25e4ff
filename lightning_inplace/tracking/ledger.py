"""The history of every storage in sight, held no longer than the storage itself."""

import weakref

import torch
from torch import Tensor

from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import LiveSaves, Memory, Owner, Save, Write
from lightning_inplace.tracking.tensors import (
    PLAIN_TYPES,
    fingerprint,
    is_parameter,
    shape_of,
    storage_bytes,
    storage_of,
    tensors_in,
)


class Ledger:
    def __init__(self) -> None:
        self.saves = LiveSaves()
        self.serial = 0  # counts operations
        self.step = 0
        self._memories: dict[int, Memory] = {}
        memories = self._memories
        self._forget = lambda memory: memories.pop(memory.key, None)

    def find(self, tensor: Tensor) -> Memory | None:
        return self._memories.get(id(storage_of(tensor)))

    def memory_of(self, tensor: Tensor, operation: Operation | None = None) -> Memory:
        """A storage first met in an operation, and not among its arguments, was made by it."""
        storage = storage_of(tensor)
        key = id(storage)
        memory = self._memories.get(key)
        if memory is None:
            memory = self._memories[key] = Memory(storage, self._forget)
            memory.key = key
            if operation is not None:
                for argument in operation.tensors:
                    if storage_of(argument) is storage:
                        break
                else:
                    memory.born = operation.serial
                    return memory
            if is_parameter(tensor):
                memory.owner = Owner.PARAMETER
        return memory

    def label(self, tensor: Tensor, owner: Owner, name: str = "") -> None:
        if type(tensor) in PLAIN_TYPES or not torch.nn.parameter.is_lazy(tensor):
            memory = self.memory_of(tensor)
            memory.owner, memory.label = owner, name

    def add_outputs(self, operation: Operation, result: object) -> None:
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in(result, depth=2):
            memory = self.memory_of(tensor, operation)
            if memory.born == operation.serial:
                memory.is_output = True

    def add_save(self, operation: Operation, tensor: Tensor) -> Save:
        memory = self.memory_of(tensor, operation)
        save = Save(memory, operation.place, tensor._version, self.serial, self.step, len(operation.saves))
        save.shape, save.dtype = shape_of(tensor), tensor.dtype
        operation.saves.append(save)
        reference = weakref.ref(save)
        if memory.saves is None:
            memory.saves = LiveSaves((reference,))
        else:
            memory.saves.add(reference)
        self.saves.add(reference)
        return save

    def add_write(self, operation: Operation, tensor: Tensor, memory: Memory, counted: bool) -> Write:
        write = describe_write(operation, tensor)
        write.serial, write.version, write.counted = self.serial, tensor._version, counted
        write.fresh_saved_bytes = fresh_saved_bytes(operation)
        memory.last_write = write
        if not memory.saves:
            memory.writes = None
            return write
        if memory.writes is None:
            memory.writes = {}
        memory.writes[write.place.key] = write
        for save in memory.live_saves():
            if save.first_write is not None:
                break
            if (write.serial, write.version) > (save.serial, save.version):
                save.first_write = write
        return write


def describe_write(operation: Operation, tensor: Tensor) -> Write:
    base = tensor if tensor._base is None else tensor._base
    return Write(
        operation.place,
        shape_only=operation.op.shape_only,
        by_argument=bool(operation.kwargs.get("inplace")),
        by_module_flag=operation.call.flagged_input == id(tensor),
        by_out=operation.kwargs.get("out") is not None,
        to_leaf=base.is_leaf and base.requires_grad,
        outside_graph=tensor.requires_grad and not torch.is_grad_enabled(),
    )


def fresh_saved_bytes(operation: Operation) -> int:
    """What the operation allocated only in order to save it."""
    made = {save.memory: save.tensor for save in operation.saves if save.memory.born == operation.serial}
    return sum(storage_bytes(tensor) for memory, tensor in made.items() if tensor is not None and not memory.is_output)


def current_fingerprint(save: Save) -> int | None:
    """The checksum of what backward would read now."""
    tensor, storage = save.held(), save.memory()
    if tensor is None and save.geometry and storage is not None:
        offset, shape, strides = save.geometry
        if not storage.nbytes():  # set_ would grow a storage that its owner has freed
            return None
        with torch._C._DisableTorchDispatch():  # type: ignore[attr-defined, unused-ignore]
            tensor = torch.empty(0, dtype=save.dtype, device=storage.device).set_(storage, offset, shape, strides)
    return None if tensor is None else fingerprint(tensor)


def take_fingerprints(memory: Memory) -> None:
    """Notes the values of the saves on a storage that is about to be at risk. Each save is read once at most."""
    for save in memory.live_saves():
        if save.disturbed:
            break
        save.disturbed = True
        # Normalisation layers save their running statistics, and do not read them while training.
        if not (save.place.op in ("batch_norm", "instance_norm") and memory.owner is Owner.BUFFER):
            save.fingerprint = current_fingerprint(save)
