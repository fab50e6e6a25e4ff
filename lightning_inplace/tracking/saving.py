"""Saved-tensor hooks. They switch off PyTorch's version check, so `unpack` makes the same check itself."""

import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor, no_grad

from lightning_inplace._torch.graph import hook_save, peeked, plain_saves_of, raw_save, running_node
from lightning_inplace._torch.hook_stack import Hooks, is_checkpoints, recomputed_tensor
from lightning_inplace._torch.state import handed_value, without_function_modes
from lightning_inplace._torch.tensors import geometry_of, has_history, is_dense, tensors_in, version_of
from lightning_inplace.errors import version_message
from lightning_inplace.tracking.faults import overwritten_fault, silent_fault, take_checksums, values_have_changed
from lightning_inplace.tracking.observer import Explain, Intervention
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.reach import WATCHED_SAVES, BackwardPass, Reader
from lightning_inplace.tracking.records import Fault, Save
from lightning_inplace.tracking.state import TrackingState
from lightning_inplace.tracking.threads import EngineThreads

# PyTorch's own words for its other check, which hooks switch off as well.
_DETACHED = (
    "Trying to use a saved tensor that has been detached in-place, i.e. with .detach_(). This is not supported, "
    "please use out-of-place `.detach()` instead"
)
OLDER_GRAPH = "Backward ran through a graph from outside the tracked code, where silent faults were not looked for."


class PackedByUser(NamedTuple):
    """What the user's own pack hook made, with our record of the save and their unpack hook."""

    save: Save
    packed: object
    unpack: Callable[[Any], Tensor]


class PackHook:
    """The pack hook of one operation. Each has its own, so no thread can mistake another's operation for its own."""

    __slots__ = ("_pack", "operation", "users_hooks")

    def __init__(self, pack: Callable[..., object], operation: Operation, users_hooks: Hooks | None) -> None:
        self._pack = pack
        self.operation: Operation | None = operation  # cleared afterwards, since autograd keeps the hook
        self.users_hooks = users_hooks

    def __call__(self, tensor: Tensor) -> object:
        return self._pack(self.operation, self.users_hooks, tensor)


