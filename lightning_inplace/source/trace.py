"""Notes what each line of the user's code did in a batch. It keeps no tensor and no frame."""

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from operator import is_
from types import CodeType, FunctionType, MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from lightning_inplace._torch.modules import has_forward_hooks, is_compiled
from lightning_inplace._torch.tensors import SCALAR_TYPES, is_dense, tensors_in
from lightning_inplace.origins import is_plumbing, is_users
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call, Instruction, Place
from lightning_inplace.tracking.records import Storage, Write
from lightning_inplace.tracking.write_traits import WriteTraits, traits_of

# A value with each tensor replaced by its storage, and all else by None.
Outline = Storage | list["Outline"] | None

_MOST_RUNS = 200_000
_SEQUENTIAL = torch.nn.Sequential.forward.__code__

# These copy in one step, and return their input in another: in eval mode, or for another dtype, device or layout.
_MAY_RETURN_INPUT = {
    "as_tensor", "asarray", "bfloat16", "bool", "contiguous", "cpu", "cuda", "double", "flatten", "float", "half",
    "int", "long", "ravel", "reshape", "reshape_as", "to", "type", "type_as",
}  # fmt: skip


class Execution:
    """One call of a torch function from a line of source, or one call of a module, whose `place.op` is empty.

    Defaults sit on the class, since most are never set.
    """

    kwargs: Mapping[str, Outline] = MappingProxyType({})
    result: Outline = None
    last_serial: int | None = None  # None if it raised
    exposed: frozenset[Storage] | set[Storage] = frozenset()  # handed to code that could keep it, such as a hook
    traits = WriteTraits()  # for a torch function that writes

    # For a module.
    forward: CodeType | None = None  # its code, if that is not torch's own and is all that the call runs
    has_hooks = False
    seen_by_hooks: frozenset[Storage] | set[Storage] = frozenset()
    is_sealed = False  # it is a library's, and when it returned, none of its modules held on to its results
    is_sequential = False
    parent: "Execution | None" = None  # the module call that this one was made in
    previous: "Execution | None" = None  # the module call before it, in the same parent

    def __init__(self, place: Place, args: list[Outline]) -> None:
        self.place = place
        self.args = args

    @property
    def between(self) -> list[CodeType] | None:
        """The plumbing between that line and the callee, or None if torch made the call."""
        return self.place.call_site.plumbing


@dataclass
class Trace:
    """What ran in one batch, or what the watch met for the first time."""

    runs: list[Execution] = field(default_factory=list)
    writes: defaultdict[Storage, list[Write]] = field(default_factory=lambda: defaultdict(list))
    origins: dict[Storage, Storage] = field(default_factory=dict)  # a copy that another step might not make: its source
    _by_instruction: dict[tuple[int, int], list[Execution]] = field(default_factory=dict)
    _indexed = 0

    def after(self, serial: int) -> "Trace":
        """The part that came after this serial number."""
        later = Trace(self.runs[bisect_right(self.runs, serial, key=_serial_of) :])
        later.origins = {made: origin for made, origin in self.origins.items() if made.born > serial}
        for storage, writes in self.writes.items():
            if writes[-1].serial > serial:
                later.writes[storage] = [write for write in writes if write.serial > serial]
        return later

    def with_refused(self, write: Write) -> "Trace":
        """As it would be if PyTorch had allowed this write, which has ended the step."""
        refused = next((run for run in reversed(self.runs) if run.place is write.place), None)
        if refused is None or refused.last_serial is not None or not (targets := storages_in(refused.args[:1])):
            return self
        allowed = copy(refused)
        allowed.result = targets[0]
        allowed.last_serial = write.place.serial
        whole = Trace([allowed if run is refused else run for run in self.runs], self.writes.copy(), self.origins)
        whole.writes[targets[0]] = [*self.writes.get(targets[0], ()), replace(write, serial=write.place.serial)]
        return whole

    def saver_of(self, place: Place) -> Execution | None:
        """The execution that a save belongs to. If a library saved, that is the user's call of the library."""
        for run in self.runs[self._indexed :]:
            if run.between is not None:
                self._by_instruction.setdefault(_key_of(run.place.innermost), []).append(run)
        self._indexed = len(self.runs)
        here = next((each for each in place.stack() if is_users(each[0].co_filename)), None)
        runs = [] if here is None else self._by_instruction.get(_key_of(here), [])
        index = bisect_right(runs, place.serial, key=_serial_of)
        if not index:
            return None
        ended = runs[index - 1].last_serial
        return runs[index - 1] if ended is None or ended >= place.serial else None


def _serial_of(run: Execution) -> int:
    return run.place.serial


def _key_of(instruction: Instruction) -> tuple[int, int]:
    return id(instruction[0]), instruction[1]


def storages_in(outline: Outline) -> list[Storage]:
    if isinstance(outline, list):
        return [storage for item in outline for storage in storages_in(item)]
    return [] if outline is None else [outline]


