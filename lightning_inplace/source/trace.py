"""Notes what each line of the user's code did in a batch. It keeps no tensor and no frame."""

import inspect
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.modules import has_forward_hooks, is_compiled
from lightning_inplace._torch.state import any_autocast_is_on
from lightning_inplace._torch.tensors import has_history, is_dense, tensors_in
from lightning_inplace.origins import is_plumbing, is_users
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call, Instruction, Place
from lightning_inplace.tracking.records import Save, Storage, Write

# A value with each tensor replaced by its storage, and all else by None.
Outline = Storage | list["Outline"] | None

# These copy in one step, and return their input in another: in eval mode, or for another dtype, device or layout.
_MAY_RETURN_INPUT = {
    "as_tensor", "asarray", "bfloat16", "bool", "contiguous", "cpu", "cuda", "double", "flatten", "float", "half",
    "int", "long", "ravel", "reshape", "reshape_as", "to", "type", "type_as",
}  # fmt: skip


@dataclass(eq=False)
class Execution:
    """One call of a torch function from a line of source, or one call of a module, whose `place.op` is empty."""

    place: Place
    between: list[CodeType] | None  # the plumbing between that line and the callee, or None if torch made the call
    args: list[Outline]
    kwargs: dict[str, Outline]
    result: Outline = None
    last_serial: int | None = None  # None if it raised
    exposed: set[Storage] = field(default_factory=set)  # handed to code that could keep it: a hook, or a custom module

    # For a torch function that writes.
    copy_keeps_graph: bool = False  # a copy of what it writes to would carry the same gradient
    keeps_dtype: bool = False  # its out-of-place form would give the dtype of what it writes to
    is_plain: bool = False  # what it writes to is contiguous, and autocast is off

    # For a module.
    forward: CodeType | None = None  # its code, if that is not torch's own and is all that the call runs
    has_hooks: bool = False
    seen_by_hooks: set[Storage] = field(default_factory=set)
    is_sealed: bool = False  # it is a library's, and when it returned, none of its modules held on to its results
    is_sequential: bool = False
    parent: "Execution | None" = None  # the module call that this one was made in
    previous: "Execution | None" = None  # the module call before it, in the same parent


@dataclass
class Trace:
    """What ran in one batch."""

    runs: list[Execution] = field(default_factory=list)
    savers: dict[Place, Execution | None] = field(default_factory=dict)  # the execution that each save belongs to
    writes: defaultdict[Storage, list[Write]] = field(default_factory=lambda: defaultdict(list))
    origins: dict[Storage, Storage] = field(default_factory=dict)  # a copy that another step might not make: its source

    def after(self, serial: int) -> "Trace":
        """The part that came after this serial number."""
        later = Trace([run for run in self.runs if run.place.serial > serial])
        later.savers = {place: run for place, run in self.savers.items() if place.serial > serial}
        later.origins = {copy: origin for copy, origin in self.origins.items() if copy.born > serial}
        for storage, writes in self.writes.items():
            if writes[-1].serial > serial:
                later.writes[storage] = [write for write in writes if write.serial > serial]
        return later


def storages_in(outline: Outline) -> list[Storage]:
    if isinstance(outline, list):
        return [storage for item in outline for storage in storages_in(item)]
    return [] if outline is None else [outline]


