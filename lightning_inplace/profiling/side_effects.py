"""Notes what would go wrong if a module's forward ran a second time, as it does under checkpointing."""

import gc
import inspect
import pickle
import random
import sys
from collections import defaultdict, deque
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module

from lightning_inplace._torch.modules import own_buffers, own_parameters
from lightning_inplace.profiling.timeline import ModuleRun, Timeline
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Owner, Storage

_MOST_OBJECTS = 300
_SOLE_HOLDER = 2  # references, with that of `getrefcount` itself
_STOCK_ATTRIBUTES = frozenset(vars(Module()))
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)

_DRAWS = "draws random numbers that a checkpoint would not draw again"
_CHANGES_ITSELF = "changes a module's attributes"
CHANGES_ARGUMENT = "changes an object that it is passed, such as a cache (with Hugging Face, pass use_cache=False)"
_IS_CHANGED = "is changed between its forward pass and backward, so it would not give the same values again"
_ARGUMENT_IS_CHANGED = "is passed a list or an object that is changed before backward"
_WRITES = "writes to a tensor from outside"


class SideEffects:
    """Sets `side_effect` on the calls that have one. `open_runs` is the calls under way, which the caller keeps."""

    def __init__(self, ledger: Ledger, names: Names, timeline: Timeline, open_runs: list[ModuleRun]) -> None:
        self._ledger = ledger
        self._names = names
        self._timeline = timeline
        self._open_runs = open_runs
        self._before: dict[ModuleRun, tuple[dict[str, Any], dict[str, object]]] = {}
        self._reads: defaultdict[Storage, list[int]] = defaultdict(list)  # by serial number
        # For each call that awaits backward: its module's settings afterwards, and the calls around it.
        self._settings: list[tuple[str, list[object], list[ModuleRun]]] = []
        # By id: each argument that could change, with how each call has left it.
        self._arguments: dict[int, tuple[object, list[tuple[ModuleRun, list[object]]]]] = {}

    def entering(self, run: ModuleRun, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = run.call.module.name
        module = self._names.module(name)
        if module is not None and not (self._names.is_root(name) or type(module).__module__.startswith("torch.")):
            self._before[run] = kwargs, _state_of(module, args, kwargs)

    def before_backward(self) -> None:
        """A checkpoint would run each module as it is now."""
        self._check_arguments(list(self._arguments))
        noted = self._settings
        self._settings = []
        present = {name: _settings_of(self._names.module(name)) for name in {name for name, _, _ in noted}}
        for name, settings, runs in noted:
            for run in runs if settings != present[name] else ():
                run.side_effect = run.side_effect or _IS_CHANGED

    def leaving(self, run: ModuleRun, args: tuple[Any, ...]) -> None:
        name = run.call.module.name
        if not self._names.is_root(name) and torch.is_grad_enabled():
            self._settings.append((name, _settings_of(self._names.module(name)), list(self._open_runs)))
        # One that only we still hold can change no more, and must not keep its tensors alive.
        self._check_arguments(
            [key for key, entry in self._arguments.items() if sys.getrefcount(entry[0]) <= _SOLE_HOLDER]
        )
        if run in self._before:
            kwargs, before = self._before.pop(run)
            for value in (*args, *kwargs.values()) if torch.is_grad_enabled() else ():
                if not isinstance(value, (Tensor, int, float, str, type(None))):
                    self._arguments.setdefault(id(value), (value, []))[1].append((run, _fingerprint([value])))
            if (module := self._names.module(run.call.module.name)) is not None:
                after = _state_of(module, args, kwargs)
                self._blame(next((effect for effect in before if before[effect] != after[effect]), ""))

    def finished(self, operation: Operation) -> None:
        if not self._open_runs:
            return
        if operation.kwargs.get("generator") is not None:
            self._blame(_DRAWS)
        for run in self._open_runs if operation.statistics else ():
            run.updates_statistics = True
        for storage in operation.storages:
            if storage.born < self._open_runs[-1].first_serial and storage.owner is not Owner.PARAMETER:
                self._reads[storage].append(operation.serial)

    def wrote(self, storage: Storage) -> None:
        if storage.label().endswith("num_batches_tracked"):  # it goes with the running statistics
            return
        for run in self._open_runs:
            if storage.born < run.first_serial:
                run.side_effect = run.side_effect or _WRITES
        reads = self._reads.pop(storage, ())
        if reads and self._ledger.has_live_saves():
            self._timeline.overwritten_reads += [(serial, storage.born) for serial in reads]

    def close(self) -> None:
        self._arguments.clear()

    def _check_arguments(self, keys: list[int]) -> None:
        for value, calls in map(self._arguments.pop, keys):
            present = _fingerprint([value])
            for run in (run for run, left in calls if left != present):
                run.side_effect = run.side_effect or _ARGUMENT_IS_CHANGED

    def _blame(self, effect: str) -> None:
        for run in self._open_runs:
            run.side_effect = run.side_effect or effect


def _attributes_of(module: Module) -> list[object]:
    """The values of all but those that every module has."""
    return [value for name, value in vars(module).items() if name not in _STOCK_ATTRIBUTES]


def _state_of(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, object]:
    """What a call could change, under the words for that change."""
    attributes = _attributes_of(module)
    return {
        _DRAWS: (hash(random.getstate()), pickle.dumps(numpy.random.get_state(legacy=False))),
        _CHANGES_ITSELF: _fingerprint([*own_buffers(module).values(), *attributes]),
        CHANGES_ARGUMENT: _fingerprint([*args, *kwargs.values()]),
    }


def _settings_of(module: Module | None) -> list[object]:
    """What its forward may depend on: its mode, attributes and weights, and the globals that its code names."""
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return []
    attributes = _attributes_of(module)
    values = [module.training, *attributes, *own_parameters(module).values(), *own_buffers(module).values()]
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    if not type(module).__module__.startswith("torch.") and hasattr(forward, "__code__"):
        names = forward.__code__.co_names
        named = [scope.get(name) for scope in (forward.__globals__, vars(type(module))) for name in names]
        values += [each for each in named if not isinstance(each, ModuleType)]
    return _fingerprint(
        [*values, *(each.requires_grad for each in own_parameters(module).values() if each is not None)]
    )


def _fingerprint(values: list[object]) -> list[object]:
    """It differs once any of the nearest objects is changed. It keeps none alive, and runs no code of theirs."""
    found: list[object] = []
    pending = deque(values)
    while pending and len(found) < len(values) + _MOST_OBJECTS:
        value: Any = pending.popleft()
        kind = type(value)
        if kind in (int, float, bool, str):
            found.append(value)
        elif kind in _GENERATORS:
            found.append(pickle.dumps(value))
        elif kind in (list, tuple, dict, set, deque) and len(value) > _MOST_OBJECTS:
            found.append(len(value))
        elif issubclass(kind, Tensor) or callable(value):
            found.append(id(value))
        else:
            members = gc.get_referents(value)
            found.append(len(members))
            pending += members[:_MOST_OBJECTS]
    return found
