"""Which objects count as containers of a step's state, and what is in them."""

import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch

from lightning_inplace.origins import is_users

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
CONTAINERS = (dict, list, set, deque)
_NEVER_OPENED = (type, ModuleType, Enum, torch.Tensor, torch.utils.data.Dataset)


@lru_cache(maxsize=4096)
def is_record(cls: type) -> bool:
    """True for modules, dataclasses, whatever Lightning can move to a device, and the user's own classes."""
    if issubclass(cls, _NEVER_OPENED):
        return False
    # The classes' own tables are read, since a metaclass may raise when it is asked for an attribute.
    return issubclass(cls, (Mapping, SimpleNamespace)) or any(
        "to" in vars(each) or "__dataclass_fields__" in vars(each) or is_users_class(each) for each in cls.__mro__
    )


@lru_cache(maxsize=4096)
def is_users_class(cls: type) -> bool:
    files = [value.__code__.co_filename for value in vars(cls).values() if type(value) is FunctionType]
    files += filter(None, [getattr(sys.modules.get(cls.__module__), "__file__", None)])
    return cls.__module__ == "__main__" or any(map(is_users, files))


def slots_of(value: object) -> dict[str, Any]:
    slots = {}
    for name, slot in _slots_in(type(value)):  # type: ignore[arg-type, unused-ignore]
        with suppress(AttributeError):  # it is empty
            slots[name] = slot.__get__(value)
    return slots


@lru_cache(maxsize=4096)
def _slots_in(cls: type) -> list[tuple[str, Any]]:
    members = (item for each in cls.__mro__ if "__slots__" in vars(each) for item in vars(each).items())
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType]


def attributes_of(value: object) -> dict[str, Any] | None:
    """The object's own `__dict__`, read without running any of its code."""
    getter = _dict_getter(type(value))  # type: ignore[arg-type, unused-ignore]
    return None if getter is None else getter.__get__(value)  # type: ignore[no-any-return, unused-ignore]


@lru_cache(maxsize=4096)
def _dict_getter(cls: type) -> Any:
    """A proxy may put a property in its place."""
    getters = (vars(each).get("__dict__") for each in cls.__mro__)
    return next((each for each in getters if type(each) in (GetSetDescriptorType, MemberDescriptorType)), None)


@lru_cache(maxsize=4096)
def container_type(cls: type) -> Any:
    """The built-in container that the class is or extends, if any. Its methods run none of a subclass's code."""
    return next((each for each in (tuple, *CONTAINERS) if issubclass(cls, each)), None)


def length_of(value: Any) -> int:
    """0 for anything but a built-in container."""
    base = container_type(type(value))  # type: ignore[arg-type, unused-ignore]
    return 0 if base is None else int(base.__len__(value))


def contents_of(value: Any) -> list[Any] | None:
    """None for anything that is not a container. Types are asked directly, since a proxy may raise when asked."""
    kind: Any = type(value)
    if (base := container_type(kind)) is not None:
        # One call copies it, so another thread cannot change it meanwhile.
        return list(dict.values(value) if base is dict else base.__iter__(value))
    return [*(attributes_of(value) or {}).values(), *slots_of(value).values()] if is_record(kind) else None


def refill(container: Any, contents: Any) -> None:
    """Changes only what differs, since some subclasses count on update, or forbid changes."""
    if isinstance(container, dict):
        if list(container) != list(contents):
            container.clear()
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, contents_of(container) or ())) != list(map(id, contents)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def is_writable(array: Any) -> bool:
    """Asking a broadcast NumPy array's flags would warn."""
    return not array.__array_interface__["data"][1]
