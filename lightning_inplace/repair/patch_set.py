"""The patches of a run."""

from collections.abc import Container, Iterable

from torch.utils.weak import WeakIdKeyDictionary

from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Action, Patch
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import Place

# Tells a flag that an earlier run switched from one that the author did.
switched_modules = WeakIdKeyDictionary()

_INTERCEPTED = (Action.COPY_SAVED, Action.SWITCH_ARGUMENT, Action.COPY_VIEW)
_DESCRIPTIONS: dict[str, str] = {
    Action.SWITCH_FLAG: "set inplace=False",
    Action.SWITCH_ARGUMENT: "this call now runs with inplace=False",
    Action.COPY_SAVED: "backward gets a copy of the tensor that this line overwrites",
    Action.COPY_VIEW: "this line now writes to a copy of the piece",
    Action.COPY_BATCH: "the batch gets its values back after each step",
    Action.RUN_EAGERLY: "the step runs without torch.compile, because compiled code cannot be patched",
}


class PatchSet:
    """The rules of a run, each with the memory that it adds to a batch.

    A flag is switched on the model itself, and then stands in for the rules about that module's write. Every other rule
    is carried out step by step, and leaves no trace.
    """

    def __init__(self, names: Names) -> None:
        self._names = names
        self.rules: dict[Rule, int] = {}
        self.in_force: dict[Rule, int] = {}  # those that no switched flag stands in for
        self._by_write_op: dict[str, list[Rule]] = {}
        self.copied_at_once: list[Rule] = []
        self._scopes: set[str] = set()
        self._actions: set[str] = set()

    def has(self, action: Action) -> bool:
        return action.value in self._actions

    def add(self, rule: Rule, extra_bytes: int = 0) -> None:
        self.rules.pop(rule, None)  # an equal rule may differ in the fields that are not compared
        self.rules[rule] = extra_bytes
        self._set_flag(rule, False)
        self._index()

    def with_rules(self, rules: Iterable[Rule]) -> "PatchSet":
        """Another set, with these as well, for working out their edits. None of them may switch a flag."""
        other = PatchSet(self._names)
        other.revert_to(dict.fromkeys(rules, 0) | self.rules)
        return other

    def revert_to(self, earlier: dict[Rule, int]) -> None:
        for rule in self.rules.keys() - earlier.keys():
            self._set_flag(rule, True)
        self.rules = dict(earlier)
        self._index()

    def set_flags(self) -> None:
        """Sets the flags again after a snapshot has put the modules' attributes back."""
        for rule in self.rules:
            self._set_flag(rule, False)

    def stands_in_for(self, switch: Rule) -> list[Rule]:
        """The rules that are needless once this flag is off."""
        intercepted = (rule for rule in self.rules if rule.action in _INTERCEPTED)
        return [
            rule for rule in intercepted if (rule.write.module, rule.write.op) == (switch.write.module, switch.write.op)
        ]

    def writes_with(self, op: str) -> bool:
        return op in self._by_write_op

    def writing_at(self, place: Place) -> list[Rule]:
        return [rule for rule in self._by_write_op.get(place.op, ()) if rule.write.matches(place)]

    def scopes(self) -> set[str]:
        """The modules whose own code must be intercepted to hold the patches."""
        return self._scopes

    def patches(self, leaving_out: Container[Rule] = ()) -> list[Patch]:
        patches: dict[object, Patch] = {}
        for rule, extra_bytes in self.in_force.items():
            if rule not in leaving_out:
                patch = Patch(rule.site, rule.action, 0, _DESCRIPTIONS[rule.action])
                patches.setdefault((rule.action, rule.write), patch).extra_bytes += extra_bytes
        return list(patches.values())

    def _index(self) -> None:
        switches = (rule for rule in self.rules if rule.action == Action.SWITCH_FLAG)
        needless = {rule for switch in switches for rule in self.stands_in_for(switch)}
        self.in_force = {rule: nbytes for rule, nbytes in self.rules.items() if rule not in needless}
        by_write_op: dict[str, list[Rule]] = {}
        for rule in self.in_force:
            if rule.action in _INTERCEPTED:
                by_write_op.setdefault(rule.write.op, []).append(rule)
        self._by_write_op, self._actions = by_write_op, {rule.action for rule in self.in_force}
        held = (rule for rules in by_write_op.values() for rule in rules)
        self._scopes = {spot.module for rule in held for spot in (rule.write, rule.save) if spot}
        self.copied_at_once = [rule for rule in self.in_force if rule.slot is not None]

    def _set_flag(self, rule: Rule, inplace: bool) -> None:
        if rule.action == Action.SWITCH_FLAG and (module := self._names.module(rule.write.module)) is not None:
            module.inplace = switched_modules[module] = inplace  # type: ignore[assignment]
