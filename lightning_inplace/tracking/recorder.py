"""Runs each intercepted operation, and records what it saved and wrote."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from lightning_inplace._torch.graph import node_number
from lightning_inplace._torch.state import (
    hooks_are_allowed,
    in_func_transform,
    next_node_number,
    pop_hooks,
    push_hooks,
    top_hooks,
    without_function_modes,
)
from lightning_inplace._torch.tensors import is_dense, node_of, tensors_in, version_of
from lightning_inplace.errors import FREED_SENTENCE, STANDARD_SENTENCE, InplaceError, refusal_kind
from lightning_inplace.gaps import Gaps
from lightning_inplace.tracking.faults import faults_behind_error, refused_fault, take_checksums
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Intervention, Observers, Retry
from lightning_inplace.tracking.operations import BACKWARD, COMPILED_CALL, ORIGINS, SCRIPT_CALL, Op, Operation
from lightning_inplace.tracking.reach import FailedPass
from lightning_inplace.tracking.records import Fault, Storage
from lightning_inplace.tracking.saving import PackHook, SaveHooks
from lightning_inplace.tracking.threads import ThreadState

_IN_TRANSFORM = "Code inside a torch.func transform ran untracked, so silent faults in it were not looked for."
_IN_TORCHSCRIPT = "TorchScript code ran, and silent faults inside it were not looked for."
_UNREADABLE = "A write that moves no version hit a saved tensor whose values cannot be compared, such as a sparse one."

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


class Recorder:
    """Runs operations, and writes the ledger. A failure in its own work is a gap, and the operation stands.

    With no `explain`, only patched code is seen. Nothing can then be diagnosed, so errors pass as they are.
    """

    def __init__(
        self,
        ledger: Ledger,
        hooks: SaveHooks,
        observers: Observers,
        intervention: Intervention,
        gaps: Gaps,
        explain: Explain | None,
        check_silent: bool,
    ) -> None:
        self._ledger, self._hooks, self._intervention, self._gaps = ledger, hooks, intervention, gaps
        self._observers, self._explain, self._check_silent = observers, explain, check_silent
        self._pack, self._unpack = hooks.pack, hooks.unpack

    def run(
        self,
        state: ThreadState,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None,
        hooked: bool = True,
    ) -> Any:
        """Unless `hooked`, saves stay with autograd, and a custom Function's are adopted afterwards."""
        began, observers = perf_counter(), self._observers
        if in_func_transform():  # torch.func forbids hooks, and PyTorch's own check stays on
            self._note_unseen(_IN_TRANSFORM)
            return function(*args, **kwargs)
        try:
            with without_function_modes():
                if state.unadopted:
                    self._adopt_expected(state)
                operation = Operation(
                    op, args, kwargs, state.call, frame, self._ledger.next_serial(), bool(state.passes)
                )
                if op is BACKWARD and len(state.passes) == 1:
                    self._ledger.backward_place = operation.place
                if observers.starting:
                    observers.tell(observers.starting, operation)
                may_write = operation.targets or op.may_write or operation.statistics
                before = self._prepare_writes(operation) if may_write else None
                retry = self._intervention.prepare_retry(operation) if len(operation.targets) == 1 else None
        except Exception:
            self._gaps.internal_error("record an operation")
            operation = None
        if operation is None:
            return function(*args, **kwargs)
        if operation.in_backward and self._intervention.is_checking_operations:
            with without_function_modes():
                self._fail_if_unsafe(self._intervention.check_read_in_backward, operation)
            args, kwargs = operation.args, operation.kwargs
        if op is SCRIPT_CALL:
            self._note_unseen(_IN_TORCHSCRIPT)
        can_save = (is_grad_enabled() or op.opaque) and hooks_are_allowed()
        top = top_hooks() if can_save else None
        hook = None
        if can_save and (hooked or top is not None):
            hook = PackHook(self._pack, operation, top[0].users_hooks if top and type(top[0]) is PackHook else top)
        outer = state.operation
        observers.overhead += perf_counter() - began
        try:
            state.operation = operation
            # Hooks are on for one operation at a time, so they are always innermost and never in torch.func's way.
            if hook is not None:
                push_hooks(hook, self._unpack)
            result = function(*args, **kwargs) if retry is None else self._call_or_retry(operation, function, retry)
        except RuntimeError as error:
            explained = self._explained(state, operation, error)
            if explained is None:
                raise
            raise explained from None
        finally:
            state.operation = outer
            # Ctrl-C may have come before the push.
            if hook is not None and (top := top_hooks()) is not None and top[0] is hook:
                pop_hooks()
                hook.operation = None
        began = perf_counter()
        with without_function_modes():
            self._conclude(operation, result, before, adopt=can_save and hook is None)
            if self._intervention.is_checking_operations and not operation.in_backward:
                self._fail_if_unsafe(self._intervention.check_operation, operation, result)
        observers.overhead += perf_counter() - began
        return result

    def expect(self, state: ThreadState, node: Any, op: Op, caller: FrameType | None) -> None:
        """For a custom Function whose call was not intercepted. Its saves are adopted before the next operation."""
        if top_hooks() is None and not in_func_transform():
            operation = Operation(op, (), {}, state.call, caller, self._ledger.next_serial(), bool(state.passes))
            operation.place.first_node, operation.place.end_node = node_number(node), node_number(node) + 1
            operation.frame = None
            state.unadopted.append((weakref.ref(node), operation))

    @contextmanager
    def holding_compiled_saves(self, state: ThreadState, frame: FrameType) -> Iterator[None]:
        """Records the saves of compiled code, and nothing else about it."""
        if top_hooks() is not None:
            yield
            return
        operation = Operation(COMPILED_CALL, (), {}, state.call, frame, self._ledger.next_serial(), bool(state.passes))
        hook = PackHook(self._pack, operation, None)
        try:
            with saved_tensors_hooks(torch.compiler.disable(hook.__call__), self._unpack):
                yield
        finally:
            hook.operation = None

    def _note_unseen(self, sentence: str) -> None:
        if self._explain is not None and self._check_silent:
            self._gaps.add(sentence)

    def _call_or_retry(self, operation: Operation, function: Callable[..., Any], retry: Retry) -> Any:
        try:
            return function(*operation.args, **operation.kwargs)
        except RuntimeError as error:
            is_allowed = False
            with without_function_modes(), self._gaps.guarding("decide on a repair"):
                if refusal_kind(str(error)) and operation.read_versions() == operation.versions:
                    is_allowed = retry(refused_fault(self._ledger, operation, str(error)))
            if not is_allowed:
                raise
        return function(*operation.args, **operation.kwargs)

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

    def _explained(self, state: ThreadState, operation: Operation, error: RuntimeError) -> Exception | None:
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
            newest = next(storage.live_saves(), None)
            if newest is not None and not operation.place.in_sharding:
                if self._explain is not None:
                    take_checksums(storage, self._check_silent)
                if (held := newest.held()) is not None and ledger.find(held) is storage:
                    before[id(tensor)] = _BeforeWrite(storage, held, version_of(held))
        with self._gaps.guarding("back up a saved tensor"):
            for tensor in operation.tensors if operation.op.may_write else operation.targets:
                self._intervention.before_write(operation, tensor, ledger.storage_of(tensor))
        return before

    def _conclude(
        self, operation: Operation, result: object, before: dict[int, _BeforeWrite] | None, adopt: bool
    ) -> None:
        try:
            if adopt:
                nodes = map(node_of, tensors_in(result, depth=1))
                node = next((node for node in nodes if isinstance(node, BackwardCFunction)), None)
                if node is not None and node_number(node) >= operation.first_node:
                    self._hooks.adopt(operation, node)
            self._ledger.add_outputs(operation, result)
            if operation.saves:
                operation.place.end_node = next_node_number()
            if (
                before and (operation.targets or operation.statistics)
            ) or operation.read_versions() != operation.versions:
                self._record_writes(operation, before or {})
            elif operation.op.name in ORIGINS and operation.tensors:
                self._ledger.storage_of(operation.tensors[0]).origin = operation.place
            elif operation.op.exports or operation.op.name == "data":
                self._record_alias(operation)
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
        changes = zip(operation.tensors, operation.versions, operation.read_versions(), strict=True)
        written: set[Storage] = set()
        for tensor, old, new in sorted(changes, key=lambda change: id(change[0]) not in predicted):
            is_predicted = id(tensor) in predicted
            # A fused optimizer and batch norm write with no new version. But `inplace=True` with no new version means
            # that nothing was written, as with dropout in eval mode.
            writes_anyway = is_predicted and (operation.op.writes or operation.statistics)
            if tensor.is_inference() or (old == new and not writes_anyway):
                continue
            before = predicted.get(id(tensor)) or _BeforeWrite(self._ledger.storage_of(tensor))
            storage = before.storage
            was_seen_inside = storage.last_write is not None and storage.last_write.serial > operation.serial
            if storage in written or was_seen_inside:
                continue
            written.add(storage)
            if before.saved_tensor is not None:
                counted = version_of(before.saved_tensor) != before.saved_version
            else:
                counted = old != new and not (storage.has_data_alias and is_predicted)
            write = self._ledger.add_write(operation, tensor, storage, counted)
            if not counted and before.saved_tensor is not None and not is_dense(before.saved_tensor):
                self._note_unseen(_UNREADABLE)
            if not operation.statistics:
                self._observers.tell(self._observers.wrote, operation, write, tensor, storage)

    def _record_alias(self, operation: Operation) -> None:
        storage = self._ledger.storage_of(operation.tensors[0])
        if not operation.op.exports:
            storage.has_data_alias = True
            return
        self._observers.tell(self._observers.writing, operation, operation.tensors[0], storage)
        if self._check_silent and self._explain is not None:
            storage.exposure = operation.place
            take_checksums(storage, check_silent=True)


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
