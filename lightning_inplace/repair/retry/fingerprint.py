"""Tells whether state that cannot be put back has changed. It runs none of that state's own code."""

import gc
import logging
import re
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from enum import Enum
from functools import lru_cache, partial
from itertools import count, zip_longest
from math import inf
from operator import length_hint
from types import CellType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
from torch import Tensor

from lightning_inplace.origins import is_users
from lightning_inplace.repair.contents import ATOMS, attributes_of, contents_of, is_users_class, is_writable, length_of
from lightning_inplace.repair.retry.randomness import GENERATORS, keep_generator, states_in

# A value, after the words that name it or what holds it.
Named = tuple[str, Any]

_QUICK_BUDGET = 10_000  # in items
_MOST_QUICK_ITEMS = 256
_ARRAY_BYTES_PER_ITEM = 256
_MOST_ARRAY_BYTES = 1 << 30
_WRAPPERS = (CellType, MethodType, partial, staticmethod, classmethod, property)
# What these packages' objects hold changes in every step, and they put it right themselves.
_MACHINERY = ("torch._dynamo", "torch.distributed", "lightning.", "pytorch_lightning.", "lightning_fabric.")
# Python and torch's compiler keep things of their own in the user's classes and modules.
_NOT_THE_USERS = re.compile(r"__(?!call__|getitem__|next__)|.*_\d+_c\d+$")


class Fingerprint:
    """The state of all that the roots reach through the user's own objects, classes and functions.

    A library's object has its attributes read, but not those of the library's objects in them. `skipped` has the ids of
    objects to leave out. One that `is_quick` takes milliseconds at most, and lists what was too large in `unread`.
    """

    def __init__(
        self, roots: Iterable[Named], skipped: Container[int], last_write: Callable[[Tensor], object], is_quick: bool
    ) -> None:
        self.unread: list[Named] = []
        self.marks: list[Named] = []
        self._skipped = skipped
        self._last_write = last_write
        self._seen: set[int] = set()
        self._budget = _QUICK_BUDGET if is_quick else inf
        self._most_items = _MOST_QUICK_ITEMS if is_quick else inf
        libraries = self._read(list(roots))
        self._read([(name, attributes_of(value)) for name, value in libraries])

    def change_since(self, earlier: "Fingerprint") -> str | None:
        """The name of the first thing that differs."""
        return next(((old or new)[0] for old, new in zip_longest(earlier.marks, self.marks) if old != new), None)

    def _read(self, pending: list[Named]) -> list[Named]:
        """Returns the library's objects that it has come to."""
        libraries = []
        for name, value in pending:  # it grows, so that what is near a root comes first
            kind = type(value)
            if kind in ATOMS or id(value) in self._seen or id(value) in self._skipped:
                continue
            self._seen.add(id(value))
            is_array = issubclass(kind, numpy.ndarray)
            size = value.nbytes // _ARRAY_BYTES_PER_ITEM if is_array else length_of(value)
            self.marks.append((name, size))
            if size > self._most_items or self._budget < size:
                self.unread.append((name, value))
                continue
            self._budget -= size + 1
            if issubclass(kind, (FunctionType, type, ModuleType)):
                variables = _variables_of(value, name)
                self.marks += [(variable, _mark_of(each)) for variable, each in variables]
                self._budget -= len(variables)
                pending += variables
            elif (state := self._state_of(value)) is not None:
                self.marks.append((name, state))
            elif (held := _held_by(value)) is not None:
                self.marks.append((name, list(map(_mark_of, held))))
                pending += [(name, each) for each in held if type(each) not in ATOMS]
            elif not (issubclass(kind, (Enum, logging.Logger)) or str(kind.__module__).startswith(_MACHINERY)):
                libraries.append((name, value))
        return libraries

    def _state_of(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, Tensor):
            return [] if value.is_inference() else self._last_write(value)
        if issubclass(kind, (numpy.ndarray, numpy.generic)):
            array = numpy.asarray(value)
            return zlib.crc32(array.tobytes()) if is_writable(array) and array.nbytes <= _MOST_ARRAY_BYTES else []
        if issubclass(kind, GENERATORS):
            return states_in([keep_generator(value)])
        return repr(value) if kind is count else None


def _mark_of(value: object) -> object:
    return value if type(value) in ATOMS else id(value)


def _held_by(value: Any) -> list[object] | None:
    kind: Any = type(value)
    if (contents := contents_of(value)) is not None:
        return [*contents, attributes_of(value), kind] if is_users_class(kind) else contents
    if issubclass(kind, _WRAPPERS):
        return gc.get_referents(value)
    if issubclass(kind, Iterator):
        attributes = attributes_of(value)
        if attributes is not None:
            return list(attributes.values())
        has_hint = type(vars(kind).get("__length_hint__")) is MethodDescriptorType
        return [length_hint(value) if has_hint else 0, *gc.get_referents(value)]
    return None


def _variables_of(value: Any, name: str) -> list[Named]:
    if issubclass(type(value), type):
        classes = filter(is_users_class, value.__mro__)
        return [each for cls in classes for each in _named(f"the class attribute {cls.__name__}.", vars(cls))]
    attributes = attributes_of(value) or {}
    if type(value) is not FunctionType:
        file = attributes.get("__file__")
        return _named("the global ", attributes) if isinstance(file, str) and is_users(file) else []
    code = value.__code__
    if not is_users(code.co_filename):
        return [(name, attributes.get("__wrapped__"))]
    cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
    return [
        *((f"the closure's variable {variable}", cell) for variable, cell in cells),
        *((f"the global {each}", value.__globals__.get(each)) for each in _names_in(code)),
        *((f"a default of {code.co_name}", each) for each in (value.__defaults__, value.__kwdefaults__)),
        *_named(f"the attribute {code.co_name}.", attributes),
    ]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*code.co_names, *inner)


def _named(prefix: str, namespace: Any) -> list[Named]:
    return [(prefix + name, value) for name, value in list(namespace.items()) if not _NOT_THE_USERS.match(name)]
