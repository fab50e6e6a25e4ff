"""What to do about each patch when there is no diff."""

from collections.abc import Iterable

from lightning_inplace._torch.modules import has_forward_hooks
from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Action
from lightning_inplace.text import location
from lightning_inplace.tracking.naming import Names

_IMPORT = "from lightning_inplace import copy_saved_tensors"


def instructions_for(rules: Iterable[Rule], saved_in_hooks: set[Rule], switched: set[Rule], names: Names) -> list[str]:
    """Lines of Python where they exist, and comments where only an edit will do.

    The writes of the rules in `switched` come from a module's flag that has been proved needless.
    """
    found = (
        _with_module("{}.inplace = False", rule.write.module, names)
        if rule in switched
        else _instruction(rule, saved_in_hooks, names)
        for rule in rules
    )
    lines = list(dict.fromkeys(filter(None, found)))
    return [_IMPORT, *lines] if any(line.startswith("copy_saved_tensors") for line in lines) else lines


def _instruction(rule: Rule, saved_in_hooks: set[Rule], names: Names) -> str | None:
    where = location(rule.site)
    if rule.action == Action.SWITCH_ARGUMENT:
        return f"# by hand: pass inplace=False at {where}"
    if rule.action == Action.COPY_VIEW:
        return f"# by hand: take the piece that {where} writes to by indexing or narrow"
    if rule.action == Action.COPY_BATCH:
        return f"# by hand: if {where} overwrites data, clone that where the step takes it"
    if rule.save is None:
        return None
    saver = names.module(rule.save.module) if rule.save.module else None
    if saver is not None and not rule.save_is_compiled and not (rule in saved_in_hooks and has_forward_hooks(saver)):
        return _with_module("copy_saved_tensors({})", rule.save.module, names)
    origin = f"{rule.save.op} at {rule.save.filename}:{rule.save.line}" if rule.save.line else rule.save.op
    return f"# by hand: make {where} write to a clone of the tensor that {origin} saves"


def _with_module(template: str, name: str, names: Names) -> str:
    root, _, path = name.partition(".")
    if not names.is_root(root):
        return template.format(f'model.get_submodule("{name}")')
    return template.format(f'model.get_submodule("{path}")' if path else "model") + f"  # model is the {root}"
