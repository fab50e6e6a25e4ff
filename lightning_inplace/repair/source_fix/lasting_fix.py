"""Gathers the facts of each repaired step, and makes one diff for all the patches of a run."""

import os
import shlex
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.nn import Module

from lightning_inplace.output.message import place
from lightning_inplace.output.text import printable, short_path
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.repair.source_fix.batch import BatchLayout, batch_edits
from lightning_inplace.repair.source_fix.by_hand import instructions_for
from lightning_inplace.repair.source_fix.edits import Edit, NoEdit
from lightning_inplace.repair.source_fix.overwrites import Overwrites
from lightning_inplace.repair.source_fix.program import Program
from lightning_inplace.repair.source_fix.switches import argument_edit, flag_edit
from lightning_inplace.repair.source_fix.trace import Hazard, Trace
from lightning_inplace.repair.source_fix.unified_diff import Diff, diff_of
from lightning_inplace.report import Action
from lightning_inplace.session import Session
from lightning_inplace.tracking.places import Place


class LastingFix:
    """After `update` there is either a `diff` that stands in for every patch, or a `note` on why there is none."""

    def __init__(self, model: Module, session: Session) -> None:
        self._model, self._session = model, session
        self._latest: tuple[Trace, list[BatchLayout]] | None = None
        self._traces: list[Trace] = []
        self._layouts: list[BatchLayout] = []
        self.diff: Diff | None = None
        self.note = ""

    def watch_retry(self, step_kwargs: dict[str, Any]) -> Trace:
        layouts: list[BatchLayout] = []
        ledger = self._session.ledger
        # The retry's own copy of the batch is in `step_kwargs` only while the retry runs.
        trace = Trace(self._session, lambda: layouts.append(BatchLayout.of(step_kwargs.get("batch"), ledger)))
        self._latest = trace, layouts
        return trace

    def update(self, rules: Collection[Rule]) -> None:
        """Call it when the latest retry has succeeded."""
        self.diff, self.note = None, ""
        if self._latest is not None:
            self._traces.append(self._latest[0])
            self._layouts += self._latest[1]
            self._latest = None
        try:
            self.diff = self._diff_for(rules)
        except NoEdit as reason:
            lines = [f"no fix.diff: {reason}.", "Keep fix=True, or do this before fit:"]
            self.note = "\n".join(lines + [f"  {line}" for line in instructions_for(rules, self._hooks_saves())])

    def notice(self, path: str | None) -> list[str]:
        """The lines to print. `path` is where the diff was written, if it could be."""
        if self.diff is None or path is None:
            return [f"  {printable(line)}" for line in self.note.splitlines()]
        root = self.diff.root
        if "://" in path:
            return [f"  fix      download {path}, and run git apply on it in {root}"]
        command = ["apply", short_path(path)] if os.getcwd() == root else ["-C", root, "apply", path]
        return [f"  fix      git {shlex.join(command)}"]

    def _hooks_saves(self) -> set[Spot]:
        """Where a module's hook, and not its forward, saved a tensor that is overwritten."""
        places = (hazard.place for trace in self._traces for hazard in trace.hazards)
        return {Spot.of(each) for each in places if _is_in_hook(each, self._model)}

    def _diff_for(self, rules: Collection[Rule]) -> Diff:
        from lightning_inplace.repair.source_fix.rewriting import rewrite  # libcst is slow to import

        program = Program(self._model, self._traces)
        overwrites = Overwrites(program)
        edits: set[Edit] = set()
        for rule in rules:
            try:
                edits.update(self._edits_for(rule, rules, program, overwrites))
            except NoEdit as reason:
                raise NoEdit(f"for the write at {place(rule.site)}, {reason}") from None
        files = [program.files[path] for path in {edit.file for edit in edits}]
        return diff_of({f.path: (f.content, rewrite(f, [e for e in edits if e.file == f.path])) for f in files})

    def _edits_for(self, rule: Rule, rules: Collection[Rule], program: Program, overwrites: Overwrites) -> list[Edit]:
        alike = {each.write for each in rules if each.action == rule.action}
        if rule.action == Action.SWITCH_FLAG:
            return [flag_edit(program, rule.write.module, {spot.module for spot in alike})]
        if rule.action == Action.SWITCH_ARGUMENT:
            return [argument_edit(program, rule, alike)]
        if rule.action == Action.COPY_BATCH:
            return batch_edits(program, self._layouts)
        if rule.action == Action.RUN_EAGERLY:  # the other edits can be compiled
            return []
        hazards = [hazard for trace in self._traces for hazard in trace.hazards if _settles(rule, hazard)]
        if not hazards:
            raise NoEdit("the patch comes from a checkpoint or another rank, or the write itself was not seen")
        return [edit for hazard in hazards for edit in overwrites.edits_for(hazard)]


def _is_in_hook(place: Place, model: Module) -> bool:
    module = dict(model.named_modules()).get(place.module, model)
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    return has_hooks and not any(code.co_name == "forward" for code, _ in place.instructions)


def _settles(rule: Rule, hazard: Hazard) -> bool:
    """Modules are left out: a checkpoint recomputes outside the module that it first ran in."""

    def is_at(spot: Spot | None, place: Place) -> bool:
        return spot is not None and replace(spot, module=place.module) == Spot.of(place)

    return is_at(rule.save, hazard.place) and any(is_at(rule.write, write.place) for write in hazard.writes)
