"""The LIGHTNING_INPLACE variables. Every Trainer imports this module, so it imports nothing heavy."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_inplace.options import Options, parse_every, parse_steps, patterns_of

SWITCH = "LIGHTNING_INPLACE"
STEPS = "LIGHTNING_INPLACE_STEPS"
WATCH = "LIGHTNING_INPLACE_WATCH"
EVERY = "LIGHTNING_INPLACE_EVERY"
DIRPATH = "LIGHTNING_INPLACE_DIRPATH"
STRICT = "LIGHTNING_INPLACE_STRICT"
IGNORE = "LIGHTNING_INPLACE_IGNORE"
TRIAL = "LIGHTNING_INPLACE_TRIAL"

_ON = ("1", "true", "t", "yes", "y", "on")
_OFF = ("", "0", "false", "f", "no", "n", "off")


def options() -> dict[str, Any] | None:
    """The options that the environment asks for, or None if it does not switch tracking on."""
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch in _OFF:
        return None
    if switch not in (*_ON, "fix"):
        raise ValueError(f"{SWITCH} must be 1/true/yes/on, 0/false/no/off or fix, not {os.environ[SWITCH]!r}")
    chosen = _read(steps=(STEPS, parse_steps), every=(EVERY, parse_every), watch=(WATCH, _parse_switch))
    return {"fix": switch == "fix", "dirpath": os.environ.get(DIRPATH) or None, **chosen, **_gate()}


def is_trial() -> bool:
    """True while `solve` runs the script. The script's own guards and trackers must not hide its faults then."""
    return TRIAL in os.environ


def with_gate(given: Options) -> Options:
    """Adds `strict` and `ignore` from the environment, so that CI also gates a script that has its own guard."""
    gate = _gate()
    strict = given.strict or gate.get("strict", False)
    ignore = (*given.ignore, *gate.get("ignore", ()))
    return replace(given, strict=strict, check_silent=given.check_silent or strict, ignore=ignore)


def _gate() -> dict[str, Any]:
    return _read(strict=(STRICT, _parse_switch), ignore=(IGNORE, patterns_of))


def _read(**parsers: tuple[str, Callable[[str], object]]) -> dict[str, Any]:
    chosen = {}
    for option, (variable, parse) in parsers.items():
        if text := os.environ.get(variable, "").strip():
            try:
                chosen[option] = parse(text)
            except ValueError as error:
                raise ValueError(f"{variable} {error}") from None
    return chosen


def _parse_switch(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError(f"must be 1/true/yes/on or 0/false/no/off, not {text!r}")
    return text.lower() in _ON


def callbacks() -> list[Any]:
    """Lightning's `callbacks_factory` entry point."""
    chosen = options()
    if chosen is None:
        return []
    from lightning_inplace.callback.guard import EnvironmentGuard

    return [EnvironmentGuard(**chosen)]
