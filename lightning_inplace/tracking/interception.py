"""Routes one thread's torch operations, module calls and backward passes to a recorder.

A function mode sees operations. What no mode sees comes through replaced attributes, which `routing` looks after.
"""

import sys
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lightning_inplace._torch.replacements import CHECKPOINT_FUNCTIONS, INPUT_SAVER, AnyFunction, function_class_of
from lightning_inplace._torch.state import (
    handed_to_engine,
    handed_value,
    in_func_transform,
    is_tracing,
    modes_are_on,
    place_mode,
)
from lightning_inplace.gaps import Gaps
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observers
from lightning_inplace.tracking.operations import (
    BACKWARD,
    CHECKPOINT,
    METADATA,
    READ_GRAD,
    Op,
    describe,
    describe_custom,
    has_writing_keyword,
)
from lightning_inplace.tracking.places import BACKWARD_SCOPE, Call, CallSite, CallSites, ModuleInfo
from lightning_inplace.tracking.quiet_calls import QuietCalls
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.threads import AnyRecorder, Args, EngineThreads, Kwargs, ThreadState
from lightning_inplace.tracking.transparency import NATIVE_TYPES, RecursionRoom, stand_in_for, unwrapped_function
from lightning_inplace.tracking.watch import Watch

# How far above a method of ours the replaced attribute's wrapper stands. Its handler is between them.
_WRAPPER = 2


class Milestones(Protocol):
    """The moments that a run's life cycle needs to hear of. They come on the thread that started tracking."""

    def model_called(self, call: Call, arguments: object) -> None:
        """A module is about to run with grad enabled, outside every other module and every backward pass."""

    def backward_started(self) -> None: ...

    def backward_ended(self, backward: BackwardPass, completed: bool) -> None: ...


@dataclass(frozen=True)
class Coverage:
    """How much is intercepted, and who records it.

    `scopes` confines the recorder to the own code of the named modules, and None is everywhere. A module that was
    never tracked, such as an idle expert or a later fold's model, is included if it has one of their `classes`. All
    other code goes to the `watch`, if there is one.
    """

    recorder: Recorder
    watch: Watch | None = None
    scopes: Container[str] | None = None
    classes: Container[type | None] = ()
    has_patches: bool = False
    holds_compiled_saves: bool = False
    quiet_calls: QuietCalls | None = None

    def recorder_of(self, call: Call) -> AnyRecorder | None:
        if self.scopes is None or call.scope in self.scopes:
            return self.recorder
        return self.recorder if not call.module.was_tracked and call.module.cls in self.classes else self.watch

    @property
    def recorder_of_backward(self) -> AnyRecorder:
        """All that backward calls is seen: checkpointing may run patched code again, or read what that overwrote."""
        return self.recorder if self.watch is None or self.has_patches else self.watch


