"""Starts and stops interceptions, and hands each call of a replaced attribute to the calling thread's own.

The replaced attributes are shared by the whole process. Everything is lifted while compiled code runs, since a mode or
a wrapper would change what is compiled.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_inplace._torch import replacements as targets
from lightning_inplace._torch.allocators import give_way
from lightning_inplace._torch.holders import can_find_saves_later
from lightning_inplace._torch.hook_stack import has_unknown_hooks, is_checkpoints, top_hooks
from lightning_inplace._torch.replacements import AnyFunction, Handler, Replacements, is_compiled_entry
from lightning_inplace._torch.state import (
    CAN_RUN_EAGERLY,
    MODES_SEE_INDEXING,
    handed_value,
    has_torch_function,
    is_tracing,
    next_node_number,
    torch_function_is_on,
)
from lightning_inplace._torch.tensors import PLAIN_TYPES
from lightning_inplace.gaps import Gaps
from lightning_inplace.tracking.interception import Interception
from lightning_inplace.tracking.observer import Observers
from lightning_inplace.tracking.operations import BUFFER_BROADCAST, CHECKPOINT, COMPILED_CALL, SCRIPT_CALL, Op
from lightning_inplace.tracking.places import CallSite
from lightning_inplace.tracking.recorder import drop_own_hooks, own_hooks_lifted
from lightning_inplace.tracking.records import Level, Save
from lightning_inplace.tracking.state import TrackingState
from lightning_inplace.tracking.threads import Args, Kwargs, ThreadState
from lightning_inplace.tracking.write_trap import WriteTrap, is_for_our_mode_alone

StepListener = Callable[[Optimizer], None]

_OTHER_THREAD = (
    "Modules or backward passes ran on another thread, as under nn.DataParallel, and were not tracked there."
)
_OTHERS_COMPILED = "Another thread ran compiled code. For that time, module calls and backward passes were not seen."
_UNKNOWN_HOOKS = (
    "Saved-tensor hooks were set before lightning-inplace was imported, and a torch before 2.8 does not show them. "
    "What was saved under them was not checked."
)
_NESTED = "Another guard or tracker took over for a while, so that part of the run is in its report."


class _Thread(threading.local):
    """What each thread has started. Only its newest interception is active."""

    def __init__(self) -> None:
        self.interceptions: list[Interception] = []
        self.step_listeners: dict[StepListener, Observers] = {}
        self.compiled_call: tuple[int, ExitStack] | None = None  # the id of its frame, and what to undo at its end


_thread = _Thread()
_started: list[Interception] = []  # on all threads


def start(interception: Interception) -> None:
    """Call `set_level` first."""
    if _thread.interceptions:
        _thread.interceptions[-1].activate(False)
        _thread.interceptions[-1].records.gaps.add(_NESTED)
    if has_unknown_hooks():
        interception.records.gaps.add(_UNKNOWN_HOOKS)
    _thread.interceptions.append(interception)
    _started.append(interception)
    interception.activate(True)


def set_level(interception: Interception, level: Level) -> None:
    """Intercepts at least this much from now on.

    The attributes stay replaced between steps, since each change to a class of torch's empties Python's caches.
    """
    records = interception.records
    level = max(level, records.least_level)
    if level < Level.RECORDED and interception.recorder.adopter and (top_hooks() or not can_find_saves_later()):
        level = Level.RECORDED
    elif level is Level.TRAPPED and _TRAP.is_retired:
        level = Level.WATCHED
    if level is not records.replaced_for:
        records.replaced_for = level
        _replace_attributes(records, level, records.gaps)
    if Level.WATCHED <= level < Level.TRACKED:
        records.journal.open()
    interception.set_level(level)


def restore_attributes(records: TrackingState) -> None:
    records.replaced_for = Level.OFF
    _TRAP.release(records)
    for replacements in (_FOR_THE_MODE, _ATTRIBUTES, _NEVER_LIFTED):
        replacements.release(records)


def _replace_attributes(owner: object, level: Level, gaps: Gaps) -> None:
    for replacements in (_NEVER_LIFTED, _ATTRIBUTES, _FOR_THE_MODE):
        _note_missing(replacements, gaps)
    _NEVER_LIFTED.acquire(owner)
    _ATTRIBUTES.acquire(owner)
    if level is Level.TRAPPED:
        _FOR_THE_MODE.release(owner)
        _TRAP.acquire(owner)
    else:
        _TRAP.release(owner)
        _FOR_THE_MODE.acquire(owner)


def require(level: Level) -> None:
    """This thread's interception is to see at least this much, for the rest of its run."""
    if _thread.interceptions:
        interception = _thread.interceptions[-1]
        interception.records.need(level)
        if interception.records.level < level and not interception.state.passes:
            set_level(interception, level)


