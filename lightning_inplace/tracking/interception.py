"""Routes torch's operations, module calls and backward passes to a recorder.

A function mode sees operations. What no mode sees is replaced for the time being, and all of it is put back
on `stop`, and while compiled code runs.
"""

import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch._dynamo import eval_frame
from torch.autograd.function import BackwardCFunction, Function, FunctionCtx, _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.operations import READ_GRAD, Op, describe
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.recorder import Recorder

COMPILED_CALL = Op("compiled call", opaque=True)
BUFFER_BROADCAST = Op("DDP buffer broadcast", opaque=True)
_SCRIPT_CALL = Op("TorchScript call", opaque=True)
_CHECKPOINT = Op("checkpoint", opaque=True)
_BACKWARD = Op("backward", opaque=True)
_ABSENT = object()
_APPLY_IS_NATIVE = not isinstance(vars(Function)["apply"], classmethod)

_started: list["Interception"] = []


class Interception(TorchFunctionMode):
    """`scopes` confines recording to the code of the named modules, their children left out."""

    def __init__(self, recorder: Recorder, names: Names, scopes: Container[str] | None = None) -> None:
        self._recorder, self._names, self._scopes = recorder, names, scopes
        self._thread = threading.get_ident()
        self._replaced: list[tuple[object, str, object]] = []
        self._live = False
        self._wanted = False  # whether the mode belongs on the stack
        self._compiled_frame = 0
        self._was_on_before_compiled = False
        self._set_eval_frame: Any = None
        self._compiled_hooks = ExitStack()
        self.hold_compiled_saves = False
        self.saw_compiled = False
        self.missed_some = False
        self.before_model: Callable[[str], None] = _ignore  # called for each outermost module
        self.around_backward: Callable[[], AbstractContextManager[None]] = nullcontext

    def start(self) -> None:
        """An interception that is already running rests until this one stops."""
        if _started:
            _started[-1].missed_some = True
            _started[-1]._unplug()
        _started.append(self)
        self._wanted = self._sees(self._recorder.call.module.name)
        self._plug()

    def stop(self) -> None:
        if self in _started:
            on_top = _started[-1] is self
            _started.remove(self)
            if on_top:
                self._unplug()
                if _started:
                    _started[-1]._plug()
        # Their owners hold this object, and a cycle would keep a step's copies alive until the next collection.
        self.around_backward, self.before_model = nullcontext, _ignore

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = describe(function)
        if op is READ_GRAD:
            self._recorder.announce(self._recorder.on.reading_grad, args[0])
        elif op is not None and self._live:
            return self._recorder.run(op, function, args, kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)

    def _plug(self) -> None:
        self._set_eval_frame = eval_frame._maybe_set_eval_frame
        eval_frame._maybe_set_eval_frame = self._switch_compiler  # type: ignore[assignment, unused-ignore]
        self._resume()

    def _unplug(self) -> None:
        self._suspend()
        eval_frame._maybe_set_eval_frame = self._set_eval_frame

    def _resume(self) -> None:
        self._replace(nn.Module, "_call_impl", self._call_module)
        self._replace(nn.Module, "compile", self._unseen)
        self._replace(torch.jit, "script", self._unseen)
        # Transformer layers ask this before their fused path, and skipping that would change their results.
        self._replace(torch.overrides, "has_torch_function", self._without_mode)
        self._replace(torch.optim.Optimizer, "zero_grad", self._without_mode)
        self._replace(torch.autograd, "_engine_run_backward", self._backward)
        self._replace(torch.ScriptMethod, "__call__", partial(self._opaque, _SCRIPT_CALL))
        self._replace(torch._C.ScriptFunction, "__call__", partial(self._opaque, _SCRIPT_CALL))
        self._replace(torch.distributed, "_broadcast_coalesced", partial(self._opaque, BUFFER_BROADCAST))
        self._replace(torch.utils.checkpoint, "_make_saved_tensor", partial(self._opaque, _CHECKPOINT))
        self._replace(torch.autograd.graph, "disable_saved_tensors_hooks", self._without_hooks)
        # An `apply` that was bound earlier, as in `swish = Swish.apply`, must be caught too. In Python, it calls its
        # base class through super(). A native one gives itself away only when its `forward` saves.
        owner: Any = Function if _APPLY_IS_NATIVE else _SingleLevelFunction
        self._replaced.append((owner, "apply", vars(owner).get("apply", _ABSENT)))
        owner.apply = classmethod(partial(self._apply))
        if _APPLY_IS_NATIVE:
            self._replace(FunctionCtx, "save_for_backward", self._save_for_backward)
        self._live = True
        self._place_mode(self._wanted)

    def _suspend(self) -> None:
        self._place_mode(False)
        self._live = False
        while self._replaced:
            owner, name, original = self._replaced.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def _replace(self, owner: object, name: str, handler: Callable[..., Any]) -> None:
        if name not in vars(owner):  # not in this build of torch
            return
        original = getattr(owner, name)

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return handler(original, args, kwargs) if self._is_ours() else original(*args, **kwargs)

        self._replaced.append((owner, name, vars(owner)[name]))
        setattr(owner, name, replacement)

    def _is_ours(self) -> bool:
        """On an accelerator, backward runs on another thread."""
        return self._live and (
            threading.get_ident() == self._thread
            or (bool(self._recorder.passes) and torch._C._current_graph_task_id() != -1)
        )

    def _sees(self, module_name: str) -> bool:
        return self._scopes is None or module_name in self._scopes

    def _place_mode(self, on: bool) -> bool:
        """Puts the mode on the stack or takes it off, beneath the user's modes. Returns whether it was on."""
        others = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
        was_on = self in others
        if was_on:
            others.remove(self)
        if on and self._live:  # the default device's mode insists on being lowest
            others.insert(bool(others) and type(others[0]).__name__ == "DeviceContext", self)
        for mode in others:
            torch._C._push_on_torch_function_stack(mode)
        return was_on

    def _with_mode(self, on: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        wanted, self._wanted = self._wanted, on
        was_on = self._place_mode(on)
        try:
            return function(*args, **kwargs)
        finally:
            self._wanted = wanted
            self._place_mode(was_on)

    def _without_mode(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._with_mode(False, original, *args, **kwargs)

    def _call_module(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, module, inputs = self._recorder, args[0], args[1:]
        info = self._names.info(module, outermost=not recorder.call.path)
        # A LightningModule that calls itself from `training_step` is still in the same call.
        call = None
        if info is not None and (info.name or recorder.call.path != ("",)):
            if not recorder.call.path:
                self.before_model(info.name)
            call = recorder.enter(module, info, inputs, sys._getframe())
        result = None
        try:
            seen = self._sees(recorder.call.module.name)
            run = original if seen == self._wanted else partial(self._with_mode, seen, original)
            result = run(*args, **kwargs)
            return result
        finally:
            if call is not None:
                recorder.leave(call, inputs, result)

    def _opaque(self, op: Op, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._sees(self._recorder.call.module.name):
            return original(*args, **kwargs)
        return self._recorder.run(op, original, args, kwargs)

    @contextmanager
    def _without_hooks(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Iterator[None]:
        """torch.func raises if it starts inside an operation, such as a backward pass, that has our hooks on."""
        with self._recorder.hooks_lifted(), original(*args, **kwargs):
            yield

    def _apply(self, function_class: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = super(_SingleLevelFunction, function_class).apply  # type: ignore[misc]
        if not (self._is_ours() and self._wanted):
            return original(*args, **kwargs)
        return self._recorder.run(Op(f"{function_class.__name__}.apply"), original, args, kwargs, hooked=False)

    def _save_for_backward(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context, running = args[0], self._recorder.operation
        if self._wanted and isinstance(context, BackwardCFunction):
            name = f"{context._forward_cls.__name__}.apply"  # type: ignore[attr-defined]
            if running is None or running.op.name != name:
                self._recorder.hooks.expect(context, Op(name), sys._getframe(3))
        return original(*args, **kwargs)

    def _backward(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if torch._C._are_functorch_transforms_active():
            return original(*args, **kwargs)
        roots, _, _, create_graph, inputs = args[:5]
        outermost = not recorder.passes

        def engine() -> Any:
            if self._compiler_is_on():  # compiled backward code must not meet us either
                return self._unseen(original, args, kwargs)
            return self._with_mode(self._sees(recorder.call.module.name), original, *args, **kwargs)

        recorder.passes.append(BackwardPass(roots, inputs, accumulates=kwargs.get("accumulate_grad", False)))
        try:
            if not outermost:
                return recorder.run(_BACKWARD, engine, (), {}, hooked=create_graph)
            with self.around_backward():
                recorder.announce(recorder.on.backward_started)
                try:
                    return recorder.run(_BACKWARD, engine, (), {}, hooked=create_graph)
                finally:
                    recorder.announce(recorder.on.backward_ended)
                    recorder.faults.raise_postponed()
        finally:
            recorder.passes.pop()

    def _compiler_is_on(self) -> bool:
        return self.saw_compiled and self.missed_some

    def _unseen(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        was_on = self._place_mode(False)
        self._suspend()
        try:
            return original(*args, **kwargs)
        finally:
            self._resume()
            self._place_mode(was_on)

    def _switch_compiler(self, callback: Any) -> Any:
        """Dynamo calls this on the way into compiled code, and on the way out."""
        caller = sys._getframe(1)
        if id(caller) == self._compiled_frame:
            self._compiled_frame = 0
            self._resume()
            self._place_mode(self._was_on_before_compiled)
            self._compiled_hooks.close()
        elif caller.f_code.co_name == "compile_wrapper" and self._is_ours():
            self.saw_compiled = True
            if callback is not None:  # else the stance says to run it eagerly
                self.missed_some, self._compiled_frame = True, id(caller)
                self._was_on_before_compiled = self._place_mode(False)
                self._suspend()
                if self.hold_compiled_saves:
                    self._compiled_hooks.enter_context(self._recorder.holding_saves(COMPILED_CALL, caller))
        return self._set_eval_frame(callback)


def _ignore(name: str) -> None:
    pass


def _stop_in_forked_worker() -> None:
    while _started:
        _started[-1].stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_worker)
