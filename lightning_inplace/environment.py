"""The LIGHTNING_INPLACE variables. Every Trainer imports this module, so it imports nothing heavy."""

import os
from typing import Any

SWITCH = "LIGHTNING_INPLACE"
STEPS = "LIGHTNING_INPLACE_STEPS"
DIRPATH = "LIGHTNING_INPLACE_DIRPATH"

_ON = ("1", "true", "t", "yes", "y", "on")
_OFF = ("", "0", "false", "f", "no", "n", "off")


def options() -> dict[str, Any] | None:
    """The guard's arguments that the environment asks for, or None if it asks for no guard."""
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch in _OFF:
        return None
    if switch not in (*_ON, "fix"):
        raise ValueError(f"{SWITCH} must be 1/true/yes/on, 0/false/no/off or fix, not {os.environ[SWITCH]!r}")
    chosen: dict[str, Any] = {"fix": switch == "fix", "dirpath": os.environ.get(DIRPATH) or None}
    if steps := os.environ.get(STEPS, "").strip():
        if not steps.isdecimal():
            raise ValueError(f"{STEPS} must be a whole number, 0 or more, not {steps!r}")
        chosen["steps"] = int(steps)
    return chosen


def callbacks() -> list[Any]:
    """Lightning's `callbacks_factory` entry point."""
    chosen = options()
    if chosen is None:
        return []
    from lightning_inplace.callback.guard import EnvironmentGuard

    return [EnvironmentGuard(**chosen)]
