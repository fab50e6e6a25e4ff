"""Tells the user's files from installed packages, and both from the frameworks' plumbing."""

import os
import sysconfig
from functools import lru_cache
from pathlib import PurePath

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
_OURS = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_COMMAND = os.path.join(sysconfig.get_path("scripts"), "lightning-inplace")
_GENERATED = ("<frozen ", "<eval_with_key>")


@lru_cache(maxsize=4096)
def installed_package(file: str) -> str | None:
    """The top-level name of the installed package that holds this file."""
    parts = PurePath(file).parts
    for index in range(len(parts) - 2, -1, -1):
        if parts[index] in ("site-packages", "dist-packages"):
            return parts[index + 1]
    return None


@lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    """True for torch, Lightning, the standard library and this package, where no fault is the user's to mend."""
    if file.startswith((_OURS, _COMMAND, *_GENERATED)):
        return True
    package = installed_package(file)
    return package in _FRAMEWORKS if package else file.startswith(_STANDARD_LIBRARY)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(file: str) -> bool:
    return not is_plumbing(file) and installed_package(file) is None
