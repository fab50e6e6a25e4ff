"""Runs each intercepted operation, and records what it saved and wrote.

Example:
    hidden = x.sigmoid()  # the ledger gets a `Save` of hidden's storage, at version 0
    hidden *= 2  # it gets a `Write` to that storage, so the save is stale
    hidden.sum().backward()  # backward asks for the stale save, which makes a `Fault`
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction

from lightning_inplace._torch.graph import node_number
from lightning_inplace._torch.hook_stack import hooks_are_allowed, pop_hooks, push_hooks, top_hooks
from lightning_inplace._torch.state import in_func_transform, next_node_number, without_function_modes
from lightning_inplace._torch.tensors import (
    PLAIN_TYPES,
    base_of,
    has_history,
    is_dense,
    node_of,
    storage_bytes,
    tensors_in,
    version_of,
    viewed_bytes,
)
from lightning_inplace.errors import FREED_SENTENCE, STANDARD_SENTENCE, InplaceError, refusal_kind
from lightning_inplace.origins import is_ours, is_plumbing
from lightning_inplace.tracking.adoption import Adopter
from lightning_inplace.tracking.faults import faults_behind_error, refused_fault, take_checksums
from lightning_inplace.tracking.ledger import weights_among
from lightning_inplace.tracking.observer import Explain, Intervention, SecondCall
from lightning_inplace.tracking.operations import (
    ADDRESSES,
    BACKWARD,
    ORIGINS,
    SCRIPT_CALL,
    Op,
    Operation,
)
from lightning_inplace.tracking.places import CallSite
from lightning_inplace.tracking.reach import BackwardPass, FailedPass
from lightning_inplace.tracking.records import Fault, Level, Storage, Write
from lightning_inplace.tracking.saving import PackHook, SaveHooks
from lightning_inplace.tracking.state import TrackingState
from lightning_inplace.tracking.threads import Args, Kwargs, ThreadState

_IN_TRANSFORM = "Code inside a torch.func transform ran untracked, so silent faults in it were not looked for."
_IN_TORCHSCRIPT = "TorchScript code ran, and silent faults inside it were not looked for."
_BARE_ADDRESS = (
    "A saved tensor's address was handed to code outside PyTorch, as for CuPy or Triton. Its values were compared, but "
    "a write through that address is not seen, and one on another stream may have been missed."
)
_UNREADABLE = "A write that moves no version hit a saved tensor whose values cannot be compared, such as a sparse one."

# A subclass may save in any operation.
_PLAIN_ARGUMENTS = (*PLAIN_TYPES, list, tuple)


class _BeforeWrite(NamedTuple):
    """How things stood before a predicted write.

    The storage is noted because `.data = ...` swaps it. The version of one saved tensor on it is read before and
    after, to see whether the write moved the counter that saves are checked by.
    """

    storage: Storage
    had_history: bool
    saved_tensor: Tensor | None = None
    saved_version: int = 0


class Recorder:
    """Runs operations, and writes the ledger. A failure in its own work is a gap, and the operation stands.

    With no `intervention`, nothing is kept for a repair. With no `explain`, errors pass as they are.
    """

    def __init__(self, records: TrackingState, intervention: Intervention | None, check_silent: bool) -> None:
        self._records = records
        self._ledger = records.ledger
        self._observers = records.observers
        self._gaps = records.gaps
        self._check_silent = check_silent
        self.intervention = intervention or Intervention()
        self.hooks = SaveHooks(records, self.intervention, check_silent)
        self.adopter = None if intervention is None else Adopter(records, self.hooks)
        self.explain: Explain | None = None
        self._pack = self.hooks.pack
        self._unpack = self.hooks.unpack

    def run(
        self, state: ThreadState, op: Op, site: CallSite, function: Any, args: Args, kwargs: Kwargs, hooked: bool = True
    ) -> Any:
        """Unless `hooked`, saves stay with autograd, and a custom Function's are adopted afterwards."""
        began = perf_counter()
        observers = self._observers
        ledger = self._ledger
        intervention = self.intervention
        if in_func_transform():  # torch.func forbids hooks, and PyTorch's own check stays on
            self._note_unseen(_IN_TRANSFORM)
            return site.stand_in(function, args, kwargs)
        before = None
        second_call = None
        hook = None
        try:
            with without_function_modes():
                if state.unadopted:
                    self._adopt_expected(state)
                if intervention.is_following and not state.passes:
                    intervention.before_operation(tensors_in((args, kwargs), depth=3))
                operation = Operation(op, site, args, kwargs, ledger.next_serial(), bool(state.passes))
                operation.storages = list(map(ledger.storage_of, operation.tensors))
                if op is BACKWARD and len(state.passes) == 1:
                    ledger.backward_place = operation.place
                if observers.starting:
                    observers.tell(observers.starting, operation)
                if operation.targets or op.may_write or operation.statistics or site.has_written_unannounced:
                    before = self._prepare_writes(operation)
                    second_call = intervention.prepare_second_call(operation) if len(operation.targets) == 1 else None
                can_save = _can_save(operation)
        except Exception:
            self._gaps.internal_error("record an operation")
            operation = None
        if operation is None:
            return site.stand_in(function, args, kwargs)
        if operation.in_backward and operation.tensors:
            with without_function_modes():
                self._fail_if_unsafe(intervention.check_read_in_backward, operation)
            args = operation.args
            kwargs = operation.kwargs
        if op is SCRIPT_CALL:
            self._note_unseen(_IN_TORCHSCRIPT)
        if can_save and ((top := top_hooks()) is not None or hooked):
            hook = PackHook(self._pack, operation, top[0].users_hooks if top and type(top[0]) is PackHook else top)
        outer = state.operation
        observers.overhead += perf_counter() - began
        try:
            state.operation = operation
            # Hooks are on for one operation at a time, so they are always innermost and never in torch.func's way.
            if hook is not None:
                push_hooks(hook, self._unpack)
            if observers.calling:
                observers.announce(observers.calling, operation)
            if second_call is None:
                result = site.stand_in(function, args, kwargs)
            else:
                result = self._call_again_if_refused(operation, function, second_call)
        except RuntimeError as error:
            explained = self.explained(state, operation, error)
            if explained is None:
                raise
            raise explained from None
        finally:
            state.operation = outer
            # Ctrl-C may have come before the push.
            if hook is not None and (top := top_hooks()) is not None and top[0] is hook:
                pop_hooks()
                hook.operation = None
            if observers.called:
                observers.announce(observers.called, operation)
        began = perf_counter()
        with without_function_modes():
            self._conclude(operation, result, before, can_save and hook is None)
            if operation.in_backward and operation.targets:
                self.adopt_stale_saves(state.passes[-1])
            if intervention.is_following and not operation.in_backward:
                self._fail_if_unsafe(intervention.check_operation, operation, result)
        observers.overhead += perf_counter() - began
        return result

    def adopt_stale_saves(self, backward: BackwardPass) -> None:
        """Gives a backup to each unrecorded save that this pass would find overwritten, if the undo log has one."""
        if self.adopter is not None and self._records.undo_log.may_be_needed:
            with without_function_modes(), self._gaps.guarding("back up a saved tensor"):
                self.adopter.adopt_stale_saves(backward)

    def expect(self, state: ThreadState, node: Any, op: Op, site: CallSite) -> None:
        """For a custom Function whose call was not intercepted. Its saves are adopted before the next operation."""
        if top_hooks() is None and not in_func_transform():
            operation = Operation(op, site, (), {}, self._ledger.next_serial(), bool(state.passes))
            operation.place.first_node = node_number(node)
            operation.place.end_node = node_number(node) + 1
            state.unadopted.append((weakref.ref(node), operation))

    def _note_unseen(self, sentence: str) -> None:
        if self._check_silent and self._records.level is Level.TRACKED:
            self._gaps.add(sentence)

    def _call_again_if_refused(
        self, operation: Operation, function: Callable[..., Any], second_call: SecondCall
    ) -> Any:
        call = operation.place.call_site.stand_in
        try:
            return call(function, operation.args, operation.kwargs)
        except RuntimeError as error:
            is_allowed = False
            with without_function_modes(), self._gaps.guarding("decide on a repair"):
                if refusal_kind(str(error)) and not operation.has_written():
                    is_allowed = second_call(refused_fault(self._ledger, operation, str(error)))
            if not is_allowed:
                raise
        return call(function, operation.args, operation.kwargs)

    def _fail_if_unsafe(self, check: Callable[..., Fault | None], *details: object) -> None:
        try:
            fault = check(*details)
        except Exception as error:
            self._gaps.internal_error("check that a repair is safe")
            raise InplaceError("lightning-inplace could not check that its repair of this step is safe") from error
        if fault is not None:
            assert self.explain is not None
            raise self.explain([fault], fault.refusal, None)

    def explained(self, state: ThreadState, operation: Operation, error: RuntimeError) -> Exception | None:
        """The error to raise in place of one that an operation or a backward pass raised."""
        message = str(error)
        # The trap alone does not know which line saved.
        if self.explain is not None and self._records.level > Level.TRAPPED and not isinstance(error, InplaceError):
            with without_function_modes(), self._gaps.guarding("diagnose the error"):
                if STANDARD_SENTENCE in message:
                    faults = faults_behind_error(self._ledger, state.passes, operation)
                elif FREED_SENTENCE in message and operation.op is BACKWARD:
                    faults = []
                elif refusal_kind(message):
                    faults = [refused_fault(self._ledger, operation, message)]
                else:
                    return None
                failed = FailedPass(state.passes[-1], operation.place) if operation.op is BACKWARD else None
                return self.explain(faults, message, failed)
        return None

    def _prepare_writes(self, operation: Operation) -> dict[int, _BeforeWrite]:
        ledger = self._ledger
        observers = self._observers
        before = {}
        if self.adopter is not None:
            op = operation.op
            may_write_any = op.may_write and not op.opaque and self._records.level < Level.RECORDED
            with self._gaps.guarding("back up a saved tensor"):
                for tensor in operation.tensors if may_write_any else operation.targets:
                    self.adopter.before_write(operation, tensor, ledger.storage_of(tensor))
        for tensor in (*operation.targets, *operation.statistics):
            storage = ledger.storage_of(tensor)
            had_history = has_history(base_of(tensor))
            before[id(tensor)] = _BeforeWrite(storage, had_history)
            observers.tell(observers.writing, operation, tensor, storage)
            newest = None if storage.saves is None else next(storage.live_saves(), None)
            if newest is not None and not operation.place.in_sharding:
                if self._records.level >= Level.RECORDED or operation.in_backward:
                    take_checksums(storage, self._check_silent)
                if (held := newest.held()) is not None and ledger.find(held) is storage:
                    before[id(tensor)] = _BeforeWrite(storage, had_history, held, version_of(held))
        try:
            may_write = operation.op.may_write or operation.place.call_site.has_written_unannounced
            for tensor in operation.tensors if may_write else operation.targets:
                self.intervention.before_write(operation, tensor, ledger.storage_of(tensor))
        except Exception:
            self._gaps.internal_error("back up a saved tensor")
        return before

    def _conclude(
        self, operation: Operation, result: object, before: dict[int, _BeforeWrite] | None, adopt: bool
    ) -> None:
        try:
            if adopt:
                nodes = map(node_of, tensors_in(result, depth=1))
                node = next((node for node in nodes if isinstance(node, BackwardCFunction)), None)
                if node is not None and node_number(node) >= operation.place.first_node:
                    self.hooks.adopt(operation, node)
            self._ledger.add_outputs(operation, result)
            operation.place.end_node = next_node_number()
            if (before and (operation.targets or operation.statistics)) or operation.has_written():
                self._record_writes(operation, before or {})
            else:
                if operation.versions is not None and operation.op.is_native and operation.op.only_computes:
                    operation.place.call_site.may_write_unannounced = False
                if operation.op.marks_storage and operation.tensors:
                    self._mark_storage(operation, result)
            for entry, target in operation.logged:
                entry.new_version = version_of(target)
            if operation.backed_up:
                for save in self.intervention.after_write(operation):
                    self.hooks.take_over(save)
        except Exception:
            self._gaps.internal_error("record an operation")
        if self._observers.finished:
            self._observers.tell(self._observers.finished, operation, result)

    def _adopt_expected(self, state: ThreadState) -> None:
        expected = state.unadopted
        state.unadopted = []
        for reference, operation in expected:
            node = reference()
            if node is not None and node.to_save is not None:  # its `forward` is still running
                state.unadopted.append((reference, operation))
            elif node is not None:
                self.hooks.adopt(operation, node)

    def _record_writes(self, operation: Operation, predicted: dict[int, _BeforeWrite]) -> None:
        changes = zip(operation.tensors, operation.versions or (), operation.read_versions(), strict=True)
        written: dict[Storage, Write] = {}
        for tensor, old, new in sorted(changes, key=lambda change: id(change[0]) not in predicted):
            is_predicted = id(tensor) in predicted
            # A fused optimizer and batch norm write with no new version. But `inplace=True` with no new version means
            # that nothing was written, as with dropout in eval mode.
            writes_anyway = is_predicted and (operation.op.writes or operation.op.written or operation.statistics)
            if tensor.is_inference() or (old == new and not writes_anyway):
                continue
            before = predicted.get(id(tensor)) or _BeforeWrite(self._ledger.storage_of(tensor), has_history(tensor))
            storage = before.storage
            was_seen_inside = storage.last_write is not None and storage.last_write.serial > operation.serial
            if was_seen_inside:
                continue
            if before.saved_tensor is not None:
                # Tensors on one storage can have a counter each, as the weights of a cuDNN RNN do.
                counted = version_of(before.saved_tensor) != before.saved_version or (
                    old != new and any(save.base == id(base_of(tensor)) for save in storage.live_saves())
                )
            else:
                counted = old != new and not any(alias() is base_of(tensor) for alias in storage.data_aliases)
            if storage in written:
                written[storage].counted |= counted
                written[storage].weights |= weights_among(tensor)
                continue
            write = self._ledger.add_write(operation, tensor, storage, counted)
            written[storage] = write
            write.to_activation = before.had_history
            write.has_operand = len(operation.tensors) > 1
            write.is_under_grad = is_grad_enabled()
            write.to_part = not before.had_history and viewed_bytes(tensor) < storage_bytes(tensor)
            write.level = _least_level(operation, write, tensor, is_predicted)
            operation.place.call_site.has_written_unannounced |= not (predicted or operation.op.may_write)
            if operation.op.name == "data=":  # the new storage's writes were counted on another tensor's version
                self._ledger.storage_of(tensor).writes = None
            if not counted and before.saved_tensor is not None and not is_dense(before.saved_tensor):
                self._note_unseen(_UNREADABLE)
            if not operation.statistics:
                self._observers.tell(self._observers.wrote, operation, write, tensor, storage)

    def _mark_storage(self, operation: Operation, result: object) -> None:
        storage = operation.storages[0]
        if operation.op.name in ORIGINS:
            storage.origin = operation.place
        elif not operation.op.exports:
            if isinstance(result, Tensor):
                self._ledger.add_data_alias(storage, result)
        elif operation.op.name != "data_ptr" or not _is_called_by_a_framework(operation.place.call_site):
            self._observers.tell(self._observers.writing, operation, operation.tensors[0], storage)
            if operation.op.name in ADDRESSES and storage.saves:
                self._note_unseen(_BARE_ADDRESS)
            if self._check_silent and self._records.level >= Level.RECORDED:
                storage.exposure = operation.place
                take_checksums(storage, check_silent=True)


