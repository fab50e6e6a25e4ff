"""Runs each intercepted operation, and records what it saved and wrote."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from lightning_inplace._torch.graph import node_number
from lightning_inplace._torch.hook_stack import hooks_are_allowed, pop_hooks, push_hooks, top_hooks
from lightning_inplace._torch.state import in_func_transform, next_node_number, without_function_modes
from lightning_inplace._torch.tensors import PLAIN_TYPES, base_of, is_dense, node_of, tensors_in, version_of
from lightning_inplace.errors import FREED_SENTENCE, STANDARD_SENTENCE, InplaceError, refusal_kind
from lightning_inplace.gaps import Gaps
from lightning_inplace.origins import is_ours, is_plumbing
from lightning_inplace.tracking.faults import faults_behind_error, refused_fault, take_checksums
from lightning_inplace.tracking.ledger import Ledger, weights_among
from lightning_inplace.tracking.observer import Intervention, Observers, Retry
from lightning_inplace.tracking.operations import (
    ADDRESSES,
    BACKWARD,
    CHECKPOINT,
    COMPILED_CALL,
    ORIGINS,
    SCRIPT_CALL,
    Op,
    Operation,
)
from lightning_inplace.tracking.places import CallSite
from lightning_inplace.tracking.reach import FailedPass
from lightning_inplace.tracking.records import Fault, Storage, Write
from lightning_inplace.tracking.saving import PackHook, SaveHooks
from lightning_inplace.tracking.threads import Args, Kwargs, ThreadState
from lightning_inplace.tracking.write_traits import traits_of

_IN_TRANSFORM = "Code inside a torch.func transform ran untracked, so silent faults in it were not looked for."
_IN_TORCHSCRIPT = "TorchScript code ran, and silent faults inside it were not looked for."
_BARE_ADDRESS = (
    "A saved tensor's address was handed to code outside PyTorch, as for CuPy or Triton. Its values were compared, but "
    "a write through that address is not seen, and one on another stream may have been missed."
)
_UNREADABLE = "A write that moves no version hit a saved tensor whose values cannot be compared, such as a sparse one."

# A subclass may save in any operation.
_PLAIN_ARGUMENTS = (*PLAIN_TYPES, list, tuple)

# Makes the error to raise, given the faults, PyTorch's message, and the backward pass if one has failed.
Explain = Callable[[list[Fault], str, FailedPass | None], Exception]


class _BeforeWrite(NamedTuple):
    """How things stood before a predicted write.

    The storage is noted because `.data = ...` swaps it. The version of one saved tensor on it is read before and
    after, to see whether the write moved the counter that saves are checked by.
    """

    storage: Storage
    saved_tensor: Tensor | None = None
    saved_version: int = 0


class Level(Enum):
    """How much a recorder takes on."""

    FULL = auto()  # every save comes under our hooks, and the values of those at risk are noted
    PATCHED = auto()  # every save comes under our hooks, so that a patch can stand in for it
    LIGHT = auto()  # PyTorch keeps each save that the graph can show later


class Recorder:
    """Runs operations, and writes the ledger. A failure in its own work is a gap, and the operation stands.

    With no `explain`, only patched code is seen. Nothing can then be diagnosed, so errors pass as they are.
    """

    def __init__(
        self,
        level: Level,
        ledger: Ledger,
        hooks: SaveHooks,
        observers: Observers,
        intervention: Intervention,
        gaps: Gaps,
        explain: Explain | None,
        check_silent: bool,
    ) -> None:
        self._ledger, self._hooks, self._intervention, self._gaps = ledger, hooks, intervention, gaps
        self._observers, self._explain = observers, explain
        self._is_full, self._is_light = level is Level.FULL, level is Level.LIGHT
        self._check_silent = check_silent and self._is_full
        self._pack, self._unpack = hooks.pack, hooks.unpack

    def run(
        self, state: ThreadState, op: Op, site: CallSite, function: Any, args: Args, kwargs: Kwargs, hooked: bool = True
    ) -> Any:
        """Unless `hooked`, saves stay with autograd, and a custom Function's are adopted afterwards."""
        began = perf_counter()
        observers, ledger, intervention = self._observers, self._ledger, self._intervention
        if in_func_transform():  # torch.func forbids hooks, and PyTorch's own check stays on
            self._note_unseen(_IN_TRANSFORM)
            return site.stand_in(function, args, kwargs)
        before = retry = hook = None
        try:
            with without_function_modes():
                if state.unadopted:
                    self._adopt_expected(state)
                operation = Operation(op, site, args, kwargs, ledger.next_serial(), bool(state.passes))
                operation.storages = list(map(ledger.storage_of, operation.tensors))
                if op is BACKWARD and len(state.passes) == 1:
                    ledger.backward_place = operation.place
                if observers.starting:
                    observers.tell(observers.starting, operation)
                if operation.targets or op.may_write or operation.statistics:
                    before = self._prepare_writes(operation)
                    retry = intervention.prepare_retry(operation) if len(operation.targets) == 1 else None
                can_save = self._can_save(operation, hooked)
        except Exception:
            self._gaps.internal_error("record an operation")
            operation = None
        if operation is None:
            return site.stand_in(function, args, kwargs)
        if intervention.is_checking_operations and operation.in_backward:
            with without_function_modes():
                self._fail_if_unsafe(intervention.check_read_in_backward, operation)
            args, kwargs = operation.args, operation.kwargs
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
            if retry is None:
                result = site.stand_in(function, args, kwargs)
            else:
                result = self._call_or_retry(operation, function, retry)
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
            if intervention.is_checking_operations and not operation.in_backward:
                self._fail_if_unsafe(intervention.check_operation, operation, result)
        observers.overhead += perf_counter() - began
        return result

    def expect(self, state: ThreadState, node: Any, op: Op, site: CallSite) -> None:
        """For a custom Function whose call was not intercepted. Its saves are adopted before the next operation."""
        if top_hooks() is None and not in_func_transform():
            operation = Operation(op, site, (), {}, self._ledger.next_serial(), bool(state.passes))
            operation.place.first_node, operation.place.end_node = node_number(node), node_number(node) + 1
            state.unadopted.append((weakref.ref(node), operation))

    @contextmanager
    def holding_compiled_saves(self, state: ThreadState, site: CallSite) -> Iterator[None]:
        """Records the saves of compiled code, and nothing else about it."""
        if top_hooks() is not None:
            yield
            return
        operation = Operation(COMPILED_CALL, site, (), {}, self._ledger.next_serial(), bool(state.passes))
        hook = PackHook(self._pack, operation, None)
        try:
            with saved_tensors_hooks(torch.compiler.disable(hook.__call__), self._unpack):
                yield
        finally:
            hook.operation = None

    def _can_save(self, operation: Operation, hooked: bool) -> bool:
        """Whether the operation may save a tensor that we must record as it does so."""
        op = operation.op
        if not (op.may_save or (operation.args and type(operation.args[0]) not in _PLAIN_ARGUMENTS)):
            return False
        if not (is_grad_enabled() or op.opaque):
            return False
        if self._is_light and not (hooked if op is BACKWARD else _is_beyond_the_graph(operation)):
            return False
        if self._is_light and (top := top_hooks()) is not None and type(top[0]) is not PackHook:
            return False  # PyTorch checks nothing under the user's hooks, so there will be no error to explain
        return hooks_are_allowed()

    def _note_unseen(self, sentence: str) -> None:
        if self._check_silent:
            self._gaps.add(sentence)

    def _call_or_retry(self, operation: Operation, function: Callable[..., Any], retry: Retry) -> Any:
        call = operation.place.call_site.stand_in
        try:
            return call(function, operation.args, operation.kwargs)
        except RuntimeError as error:
            is_allowed = False
            with without_function_modes(), self._gaps.guarding("decide on a repair"):
                if refusal_kind(str(error)) and not operation.has_written():
                    is_allowed = retry(refused_fault(self._ledger, operation, str(error)))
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
            if self._explain is not None:
                raise self._explain([fault], fault.refusal, None)
            raise RuntimeError(f"{fault.refusal}\n\nlightning-inplace: not repaired: {fault.obstacle}.")

    def explained(self, state: ThreadState, operation: Operation, error: RuntimeError) -> Exception | None:
        """The error to raise in place of one that an operation or a backward pass raised."""
        message = str(error)
        if self._explain is not None and not isinstance(error, InplaceError):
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
                return self._explain(faults, message, failed)
        return None

    def _prepare_writes(self, operation: Operation) -> dict[int, _BeforeWrite]:
        ledger, observers, before = self._ledger, self._observers, {}
        for tensor in (*operation.targets, *operation.statistics):
            storage = ledger.storage_of(tensor)
            before[id(tensor)] = _BeforeWrite(storage)
            observers.tell(observers.writing, operation, tensor, storage)
            newest = None if storage.saves is None else next(storage.live_saves(), None)
            if newest is not None and not operation.place.in_sharding:
                if self._is_full:
                    take_checksums(storage, self._check_silent)
                if (held := newest.held()) is not None and ledger.find(held) is storage:
                    before[id(tensor)] = _BeforeWrite(storage, held, version_of(held))
        try:
            for tensor in operation.tensors if operation.op.may_write else operation.targets:
                self._intervention.before_write(operation, tensor, ledger.storage_of(tensor))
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
                    self._hooks.adopt(operation, node)
            self._ledger.add_outputs(operation, result)
            operation.place.end_node = next_node_number()
            if (before and (operation.targets or operation.statistics)) or operation.has_written():
                self._record_writes(operation, before or {})
            else:
                if operation.versions is not None and operation.op.is_native and operation.op.only_computes:
                    operation.place.call_site.may_write_unannounced = False
                if operation.op.marks_storage and operation.tensors:
                    self._mark_storage(operation, result)
            if operation.backed_up:
                for save in self._intervention.after_write(operation):
                    self._hooks.take_over(save)
        except Exception:
            self._gaps.internal_error("record an operation")
        if self._observers.finished:
            self._observers.tell(self._observers.finished, operation, result)

    def _adopt_expected(self, state: ThreadState) -> None:
        expected, state.unadopted = state.unadopted, []
        for reference, operation in expected:
            node = reference()
            if node is not None and node.to_save is not None:  # its `forward` is still running
                state.unadopted.append((reference, operation))
            elif node is not None:
                self._hooks.adopt(operation, node)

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
            before = predicted.get(id(tensor)) or _BeforeWrite(self._ledger.storage_of(tensor))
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
            write = written[storage] = self._ledger.add_write(operation, tensor, storage, counted)
            if self._is_light:
                write.traits = traits_of(tensor, (*operation.tensors, *operation.args))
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
            if self._check_silent:
                storage.exposure = operation.place
                take_checksums(storage, check_silent=True)


def _is_called_by_a_framework(site: CallSite) -> bool:
    """The frameworks ask for an address only to tell which tensors share memory."""
    callers = (code for code, _ in site.stack() if not is_ours(code))
    return is_plumbing(next(callers).co_filename)


def hides_saves(op: Op, target: Tensor) -> bool:
    """A write to a view puts its node inside another, which does not show what it has saved."""
    return op.name == "__setitem__" or base_of(target) is not target


def _is_beyond_the_graph(operation: Operation) -> bool:
    """The engine's threads number their nodes apart, so one that was made in backward cannot be traced to its line.

    A checkpoint keeps its inputs outside the graph.
    """
    if operation.in_backward or operation.op is CHECKPOINT:
        return True
    return any(hides_saves(operation.op, target) for target in operation.targets)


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
