"""What to do about each patch when there is no diff."""

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_inplace._torch.modules import has_forward_hooks
from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Action
from lightning_inplace.text import location
from lightning_inplace.tracking.naming import Names

_IMPORT = "from lightning_inplace import copy_saved_tensors"


@dataclass(frozen=True)
class Instruction:
    """A line to run before training. It has only a comment where nothing but an edit will do."""

    code: str = ""
    comment: str = ""
    copies_saves: bool = False

    def __str__(self) -> str:
        return f"{self.code}  # {self.comment}".lstrip() if self.comment else self.code


def instructions_for(
    rules: Iterable[Rule], saved_in_hooks: set[Rule], switched: set[Rule], names: Names
) -> list[Instruction]:
    """The writes of the rules in `switched` come from a module's flag that has been proved needless."""
    found = (
        _on_module(rule.write.module, names, copies_saves=False)
        if rule in switched
        else _instruction(rule, saved_in_hooks, names)
        for rule in rules
    )
    return list(dict.fromkeys(filter(None, found)))


def as_script(instructions: list[Instruction]) -> list[str]:
    imports = [_IMPORT] if any(each.copies_saves for each in instructions) else []
    return [*imports, *map(str, instructions)]


def _instruction(rule: Rule, saved_in_hooks: set[Rule], names: Names) -> Instruction | None:
    where = location(rule.site)
    if rule.action == Action.SWITCH_ARGUMENT:
        return _edit(f"pass inplace=False at {where}")
    if rule.action == Action.COPY_VIEW:
        return _edit(f"take the piece that {where} writes to by indexing or narrow")
    if rule.action == Action.COPY_BATCH:
        return _edit(f"if {where} overwrites data, clone that where the step takes it")
    if rule.save is None:
        return None
    saver = names.module(rule.save.module) if rule.save.module else None
    if saver is not None and not rule.save_is_compiled and not (rule in saved_in_hooks and has_forward_hooks(saver)):
        return _on_module(rule.save.module, names, copies_saves=True)
    origin = f"{rule.save.op} at {rule.save.filename}:{rule.save.line}" if rule.save.line else rule.save.op
    return _edit(f"make {where} write to a clone of the tensor that {origin} saves")


def _edit(text: str) -> Instruction:
    return Instruction(comment=f"by hand: {text}")


def _on_module(name: str, names: Names, copies_saves: bool) -> Instruction:
    """Has the module save copies, or else switches its flag off."""
    root, _, path = name.partition(".")
    if names.is_root(root):
        module = f'model.get_submodule("{path}")' if path else "model"
        comment = f"model is the {root}"
    else:
        module = f'model.get_submodule("{name}")'
        comment = ""
    code = f"copy_saved_tensors({module})" if copies_saves else f"{module}.inplace = False"
    return Instruction(code, comment, copies_saves)
