"""The options that the guard, `track`, the command and the environment share, with their checks."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

DEFAULT_STEPS = 10
_EVERY_STEP = ("all", "none")

Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


@dataclass(frozen=True)
class Options:
    """What a run is asked to do. A bad value raises at once, and the error names it.

    Attributes:
        steps: How many steps to track in full. None is all of them.
        fix: Repair what can be repaired safely, and write `fix.diff`.
        profile: Measure memory and time for each layer in the tracked steps.
        check_silent: Look for faults that PyTorch lets through, in the tracked steps.
        dirpath: The folder or URL for the report, the events and the diff.
        watch: After the tracked steps, keep a light record, so that a later error is diagnosed with no retry.
        every: Also track one step in each `every` in full.
        strict: A silent fault is an error.
        ignore: Patterns for the packages, files or modules whose silent faults are known, as `patterns_of` gives them.
    """

    steps: int | None = DEFAULT_STEPS
    fix: bool = False
    profile: bool = True
    check_silent: bool = True
    dirpath: str | os.PathLike[str] | None = None
    watch: bool = False
    every: int | None = None
    strict: bool = False
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_count("steps", self.steps, least=0)
        _check_count("every", self.every, least=1)
        for name in ("fix", "profile", "check_silent", "watch", "strict"):
            check_switch(name, getattr(self, name))
        if self.strict and not self.check_silent:
            raise ValueError("strict=True needs check_silent=True, or most silent faults would pass unseen")
        if self.strict and self.steps == 0 and self.every is None:
            raise ValueError("strict needs steps of 1 or more, since silent faults are found only in tracked steps")
        if not isinstance(self.dirpath, str | os.PathLike | None):
            raise TypeError(f"dirpath must be a path, a URL or None, not {self.dirpath!r}")
        if self.folder == "":
            raise ValueError("dirpath must name a folder, and '' does not")
        if self.folder is not None and os.path.isfile(self.folder):
            raise ValueError(f"dirpath must name a folder, and {self.folder!r} is a file")

    @property
    def folder(self) -> str | None:
        return None if self.dirpath is None else os.fspath(self.dirpath)

    def tracks(self, steps_done: int) -> bool:
        """Whether the step after this many is tracked in full."""
        if self.steps is None or steps_done < self.steps:
            return True
        return self.every is not None and (steps_done + 1) % self.every == 0


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral | None):
        raise TypeError(f"{name} must be a whole number or None, not {value!r}")
    if value is not None and int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def patterns_of(ignore: Patterns) -> tuple[str, ...]:
    """`ignore` as the user gave it: one pattern, several, or a text with commas between them."""
    given = (
        ignore if isinstance(ignore, Iterable) and not isinstance(ignore, str) else ["" if ignore is None else ignore]
    )
    patterns: list[str] = []
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(f"ignore must be a pattern or a list of patterns, as text or paths, and {each!r} is not")
        for pattern in re.findall(r"(?:\{[^{}]*\}|[^,])+", os.fspath(each)):
            patterns += filter(None, _unfolded(pattern.strip()))
    # A path from the working directory is settled now, since the script may leave that directory.
    return tuple(absolute_folder(each) if each.startswith((".", "~")) else each for each in patterns)


def _unfolded(pattern: str) -> list[str]:
    """Messages fold names, as in `blocks.{0,1}.act`, `{0..7}` and `{0,2,...,8}`, and people copy them."""
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if braces is None:
        return [pattern]
    parts = braces[1].split(",")
    if run := re.fullmatch(r"(\d{1,4})(?:\.\.|,(\d+),\.\.\.,)(\d{1,4})", braces[1]):
        step = max(int(run[2]) - int(run[1]), 1) if run[2] else 1
        parts = list(map(str, range(int(run[1]), int(run[3]) + 1, step)))
    return [pattern[: braces.start()] + part + rest for part in parts for rest in _unfolded(pattern[braces.end() :])]


def parse_steps(text: str) -> int | None:
    """`steps` as it is typed on a command line or in a variable. The caller puts the option's name before an error."""
    if text.strip().lower() in _EVERY_STEP:
        return None
    if not text.strip().isdecimal():
        raise ValueError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def parse_every(text: str) -> int:
    """The same for `every`."""
    if not text.strip().isdecimal() or not int(text):
        raise ValueError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def absolute_folder(folder: str) -> str:
    """A name for the folder that holds even if the script changes directory, as Hydra can."""
    return folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))
