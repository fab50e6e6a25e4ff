"""Tells whether state that cannot be put back has changed."""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from operator import length_hint
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy
from torch import Tensor

from lightning_inplace._torch.tensors import version_of
from lightning_inplace.origins import is_users
from lightning_inplace.repair.contents import CONTAINERS, attributes_of, contents_of, is_users_class, is_writable
from lightning_inplace.repair.retry.randomness import keep_generator

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_MOST_OBJECTS = 50_000
_MOST_ITEMS_OPENED = 4096  # of one container. A longer one is known by its length.
_MOST_ARRAY_BYTES = 256 << 20


def fingerprint(
    roots: Iterable[object], skipped: Container[int] = (), last_write: Callable[[Tensor], object] = version_of
) -> list[object]:
    """Equal for as long as nothing changes that can be reached through the user's own objects, classes and functions.

    A root's attributes are read even if it is a library's object. `skipped` has the ids of objects to leave out.
    """
    pending: list[Any] = [each for root in roots for each in (root, *(attributes_of(root) or {}).values())]
    marks: list[object] = []
    seen: set[int] = set()
    for value in pending:  # it grows, so that what is near a root comes first
        if type(value) in ATOMS:
            marks.append(repr(value) if type(value) is float else value)  # as text, NaN equals itself
        elif id(value) not in seen and id(value) not in skipped and len(seen) < _MOST_OBJECTS:
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                marks += id(value), None if value.is_inference() else last_write(value)
            elif (held := _held_by(value)) is not None:
                marks.append(len(held))
                pending += held if len(held) <= _MOST_ITEMS_OPENED else ()
            else:
                marks.append(_state_of(value))
    return marks


def _held_by(value: Any) -> list[object] | None:
    kind = type(value)
    if kind is FunctionType:
        if not is_users(value.__code__.co_filename):
            return [*_named(vars(value)), vars(value).get("__wrapped__")]
        return [*(value.__closure__ or ()), *_named(vars(value)), *map(value.__globals__.get, value.__code__.co_names)]
    if kind is CellType:
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if issubclass(kind, type):
        return [each for cls in value.__mro__ if is_users_class(cls) for each in _named(vars(cls))]
    if issubclass(kind, ModuleType):
        file = (attributes_of(value) or {}).get("__file__")
        return _named(vars(value)) if isinstance(file, str) and is_users(file) else []
    contents = contents_of(value)
    return None if contents is None else [*contents, *([] if issubclass(kind, (tuple, *CONTAINERS)) else [kind])]


def _named(namespace: Any) -> list[object]:
    """Python and torch's compiler keep things of their own under names that begin with two underscores."""
    return [value for name, value in list(namespace.items()) if not name.startswith("__")]


def _state_of(value: Any) -> object:
    if issubclass(type(value), numpy.ndarray):
        is_cheap = is_writable(value) and value.nbytes <= _MOST_ARRAY_BYTES
        return zlib.crc32(value.tobytes()) if is_cheap else id(value)
    if (restorer := keep_generator(value)) is not None:
        state = restorer.args[-1]
        return state.numpy().tobytes() if isinstance(state, Tensor) else repr(state)
    if issubclass(type(value), Iterator) and attributes_of(value) is None:
        return repr(value), length_hint(value)  # a counter shows in the one, and a list's iterator in the other
    return type(value)