class Tracer(Observer):
    """Fills `trace` with the evidence that a source edit is proved from."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self._ledger = ledger
        self._names = names
        self.trace = Trace()
        self._in_backward = False
        self._open: dict[Call | int | None, Execution] = {}  # operations are keyed by their serial numbers
        self._custom_calls: set[Call] = set()  # the open calls that run code other than torch's own
        self._last_child: dict[Call | None, Execution] = {}

    def begin_batch(self) -> None:
        """A plain loop's batch is known to have begun only once it calls the model, so its first lines are kept."""
        self.trace = self.trace.after(self._ledger.batch_start)
        self._open.clear()
        self._last_child.clear()

    def entering(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_worth_tracing() and (module := self._names.module(call.module.name)) is not None:
            run = Execution(Place(call.entry, self._ledger.serial + 1, 0), self._outlines(args))
            self._open[call] = run
            self._add(run)
            run.parent = self._open.get(call.parent)
            run.previous = self._last_child.get(call.parent)
            run.has_hooks = has_forward_hooks(module)
            forward = None if run.has_hooks else _forward_of(module)
            if forward is None or not is_plumbing(forward.co_filename):
                run.forward = forward
                self._custom_calls.add(call)
                self._expose(args, run.has_hooks)
            elif forward is _SEQUENTIAL:
                run.is_sequential = True

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        run = self._open.get(call)
        if run is None:
            return
        is_custom = call in self._custom_calls
        if is_custom:
            self._custom_calls.discard(call)
            self._expose(result, run.has_hooks)
        del self._open[call]
        self._last_child.pop(call, None)
        self._last_child[call.parent] = run
        if result is not None:
            run.result = self._outline(result)
            run.last_serial = self._ledger.serial
            run.is_sealed = is_custom and self._is_sealed(call, run)

    def starting(self, operation: Operation) -> None:
        if operation.place.call_site.plumbing is None or not (self._open or self._is_worth_tracing()):
            return
        args = operation.args
        # The common case: the ledger has looked up the arguments already, and all of them are tensors.
        is_plain = len(args) == len(operation.tensors) and all(map(is_, args, operation.tensors))
        outlines = cast("list[Outline]", operation.storages) if is_plain else self._outlines(args)
        run = Execution(operation.place, outlines)
        self._open[operation.serial] = run
        self._add(run)
        if operation.kwargs:
            run.kwargs = {name: self._outline(value) for name, value in operation.kwargs.items()}
        if len(operation.targets) == 1:
            run.traits = traits_of(operation.targets[0], [*operation.tensors, *args])

    def finished(self, operation: Operation, result: object) -> None:
        run = self._open.pop(operation.serial, None)
        outputs = operation.outputs
        is_tensor = len(outputs) == 1 and isinstance(result, Tensor)
        if is_tensor and (_may_return_input(operation.op.name) or not _has_plain_storage(result, outputs[0])):
            self._note_possible_alias(operation, run)
        if run is not None:
            run.result = outputs[0] if is_tensor else self._outline(result)
            run.last_serial = self._ledger.serial

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        if self._is_worth_tracing():
            self.trace.writes[storage].append(write)

    def backward_started(self, call: Call) -> None:
        self._in_backward = True

    def backward_ended(self, call: Call, completed: bool) -> None:
        self._in_backward = False

    def _add(self, run: Execution) -> None:
        runs = self.trace.runs
        runs.append(run)
        if len(runs) > _MOST_RUNS:  # a graph is kept, so the batch cannot be cut
            self.trace = self.trace.after(runs[len(runs) // 2].place.serial)
            self._last_child.pop(None, None)  # or the chain of `previous` would keep them all

    def _is_worth_tracing(self) -> bool:
        """A long evaluation would fill memory with executions, and no fault can come of it."""
        return torch.is_grad_enabled() or bool(self._open) or self._in_backward or self._ledger.has_live_saves()

    def _note_possible_alias(self, operation: Operation, run: Execution | None) -> None:
        made = operation.outputs[0]
        if operation.tensors and made.born == operation.serial and (run is not None or self._is_worth_tracing()):
            self.trace.origins[made] = self._origin(operation.tensors[0])
        elif run is not None and not operation.tensors:  # it may share the memory of a NumPy array
            run.exposed = {*run.exposed, made}

    def _outlines(self, values: Iterable[object]) -> list[Outline]:
        storage_of = self._ledger.storage_of
        return [storage_of(each) if type(each) is Tensor else self._outline(each) for each in values]

    def _outline(self, value: object) -> Outline:
        if type(value) in SCALAR_TYPES:
            return None
        if isinstance(value, Tensor):
            return self._ledger.storage_of(value)
        if isinstance(value, (list, tuple)):
            return self._outlines(value)
        return [self._ledger.storage_of(tensor) for tensor in tensors_in(value)] or None

    def _origin(self, tensor: Tensor) -> Storage:
        storage = self._ledger.storage_of(tensor)
        return self.trace.origins.get(storage, storage)

    def _expose(self, value: object, has_hooks: bool) -> None:
        """A module of the user's, or its hooks, could keep these tensors."""
        tensors = tensors_in(value)
        origins = [self._origin(tensor) for tensor in tensors]
        for run in list(self._open.values()):
            run.exposed = run.exposed or set()
            run.exposed |= set(origins)
            if has_hooks:
                run.seen_by_hooks = run.seen_by_hooks or set()
                run.seen_by_hooks |= set(map(self._ledger.storage_of, tensors))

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


def _forward_of(module: Module) -> CodeType | None:
    """The code of the module's `forward`, unless something wraps it."""
    if "forward" not in vars(module):
        # TorchScript's classes raise if they are asked for the attribute in the usual way.
        return _code_of(next(vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls)))
    if is_compiled(module):  # it only passes the call on, and the module inside is seen
        return type(module).__init__.__code__
    return _code_of(vars(module)["forward"])


def _code_of(function: object) -> CodeType | None:
    return function.__code__ if type(function) is FunctionType and not hasattr(function, "__wrapped__") else None


@cache
def _may_return_input(op: str) -> bool:
    return op in _MAY_RETURN_INPUT or "dropout" in op


def _has_plain_storage(tensor: Any, storage: Storage) -> bool:
    """False where one tensor's storage does not show what it shares with another, as with a sparse or wrapped one."""
    return (storage() is not tensor) if type(tensor) is Tensor else is_dense(tensor)
