"""Tells the user's files from installed packages, and both from the frameworks' plumbing."""

import os
import sys
import sysconfig
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, ModuleType

# The name of a frame of ours that bears the user's file and line, so that torch's warnings point there.
STAND_IN_NAME = "<tracked call>"

_FRAMEWORKS = (
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "accelerate"),
    *("pytest", "_pytest", "pluggy", "xdist", "execnet", "IPython", "ipykernel"),
)
# Hugging Face's models are code that a fault can be in, but its training loop is a framework.
_TRAINING_LOOPS = (os.path.join("transformers", "trainer"), os.path.join("transformers", "optimization.py"))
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
    """True for the frameworks, the standard library and this package, where no fault is the user's to mend."""
    if file.startswith((_OURS, _COMMAND, *_GENERATED)):
        return True
    package = installed_package(file)
    if package is None:
        return file.startswith(_STANDARD_LIBRARY)
    return package in _FRAMEWORKS or any(f"-packages{os.sep}{loop}" in file for loop in _TRAINING_LOOPS)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS) or code.co_name == STAND_IN_NAME


def is_users(file: str) -> bool:
    return not is_plumbing(file) and installed_package(file) is None


def loaded_files() -> list[str]:
    """The source files of the modules that have been imported."""
    return list(_module_names())


def module_name(file: str) -> str:
    """The name that the file was imported under, as Python's warnings see it."""
    return _module_names().get(file) or os.path.basename(file).removesuffix(".py")


def _module_names() -> dict[str, str | None]:
    """By file. A lazy module is not made to load by this."""
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    namespaces = (object.__getattribute__(module, "__dict__") for module in modules)
    return {each["__file__"]: each.get("__name__") for each in namespaces if isinstance(each.get("__file__"), str)}