class Tracer(Observer):
    """Fills `trace` with the evidence that a source edit is proved from."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self._ledger, self._names = ledger, names
        self.trace = Trace()
        self._in_backward = False
        self._open: dict[Call | int, Execution] = {}  # operations are keyed by their serial numbers
        self._last_child: dict[Call | None, Execution] = {}

    def begin_batch(self) -> None:
        """A plain loop's batch is known to have begun only once it calls the model, so its first lines are kept."""
        self.trace = self.trace.after(self._ledger.batch_start)
        self._open.clear()
        self._last_child.clear()

    def entering(self, call: Call, args: tuple[Any, ...]) -> None:
        module = self._names.module(call.module.name)
        if module is not None and self._is_worth_tracing():
            place = Place(call, None, "", self._ledger.serial + 1, 0)
            run = self._begin(call, place, _plumbing_below(call.instructions), args, {})
            run.parent = self._open.get(call.parent) if call.parent else None
            run.previous, run.has_hooks = self._last_child.get(call.parent), has_forward_hooks(module)
            forward = self._bare_forward(call)
            run.is_sequential = forward is torch.nn.Sequential.forward.__code__
            run.forward = None if forward is None or is_plumbing(forward.co_filename) else forward
        self._expose(call, args)

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        self._expose(call, result)
        self._last_child.pop(call, None)
        if run := self._open.pop(call, None):
            self._last_child[call.parent] = run
            if result is not None:
                run.result, run.last_serial = self._outline(result), self._ledger.serial
                run.is_sealed = self._is_sealed(call, run)

    def starting(self, operation: Operation) -> None:
        between = _plumbing_below(operation.place.instructions) if self._is_worth_tracing() else None
        if between is None:
            return
        run = self._begin(operation.serial, operation.place, between, operation.args, operation.kwargs)
        if len(operation.targets) == 1:
            target = operation.targets[0]
            others = [*operation.tensors, *(each for each in operation.args if isinstance(each, (float, complex)))]
            run.copy_keeps_graph = not target.requires_grad or (torch.is_grad_enabled() and has_history(target))
            run.keeps_dtype = is_dense(target) and all(_keeps_dtype(target, other) for other in others)
            run.is_plain = run.keeps_dtype and target.is_contiguous() and not any_autocast_is_on()

    def finished(self, operation: Operation, result: object) -> None:
        run, name = self._open.pop(operation.serial, None), operation.op.name
        may_alias = name in _MAY_RETURN_INPUT or "dropout" in name
        if isinstance(result, Tensor) and (may_alias or not is_dense(result)) and self._is_worth_tracing():
            made = self._ledger.storage_of(result)
            if operation.tensors and made.born == operation.serial:
                self.trace.origins[made] = self._origin(operation.tensors[0])
            elif run is not None and not operation.tensors:  # it may share the memory of a NumPy array
                run.exposed.add(made)
        if run is not None:
            run.result, run.last_serial = self._outline(result), self._ledger.serial

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        # If a library saved it, the line that can be edited is the user's call of the library.
        place = operation.place
        here = (
            place.innermost
            if is_users(place.innermost[0].co_filename)
            else next((each for each in place.stack() if is_users(each[0].co_filename)), None)
        )
        on_lines = (run for run in reversed(list(self._open.values())) if run.between is not None)
        self.trace.savers[operation.place] = next((run for run in on_lines if run.place.innermost == here), None)

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        if self._is_worth_tracing():
            self.trace.writes[storage].append(write)

    def backward_started(self, call: Call) -> None:
        self._in_backward = True

    def backward_ended(self, call: Call, completed: bool) -> None:
        self._in_backward = False

    def _is_worth_tracing(self) -> bool:
        """A long evaluation would fill memory with executions, and no fault can come of it."""
        return torch.is_grad_enabled() or bool(self._open) or self._in_backward or self._ledger.has_live_saves()

    def _begin(
        self,
        key: Call | int,
        place: Place,
        between: list[CodeType] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Execution:
        outlines = {name: self._outline(value) for name, value in kwargs.items()}
        run = self._open[key] = Execution(place, between, [self._outline(arg) for arg in args], outlines)
        self.trace.runs.append(run)
        return run

    def _outline(self, value: object) -> Outline:
        if isinstance(value, Tensor):
            return self._ledger.storage_of(value)
        if isinstance(value, (list, tuple)):
            return [self._outline(item) for item in value]
        return [self._ledger.storage_of(tensor) for tensor in tensors_in(value)] or None

    def _origin(self, tensor: Tensor) -> Storage:
        storage = self._ledger.storage_of(tensor)
        return self.trace.origins.get(storage, storage)

    def _expose(self, call: Call, value: object) -> None:
        forward = self._bare_forward(call)
        if self._open and (forward is None or not is_plumbing(forward.co_filename)):
            origins = [self._origin(tensor) for tensor in tensors_in(value)]
            has_hooks = (module := self._names.module(call.module.name)) is not None and has_forward_hooks(module)
            for run in list(self._open.values()):
                run.exposed.update(origins)
                if has_hooks:
                    run.seen_by_hooks.update(map(self._ledger.storage_of, tensors_in(value)))

    def _is_sealed(self, call: Call, run: Execution) -> bool:
        """A library's source is too indirect to follow, so for its models the attributes and hooks are looked at."""
        module = self._names.module(call.module.name)
        if module is None or run.between is None or not is_users(run.place.innermost[0].co_filename):
            return False
        file = getattr(sys.modules.get(type(module).__module__), "__file__", None)
        if file is None or is_plumbing(file) or is_users(file):
            return False
        results = set(storages_in(run.result))
        if results & run.seen_by_hooks:
            return False
        for each in module.modules():
            held = tensors_in(list(vars(each).values()), depth=3)
            if any(self._ledger.find(tensor) in results for tensor in held):
                return False
        return True

    def _bare_forward(self, call: Call) -> CodeType | None:
        """The code of the module's `forward`, if a call of the module runs nothing else."""
        module = self._names.module(call.module.name)
        if module is None or has_forward_hooks(module):
            return None
        if is_compiled(module):  # it only passes the call on, and the module inside is seen
            return type(module).__init__.__code__
        forward = inspect.getattr_static(module, "forward")
        return forward.__code__ if inspect.isfunction(forward) and not hasattr(forward, "__wrapped__") else None


def _plumbing_below(instructions: list[Instruction]) -> list[CodeType] | None:
    """The frames up to the first that is not plumbing, or None if they all are."""
    codes = [code for code, _ in instructions]
    return next((codes[:depth] for depth, code in enumerate(codes) if not is_plumbing(code.co_filename)), None)


def _keeps_dtype(target: Tensor, operand: Any) -> bool:
    try:
        return torch.result_type(target, operand) == target.dtype
    except RuntimeError:  # some dtypes, such as float8, are never promoted
        return False
