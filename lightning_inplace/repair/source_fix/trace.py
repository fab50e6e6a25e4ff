"""Notes what each line of the user's code did in one retry. It keeps no tensor and no frame."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.modules import module as torch_module

from lightning_inplace.origins import is_plumbing, is_users
from lightning_inplace.session import Session
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call, Instruction, Place
from lightning_inplace.tracking.records import Memory, Save, Write
from lightning_inplace.tracking.tensors import has_history, is_dense, tensors_in

# A value with each tensor replaced by its memory, and all else by None.
Outline = Memory | list["Outline"] | None

# These copy in one step, and return their input in another: in eval mode, or for another dtype, device or layout.
_MAY_RETURN_INPUT = {
    "as_tensor", "asarray", "bfloat16", "bool", "contiguous", "cpu", "cuda", "double", "flatten", "float", "half",
    "int", "long", "ravel", "reshape", "reshape_as", "to", "type", "type_as",
}  # fmt: skip


@dataclass(eq=False)
class Run:
    """One call of a torch function, or of a module (then `op` is empty), from an instruction of the user's."""

    place: Place
    between: list[CodeType]  # the plumbing between that instruction and the callee
    args: list[Outline]
    kwargs: dict[str, Outline]
    result: Outline = None
    last_serial: int | None = None  # None if it raised
    exposed: set[Memory] = field(default_factory=set)  # handed to code that could keep it: a hook, or a custom module
    forward: CodeType | None = None  # the callee, if it is a module of the user's with no hooks
    copy_keeps_graph: bool = False  # a copy of what it writes to would carry the same gradient
    keeps_dtype: bool = False  # its out-of-place form would give the dtype of what it writes to
    is_plain: bool = False  # what it writes to is contiguous, and autocast is off


@dataclass(eq=False)
class Hazard:
    """A saved tensor that backward read after its memory was overwritten. Only a patch got it through."""

    place: Place
    memory: Memory
    run: Run | None
    writes: list[Write]


def memories_in(outline: Outline) -> list[Memory]:
    if isinstance(outline, list):
        return [memory for item in outline for memory in memories_in(item)]
    return [] if outline is None else [outline]


class Trace(Observer):
    """`on_first_event` is called once the retry is under way."""

    def __init__(self, session: Session, on_first_event: Callable[[], None]) -> None:
        self._ledger, self._names = session.ledger, session.names
        self._on_first_event: Callable[[], None] | None = on_first_event
        self.runs: list[Run] = []
        self.hazards: list[Hazard] = []
        self.writes: defaultdict[Memory, list[Write]] = defaultdict(list)
        self.origins: dict[Memory, Memory] = {}  # for a copy that another step might not make, what it is a copy of
        self._open: dict[Call | int, Run] = {}
        self._saves: weakref.WeakKeyDictionary[Save, tuple[int, Run | None]] = weakref.WeakKeyDictionary()

    def entering(self, call: Call, args: tuple[Any, ...]) -> None:
        place = Place(call, None, "", self._ledger.serial + 1, 0)
        run = self._begin(call, place, call.instructions, args, {})
        forward = self._bare_forward(call)
        if run is not None and forward is not None and is_users(forward.co_filename):
            run.forward = forward
        self._expose(call, args)

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        self._expose(call, result)
        if (run := self._open.pop(call, None)) and result is not None:
            run.result, run.last_serial = self._outline(result), self._ledger.serial

    def starting(self, operation: Operation) -> None:
        place = operation.place
        run = self._begin(operation.serial, place, place.instructions, operation.args, operation.kwargs)
        if run is not None and len(operation.targets) == 1:
            target = operation.targets[0]
            others = [*operation.tensors, *(each for each in operation.args if isinstance(each, (float, complex)))]
            run.copy_keeps_graph = not target.requires_grad or (torch.is_grad_enabled() and has_history(target))
            run.keeps_dtype = is_dense(target) and all(torch.result_type(target, o) == target.dtype for o in others)
            run.is_plain = run.keeps_dtype and target.is_contiguous() and not torch._C._is_any_autocast_enabled()

    def finished(self, operation: Operation, result: object) -> None:
        run, name = self._open.pop(operation.serial, None), operation.op.name
        if isinstance(result, Tensor) and (name in _MAY_RETURN_INPUT or "dropout" in name or not is_dense(result)):
            made = self._ledger.memory_of(result)
            if operation.tensors and made.born == operation.serial:
                self.origins[made] = self._origin(operation.tensors[0])
            elif run is not None and not operation.tensors:  # it may share the memory of a NumPy array
                run.exposed.add(made)
        if run is not None:
            run.result, run.last_serial = self._outline(result), self._ledger.serial

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        self._saves[save] = tensor._version, self._run_of(operation)

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, memory: Memory) -> None:
        self.writes[memory].append(write)

    def unpacked(self, save: Save) -> None:
        if save in self._saves and save.memory in self.writes:
            version, run = self._saves[save]
            later = [each for each in self.writes[save.memory] if (each.serial, each.version) > (save.serial, version)]
            if later:
                self.hazards.append(Hazard(save.place, save.memory, run, later))

    def _begin(
        self, key: Call | int, place: Place, below: list[Instruction], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Run | None:
        first_event, self._on_first_event = self._on_first_event, None
        if first_event is not None:
            first_event()
        depth = next((depth for depth, (code, _) in enumerate(below) if not is_plumbing(code.co_filename)), None)
        if depth is None:
            return None
        outlines = {name: self._outline(value) for name, value in kwargs.items()}
        run = Run(place, [code for code, _ in below[:depth]], [self._outline(arg) for arg in args], outlines)
        self._open[key] = run
        self.runs.append(run)
        return run

    def _run_of(self, operation: Operation) -> Run | None:
        here = operation.place.innermost
        return next((run for run in reversed(self._open.values()) if run.place.innermost == here), None)

    def _outline(self, value: object) -> Outline:
        if isinstance(value, Tensor):
            return self._ledger.memory_of(value)
        if isinstance(value, (list, tuple)):
            return [self._outline(item) for item in value]
        return [self._ledger.memory_of(tensor) for tensor in tensors_in(value)] or None

    def _origin(self, tensor: Tensor) -> Memory:
        memory = self._ledger.memory_of(tensor)
        return self.origins.get(memory, memory)

    def _expose(self, call: Call, value: object) -> None:
        forward = self._bare_forward(call)
        if forward is None or not is_plumbing(forward.co_filename):
            origins = [self._origin(tensor) for tensor in tensors_in(value)]
            for run in self._open.values():
                run.exposed.update(origins)

    def _bare_forward(self, call: Call) -> CodeType | None:
        """The code of the module's `forward`, if a call of the module runs nothing else."""
        module = self._names.module(call.module.name)
        if module is None or module._forward_hooks or module._forward_pre_hooks:
            return None
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return None
        if isinstance(module, OptimizedModule):  # it only passes the call on, and the module inside is seen
            return OptimizedModule.__init__.__code__
        forward = inspect.getattr_static(module, "forward")
        return forward.__code__ if inspect.isfunction(forward) and not hasattr(forward, "__wrapped__") else None