def _retire_trap() -> None:
    _TRAP.retire()
    require(Level.WATCHED)


def stop(interception: Interception) -> None:
    """Safe to call twice, and after Ctrl-C has cut any of our own code short."""
    was_active = interception.is_active
    interception.activate(False)
    if was_active and len(_thread.interceptions) <= 1:  # else they may be those of an outer run's operation
        drop_own_hooks()
    for started in (_started, _thread.interceptions):
        if interception in started:
            started.remove(interception)
    if was_active and _thread.interceptions:
        _thread.interceptions[-1].activate(True)


def listen_to_optimizers(listener: StepListener, records: TrackingState) -> None:
    """Calls `listener` after each optimizer step on this thread, whether or not anything is intercepted.

    Likewise, the observers hear of the labels.
    """
    _note_missing(_OPTIMIZERS, records.gaps)
    _thread.step_listeners[listener] = records.observers
    _OPTIMIZERS.acquire(listener)


def stop_listening(listener: StepListener) -> None:
    _OPTIMIZERS.release(listener)
    _thread.step_listeners.pop(listener, None)


def _note_missing(replacements: Replacements, gaps: Gaps) -> None:
    for target in replacements.missing():
        gaps.add(f"This torch has no {target.name}, so {target.reveals} were not seen.")
        gaps.records_are_unreliable = True


def _current() -> tuple[Interception, ThreadState] | None:
    if interceptions := _thread.interceptions:
        interception = interceptions[-1]
        return interception, interception.state
    threads = handed_value()
    return None if threads is None else (threads.owner, threads.state())


