"""Patches in a checkpoint: their plain form, and the check that each is still needed."""

import linecache
import os
from dataclasses import asdict, replace
from typing import Any

from lightning_inplace.gaps import log
from lightning_inplace.origins import loaded_files
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.report import Action, from_plain
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import BACKWARD_SCOPE
from lightning_inplace.tracking.records import Level

FORMAT_VERSION = 1


def to_stored(rules: dict[Rule, int], level: Level) -> dict[str, Any]:
    plain = [asdict(rule) | {"extra_bytes": extra_bytes} for rule, extra_bytes in rules.items()]
    return {"format_version": FORMAT_VERSION, "rules": plain, "level": level.name}


def level_of(state: dict[str, Any]) -> Level:
    """How much of a step must be intercepted to repair these faults again. Earlier releases did not store it."""
    return Level.__members__.get(state.get("level", ""), Level.RECORDED)


def from_stored(state: dict[str, Any], names: Names) -> dict[Rule, int]:
    """The rules whose faults are still in the model and its source.

    Only `run_eagerly` acts by itself. The others say that a repair may be needed, which is then made anew.
    """
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(f"its patches have format version {state['format_version']}: upgrade lightning-inplace")
    rules: dict[Rule, int] = {}
    for plain in state["rules"]:
        if plain["action"] not in set(Action):
            log.warning("lightning-inplace skips a patch from a later release, whose action is %r", plain["action"])
        elif (rule := from_plain(Rule, plain)).action == Action.RUN_EAGERLY or _is_still_needed(rule, names):
            # A backup gives the gradient that the switched flag of an earlier release gave.
            rule = replace(rule, action=Action.COPY_SAVED.value) if rule.action == Action.SWITCH_FLAG else rule
            rules[rule] = plain["extra_bytes"]
    # Running eagerly only serves the repair of its own write, and of the other faults in compiled code.
    repairs = [rule for rule in rules if rule.action != Action.RUN_EAGERLY]
    return {
        rule: extra_bytes
        for rule, extra_bytes in rules.items()
        if rule.action != Action.RUN_EAGERLY
        or any(each.save_is_compiled or each.write == rule.write for each in repairs)
    }


def _is_still_needed(rule: Rule, names: Names) -> bool:
    module = names.module(rule.write.module)
    if module is None and rule.write.module != BACKWARD_SCOPE:
        return False
    if getattr(module, "inplace", None) is False:  # the author has switched it off, and the calling line is the same
        return False
    is_write_unchanged = _reads_as(rule.write, rule.site.file, rule.site.frames[0].source)
    return is_write_unchanged and (rule.save is None or _reads_as(rule.save, rule.site.file, rule.save_source))


def _reads_as(spot: Spot, near: str, source: str) -> bool:
    """Whether the line still has this text. True if that cannot be told, as when the file is not to be found."""
    files = {*loaded_files(), os.path.join(os.path.dirname(near), spot.filename)}
    namesakes = [file for file in files if os.path.basename(file) == spot.filename]
    texts = []
    for file in filter(os.path.isfile, namesakes):
        linecache.checkcache(file)
        texts.append(linecache.getline(file, spot.line).strip())
    return not source or not texts or source.strip() in texts
