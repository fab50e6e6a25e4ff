"""Routes one thread's torch operations, module calls and backward passes to a recorder.

A function mode sees operations. What no mode sees comes through replaced attributes, which `routing` looks after.
"""

import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from lightning_inplace._torch.replacements import AnyFunction, function_class_of
from lightning_inplace._torch.state import handed_to_engine, handed_value, in_func_transform, is_tracing, place_mode
from lightning_inplace.gaps import Gaps
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observers
from lightning_inplace.tracking.operations import BACKWARD, CHECKPOINT, READ_GRAD, Op, describe
from lightning_inplace.tracking.places import BACKWARD_SCOPE, Call
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.threads import EngineThreads, ThreadState
from lightning_inplace.tracking.transparency import RecursionRoom, as_called_from, unwrapped_function

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Milestones(Protocol):
    """The moments that a run's life cycle needs to hear of. They come on the thread that started tracking."""

    def model_called(self, call: Call) -> None:
        """A module is about to run with grad enabled, outside every other module and every backward pass."""

    def backward_started(self) -> None: ...

    def backward_ended(self, accumulated: bool, completed: bool) -> None: ...


@dataclass(frozen=True)
class Coverage:
    """How much is intercepted, and who records it.

    `scopes` confines interception to the own code of the named modules, and None is everywhere. A module that
    was never tracked, such as an idle expert or a later fold's model, is included if it has one of their `classes`.
    """

    recorder: Recorder
    scopes: Container[str] | None = None
    classes: Container[type | None] = ()
    has_patches: bool = False
    holds_compiled_saves: bool = False

    def includes(self, call: Call) -> bool:
        if self.scopes is None or call.scope in self.scopes:
            return True
        return not call.module.was_tracked and call.module.cls in self.classes