def _routed(method: Callable[..., Any], op: Op | None = None) -> Handler:
    """A handler that calls this method of the thread's interception."""

    def handle(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
        current = _current()
        if current is None:
            if _started and method in (Interception.call_module, _run_backward):
                _note_other_thread(args[0] if method is Interception.call_module else None)
            return original(*args, **kwargs)
        interception, state = current
        if not interception.is_active:
            return original(*args, **kwargs)
        if is_tracing():  # a tracer names its values after the calling frame's variables, which must not be the mode's
            return interception.call_without_mode(state, original, args, kwargs)
        if op is None:
            return method(interception, state, original, args, kwargs)
        return method(interception, state, original, args, kwargs, op)

    return handle


def _note_other_thread(module: torch.nn.Module | None) -> None:
    """With no module, it was a backward pass."""
    for records in [interception.records for interception in _started]:
        if records.level is Level.TRACKED and (module is None or records.names.knows(module)):
            records.gaps.add(_OTHER_THREAD)


def _trapped(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    if has_torch_function((*args, *kwargs.values()) if kwargs else args):
        if not is_for_our_mode_alone(args, kwargs):
            _retire_trap()
        return original(*args, **kwargs)
    frame = sys._getframe(2)
    current = None if targets.is_in_stock_optimizer(frame) else _current()  # no write of its can be repaired
    if current is None or not (args and current[0].is_trapping and current[0].is_active and torch_function_is_on()):
        return original(*args, **kwargs)
    interception, state = current
    result = interception.run_trapped(state, original, args, kwargs, frame)
    if interception.recorder.intervention.is_following:
        require(Level.WATCHED)
    return result


@contextmanager
def _lifted() -> Iterator[None]:
    """Leaves torch as it is without us, apart from the switch that tells us when compiled code ends."""
    _retire_trap()
    current = _current()
    token = object()
    was_on = current is not None and current[0].place_mode(False)
    try:
        _ATTRIBUTES.lift(token)
        _FOR_THE_MODE.lift(token)
        yield
    finally:
        _FOR_THE_MODE.lower(token)
        _ATTRIBUTES.lower(token)
        if current is not None:
            current[0].place_mode(was_on)


def _call_lifted(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    with _lifted():
        return original(*args, **kwargs)


def _call_without_trap(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    _retire_trap()
    return original(*args, **kwargs)


def _enter_save_hooks(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    _expect_unchecked_reads(is_checkpoints((args[0].pack_hook, args[0].unpack_hook)))
    return original(*args, **kwargs)


def _apply_function(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    if args[0] in targets.CHECKPOINT_FUNCTIONS:
        _expect_unchecked_reads(is_checkpoint=True)
    current = _current()
    if current is None or not current[0].is_active:
        return original(*args, **kwargs)
    method = current[0].call_without_mode if is_tracing() else current[0].apply_function
    return method(current[1], original, args, kwargs)


def _expect_unchecked_reads(is_checkpoint: bool) -> None:
    """PyTorch does not check these saves, so a repair beside them is exact only if we record them.

    What a checkpoint computes again is checked as it is read, until a line is known to be at fault.
    """
    _require_for_repair(Level.WATCHED if is_checkpoint else Level.RECORDED)


def _require_for_repair(level: Level) -> None:
    """This much until a line is known to be at fault, and every save from then on."""
    if _thread.interceptions and (interception := _thread.interceptions[-1]).recorder.adopter is not None:
        require(Level.RECORDED if interception.records.ledger.culprits else level)


def _script(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    with _lifted():
        return original(*args, **targets.script_keywords(kwargs, added_frames=2))  # this one, and its wrapper


def _run_backward(
    interception: Interception, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs
) -> Any:
    # Compiled code has a compiled backward too, which is best kept from the mode. But a repair must not lapse in code
    # that checkpointing runs again, since no error would show it.
    if args[3]:  # it creates a graph, and may well save in any operation
        interception.records.has_met_double_backward = True
        _require_for_repair(Level.WATCHED)
    may_repair = interception.recorder.adopter is not None
    if interception.skipped_compiled and not (may_repair and interception.met_checkpoint):
        return interception.run_backward(
            state, lambda *args, **kwargs: _call_lifted(original, args, kwargs), args, kwargs
        )
    return interception.run_backward(state, original, args, kwargs)


def _set_item(interception: Interception, state: ThreadState, original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    """A subclass is handed whatever stands under the method's name, and that must be torch's own."""
    if any(isinstance(each, torch.Tensor) and type(each) not in PLAIN_TYPES for each in args):
        try:
            _FOR_THE_MODE.lift(token := object())
            return interception.show_to_mode(original, args)
        finally:
            _FOR_THE_MODE.lower(token)
    return interception.show_to_mode(original, args)


@contextmanager
def _disable_hooks(original: AnyFunction, args: Args, kwargs: Kwargs) -> Iterator[None]:
    with own_hooks_lifted(), original(*args, **kwargs):
        yield


def _hook_one_save(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch allows one pair of hooks on a save. If that pair is ours, the user's are chained to it."""
    save = getattr(args[0], "data", None)
    if type(save) is Save and save.users_packing is None and len(args) == 3:
        return args[0].unpack_hook.__self__.chain(save, args[1:])
    return original(*args, **kwargs)


def _switch_compiler(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    """Dynamo calls this on the way into compiled code, and on the way out."""
    caller = sys._getframe(2)
    running = _thread.compiled_call
    if running is not None and running[0] == id(caller):
        _thread.compiled_call = None
        try:
            return original(*args, **kwargs)  # first, or an older torch would compile what follows
        finally:
            running[1].close()
    if running is None and is_compiled_entry(caller.f_code):
        _enter_compiled(caller, runs_eagerly=args[0] is None)
    return original(*args, **kwargs)


def _enter_compiled(caller: FrameType, runs_eagerly: bool) -> None:
    current = _current()
    # In torch 2.3, code that is kept from the compiler comes this way too.
    if current is not None and (CAN_RUN_EAGERLY or not runs_eagerly):
        current[0].met_compiled = True
    if runs_eagerly:
        return
    if current is not None:
        observers = current[0].records.observers
        observers.announce(observers.compiled_code_called)
    undo = ExitStack()
    _thread.compiled_call = id(caller), undo
    # The switch must stay until this call ends, even if the thread that wanted it stops tracking.
    _NEVER_LIFTED.acquire(undo)
    undo.callback(_NEVER_LIFTED.release, undo)
    undo.enter_context(_lifted())
    for other in list(_started):
        if other not in _thread.interceptions and (current is None or other is not current[0]):
            other.records.gaps.add(_OTHERS_COMPILED)
    if current is not None:
        interception, state = current
        interception.skipped_compiled = True
        interception.records.has_unrecorded_saves = True
        site = interception.site(state, COMPILED_CALL, caller)
        undo.callback(_note_compiled_call, interception.records, site, next_node_number())


def _note_compiled_call(records: TrackingState, site: CallSite, first_node: int) -> None:
    if next_node_number() > first_node:
        records.journal.open()
        records.journal.add(site, records.ledger.next_serial(), first_node, next_node_number())


def _enter_label(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    """A label for torch's profiler is all that shows where an optimizer's step begins."""
    for observers in _thread.step_listeners.values():
        observers.announce(observers.label_entered, args[0])
    if _thread.interceptions and targets.begins_stock_step(args[0], sys._getframe(2)):
        _thread.interceptions[-1].enter_optimizer()
    return original(*args, **kwargs)


def _exit_label(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    """A step that raises does not get as far as saying that it has ended."""
    if _thread.interceptions and args[1] is not None:
        _thread.interceptions[-1].leave_optimizer()
    for observers in _thread.step_listeners.values():
        observers.announce(observers.label_left, args[0])
    return original(*args, **kwargs)


def _start_users_profiler(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    """A thread can have only one profiler, and the one that measures the peak may be on."""
    give_way()
    return original(*args, **kwargs)


def _optimizer_stepped(original: AnyFunction, args: Args, kwargs: Kwargs) -> Any:
    if _thread.interceptions:
        _thread.interceptions[-1].leave_optimizer()
    for listener in list(_thread.step_listeners):
        listener(args[0])
    return original(*args, **kwargs)


_TRAP = WriteTrap(_trapped)
_ATTRIBUTES = Replacements(
    {
        targets.BACKWARD: _routed(_run_backward),
        targets.FUNCTION_APPLY: _apply_function,
        targets.ENTER_SAVE_HOOKS: _enter_save_hooks,
        targets.SCRIPT_METHOD: _routed(Interception.call_opaque, op=SCRIPT_CALL),
        targets.SCRIPT_FUNCTION: _routed(Interception.call_opaque, op=SCRIPT_CALL),
        targets.BUFFER_BROADCAST: _routed(Interception.call_opaque, op=BUFFER_BROADCAST),
        targets.CHECKPOINT_INPUT: _routed(Interception.call_opaque, op=CHECKPOINT),
        targets.DISABLE_HOOKS: _disable_hooks,
        targets.HOOK_ONE_SAVE: _hook_one_save,
        # These keep the functions that they find, which must be torch's own.
        targets.COMPILE: _call_without_trap,
        targets.MODULE_COMPILE: _call_lifted,
        targets.JIT_SCRIPT: _script,
        targets.EXPORT: _call_lifted,
    }
    | ({targets.SAVE_FOR_BACKWARD: _routed(Interception.save_for_backward)} if targets.APPLY_IS_NATIVE else {})
)
_FOR_THE_MODE = Replacements(
    {
        targets.MODULE_CALL: _routed(Interception.call_module),
        targets.ZERO_GRAD: _routed(Interception.zero_grad),
        targets.ENTER_LABEL: _enter_label,
        targets.EXIT_LABEL: _exit_label,
        # Transformer layers ask this before their fused path, and skipping that path would change their results.
        targets.HAS_TORCH_FUNCTION: _routed(Interception.call_without_mode),
    }
    | ({} if MODES_SEE_INDEXING else {targets.SET_ITEM: _routed(_set_item)})
)
_NEVER_LIFTED = Replacements(
    {
        targets.COMPILER_SWITCH: _switch_compiler,
        targets.PROFILER_START: _start_users_profiler,
        targets.LEGACY_PROFILER_START: _start_users_profiler,
    }
)
_OPTIMIZERS = Replacements({targets.OPTIMIZER_STEPPED: _optimizer_stepped})


def _stop_in_forked_child() -> None:
    for replacements in (_TRAP, _FOR_THE_MODE, _ATTRIBUTES, _NEVER_LIFTED, _OPTIMIZERS):
        replacements.reset()
    while _thread.interceptions:
        _thread.interceptions.pop().activate(False)
    _thread.step_listeners.clear()
    _started.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
