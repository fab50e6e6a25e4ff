"""Runs each operation, module call and backward pass that is intercepted, and records what it saved and wrote."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import DisableTorchFunction, _are_functorch_transforms_active, is_grad_enabled
from torch._C._autograd import (  # type: ignore[attr-defined]
    _get_sequence_nr,
    _pop_saved_tensors_default_hooks,
    _push_saved_tensors_default_hooks,
    _saved_tensors_hooks_is_enabled,
    _top_saved_tensors_default_hooks,
)
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import disable
from torch.nn import Module

from lightning_inplace.tracking.faults import Explain, Faults
from lightning_inplace.tracking.ledger import Ledger, take_fingerprints
from lightning_inplace.tracking.observer import Event, Listeners
from lightning_inplace.tracking.operations import Op, Operation
from lightning_inplace.tracking.places import Call, ModuleInfo
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.records import Clash, Memory, Save
from lightning_inplace.tracking.saving import SaveHooks

log = logging.getLogger("lightning_inplace")


class Target(NamedTuple):
    """A tensor's storage before a write, since `.data = ...` swaps it. The witness is one of its saved tensors."""

    memory: Memory
    witness: Tensor | None = None
    witness_version: int = 0


class Recorder:
    """Its own bookkeeping never raises into the user's code: a slip there is logged, and the operation stands."""

    def __init__(self, explain: Explain, notice: Callable[[Clash], None]) -> None:
        self.ledger = Ledger()
        self.faults = Faults(self, explain, notice)
        self.hooks = SaveHooks(self)
        self._pack, self._unpack = self.hooks.pack, self.hooks.unpack
        self.call = Call(None, ModuleInfo(""), (), None)
        self.operation: Operation | None = None
        self.passes: list[BackwardPass] = []
        self.partial = False  # only patched code is recorded, so nothing can be diagnosed
        self.overhead = 0.0  # seconds spent on our own work
        self.copy_at_once: Callable[[Save], bool] | None = None
        self.patched_here: Callable[[Operation], bool] | None = None
        self._has_stumbled = False
        self.on = Listeners()

    def stumbled(self) -> None:
        if not self._has_stumbled:
            self._has_stumbled = True
            log.warning("lightning-inplace could not record something, so its report may have gaps", exc_info=True)

    def announce(self, event: Event, *details: object) -> None:
        if event:
            began = perf_counter()
            try:
                with DisableTorchFunction():
                    for listener in event:
                        listener(*details)
            except Exception:
                self.stumbled()
            self.overhead += perf_counter() - began

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began = perf_counter()
        try:
            yield
        finally:
            self.overhead += perf_counter() - began

    def enter(self, module: Module, info: ModuleInfo, args: tuple[Any, ...], frame: FrameType) -> Call:
        began, parent = perf_counter(), self.call
        call = self.call = Call(parent, info, (*parent.path, info.name), frame)
        if args and vars(module).get("inplace") is True:
            call.flagged_input = id(args[0])
        self.overhead += perf_counter() - began
        self.announce(self.on.entering, call, args)
        return call

    def leave(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        self.announce(self.on.leaving, call, args, result)
        self.call = call.parent or call

    def run(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        hooked: bool = True,
    ) -> Any:
        """Unless `hooked`, saves stay with autograd, and a custom Function's are adopted afterwards."""
        began = perf_counter()
        if _are_functorch_transforms_active():  # torch.func forbids hooks, and PyTorch's own check stays on
            return function(*args, **kwargs)
        if self.hooks.expected:
            self.hooks.adopt_expected()
        self.ledger.serial = serial = self.ledger.serial + 1
        with DisableTorchFunction():
            operation = Operation(op, args, kwargs, self.call, sys._getframe(2), serial, _get_sequence_nr())
            targets = self._prepare(operation) if operation.targets or self.on.starting else None
        outer, self.operation = self.operation, operation
        # Hooks are on for one operation at a time, so they are always innermost and never in torch.func's way.
        saving = (is_grad_enabled() or op.opaque) and _saved_tensors_hooks_is_enabled()
        pushed, top = False, None
        if saving:
            top = _top_saved_tensors_default_hooks(False)
            if top is not None and top[0] is self._pack:
                operation.users_hooks = outer.users_hooks if outer else None
            elif hooked or top is not None:
                operation.users_hooks, pushed = top, True
                _push_saved_tensors_default_hooks(self._pack, self._unpack)
        self.overhead += perf_counter() - began
        try:
            result = function(*args, **operation.kwargs)
            began = perf_counter()
            self._conclude(operation, result, targets, adopt=saving and not hooked and top is None)
            self.overhead += perf_counter() - began
            return result
        except RuntimeError as error:
            with DisableTorchFunction():
                explained = self.faults.explain_error(error, operation)
            if explained is error:
                raise
            raise explained from None
        finally:
            self.operation = outer
            if pushed:
                _pop_saved_tensors_default_hooks()

    @contextmanager
    def holding_saves(self, op: Op, frame: FrameType) -> Iterator[None]:
        """Records the saves of compiled code, and nothing else about it."""
        if _top_saved_tensors_default_hooks(False) is not None:
            yield
            return
        outer = self.operation
        self.operation = Operation(op, (), {}, self.call, frame, self.ledger.serial, _get_sequence_nr())
        try:
            with saved_tensors_hooks(disable(self._pack), self._unpack):
                yield
        finally:
            self.operation = outer

    @contextmanager
    def hooks_lifted(self) -> Iterator[None]:
        top = _top_saved_tensors_default_hooks(False)
        if top is None or top[0] is not self._pack:
            yield
            return
        _pop_saved_tensors_default_hooks()
        try:
            yield
        finally:
            _push_saved_tensors_default_hooks(*top)

    def _prepare(self, operation: Operation) -> dict[int, Target]:
        targets = {}
        try:
            for listener in self.on.starting:
                listener(operation)
            for tensor in operation.targets:
                memory = self.ledger.memory_of(tensor)
                targets[id(tensor)] = Target(memory)
                for listener in self.on.writing:
                    listener(operation, tensor, memory)
                if memory.saves and not self.partial and not operation.place.in_sharding:
                    take_fingerprints(memory)
                    newest = next(memory.live_saves(), None)  # the collector may have just freed them
                    if newest and (held := newest.held()) is not None and self.ledger.find(held) is memory:
                        targets[id(tensor)] = Target(memory, held, held._version)
        except Exception:
            self.stumbled()
        return targets

    def _conclude(self, operation: Operation, result: object, targets: dict[int, Target] | None, adopt: bool) -> None:
        try:
            with DisableTorchFunction():
                if adopt:
                    self.hooks.adopt(operation, result)
                self.ledger.add_outputs(operation, result)
                if operation.saves:
                    operation.place.end_node = _get_sequence_nr()
                if operation.targets or operation.read_versions() != operation.versions:
                    self._record_writes(operation, targets or {})
                elif operation.op.exports or operation.op.name == "data":
                    self._record_alias(operation)
                for listener in self.on.finished:
                    listener(operation, result)
        except Exception:
            self.stumbled()

    def _record_writes(self, operation: Operation, foretold: dict[int, Target]) -> None:
        changes = zip(operation.tensors, operation.versions, operation.read_versions(), strict=True)
        written: set[Memory] = set()
        for tensor, before, after in sorted(changes, key=lambda change: id(change[0]) not in foretold):
            # Dropout that drops nothing is foretold but does not write. A fused optimizer writes with no new version.
            if tensor.is_inference() or (before == after and not (operation.op.writes and id(tensor) in foretold)):
                continue
            memory, witness, witness_version = foretold.get(id(tensor)) or Target(self.ledger.memory_of(tensor))
            seen_inside = memory.last_write is not None and memory.last_write.serial > operation.serial
            if memory in written or seen_inside:
                continue
            written.add(memory)
            if witness is not None:
                counted = witness._version != witness_version
            else:
                counted = before != after and not (memory.has_data_alias and id(tensor) in foretold)
            write = self.ledger.add_write(operation, tensor, memory, counted)
            for listener in self.on.wrote:
                listener(operation, write, tensor, memory)

    def _record_alias(self, operation: Operation) -> None:
        memory = self.ledger.memory_of(operation.tensors[0])
        if not operation.op.exports:
            memory.has_data_alias = True
            return
        for listener in self.on.writing:
            listener(operation, operation.tensors[0], memory)
        if self.faults.check_silent:
            memory.exposure = operation.place
            take_fingerprints(memory)
