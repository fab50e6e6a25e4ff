"""The LIGHTNING_INPLACE variables. Every Trainer imports this module, so it imports nothing heavy."""

import os
from typing import Any

SWITCH = "LIGHTNING_INPLACE"
STEPS = "LIGHTNING_INPLACE_STEPS"
WATCH = "LIGHTNING_INPLACE_WATCH"
EVERY = "LIGHTNING_INPLACE_EVERY"
DIRPATH = "LIGHTNING_INPLACE_DIRPATH"

_ON = ("1", "true", "t", "yes", "y", "on")
_OFF = ("", "0", "false", "f", "no", "n", "off")


def options() -> dict[str, Any] | None:
    """The options that the environment asks for, or None if it does not switch tracking on."""
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch in _OFF:
        return None
    if switch not in (*_ON, "fix"):
        raise ValueError(f"{SWITCH} must be 1/true/yes/on, 0/false/no/off or fix, not {os.environ[SWITCH]!r}")
    chosen: dict[str, Any] = {"fix": switch == "fix", "dirpath": os.environ.get(DIRPATH) or None}
    from lightning_inplace.options import parse_every, parse_steps

    parsers = (("steps", STEPS, parse_steps), ("every", EVERY, parse_every), ("watch", WATCH, _parse_switch))
    for option, variable, parse in parsers:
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
    from lightning_inplace.integrations.lightning.guard import EnvironmentGuard

    return [EnvironmentGuard(**chosen)]
