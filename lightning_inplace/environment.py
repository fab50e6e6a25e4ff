"""The LIGHTNING_INPLACE variables. Every Trainer imports this module, so it imports nothing heavy."""

import os
from typing import Any

SWITCH = "LIGHTNING_INPLACE"
STEPS = "LIGHTNING_INPLACE_STEPS"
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
    if steps := os.environ.get(STEPS, "").strip():
        from lightning_inplace.options import parse_steps

        try:
            chosen["steps"] = parse_steps(steps)
        except ValueError as error:
            raise ValueError(f"{STEPS} {error}") from None
    return chosen


def callbacks() -> list[Any]:
    """Lightning's `callbacks_factory` entry point."""
    chosen = options()
    if chosen is None:
        return []
    from lightning_inplace.integrations.lightning.guard import EnvironmentGuard

    return [EnvironmentGuard(**chosen)]
