"""Matches the patterns of `ignore` against the site of a write."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from lightning_inplace.origins import installed_package, module_name
from lightning_inplace.report import Site
from lightning_inplace.text import cell_name, short_path


def is_ignored(write: Site, patterns: Sequence[str]) -> bool:
    return any(_matches(write, pattern) for pattern in patterns)


def pattern_for(write: Site) -> str:
    """A pattern for this line alone. A cell gets a new number each time that it runs, so there it is the class."""
    return write.module_class if cell_name(write.file) else f"{_path_of(write)}:{write.line}"


def _matches(write: Site, pattern: str) -> bool:
    if with_line := re.fullmatch(r"(.+):(\d+)", pattern):  # as the message spells it
        return int(with_line[2]) == write.line and _matches(write, with_line[1])
    if os.path.isabs(pattern):
        file = os.path.realpath(write.file)
        path = os.path.realpath(pattern)
        return fnmatchcase(file, path) or fnmatchcase(file, os.path.join(path, "*"))
    if "**/" in pattern:  # it stands for any number of folders, or for none
        return any(_matches(write, pattern.replace("**/", folders, 1)) for folders in ("*/", ""))
    if pattern.strip("/") == "site-packages":
        return installed_package(write.file) is not None
    names = [f"/{_path_of(write)}", module_name(write.file)]
    if not pattern.endswith(".py"):
        names += [write.module, f"{module_name(write.file)}.{write.module_class}"]
    return pattern == _path_of(write) or any(
        fnmatchcase(f".{_dotted(name)}.", f"*.{_dotted(pattern)}.*") for name in names if name
    )


def _path_of(write: Site) -> str:
    """The folders above the project do not count, or one that is named `data` would match every file in it."""
    path = short_path(write.file)
    return os.path.basename(path) if os.path.isabs(path) else path


def _dotted(name: str) -> str:
    """One spelling for paths, Python's modules and a model's, in which a pattern must match whole parts."""
    return re.sub(r"[/\\]", ".", name.removesuffix(".py")).rstrip(".")