class Interception(TorchFunctionMode):
    """Tracking on the thread that made it, and on the engine's threads during that thread's backward passes.

    `root` is the code outside every module, and begins in the frame whose id is `anchor`.
    """

    def __init__(
        self,
        coverage: Coverage,
        root: Call,
        anchor: int,
        ledger: Ledger,
        sites: CallSites,
        names: Names,
        observers: Observers,
        milestones: Milestones,
        gaps: Gaps,
    ) -> None:
        self.coverage, self.names, self.gaps = coverage, names, gaps
        self._ledger, self._sites, self._observers, self._milestones = ledger, sites, observers, milestones
        self._thread = get_ident()
        self._recursion = RecursionRoom()
        self.state = ThreadState(root, anchor, coverage.recorder_of(root))
        self.is_active = self._is_in_optimizer = False
        self.met_checkpoint = False
        self.met_compiled = False  # compiled code was called, if only to be run eagerly
        self.skipped_compiled = False  # it ran compiled, and so was not seen

    def activate(self, is_active: bool) -> None:
        self.is_active = is_active
        self.place_mode(self.state.recorder is not None)
        if not is_active:
            self._recursion.give_back()

    def change_coverage(self, coverage: Coverage) -> None:
        """Call this only between the model's calls."""
        self.coverage = coverage
        self.state.recorder = coverage.recorder_of(self.state.call)
        self.place_mode(self.state.recorder is not None)

    def place_mode(self, on: bool) -> bool:
        """Returns whether the mode was on."""
        return place_mode(self, on and self.is_active)

    def site(self, state: ThreadState, op: Op, frame: FrameType | None) -> CallSite:
        return self._sites.site(state.call, op.name, frame, state.anchor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe().f_back
        if type(function) not in NATIVE_TYPES:
            function = unwrapped_function(function, frame)
        if kwargs is None:
            kwargs = {}
        op = describe(function)
        if op is METADATA or is_tracing():
            return function(*args, **kwargs)
        state = self.state if get_ident() == self._thread else self._engine_state()
        if op is READ_GRAD:
            self._observers.announce(self._observers.reading_grad, args[0])
        elif op is not None and state is not None and (recorder := state.recorder) is not None and self.is_active:
            is_harmless = op.only_computes and not (is_grad_enabled() or (kwargs and has_writing_keyword(kwargs)))
            if not (is_harmless and (self._ledger.quiet_since or recorder is self.coverage.watch)):
                site = self._sites.site(state.call, op.name, frame, state.anchor)
                return recorder.run(state, op, site, function, args, kwargs)
        return stand_in_for(frame)(function, args, kwargs)

    def call_module(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        call = self._begin_call(state, args, kwargs, sys._getframe(_WRAPPER + 1))
        quiet_calls = self.coverage.quiet_calls
        if (
            quiet_calls
            and call
            and not (is_grad_enabled() or state.passes)
            and quiet_calls.is_mere_repeat(call, args[0])
        ):
            return self._repeat(state, call, quiet_calls, original, args, kwargs)
        parent, anchor, observers, watch = state.call, state.anchor, self._observers, self.coverage.watch
        result, has_begun_tracing = None, False
        state.module_depth += 1
        try:
            if state.module_depth > RecursionRoom.LEAST_DEPTH:
                self._recursion.make_room(state.module_depth)
            if call is None or not self.is_active:
                call = None
                return original(*args, **kwargs)
            state.call, state.anchor = call, id(sys._getframe())
            if watch is not None and call.entry.is_new:
                has_begun_tracing = watch.begin_tracing(state, call.entry)
            if observers.entering:
                observers.announce(observers.entering, call, args[1:], kwargs)
            recorder = self.coverage.recorder_of_backward if state.passes else self.coverage.recorder_of(call)
            if recorder is state.recorder:
                result = original(*args, **kwargs)
            else:
                result = self._under(state, recorder, original, args, kwargs)
            call.returns_one_tensor = type(result) is Tensor
            return result
        finally:
            state.call, state.anchor = parent, anchor
            state.module_depth -= 1
            if call is not None and observers.leaving:
                observers.announce(observers.leaving, call, args[1:], result)
            if has_begun_tracing and watch is not None:
                watch.end_tracing()

    def show_to_mode(self, function: AnyFunction, args: Args) -> Any:
        """For a call that torch should have handed to the mode, and does not."""
        was_on = modes_are_on() and self.place_mode(False)
        try:
            return self.__torch_function__(function, (), args) if was_on else function(*args)
        finally:
            if was_on:
                self.place_mode(True)

    def call_without_mode(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        return self._under(state, None, original, args, kwargs)

    def zero_grad(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        """Dropping gradients shows nothing worth a record, but filling them with zeros is a write."""
        drops_gradients = args[1] if len(args) > 1 else kwargs.get("set_to_none", True)
        return self._under(state, None if drops_gradients else state.recorder, original, args, kwargs)

    def enter_optimizer(self) -> None:
        """While no save is recorded, a step's writes can only matter as a whole, so the mode is lifted for them."""
        if not (self.state.passes or self._ledger.has_live_saves()):
            self._is_in_optimizer = self.place_mode(False)
            self._observers.announce(self._observers.optimizer_started)

    def leave_optimizer(self) -> None:
        if self._is_in_optimizer:
            self._is_in_optimizer = False
            self.place_mode(self.state.recorder is not None)

    def call_opaque(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs, op: Op) -> Any:
        self.met_checkpoint |= op is CHECKPOINT
        # A checkpoint's inputs stand in for the saves inside it, some of which may be patched.
        coverage = self.coverage
        recorder = (
            coverage.recorder_of_backward if op is CHECKPOINT or state.passes else coverage.recorder_of(state.call)
        )
        if recorder is None:
            return original(*args, **kwargs)
        return recorder.run(state, op, self.site(state, op, sys._getframe(_WRAPPER).f_back), original, args, kwargs)

    def apply_function(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        function_class, inputs = args[0], args[1:]
        is_checkpoint = function_class in CHECKPOINT_FUNCTIONS
        self.met_checkpoint |= is_checkpoint
        recorder = self.coverage.recorder_of_backward if is_checkpoint else state.recorder
        if recorder is None:
            return original(*args, **kwargs)
        is_saver = function_class is INPUT_SAVER
        op = CHECKPOINT if is_saver else describe_custom(function_class.__name__, may_write=not is_checkpoint)
        site = self.site(state, op, sys._getframe(_WRAPPER).f_back)
        return recorder.run(state, op, site, partial(original, function_class), inputs, kwargs, hooked=False)

    def save_for_backward(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        context, running = args[0], state.operation
        if state.recorder is not None and isinstance(context, BackwardCFunction):
            op = describe_custom(function_class_of(context).__name__, may_write=False)
            if running is None or running.op.name != op.name:
                # The caller is the Function's own `forward`.
                state.recorder.expect(state, context, op, self.site(state, op, sys._getframe(_WRAPPER + 1).f_back))
        return original(*args, **kwargs)

    def run_backward(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        if in_func_transform():
            return original(*args, **kwargs)
        roots, _, keeps_graph, create_graph, inputs = args[:5]
        backward = BackwardPass(roots, inputs, kwargs.get("accumulate_grad", False), bool(keeps_graph))
        frame, observers, recorder = sys._getframe(), self._observers, self.coverage.recorder_of_backward
        caller, anchor, outer_recorder, outer_passes = state.call, state.anchor, state.recorder, state.passes
        call = self._sites.call(caller, caller.module, BACKWARD_SCOPE, frame, anchor)
        anchor_of_call, completed = id(frame), False
        del frame  # a frame that holds itself would keep the graph until the next garbage collection
        if not outer_passes:
            self._milestones.backward_started()
            observers.announce(observers.backward_started, caller)
        was_on = self.place_mode(True)
        try:
            state.call, state.anchor, state.recorder = call, anchor_of_call, recorder
            state.passes = (*outer_passes, backward)
            with handed_to_engine(EngineThreads(self, state)):
                engine, site = partial(original, *args, **kwargs), self.site(state, BACKWARD, None)
                result = recorder.run(state, BACKWARD, site, engine, (), {}, hooked=create_graph)
            completed = True
            return result
        finally:
            state.call, state.anchor, state.recorder, state.passes = caller, anchor, outer_recorder, outer_passes
            self.place_mode(was_on)
            if not outer_passes:
                observers.announce(observers.backward_ended, caller, completed)
                self._milestones.backward_ended(backward, completed)

    def _repeat(
        self, state: ThreadState, call: Call, quiet: QuietCalls, original: AnyFunction, args: Args, kwargs: Kwargs
    ) -> Any:
        """Runs the module as if nothing were tracked."""
        observers, result = self._observers, None
        try:
            self.place_mode(False)
            self.is_active = False
            observers.tell(observers.repeating, call)
            result = original(*args, **kwargs)
            return result
        finally:
            observers.tell(observers.repeated, call)
            observers.announce((quiet.note_result,), args[1:], result)
            self.is_active = True
            self.place_mode(state.recorder is not None)

    def _engine_state(self) -> ThreadState | None:
        threads: EngineThreads | None = handed_value()
        return threads.state() if threads is not None and threads.owner is self else None

    def _begin_call(self, state: ThreadState, args: Args, kwargs: Kwargs, frame: FrameType) -> Call | None:
        """None for a module that counts as part of its caller."""
        module, parent = args[0], state.call
        try:
            info = self.names.info(module, not parent.path) or self._info_of_added(state, module, frame)
        except Exception:
            self.gaps.internal_error("name a module")
            return None
        # A LightningModule that calls itself from `training_step` is still in the same call.
        if info is None or (not info.name and parent.path == ("",) and parent.scope != BACKWARD_SCOPE):
            return None
        call = self._sites.call(parent, info, info.name, frame, state.anchor)
        call.flagged_input = id(args[1]) if module.__dict__.get("inplace") is True and len(args) > 1 else 0
        if not parent.path and not state.passes and is_grad_enabled():
            self._milestones.model_called(call, (args, kwargs))
        if self.coverage.scopes is None:
            info.was_tracked = True
        return call

    def _info_of_added(self, state: ThreadState, module: Module, frame: FrameType) -> ModuleInfo | None:
        """Tracked steps look for added modules as they begin. The watch looks once for each line that calls one."""
        if self.coverage.watch is None or state.passes:
            return None
        site = self._sites.site(state.call, type(module).__name__, frame, state.anchor)
        if not site.is_new:
            return None
        site.is_new = False
        self.names.refresh(label=False)
        return self.names.info(module, outermost=False)

    def _under(
        self, state: ThreadState, recorder: AnyRecorder | None, function: AnyFunction, args: Args, kwargs: Kwargs
    ) -> Any:
        outer, was_on = state.recorder, self.place_mode(recorder is not None)
        try:
            state.recorder = recorder
            return function(*args, **kwargs)
        finally:
            state.recorder = outer
            self.place_mode(was_on)