def _is_called_by_a_framework(site: CallSite) -> bool:
    """The frameworks ask for an address only to tell which tensors share memory."""
    callers = (code for code, _ in site.stack() if not is_ours(code))
    return is_plumbing(next(callers).co_filename)


def _can_save(operation: Operation) -> bool:
    op = operation.op
    if not (op.may_save or (operation.args and type(operation.args[0]) not in _PLAIN_ARGUMENTS)):
        return False
    return (is_grad_enabled() or op.opaque) and hooks_are_allowed()


def _least_level(operation: Operation, write: Write, target: Tensor, is_predicted: bool) -> Level:
    """The least interception that would see this write in time for a backup."""
    if operation.in_backward or not (is_predicted and type(target) is Tensor and is_dense(target)):
        return Level.RECORDED
    if not write.to_activation and has_history(target):  # a save of it could no longer be given hooks
        return Level.RECORDED
    is_wrapped = (operation.op.is_method and not write.by_out) or write.by_argument
    return Level.TRAPPED if is_wrapped and is_grad_enabled() else Level.WATCHED


@contextmanager
def own_hooks_lifted() -> Iterator[None]:
    """torch.func raises if it starts inside an operation, such as a backward pass, that has our hooks on."""
    lifted = drop_own_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            push_hooks(*hooks)


def drop_own_hooks() -> list[Any]:
    """Takes our hooks off the top of this thread's stack, and returns them, innermost first."""
    dropped = []
    while (top := top_hooks()) is not None and type(top[0]) is PackHook:
        pop_hooks()
        dropped.append(top)
    return dropped
