"""Tells the user's files from installed packages, and both from the frameworks' plumbing."""

import os
import sys
import sysconfig
from functools import lru_cache
from importlib.metadata import distributions
from pathlib import PurePath
from types import CodeType, ModuleType

# The name of a frame of ours that bears the user's file and line, so that torch's warnings point there.
STAND_IN_NAME = "<tracked call>"

_FRAMEWORKS = (
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "accelerate"),
    *("pytest", "_pytest", "pluggy", "xdist", "execnet", "IPython", "ipykernel"),
    "typing_extensions.py",  # it wraps torch's deprecated functions
)
# Hugging Face's models are code that a fault can be in, but its training loop is a framework.
_TRAINING_LOOPS = ("transformers/trainer", "transformers/optimization.py")
# A source build has no record of its files. It is known by one of them, since a project may use the same name.
_LANDMARKS = {
    "torch": "autograd/function.py",
    "lightning": "fabric/fabric.py",
    "pytorch_lightning": "trainer/trainer.py",
    "lightning_fabric": "fabric.py",
    "accelerate": "accelerator.py",
    "transformers": "modeling_utils.py",
}
_OURS = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_COMMAND = os.path.join(sysconfig.get_path("scripts"), "lightning-inplace")
_OPTIMIZERS = os.path.join("torch", "optim", "")
_GENERATED = ("<frozen ", "<eval_with_key>")


@lru_cache(maxsize=4096)
def installed_path(file: str) -> PurePath | None:
    """The file's path from the folder that its package is installed in, or None if it is not installed."""
    path = PurePath(file)
    for folder in path.parents if path.is_absolute() else ():
        inside = path.relative_to(folder)
        package = inside.parts[0]
        if folder.name in ("site-packages", "dist-packages") or inside.as_posix() in _recorded_files(folder):
            return inside
        if package in _LANDMARKS and os.path.isfile(folder / package / _LANDMARKS[package]):
            return inside
    # An edit goes to the file behind a link.
    return installed_path(real) if path.is_absolute() and (real := os.path.realpath(file)) != file else None


@lru_cache(maxsize=4096)
def _recorded_files(folder: PurePath) -> frozenset[str]:
    """What pip has put into this folder, as with `--target`. An editable project's own files are not among them."""
    is_package = os.path.isfile(folder / "__init__.py")
    records = [] if is_package else [each.read_text("RECORD") or "" for each in distributions(path=[str(folder)])]
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())


def installed_package(file: str) -> str | None:
    """The top-level name of the installed package that holds this file."""
    path = installed_path(file)
    return None if path is None else path.parts[0]


@lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    """True for the frameworks, the standard library and this package, where no fault is the user's to mend."""
    if file.startswith((_OURS, _COMMAND, *_GENERATED)):
        return True
    path = installed_path(file)
    if path is None:
        return file.startswith(_STANDARD_LIBRARY)
    return path.parts[0] in _FRAMEWORKS or path.as_posix().startswith(_TRAINING_LOOPS)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS) or code.co_name == STAND_IN_NAME


def is_optimizer(file: str) -> bool:
    return _OPTIMIZERS in file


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
