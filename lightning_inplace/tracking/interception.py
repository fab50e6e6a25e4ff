"""Routes one thread's torch operations, module calls and backward passes to the recorder or the watch.

A function mode sees operations. What no mode sees comes through replaced attributes, which `routing` looks after. At
`Level.TRAPPED` the mode is off, and only the write trap hands anything over.
"""

import sys
from collections.abc import Sequence
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd.function import BackwardCFunction
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lightning_inplace._torch.hook_stack import top_hooks
from lightning_inplace._torch.modules import running_modules
from lightning_inplace._torch.replacements import (
    CHECKPOINT_FUNCTIONS,
    INPUT_SAVER,
    AnyFunction,
    function_class_of,
    is_flagged_call,
    marks_inputs_dirty,
)
from lightning_inplace._torch.state import (
    hand_to_engine,
    handed_value,
    in_func_transform,
    is_tracing,
    modes_are_on,
    next_node_number,
    place_mode,
)
from lightning_inplace._torch.tensors import has_history
from lightning_inplace.tracking.observer import Listener
from lightning_inplace.tracking.operations import (
    BACKWARD,
    CHECKPOINT,
    METADATA,
    READ_GRAD,
    VIEW_ATTRIBUTE,
    Op,
    describe,
    describe_custom,
    has_writing_keyword,
)
from lightning_inplace.tracking.places import BACKWARD_SCOPE, Call, CallSite, ModuleInfo
from lightning_inplace.tracking.quiet_calls import QuietCalls
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.records import Level
from lightning_inplace.tracking.state import TrackingState
from lightning_inplace.tracking.threads import Args, EngineThreads, Kwargs, ThreadState
from lightning_inplace.tracking.transparency import NATIVE_TYPES, RecursionRoom, stand_in_for, unwrapped_function
from lightning_inplace.tracking.watch import Watch

# How far above a method of ours the replaced attribute's wrapper stands. Its handler is between them.
_WRAPPER = 2
_OPERATIONS_BETWEEN_CALLS = 1000  # of `Listener.between_operations`


