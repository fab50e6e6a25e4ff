"""The rules in force for a model."""

from dataclasses import asdict
from typing import Any

from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from lightning_inplace.repair.rules import Remedy, Rule
from lightning_inplace.report import Action, Patch, from_plain

STATE_VERSION = 1

# Tells a flag that an earlier fit switched from one that the author did.
_ever_switched = WeakIdKeyDictionary()

_DESCRIPTIONS: dict[str, str] = {
    Action.SWITCH_FLAG: "set inplace=False",
    Action.SWITCH_ARGUMENT: "this call now runs with inplace=False",
    Action.COPY_SAVED: "backward gets a copy of the tensor that this line overwrites",
    Action.COPY_BATCH: "the step gets a private copy of its batch",
    Action.RUN_EAGERLY: "the step runs without torch.compile, because compiled code cannot be patched",
}


class PatchSet:
    """A flag is switched on the model itself. Every other rule is carried out step by step, and leaves no trace."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self.rules: dict[Rule, int] = {}  # with the extra bytes of each
        self._rejected: set[Rule] = set()

    def has(self, action: Action) -> bool:
        return any(rule.action == action for rule in self.rules)

    def add(self, rule: Rule, extra_bytes: int = 0) -> None:
        self.rules[rule] = extra_bytes
        self._set_flag(rule, False)

    def remove(self, rule: Rule) -> None:
        if rule in self.rules:
            del self.rules[rule]
            self._set_flag(rule, True)

    def revert_to(self, earlier: dict[Rule, int]) -> None:
        for rule in self.rules.keys() - earlier.keys():
            self.remove(rule)

    def set_flags(self) -> None:
        """Sets the flags again after a snapshot has put the modules' attributes back."""
        for rule in self._rejected:
            self._set_flag(rule, True)
        for rule in self.rules:
            self._set_flag(rule, False)

    def advance(self, remedies: list[Remedy], rejected: list[Rule]) -> bool:
        """Applies the next untried way for each remedy. False if one has none left, or nothing changes."""
        before = set(self.rules)
        # A switch whose fault is still there has failed as well.
        for rule in [*rejected, *(remedy.switch for remedy in remedies if remedy.switch in before)]:
            assert rule is not None
            self._rejected.add(rule)
            self.remove(rule)
        for remedy in remedies:
            rules = (remedy.switch,) if remedy.switch and remedy.switch not in self._rejected else remedy.copies
            if not rules:
                return False
            for rule in rules:
                if rule not in self.rules:
                    self.add(rule)
        return self.rules.keys() != before

    def scopes(self) -> set[str]:
        """The modules whose own code must be intercepted to hold the patches."""
        held = [rule for rule in self.rules if rule.action in (Action.COPY_SAVED, Action.SWITCH_ARGUMENT)]
        return {spot.module for rule in held for spot in (rule.write, rule.save) if spot}

    def patches(self, leaving_out: dict[Rule, int] | None = None) -> list[Patch]:
        patches: dict[object, Patch] = {}
        for rule, extra_bytes in self.rules.items():
            if rule not in (leaving_out or {}):
                patch = Patch(rule.site, rule.action, 0, _DESCRIPTIONS[rule.action])
                patches.setdefault((rule.action, rule.write), patch).extra_bytes += extra_bytes
        return list(patches.values())

    def state(self) -> dict[str, Any]:
        rules = [asdict(rule) | {"extra_bytes": extra_bytes} for rule, extra_bytes in self.rules.items()]
        return {"format_version": STATE_VERSION, "rules": rules}

    def load(self, state: dict[str, Any]) -> None:
        """Skips the rules for modules that the model no longer has, and for flags that its author has switched."""
        if state["format_version"] > STATE_VERSION:
            raise ValueError(f"its patches have format version {state['format_version']}: upgrade lightning-inplace")
        modules = dict(self._model.named_modules())
        for plain in state["rules"]:
            rule = from_plain(Rule, plain)
            module = modules.get(rule.write.module)
            is_on = module is not None and (getattr(module, "inplace", None) is True or module in _ever_switched)
            if is_on or (module is not None and rule.action != Action.SWITCH_FLAG):
                self.add(rule, plain["extra_bytes"])

    def _set_flag(self, rule: Rule, inplace: bool) -> None:
        if rule.action == Action.SWITCH_FLAG:
            module = self._model.get_submodule(rule.write.module)
            module.inplace = _ever_switched[module] = inplace  # type: ignore[assignment]