class Interception(TorchFunctionMode):
    """Tracking on the thread that made it, and on the engine's threads during that thread's backward passes."""

    def __init__(
        self, coverage: Coverage, root: Call, names: Names, observers: Observers, milestones: Milestones, gaps: Gaps
    ) -> None:
        self.coverage, self.names, self.gaps = coverage, names, gaps
        self._observers, self._milestones = observers, milestones
        self._thread = get_ident()
        self._recursion = RecursionRoom()
        self.state = ThreadState(root, is_in_scope=coverage.includes(root))
        self.is_active = False
        self.met_checkpoint = False
        self.met_compiled = False  # compiled code was called, if only to be run eagerly
        self.skipped_compiled = False  # it ran compiled, and so was not seen

    def activate(self, is_active: bool) -> None:
        self.is_active = is_active
        self.place_mode(self.state.is_in_scope)
        if not is_active:
            self._recursion.give_back()

    def change_coverage(self, coverage: Coverage) -> None:
        """Call this only between the model's calls."""
        self.coverage = coverage
        self.state.is_in_scope = coverage.includes(self.state.call)
        self.place_mode(self.state.is_in_scope)

    def place_mode(self, on: bool) -> bool:
        """Returns whether the mode was on."""
        return place_mode(self, on and self.is_active)

    def thread_state(self) -> ThreadState | None:
        if get_ident() == self._thread:
            return self.state
        threads: EngineThreads | None = handed_value()
        return threads.state() if threads is not None and threads.owner is self else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe().f_back
        function = unwrapped_function(function, frame)
        op = describe(function)
        if is_tracing():
            return function(*args, **(kwargs or {}))
        call = as_called_from(frame, function)
        if op is READ_GRAD:
            self._observers.announce(self._observers.reading_grad, args[0])
        elif op is not None and self.is_active and (state := self.thread_state()) is not None:
            return self.coverage.recorder.run(state, op, call, args, kwargs or {}, frame)
        return call(*args, **kwargs) if kwargs else call(*args)

    def call_module(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        call = self._begin_call(state, args, sys._getframe())
        parent, inputs, result = state.call, args[1:], None
        state.module_depth += 1
        try:
            if state.module_depth > RecursionRoom.LEAST_DEPTH:
                self._recursion.make_room(state.module_depth)
            if call is None or not self.is_active:
                call = None
                return original(*args, **kwargs)
            state.call = call
            self._observers.announce(self._observers.entering, call, inputs)
            # All that backward calls is seen: checkpointing may run patched code again, or read what that overwrote.
            is_in_scope = bool(state.passes) or self.coverage.includes(call)
            if is_in_scope == state.is_in_scope:
                result = original(*args, **kwargs)
            else:
                result = self._with_mode(state, is_in_scope, original, args, kwargs)
            return result
        finally:
            state.call, state.module_depth = parent, state.module_depth - 1
            if call is not None:
                self._observers.announce(self._observers.leaving, call, inputs, result)

    def call_without_mode(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        return self._with_mode(state, False, original, args, kwargs)

    def zero_grad(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        """Dropping gradients shows nothing worth a record, but filling them with zeros is a write."""
        drops_gradients = args[1] if len(args) > 1 else kwargs.get("set_to_none", True)
        return self._with_mode(state, state.is_in_scope and not drops_gradients, original, args, kwargs)

    def call_opaque(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs, op: Op) -> Any:
        self.met_checkpoint |= op is CHECKPOINT
        # A checkpoint's inputs stand in for the saves inside it, some of which may be patched.
        if not (op is CHECKPOINT or state.passes or self.coverage.includes(state.call)):
            return original(*args, **kwargs)
        return self.coverage.recorder.run(state, op, original, args, kwargs, sys._getframe())

    def apply_function(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        function_class, inputs = args[0], args[1:]
        self.met_checkpoint |= function_class is CheckpointFunction
        if not (state.is_in_scope or function_class is CheckpointFunction):
            return original(*args, **kwargs)
        op = Op(f"{function_class.__name__}.apply", may_write=function_class is not CheckpointFunction)
        apply = partial(original, function_class)
        return self.coverage.recorder.run(state, op, apply, inputs, kwargs, sys._getframe(), hooked=False)

    def save_for_backward(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        context, running = args[0], state.operation
        if state.is_in_scope and isinstance(context, BackwardCFunction):
            name = f"{function_class_of(context).__name__}.apply"
            if running is None or running.op.name != name:
                # Above this frame come the two of `routing`, and then the Function's own `forward`.
                self.coverage.recorder.expect(state, context, Op(name), sys._getframe(3).f_back)
        return original(*args, **kwargs)

    def run_backward(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        if in_func_transform():
            return original(*args, **kwargs)
        roots, _, _, create_graph, inputs = args[:5]
        backward = BackwardPass(roots, inputs, accumulates=kwargs.get("accumulate_grad", False))
        caller, outer_passes, completed = state.call, state.passes, False
        call = Call(caller, caller.module, caller.path, BACKWARD_SCOPE, sys._getframe())
        if not outer_passes:
            self._milestones.backward_started()
            self._observers.announce(self._observers.backward_started, caller)
        try:
            state.call, state.passes = call, (*outer_passes, backward)
            engine: Callable[[], Any] = partial(self._with_mode, state, True, original, args, kwargs)
            with handed_to_engine(EngineThreads(self, call, state.passes, state)):
                result = self.coverage.recorder.run(state, BACKWARD, engine, (), {}, None, hooked=create_graph)
            completed = True
            return result
        finally:
            state.call, state.passes = caller, outer_passes
            if not outer_passes:
                self._observers.announce(self._observers.backward_ended, caller, completed)
                self._milestones.backward_ended(backward.accumulates, completed)

    def _begin_call(self, state: ThreadState, args: Args, frame: FrameType) -> Call | None:
        """None for a module that counts as part of its caller."""
        module, parent = args[0], state.call
        try:
            info = self.names.info(module, outermost=not parent.path)
        except Exception:
            self.gaps.internal_error("name a module")
            return None
        # A LightningModule that calls itself from `training_step` is still in the same call.
        if info is None or (not info.name and parent.path == ("",) and parent.scope != BACKWARD_SCOPE):
            return None
        call = Call(parent, info, (*parent.path, info.name), info.name, frame)
        info.was_tracked |= self.coverage.scopes is None
        if len(args) > 1 and vars(module).get("inplace") is True:
            call.flagged_input = id(args[1])
        if not parent.path and not state.passes and torch.is_grad_enabled():
            self._milestones.model_called(call)
        return call

    def _with_mode(self, state: ThreadState, on: bool, function: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        was_in_scope, was_on = state.is_in_scope, self.place_mode(on)
        try:
            state.is_in_scope = on
            return function(*args, **kwargs)
        finally:
            state.is_in_scope = was_in_scope
            self.place_mode(was_on)
