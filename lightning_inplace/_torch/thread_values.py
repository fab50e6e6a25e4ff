"""Values in torch's own state for a thread, which the engine hands to its threads for a backward pass."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_C: Any = torch._C


def get_value(key: str) -> Any:
    return _C._get_obj_in_tls(key) if _C._is_key_in_tls(key) else None


def set_value(key: str, value: object) -> None:
    if value is None and hasattr(_C, "_remove_obj_from_tls"):
        if _C._is_key_in_tls(key):
            _C._remove_obj_from_tls(key)
        return
    setter(key, value)()


def setter(key: str, value: object) -> Callable[[], None]:
    """Sets the value when it is called, once, and runs no Python code to do so."""
    if _STEALS_REFERENCE:
        _add_reference(value)
    return partial(_C._stash_obj_in_tls, key, value)


def _add_reference(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _steals_reference() -> bool:
    """An old torch gives up a reference to the value that it never took, which would free the value too early."""
    if hasattr(_C, "_remove_obj_from_tls"):
        return False
    probe = object()
    _add_reference(probe)
    before = sys.getrefcount(probe)
    _C._stash_obj_in_tls("lightning_inplace.probe", probe)
    return sys.getrefcount(probe) == before


_STEALS_REFERENCE = _steals_reference()