class Interception(TorchFunctionMode):
    """Tracking on the thread that made it, and on the engine's threads during that thread's backward passes.

    `root` is the code outside every module, and begins in the frame whose id is `anchor`.
    """

    def __init__(
        self, records: TrackingState, recorder: Recorder, listeners: Sequence[Listener], root: Call, anchor: int
    ) -> None:
        self.records = records
        self.recorder = recorder
        self.state = ThreadState(root, anchor)
        self.is_active = False
        self.is_trapping = False
        self.quiet_calls = QuietCalls(records.ledger)
        self.met_checkpoint = False
        self.met_compiled = False  # compiled code was called, if only to be run eagerly
        self.skipped_compiled = False  # it ran compiled, and so was not seen
        self._ledger = records.ledger
        self._sites = records.sites
        self._observers = records.observers
        self._intervention = recorder.intervention
        self._listeners = listeners
        self._watch = Watch(records, recorder)
        self._runner: Recorder | Watch = recorder
        self._thread = get_ident()
        self._recursion = RecursionRoom()
        self._is_in_optimizer = False
        self._next_call = records.ledger.serial + _OPERATIONS_BETWEEN_CALLS

    def activate(self, is_active: bool) -> None:
        self.is_active = is_active
        self.place_mode(not self.is_trapping)
        if not is_active:
            self._recursion.give_back()

    def set_level(self, level: Level) -> None:
        self.records.level = level
        self.records.has_unrecorded_saves |= level < Level.RECORDED
        if self.is_trapping != (level is Level.TRAPPED):
            self.is_trapping = level is Level.TRAPPED
            self.place_mode(not self.is_trapping)
        self._runner = self.recorder if level >= Level.RECORDED else self._watch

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
        is_following = self._intervention.is_following
        if op is METADATA or (op is VIEW_ATTRIBUTE and not is_following) or is_tracing():
            return function(*args, **kwargs)
        state = self.state if get_ident() == self._thread else self._engine_state()
        if op is READ_GRAD:
            self._observers.announce(self._observers.reading_grad, args[0])
        elif op is not None and state is not None and self.is_active:
            leaves_no_trace = op.only_computes and not (is_grad_enabled() or (kwargs and has_writing_keyword(kwargs)))
            is_of_interest = self._runner is self.recorder and not self._ledger.quiet_since
            if is_following or is_of_interest or not leaves_no_trace:
                if is_of_interest and self._ledger.serial > self._next_call:
                    self._between_operations(state)
                site = self._sites.site(state.call, op.name, frame, state.anchor)
                return self._runner.run(state, op, site, function, args, kwargs)
        return stand_in_for(frame)(function, args, kwargs)

    def run_trapped(self, state: ThreadState, function: AnyFunction, args: Args, kwargs: Kwargs, frame: Any) -> Any:
        """For a call of an in-place method or function, made by `frame`."""
        op = describe(function)
        if op is None or not self._may_matter(state, op, args[0]):
            return stand_in_for(frame)(function, args, kwargs)
        call, anchor = self._call_around(state, frame)
        is_flagged = is_flagged_call(frame.f_code)
        site = self._sites.site(call, frame.f_code.co_name if is_flagged else op.name, frame, anchor)
        call.flagged_input = id(args[0]) if is_flagged else 0
        return self.recorder.run(state, op, site, function, args, kwargs)

    def call_module(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        call = None if self.is_trapping else self._begin_call(state, args, kwargs, sys._getframe(_WRAPPER + 1))
        if self._ledger.serial > self._next_call:
            self._between_operations(state)
        if call and not (is_grad_enabled() or state.passes or self._intervention.is_following):
            if self.records.level is Level.TRACKED:
                if self.quiet_calls.is_mere_repeat(call, args[0]):
                    return self._repeat(call, original, args, kwargs)
            elif self.quiet_calls.cannot_hit_a_save(call, args, kwargs):
                return self._call_unseen(original, args, kwargs)
        parent = state.call
        anchor = state.anchor
        observers = self._observers
        result = None
        state.module_depth += 1
        try:
            if state.module_depth > RecursionRoom.LEAST_DEPTH:
                self._recursion.make_room(state.module_depth)
            # A listener may have ended the batch, and with it this level of interception.
            if call is None or not self.is_active or self.is_trapping:
                call = None
                return original(*args, **kwargs)
            state.call = call
            state.anchor = id(sys._getframe())
            if observers.entering:
                observers.announce(observers.entering, call, args[1:], kwargs)
            result = original(*args, **kwargs)
            call.returns_one_tensor = type(result) is Tensor
            return result
        finally:
            state.call = parent
            state.anchor = anchor
            state.module_depth -= 1
            if call is not None and observers.leaving:
                observers.announce(observers.leaving, call, args[1:], result)

    def show_to_mode(self, function: AnyFunction, args: Args) -> Any:
        """For a call that torch should have handed to the mode, and does not."""
        was_on = modes_are_on() and self.place_mode(False)
        try:
            return self.__torch_function__(function, (), args) if was_on else function(*args)
        finally:
            if was_on:
                self.place_mode(True)

    def call_without_mode(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        was_on = self.place_mode(False)
        try:
            return original(*args, **kwargs)
        finally:
            self.place_mode(was_on)

    def zero_grad(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        """Dropping gradients shows nothing worth a record, but filling them with zeros is a write."""
        drops_gradients = args[1] if len(args) > 1 else kwargs.get("set_to_none", True)
        return self.call_without_mode(state, original, args, kwargs) if drops_gradients else original(*args, **kwargs)

    def enter_optimizer(self) -> None:
        """While no save is recorded, a step's writes can only matter as a whole, so the mode is lifted for them."""
        if not (self.state.passes or self._ledger.has_live_saves()):
            self._is_in_optimizer = self.place_mode(False)
            self._observers.announce(self._observers.optimizer_started)

    def leave_optimizer(self) -> None:
        if self._is_in_optimizer:
            self._is_in_optimizer = False
            self.place_mode(not self.is_trapping)

    def call_opaque(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs, op: Op) -> Any:
        self.met_checkpoint |= op is CHECKPOINT
        site = self.site(state, op, sys._getframe(_WRAPPER).f_back)
        return self.recorder.run(state, op, site, original, args, kwargs)

    def apply_function(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        function_class = args[0]
        inputs = args[1:]
        is_checkpoint = function_class in CHECKPOINT_FUNCTIONS
        self.met_checkpoint |= is_checkpoint
        may_write = not is_checkpoint and (self._runner is self.recorder or marks_inputs_dirty(function_class))
        if self.is_trapping and not may_write:
            return original(*args, **kwargs)
        op = CHECKPOINT if function_class is INPUT_SAVER else describe_custom(function_class.__name__, may_write)
        site = self.site(state, op, sys._getframe(_WRAPPER).f_back)
        # A checkpoint's inputs stand in for the saves inside it, so they are always recorded.
        runner = self.recorder if is_checkpoint else self._runner
        return runner.run(state, op, site, partial(original, function_class), inputs, kwargs, hooked=False)

    def save_for_backward(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        context = args[0]
        running = state.operation
        if isinstance(context, BackwardCFunction) and not self.is_trapping:
            op = describe_custom(function_class_of(context).__name__, may_write=False)
            if running is None or running.op.name != op.name:
                # The caller is the Function's own `forward`.
                self._runner.expect(state, context, op, self.site(state, op, sys._getframe(_WRAPPER + 1).f_back))
        return original(*args, **kwargs)

    def run_backward(self, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        if in_func_transform():
            return original(*args, **kwargs)
        roots, _, keeps_graph, create_graph, inputs = args[:5]
        backward = BackwardPass(roots, inputs, kwargs.get("accumulate_grad", False), bool(keeps_graph))
        frame = sys._getframe()
        observers = self._observers
        caller = state.call
        anchor = state.anchor
        outer_passes = state.passes
        call = self._sites.call(caller, caller.module, BACKWARD_SCOPE, frame, anchor)
        anchor_of_call = id(frame)
        completed = False
        del frame  # a frame that holds itself would keep the graph until the next garbage collection
        if not outer_passes:
            for listener in self._listeners:
                listener.backward_started()
            observers.announce(observers.backward_started, caller)
        self.recorder.adopt_stale_saves(backward)
        # Code that backward calls may read a tensor that a repaired write has changed. Only the mode would see that.
        was_on = self.place_mode(not self.is_trapping or self._ledger.has_live_saves())
        outer_threads = handed_value()
        try:
            state.call = call
            state.anchor = anchor_of_call
            state.passes = (*outer_passes, backward)
            hand_to_engine(EngineThreads(self, state))
            engine = partial(original, *args, **kwargs)
            site = self.site(state, BACKWARD, None)
            if self._runner is self._watch and not (outer_passes or create_graph or state.unadopted or top_hooks()):
                result = self._watch.run_backward(state, site, engine)
            else:
                result = self.recorder.run(state, BACKWARD, site, engine, (), {}, hooked=create_graph)
            completed = True
            return result
        finally:
            hand_to_engine(outer_threads)
            state.call = caller
            state.anchor = anchor
            state.passes = outer_passes
            self.place_mode(was_on)
            if not outer_passes:
                self._end_backward(caller, backward, completed)

    def _end_backward(self, caller: Call, backward: BackwardPass, completed: bool) -> None:
        ledger = self._ledger
        if completed and not backward.keeps_graph:
            ledger.node_after_backward = next_node_number()
            if self.records.level is Level.WATCHED and ledger.backward_place is not None:
                self.records.journal.add_pass(ledger.backward_place, backward)
        ledger.mark_moment()
        self._observers.announce(self._observers.backward_ended, caller, completed)
        for listener in self._listeners:
            listener.backward_ended(backward, completed)
        if completed:
            self._between_operations(self.state)

    def _between_operations(self, state: ThreadState) -> None:
        if not (state.module_depth or state.passes or state.operation):
            self._next_call = self._ledger.serial + _OPERATIONS_BETWEEN_CALLS
            for listener in self._listeners:
                listener.between_operations()

    def _may_matter(self, state: ThreadState, op: Op, target: Any) -> bool:
        """False for a trapped write that needs no record."""
        if not isinstance(target, Tensor) or (state.operation is not None and state.operation.targets):
            return False
        if is_inference_mode_enabled() or is_tracing():
            return False
        may_be_saved = is_grad_enabled() or has_history(target) or (self._ledger.has_new_nodes() and not state.passes)
        return may_be_saved and not self._watch.is_harmless(op, target)

    def _call_around(self, state: ThreadState, frame: FrameType) -> tuple[Call, int]:
        """The innermost module call around a trapped write, and the id of its frame. Only the stack shows them."""
        names = self.records.names
        running = running_modules(frame, state.anchor)
        with self.records.gaps.guarding("name a module"):
            infos = [names.info(module, outermost=index == 0) for index, (module, _) in enumerate(running)]
            for info, (_, module_frame) in zip(reversed(infos), reversed(running), strict=True):
                if info is not None:
                    return self._sites.call(state.call, info, info.name, module_frame, state.anchor), id(module_frame)
        return state.call, state.anchor

    def _repeat(self, call: Call, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        observers = self._observers
        result = None
        try:
            observers.announce(observers.repeating, call)
            result = self._call_unseen(original, args, kwargs)
            return result
        finally:
            observers.announce(observers.repeated, call, args[1:], result)

    def _call_unseen(self, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        try:
            self.place_mode(False)
            self.is_active = False
            return original(*args, **kwargs)
        finally:
            self.is_active = True
            self.place_mode(True)

    def _engine_state(self) -> ThreadState | None:
        threads: EngineThreads | None = handed_value()
        return threads.state() if threads is not None and threads.owner is self else None

    def _begin_call(self, state: ThreadState, args: Args, kwargs: Kwargs, frame: FrameType) -> Call | None:
        """None for a module that counts as part of its caller."""
        module = args[0]
        parent = state.call
        try:
            info = self.records.names.info(module, not parent.path) or self._info_of_added(state, module, frame)
        except Exception:
            self.records.gaps.internal_error("name a module")
            return None
        # A LightningModule that calls itself from `training_step` is still in the same call.
        if info is None or (not info.name and parent.path == ("",) and parent.scope != BACKWARD_SCOPE):
            return None
        call = self._sites.call(parent, info, info.name, frame, state.anchor)
        call.flagged_input = id(args[1]) if module.__dict__.get("inplace") is True and len(args) > 1 else 0
        if not parent.path and not state.passes and is_grad_enabled():
            for listener in self._listeners:
                listener.model_called(call, (args, kwargs))
        return call

    def _info_of_added(self, state: ThreadState, module: Module, frame: FrameType) -> ModuleInfo | None:
        """Tracked steps look for added modules as they begin. Later ones look once for each line that calls one."""
        if self.records.level is Level.TRACKED or state.passes:
            return None
        site = self._sites.site(state.call, type(module).__name__, frame, state.anchor)
        if site.has_called_unnamed_module:
            return None
        site.has_called_unnamed_module = True
        self.records.names.refresh(label=False)
        return self.records.names.info(module, outermost=False)
