"""Finds the blocks that are worth checkpointing, and words the edit."""

import ast
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from lightning_inplace._torch.modules import has_forward_hooks, is_module_call
from lightning_inplace.origins import is_users
from lightning_inplace.profiling.side_effects import CHANGES_ARGUMENT
from lightning_inplace.profiling.timeline import ModuleRun, Timeline
from lightning_inplace.report import Frame
from lightning_inplace.source.syntax import frame_of, nodes_around
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import family_of, fold_names, location
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import Instruction
from lightning_inplace.tracking.positions import position

_MOST_EDITS = 2
_MOST_NAMES_LISTED = 2
_WRAP = "m.forward = functools.partial(checkpoint, m.forward, use_reentrant=False)"


class Checkpoints:
    """`runs` is each module's calls in the measured batch."""

    def __init__(self, timeline: Timeline, trace: Trace, names: Names, runs: dict[str, list[ModuleRun]]) -> None:
        self._timeline = timeline
        self._trace = trace
        self._names = names
        self._runs = runs
        self._overwritten_reads = sorted(timeline.overwritten_reads)
        self.obstacle = cache(self._obstacle)

    def groups(self, candidates: list[str]) -> Iterator[list[str]]:
        """Modules to checkpoint together: the blocks of a stack, all of a class, or the blocks side by side."""
        groups: defaultdict[tuple[object, ...], list[str]] = defaultdict(list)
        for name in candidates:
            root = self._ancestors(name)[-1]
            cls = self._names.class_of(name)
            groups[root, family_of(name), cls].append(name)
            if (module := self._names.module(name)) is not None and next(module.children(), None) is not None:
                groups[root, cls].append(name)
                groups[root, self._names.parent_name(name)].append(name)
        for group in map(dict.fromkeys, dict.fromkeys(map(tuple, groups.values()))):
            yield [name for name in group if not any(each in group for each in self._ancestors(name))]

    def unreached(self, names: list[str]) -> list[str]:
        """The rest of these blocks' stack, if memory ran out before it. Left as it is, it would run out again."""
        if not self._timeline.ran_out:
            return []
        stacks = {(family_of(name), self._names.class_of(name)) for name in names}
        return [
            name
            for name, module in self._names.modules().items()
            if name not in self._runs and (family_of(name), type(module)) in stacks and not self.obstacle(name)
        ]

    def edits(self, names: list[str]) -> list[str]:
        """Empty unless a few lines of the user's call these modules, and call nothing else."""
        runs = {run.call: run for run in self._runs_of(names)}.values()
        edits = list(dict.fromkeys(map(_edit_of, runs)))
        if not all(edits) or len(edits) > _MOST_EDITS:
            return []
        if self._timeline.ran_out and not self._siblings(names) <= set(names):  # the line may go on to call those
            return []
        ours = {_span_of(run.call.entry.innermost) for run in runs}
        for site in {run.place.call_site for run in self._trace.runs}:
            is_other = site.op or site.call.module.name not in names
            instructions = site.instructions if site.op else site.call.instructions
            if is_other and not ours.isdisjoint(map(_span_of, instructions)):
                return []
        return edits

    def calling_lines(self, names: list[str]) -> list[Frame]:
        lines = (frame_of(run.call.entry.innermost) for run in self._runs_of(names))
        return list({location(line): line for line in lines}.values())

    def advice(self, names: list[str], edits: list[str], unreached: list[str]) -> str:
        if switch := self._switch_for(names):
            return f"call `{switch}.gradient_checkpointing_enable()` before training. Each layer then runs twice."
        edit = ", and ".join(edits) or f"once the model is built, run {self._wrapping_code(names)}"
        advice = f"{edit}. `checkpoint` is in torch.utils.checkpoint. The forward then runs twice"
        if any(run.updates_statistics for run in self._runs_of(names)):
            advice += ", so batch norm updates its running statistics twice in a step"
        advice += ". It must give the same values both times, or the gradients change."
        if unreached:
            advice += f" Memory ran out before {fold_names(unreached)} had run, so the figures leave those out."
        return advice

    def _switch_for(self, names: list[str]) -> str:
        """The Hugging Face model whose own switch checkpoints these layers. It also turns their cache off."""
        if all(hasattr(self._names.module(name), "gradient_checkpointing") for name in names):
            ancestors = self._ancestors(names[0])
            for owner in reversed(ancestors):
                model = self._names.module(owner)
                is_layer = not any(hasattr(self._names.module(name), "gradient_checkpointing_enable") for name in names)
                if is_layer and getattr(model, "supports_gradient_checkpointing", False):
                    return ".".join(filter(None, ["model", owner.removeprefix(ancestors[-1]).lstrip(".")]))
        return ""

    def _runs_of(self, names: list[str]) -> list[ModuleRun]:
        return [run for name in names for run in self._runs.get(name, [])]

    def _siblings(self, names: list[str]) -> set[str]:
        parents = set(map(self._names.parent_name, names))
        return {name for name in self._names.modules() if self._names.parent_name(name) in parents}

    def _obstacle(self, name: str) -> str:
        """Why the module may not be checkpointed. A checkpoint reads its inputs and runs it again in backward."""
        module = self._names.module(name)
        last_writes = self._timeline.last_writes
        if module is None:
            return "no longer exists"
        if any(map(has_forward_hooks, module.modules())):
            return "has forward hooks, which would run twice"
        for run in self._runs_of([name]):
            if run.side_effect and not (run.side_effect == CHANGES_ARGUMENT and self._switch_for([name])):
                return run.side_effect
            if name in run.call.path[:-1]:
                return "calls itself"
            first, end = (bisect_left(self._overwritten_reads, (each,)) for each in (run.first_serial, run.end_serial))
            is_overwritten = any(born < run.first_serial for _, born in self._overwritten_reads[first:end])
            if is_overwritten or any(last_writes.get(storage, -1) >= run.first_serial for storage in run.inputs):
                return "reads a tensor that is written to later"
        return ""

    def _ancestors(self, name: str) -> list[str]:
        parent = self._names.parent_name(name)
        return [] if parent is None else [parent, *self._ancestors(parent)]

    def _wrapping_code(self, names: list[str]) -> str:
        root = self._ancestors(names[0])[-1]
        paths = [name.removeprefix(f"{root}.") for name in names]
        chosen = f"map(model.get_submodule, {paths})"
        before, _, after = paths[0].rpartition("0")
        if len(paths) > _MOST_NAMES_LISTED and paths == [f"{before}{index}{after}" for index in range(len(paths))]:
            chosen = f"[model.get_submodule(f{before + '{i}' + after!r}) for i in range({len(paths)})]"
        cls = self._names.class_of(root)
        return f"`for m in {chosen}: {_WRAP}`, where `model` is the {root or (cls.__name__ if cls else 'model')}"


def _span_of(instruction: Instruction) -> tuple[object, ...]:
    return instruction[0].co_filename, position(*instruction)


def _edit_of(run: ModuleRun) -> str:
    """Empty unless a line of the user's calls the module itself, and not a container or a library."""
    site = run.call.entry
    if site.plumbing is None or not is_users(site.innermost[0].co_filename):
        return ""
    node = next(iter(nodes_around(site.innermost)), None)
    if not (isinstance(node, ast.Call) and site.plumbing and is_module_call(site.plumbing[-1])):
        return ""
    arguments = ", ".join(ast.unparse(each) for each in (node.func, *node.args, *node.keywords))
    where = location(frame_of(site.innermost))
    return f"at {where}, replace `{ast.unparse(node)}` by `checkpoint({arguments}, use_reentrant=False)`"
