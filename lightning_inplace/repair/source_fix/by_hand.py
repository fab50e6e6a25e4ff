"""What to do about each patch when there is no diff."""

from collections.abc import Iterable

from lightning_inplace.output.message import place
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.report import Action


def instructions_for(rules: Iterable[Rule], in_hooks: set[Spot]) -> list[str]:
    """Lines of Python where they exist, and comments where only an edit will do."""
    lines = list(dict.fromkeys(filter(None, (_instruction(rule, in_hooks) for rule in rules))))
    copies = any(line.startswith("copy_saved_tensors") for line in lines)
    return ["from lightning_inplace import copy_saved_tensors"] * copies + lines


def _instruction(rule: Rule, in_hooks: set[Spot]) -> str | None:
    where = place(rule.site)
    if rule.action == Action.SWITCH_FLAG:
        return f'model.get_submodule("{rule.write.module}").inplace = False'
    if rule.action == Action.SWITCH_ARGUMENT:
        return f"# by hand: pass inplace=False at {where}"
    if rule.action == Action.COPY_BATCH:
        return f"# by hand: at the start of training_step, clone the batch tensor that {where} overwrites"
    if rule.save is None:
        return None
    if rule.save.module and not rule.save_is_compiled and rule.save not in in_hooks:
        return f'copy_saved_tensors(model.get_submodule("{rule.save.module}"))'
    saver = f"{rule.save.op} at {rule.save.filename}:{rule.save.line}"
    return f"# by hand: make {where} write to a clone of the tensor that {saver} saves"