class SaveHooks:
    """Records each save, and checks it when backward reads it."""

    def __init__(self, records: TrackingState, intervention: Intervention, check_silent: bool) -> None:
        self._records = records
        self._ledger = records.ledger
        self._observers = records.observers
        self._gaps = records.gaps
        self._intervention = intervention
        self._check_silent = check_silent
        # Set once the run has ended, since its saves may be read later still, as in a notebook's next cell.
        self.explain_after_end: Explain | None = None
        # Checkpointing recomputes a tensor, and hands it over when an earlier save is unpacked. Keyed by its id.
        self._recomputed: dict[int, tuple[weakref.ref[Tensor], Save]] = {}

    def pack(self, operation: Operation, users_hooks: Hooks | None, tensor: Tensor) -> object:
        began = perf_counter()
        try:
            with without_function_modes():
                save = self._ledger.add_save(operation, tensor)
                if users_hooks is None:
                    _hold(save, tensor, operation)
                    self._announce(operation, save, tensor, tensor)
                    self._observers.overhead += perf_counter() - began
                    return save
        except Exception:
            self._gaps.internal_error("record a saved tensor")
            return _unrecorded(tensor, users_hooks)
        packed = users_hooks[0](tensor)
        with without_function_modes(), self._gaps.guarding("record a saved tensor"):
            self._note_users_packing(save, tensor, packed, users_hooks)
            self._announce(operation, save, tensor, packed)
        return PackedByUser(save, packed, users_hooks[1])

    def unpack(self, packed: Any) -> Tensor:
        if (found := peeked.get()) is not None:
            found.append(packed)
            return Tensor()
        if type(packed) is not Save:
            return self._unpack_users(packed) if type(packed) is PackedByUser else packed()
        if packed.users_packing is not None:
            return self._unpack_users(PackedByUser(packed, *packed.users_packing))
        tensor = packed.tensor
        with without_function_modes():
            if tensor is None or version_of(tensor) != packed.version:
                tensor = self._read_overwritten(packed)
            elif packed.had_history and not tensor.requires_grad:
                raise RuntimeError(_DETACHED)
            elif packed.checksum is not None and self._check_silent:
                self._look_for_change(packed)
        self._note_read(packed)
        return tensor

    def adopt(self, operation: Operation, node: Any) -> None:
        """Takes over what a custom Function has saved.

        Hooks hand backward a new tensor object, without the `.grad` and attributes that a Function may rely on. So
        tensors that have those stay with autograd, and are only watched.
        """
        for index, tensor in plain_saves_of(node):
            is_leaf = tensor.requires_grad and not has_history(tensor)
            if is_leaf or vars(tensor) or type(tensor) is not Tensor:
                save = self._ledger.add_save(operation, tensor)
                save.watched = weakref.ref(tensor)
                save.node_slot = (weakref.ref(node), index)
                node.metadata.setdefault(WATCHED_SAVES, []).append(save)
                self._announce(operation, save, tensor, tensor)
            else:
                hook = PackHook(self.pack, operation, None)
                hook_save(raw_save(node, index), hook, self.unpack)
                hook.operation = None

    def chain(self, save: Save, users_hooks: Hooks) -> None:
        """Hands a save that we hold to the user's hooks, as `register_hooks` would. Its version is then unchecked."""
        tensor = save.backup.read() if save.tensor is None and save.backup is not None else save.tensor
        assert tensor is not None
        with no_grad():
            packed = users_hooks[0](tensor)
        save.tensor = None
        save.backup = None
        save.users_packing = packed, users_hooks[1]
        with without_function_modes(), self._gaps.guarding("record a saved tensor"):
            self._note_users_packing(save, tensor, packed, users_hooks)

    def take_over(self, save: Save) -> None:
        """Brings a watched save under our hooks once it is stale, when it could only have failed anyway."""
        if save.node_slot is not None and (node := save.node_slot[0]()) is not None:
            node.metadata[WATCHED_SAVES].remove(save)
            self.hook(raw_save(node, save.node_slot[1]), save)
            save.watched = None
            save.node_slot = None

    def hook(self, raw: Any, save: Save) -> None:
        """Has autograd hold our record in place of a tensor that it has saved by itself."""
        # The hook outlives the save, so it must not hold it.
        hook_save(raw, partial(next, iter([save])), self.unpack)

    def _announce(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        if save.storage.exposure is not None:
            take_checksums(save.storage, self._check_silent)
        try:
            self._intervention.after_save(operation, save)
        except Exception:
            self._gaps.internal_error("back up a saved tensor")
        self._observers.tell(self._observers.saved, operation, save, tensor, kept)

    def _note_users_packing(self, save: Save, tensor: Tensor, packed: object, users_hooks: Hooks) -> None:
        kept = tensors_in(packed)
        was_copied = kept and all(self._ledger.find(each) is not save.storage for each in kept)
        if is_dense(tensor) and not was_copied:
            save.geometry = geometry_of(tensor)
        save.is_recomputed = not kept and is_checkpoints(users_hooks)
        if save.in_backward and isinstance(packed, Tensor):
            packed = recomputed_tensor(users_hooks, packed)
            key = id(packed)
            self._recomputed[key] = weakref.ref(packed, partial(self._recomputed.pop, key)), save

    def _note_read(self, save: Save) -> None:
        if 0 < save.serial <= self._ledger.serial_at_open and self._check_silent:
            self._gaps.add(OLDER_GRAPH)
        save.first_read = save.first_read or self._ledger.serial
        save.place.read_by = self._ledger.backward_place
        if unpacked := self._observers.unpacked:
            self._observers.tell(unpacked, save)

    def _read_overwritten(self, save: Save) -> Tensor:
        """This is the very point at which PyTorch would raise."""
        backward = _running_pass()
        describe = partial(overwritten_fault, self._ledger, save, Reader(running_node(), certain=True), backward)
        backup = self._substitute(save, describe)
        if backup is None:
            if backward is not None:
                backward.failed_save = save
            raise self._error_for(save, describe)
        return backup

    def _error_for(self, save: Save, describe: Callable[[], Fault]) -> Exception:
        if self.explain_after_end is not None:
            with self._gaps.guarding("diagnose a fault"):
                return self.explain_after_end([describe()], _failed_check(save), None)
        return RuntimeError(_failed_check(save))

    def _substitute(self, save: Save, describe: Callable[[], Fault]) -> Tensor | None:
        try:
            return self._intervention.substitute(save, describe)
        except Exception:
            self._gaps.internal_error("decide on a repair")
            return None

    def _silent_fault(self, save: Save) -> Fault:
        return silent_fault(self._ledger, save, running_node(), _running_pass())

    def _look_for_change(self, save: Save) -> None:
        with self._gaps.guarding("compare a saved tensor's values"):
            if values_have_changed(save):
                self._records.notice(self._silent_fault(save))

    def _unpack_users(self, packed: PackedByUser) -> Tensor:
        """PyTorch checks nothing under the user's hooks, so a change is told by the values."""
        save = packed.save
        self._note_read(save)
        tensor = packed.unpack(packed.packed)
        with without_function_modes(), self._gaps.guarding("compare a saved tensor's values"):
            storage = self._ledger.find(tensor) if isinstance(tensor, Tensor) else None
            if storage is save.storage:
                save.is_read_again = save.is_recomputed
            elif id(tensor) in self._recomputed:
                save = self._recomputed[id(tensor)][1]
            if storage is save.storage and values_have_changed(save):
                fault = self._silent_fault(save)
                if (backup := self._substitute(save, lambda: fault)) is not None:
                    return backup
                self._records.notice(fault)
        return tensor


def _running_pass() -> BackwardPass | None:
    threads: EngineThreads | None = handed_value()
    return None if threads is None else threads.passes[-1]


def _hold(save: Save, tensor: Tensor, operation: Operation) -> None:
    """Holds a saved tensor so that it behaves as it would in autograd's own hands."""
    had_history = has_history(tensor)
    # An output holds its node, so holding it from that node would make a cycle. An alias shares its version counter.
    if had_history and (save.storage.born == operation.serial or operation.version_before(tensor) != save.version):
        save.tensor = tensor.detach()
    else:  # autograd holds an input or a leaf itself, and so sees a later `.data = ...`
        save.tensor = tensor
        save.had_history = had_history


def _failed_check(save: Save) -> str:
    tensor = save.tensor
    if tensor is not None:
        return version_message(tensor.type(), save.shape, version_of(tensor), save.version)
    last_write = save.storage.last_write
    return version_message(str(save.dtype), save.shape, last_write.version if last_write else -1, save.version)


def _unrecorded(tensor: Tensor, users_hooks: Hooks | None) -> Callable[[], Tensor]:
    """A function that gives the tensor back, with the check that PyTorch would have made."""
    if users_hooks is not None:
        return partial(users_hooks[1], users_hooks[0](tensor))
    with without_function_modes():
        kept = tensor.detach() if has_history(tensor) else tensor
        version = version_of(tensor)

    def checked() -> Tensor:
        if version_of(kept) != version:
            raise RuntimeError(version_message(kept.type(), kept.shape, version_of(kept), version))
        return kept

    return checked
