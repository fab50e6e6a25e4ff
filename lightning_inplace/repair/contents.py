"""Which objects count as containers of a step's state, and what is in them."""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from lightning_inplace.origins import is_users

CONTAINERS = (dict, list, set, deque)
_NEVER_OPENED = (type, ModuleType, Enum, torch.Tensor, torch.utils.data.Dataset)


@lru_cache(maxsize=4096)
def is_record(cls: type) -> bool:
    """True for modules, dataclasses, whatever Lightning can move to a device, and the user's own classes."""
    if issubclass(cls, _NEVER_OPENED):
        return False
    if is_dataclass(cls) or issubclass(cls, (Mapping, SimpleNamespace)) or hasattr(cls, "to"):
        return True
    return any(map(is_users_class, cls.__mro__))


@lru_cache(maxsize=4096)
def is_users_class(cls: type) -> bool:
    files = [value.__code__.co_filename for value in vars(cls).values() if inspect.isfunction(value)]
    files += filter(None, [getattr(sys.modules.get(cls.__module__), "__file__", None)])
    return cls.__module__ == "__main__" or any(map(is_users, files))


def slots_of(value: object) -> dict[str, Any]:
    names = getattr(type(value), "__slots__", ())
    names = [names] if isinstance(names, str) else names
    slots = {}
    for name in names:
        with suppress(AttributeError):  # it is empty. The class's own `__getattr__` might raise anything.
            slots[name] = object.__getattribute__(value, name)
    return {name: held for name, held in slots.items() if not name.startswith("__")}


def attributes_of(value: object) -> dict[str, Any] | None:
    """The object's own `__dict__`, read without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def contents_of(value: Any) -> Iterable[Any] | None:
    """None for anything that is not a container. Types are asked directly, since a proxy may raise when asked."""
    if issubclass(type(value), dict):
        return list(dict.values(value))
    if issubclass(type(value), (tuple, *CONTAINERS)):
        return list(value)
    if is_record(type(value)):  # type: ignore[arg-type, unused-ignore]
        return [*(attributes_of(value) or {}).values(), *slots_of(value).values()]
    return None


def refill(container: Any, contents: Any) -> None:
    """For a dict, `contents` are its items."""
    if isinstance(container, dict):
        # Item by item, and only what differs: some dict subclasses count on update, or forbid changes.
        contents = dict(contents)
        if list(container) != list(contents):
            container.clear()
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def is_writable(array: Any) -> bool:
    """Asking a broadcast NumPy array's flags would warn."""
    return not array.__array_interface__["data"][1]
