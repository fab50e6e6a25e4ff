"""Saved-tensor hooks. They switch off PyTorch's version check, so `unpack` makes the same check itself."""

import weakref
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch._C import DisableTorchFunction, _are_functorch_transforms_active
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from lightning_inplace.tracking.ledger import take_fingerprints
from lightning_inplace.tracking.node_saves import peeked, plain_saves_of
from lightning_inplace.tracking.operations import Op, Operation
from lightning_inplace.tracking.reach import WATCHED_SAVES
from lightning_inplace.tracking.records import Save
from lightning_inplace.tracking.tensors import copy_of, geometry_of, has_history, is_dense, node_of, tensors_in

if TYPE_CHECKING:
    from lightning_inplace.tracking.recorder import Recorder


class UsersParcel(NamedTuple):
    """What the user's own pack hook made, with our record of it."""

    save: Save
    packed: object
    unpack: Callable[[Any], Tensor]


class SaveHooks:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        # Checkpointing recomputes a tensor, and hands it over when an earlier save is unpacked.
        self._recomputed = WeakIdKeyDictionary()
        self.expected: list[tuple[weakref.ref[Any], Operation]] = []

    def pack(self, tensor: Tensor) -> Save | UsersParcel:
        recorder, began = self._recorder, perf_counter()
        operation = recorder.operation
        assert operation is not None
        with DisableTorchFunction():
            save = self._record(operation, tensor)
            kept = copy_of(tensor) if recorder.copy_at_once and recorder.copy_at_once(save) else tensor
            if kept is not tensor:
                save.version = kept._version
            if operation.users_hooks is None:
                # Autograd keeps leaves and inputs themselves, so it follows `.data = ...`. An output would be a cycle.
                itself = operation.version_before(kept) == save.version or not has_history(kept)
                save.tensor = kept if itself else kept.detach()
                self._announce(operation, save, tensor, kept)
                recorder.overhead += perf_counter() - began
                return save
            if kept is tensor and is_dense(tensor):
                save.geometry = geometry_of(tensor)
        pack, unpack = operation.users_hooks
        packed = pack(kept)
        with DisableTorchFunction():
            if save.in_backward and isinstance(packed, Tensor):
                self._recomputed[packed] = save
            self._announce(operation, save, tensor, packed)
        return UsersParcel(save, packed, unpack)

    def unpack(self, parcel: Save | UsersParcel) -> Tensor:
        recorder = self._recorder
        if (found := peeked.get()) is not None:
            found.append(parcel)
            return Tensor()
        if type(parcel) is not Save:
            return self._unpack_users(parcel)  # type: ignore[arg-type]
        tensor = parcel.tensor
        assert tensor is not None
        with DisableTorchFunction():
            if tensor._version != parcel.version:
                return recorder.faults.stale(parcel, tensor)
            if parcel.fingerprint is not None:
                recorder.faults.compare_values(parcel, tensor)
        for listener in recorder.on.unpacked:
            listener(parcel)
        return tensor

    def adopt(self, operation: Operation, result: object) -> None:
        """Takes over what a custom Function has just saved."""
        nodes = map(node_of, tensors_in(result, depth=1))
        node: Any = next((node for node in nodes if isinstance(node, BackwardCFunction)), None)
        if node is not None and node._sequence_nr() >= operation.first_node:
            self._adopt_node(operation, node)

    def expect(self, node: Any, op: Op, caller: FrameType) -> None:
        """For a custom Function whose call was not intercepted. Its saves are adopted before the next operation."""
        recorder = self._recorder
        if _top_saved_tensors_default_hooks(False) is None and not _are_functorch_transforms_active():
            operation = Operation(op, (), {}, recorder.call, caller, recorder.ledger.serial, node._sequence_nr())
            operation.place.end_node = operation.first_node + 1
            del operation.frame
            self.expected.append((weakref.ref(node), operation))

    def adopt_expected(self) -> None:
        recorder, outer = self._recorder, self._recorder.operation
        expected, self.expected = self.expected, []
        try:
            with DisableTorchFunction():
                for reference, operation in expected:
                    node, recorder.operation = reference(), operation
                    if node is not None and node.to_save is not None:  # its `forward` is still running
                        self.expected.append((reference, operation))
                    elif node is not None:
                        self._adopt_node(operation, node)
        except Exception:
            recorder.stumbled()
        recorder.operation = outer

    def _adopt_node(self, operation: Operation, node: Any) -> None:
        """Hooks hand backward a new tensor object, without the `.grad` and attributes that a Function may rely on.

        So tensors that have those stay with autograd, and are only watched.
        """
        patched = self._recorder.patched_here and self._recorder.patched_here(operation)
        for raw, tensor in plain_saves_of(node):
            special = (tensor.requires_grad and not has_history(tensor)) or vars(tensor) or type(tensor) is not Tensor
            if special and not (patched and not isinstance(tensor, Parameter)):
                save = self._record(operation, tensor)
                save.watched = weakref.ref(tensor)
                node.metadata.setdefault(WATCHED_SAVES, []).append(save)
                self._announce(operation, save, tensor, tensor)
            else:
                raw.register_hooks(self.pack, self.unpack)

    def _record(self, operation: Operation, tensor: Tensor) -> Save:
        save = self._recorder.ledger.add_save(operation, tensor)
        if operation.targets and operation.version_before(tensor) not in (None, save.version):
            save.is_result = True
        if self._recorder.passes:
            save.in_backward = True
        return save

    def _announce(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        try:
            if save.memory.exposure is not None:
                take_fingerprints(save.memory)
            for listener in self._recorder.on.saved:
                listener(operation, save, tensor, kept)
        except Exception:
            self._recorder.stumbled()

    def _unpack_users(self, parcel: UsersParcel) -> Tensor:
        """PyTorch checks nothing here, so a change is only noted."""
        recorder = self._recorder
        for listener in recorder.on.unpacked:
            listener(parcel.save)
        tensor = parcel.unpack(parcel.packed)
        if isinstance(tensor, Tensor):
            with DisableTorchFunction():
                save, memory = parcel.save, recorder.ledger.find(tensor)
                if memory is not save.memory:
                    save = self._recomputed.get(tensor, save)
                elif getattr(parcel.unpack, "__module__", None) == checkpoint.__module__:
                    save.is_read_again = True
                if save.fingerprint is not None and memory is save.memory:
                    recorder.faults.compare_values(save, tensor)
        return tensor
