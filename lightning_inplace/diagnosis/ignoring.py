"""Matches the patterns of `ignore` against the site of a write."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from lightning_inplace.origins import module_name
from lightning_inplace.report import Site
from lightning_inplace.text import short_path


def is_ignored(write: Site, patterns: Sequence[str]) -> bool:
    return any(_matches(write, pattern) for pattern in patterns)


def pattern_for(write: Site) -> str:
    """A pattern for this line alone."""
    return f"{_path_of(write)}:{write.line}"


def _matches(write: Site, pattern: str) -> bool:
    if with_line := re.fullmatch(r"(.+):(\d+)", pattern):  # as the message spells it
        return int(with_line[2]) == write.line and _matches(write, with_line[1])
    if os.path.isabs(pattern):
        file, path = os.path.realpath(write.file), os.path.realpath(pattern)
        return fnmatchcase(file, path) or fnmatchcase(file, os.path.join(path, "*"))
    names = [f"/{_path_of(write)}", module_name(write.file)]
    if not pattern.endswith(".py"):
        names += [write.module, write.module_class]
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
