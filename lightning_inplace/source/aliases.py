"""Notes which variables reach a tensor at the moment that it is written to, since the trace knows only storages."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any, TypeGuard

from torch import Tensor, is_grad_enabled
from torch.nn import Module
from torch.optim import Optimizer

from lightning_inplace._torch.modules import own_buffers, own_parameters
from lightning_inplace._torch.tensors import has_history, is_dense, overlap
from lightning_inplace.origins import is_ours, is_plumbing
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import CallSite, Instruction, Place
from lightning_inplace.tracking.records import Storage

_OPTIMIZED = "param_groups"  # the step in a path from an optimizer to one of its weights
_MOST_SIGHTINGS = 4  # for each call site
_MOST_ITEMS = 64  # the newest of each container, which may be a whole data set
_DEPTH = 3
_SEQUENCES: dict[type, Any] = {list: list.__reversed__, deque: deque.__reversed__, tuple: tuple.__iter__}


@dataclass(frozen=True)
class Alias:
    """One way to the written values.

    Attributes:
        frame: The index of the frame whose variable it starts from, or None for a global or a module's attribute.
        path: The variable and its attributes, with "[]" for an item, as in ("self", "skips", "[]").
        slot: The id of what holds the tensor, and its key there. Paths with one slot are bound again together.
    """

    frame: int | None
    path: tuple[str, ...]
    slot: tuple[int, object]

    def is_spelt(self, path: tuple[str, ...], frame: int) -> bool:
        """Whether code in that frame reaches it by this path. A module's attribute may have any path to the module."""
        is_attribute = self.frame is None and self.path[0] == "self"
        return (
            path[1 - len(self.path) :] == self.path[1:]
            if is_attribute
            else self.path == path and self.frame in (frame, None)
        )


@dataclass(frozen=True)
class Sighting:
    """One execution of a write. `frames` are those that are no framework's, innermost first.

    `models` has each of their variables that holds a module, as the frame's index, the variable and the module's name.
    """

    place: Place
    frames: list[Instruction]
    aliases: list[Alias]
    models: list[tuple[int, str, str]]
    maker: Place | None
    is_expanded: bool
    takes_gradient: bool  # an operand has been computed from weights
    to_activation: bool  # so has the tensor that is written to

    @property
    def is_optimized(self) -> bool:
        return any(_OPTIMIZED in alias.path for alias in self.aliases)


class Aliases(Observer):
    """Fills `sightings`. Reading a frame's variables keeps their values alive for longer, so it is off unless asked."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self._ledger = ledger
        self._names = names
        self._by_site: defaultdict[CallSite, list[Sighting]] = defaultdict(list)
        self.is_on = False

    @property
    def sightings(self) -> list[Sighting]:
        return [sighting for each in self._by_site.values() for sighting in each]

    def writing(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        place = operation.place
        may_be_a_fault = any(tensor is each for each in operation.targets) and (is_grad_enabled() or storage.saves)
        if not may_be_a_fault or place.in_optimizer or len(self._by_site[place.call_site]) >= _MOST_SIGHTINGS:
            return
        frames = list(_frames(sys._getframe()))
        modules = self._names.modules()
        variables = [dict(frame.f_locals) for frame in frames]
        scopes: list[tuple[int | None, int, dict[str, object]]] = [
            (index, id(frame), variables[index]) for index, frame in enumerate(frames)
        ]
        running = {id(frame.f_globals) for frame in frames if frame.f_code.co_name == "<module>"}
        others = {id(frame.f_globals): frame.f_globals for frame in frames if id(frame.f_globals) not in running}
        scopes += [(None, key, values) for key, values in others.items()]
        # A module's attributes are reached from anywhere, under whatever name the module goes by.
        scopes += [(None, 0, {"self": module}) for module in modules.values()]
        aliases = [
            Alias(index, path, slot)
            for index, owner, values in scopes
            for name, value in list(values.items())
            if not (name.startswith("__") or (index is not None and _is_module(value)))
            for path, slot, held in _tensors_behind(value, (name,), (owner, name), _DEPTH)
            if self._ledger.find(held) is storage and (held is tensor or overlap(held, tensor))
        ]
        named = {id(module): name for name, module in modules.items()}
        models = [
            (index, variable, named[id(each)])
            for index, values in enumerate(variables)
            for variable, value in values.items()
            if _is_module(value)
            for each in (value, *value.children())  # it may be a wrapper, which has no name
            if id(each) in named
        ]
        is_expanded = is_dense(tensor) and any(
            size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        instructions = [(frame.f_code, frame.f_lasti) for frame in frames]
        takes_gradient = any(has_history(each) for each in operation.tensors if self._ledger.find(each) is not storage)
        self._by_site[place.call_site].append(
            Sighting(
                place, instructions, aliases, models, storage.maker, is_expanded, takes_gradient, has_history(tensor)
            )
        )


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not (is_plumbing(frame.f_code.co_filename) or is_ours(frame.f_code)):
            yield frame
        frame = frame.f_back


def _is_module(value: object) -> TypeGuard[Module]:
    """`isinstance` would wake a lazy proxy."""
    return issubclass(type(value), Module)


def _tensors_behind(
    value: object, path: tuple[str, ...], slot: tuple[int, object], depth: int
) -> Iterator[tuple[tuple[str, ...], tuple[int, object], Tensor]]:
    if issubclass(type(value), Tensor):
        yield path, slot, value  # type: ignore[misc]
    elif depth:
        for step, key, member in _members(value):
            if not (_is_module(member) and _is_module(value)):
                yield from _tensors_behind(member, (*path, step), (id(value), key), depth - 1)


def _members(value: Any) -> list[tuple[str, object, object]]:
    """Each as a step in a path, its key and its value. It runs none of the user's code."""
    kind = type(value)
    if issubclass(kind, dict):
        return [("[]", key, item) for key, item in islice(reversed(dict.items(value)), _MOST_ITEMS)]
    if items := next((items for base, items in _SEQUENCES.items() if issubclass(kind, base)), None):
        return [("[]", key, item) for key, item in enumerate(islice(items(value), _MOST_ITEMS))]
    if issubclass(kind, Optimizer):
        weights = (each for group in vars(value).get("param_groups", ()) for each in group["params"])
        return [(_OPTIMIZED, id(each), each) for each in weights]
    if _is_module(value):
        public = {
            name: each for name, each in vars(value).items() if name not in ("_parameters", "_buffers", "_modules")
        }
        return [(name, name, each) for name, each in {**public, **own_parameters(value), **own_buffers(value)}.items()]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = kind.__module__ != "builtins" and (file is None or not is_plumbing(file) or kind.__module__ == "types")
    if not (is_own and kind.__dictoffset__) or issubclass(kind, (type, type(sys))):
        return []
    return [(name, name, each) for name, each in object.__getattribute__(value, "__dict__").items()]
