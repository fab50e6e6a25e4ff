"""The patches of a run."""

from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Action, Patch

_DESCRIPTIONS: dict[str, str] = {
    Action.SWITCH_ARGUMENT: "this call now runs with inplace=False",
    Action.COPY_SAVED: "backward gets a copy of the tensor that this line overwrites",
    Action.COPY_VIEW: "the piece is now a slice of the whole, which may be written to",
    Action.COPY_BATCH: "the data gets its values back after each step",
    Action.RUN_EAGERLY: "the step runs without torch.compile, because compiled code cannot be patched",
}


class PatchSet:
    """The rules of a run, each with the memory that it adds to a batch. Those of a batch that fails are rolled back."""

    def __init__(self) -> None:
        self.rules: dict[Rule, int] = {}
        self.uncommitted: dict[Rule, int] = {}
        self.runs_eagerly = False

    def add(self, rule: Rule, extra_bytes: int = 0) -> None:
        if rule not in self.rules:
            self.rules[rule] = extra_bytes
            self.uncommitted[rule] = extra_bytes
            self.runs_eagerly |= rule.action == Action.RUN_EAGERLY

    def commit(self) -> None:
        self.uncommitted = {}

    def rollback(self) -> None:
        self.rules = {rule: nbytes for rule, nbytes in self.rules.items() if rule not in self.uncommitted}
        self.runs_eagerly = any(rule.action == Action.RUN_EAGERLY for rule in self.rules)
        self.commit()


def patches_of(rules: dict[Rule, int]) -> list[Patch]:
    """One for each action on a write, however many saves that write hits."""
    patches: dict[object, Patch] = {}
    for rule, extra_bytes in rules.items():
        patch = Patch(rule.site, rule.action, 0, _DESCRIPTIONS[rule.action])
        patches.setdefault((rule.action, rule.write), patch).extra_bytes += extra_bytes
    return list(patches.values())
