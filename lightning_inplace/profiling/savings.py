"""Finds the changes that would lower a batch's peak, and words them."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from lightning_inplace._torch.modules import has_backward_hooks, has_forward_hooks, is_module_call
from lightning_inplace.origins import is_users
from lightning_inplace.profiling.timeline import ModuleRun, Timeline
from lightning_inplace.profiling.what_if import WhatIf
from lightning_inplace.report import Frame, Layer, Saving
from lightning_inplace.source.construction import Construction, constructor_calls
from lightning_inplace.source.flags import idle_callers_look_safe, idle_code_may_write
from lightning_inplace.source.ownership import Ownership
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.syntax import frame_at, frame_of, nodes_around, span_of
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import family_of, fold_names, location
from lightning_inplace.tracking.naming import Names

LEAST_SHARE_OF_PEAK = 0.02
_MOST_SAVINGS = 5
_MOST_EDITS = 2
# The others with an `inplace` flag, such as SiLU, copy their input for backward when they work in place.
_GAIN_IN_PLACE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.Dropout)
# In place, the rest save their output instead of their input, so no later write may touch it.
_SAVE_ALIKE = (nn.ReLU, nn.Dropout)


class Savings:
    """The savings for one measured batch. `trace` is that batch's, and proves that a flag can be set."""

    def __init__(self, timeline: Timeline, trace: Trace, names: Names, layers: list[Layer]) -> None:
        self._timeline, self._names, self._what_if = timeline, names, WhatIf(timeline)
        self._trace, self._forward_ms = trace, {layer.name: layer.forward_ms for layer in layers}
        self._least = LEAST_SHARE_OF_PEAK * timeline.peak_bytes()
        self._runs: defaultdict[str, list[ModuleRun]] = defaultdict(list)
        for run in timeline.runs:
            if run.end_node > run.first_node and not names.is_root(run.call.module.name):
                self._runs[run.call.module.name].append(run)

    def best(self) -> list[Saving]:
        """Of two that save as much, the one that costs no time comes first."""
        found = [*self._in_place(), *self._checkpoints()]
        return sorted(found, key=lambda saving: (-saving.peak_bytes_saved, saving.extra_ms))[:_MOST_SAVINGS]

    def _checkpoints(self) -> Iterator[Saving]:
        families: defaultdict[tuple[str, type | None], list[str]] = defaultdict(list)
        for name in filter(self._could_be_checkpointed, self._runs):
            families[family_of(name), self._names.class_of(name)].append(name)
        for (_, cls), names in families.items():
            runs = self._runs_of(names)
            if cls is not None and (saved := self._what_if.checkpointed(runs)) >= self._least:
                extra_ms = sum(self._forward_ms.get(name, 0.0) for name in names)
                edits = [_checkpoint_edit(run) for run in {run.call: run for run in runs}.values()]
                lines = list({location(line): line for line in map(_calling_line, runs)}.values())
                if not all(edits):
                    lines = self._building_lines(names, cls) or lines
                advice = _checkpoint_advice(names, edits, any(run.updates_statistics for run in runs))
                yield Saving("checkpoint", names, saved, cls.__name__, extra_ms, advice, lines)

    def _could_be_checkpointed(self, name: str) -> bool:
        """A checkpoint saves its inputs and runs the module twice. So no input may be written, nor a hook be set."""
        module, last_writes = self._names.module(name), self._timeline.last_writes
        if module is None or any(map(has_forward_hooks, module.modules())):
            return False
        return not any(
            run.writes_older_tensors
            or name in run.call.path[:-1]
            or any(last_writes.get(storage, -1) >= run.first_serial for storage in run.inputs)
            for run in self._runs[name]
        )

    def _in_place(self) -> Iterator[Saving]:
        if any(map(has_backward_hooks, self._names.modules().values())):  # they make autograd refuse such writes
            return
        for cls in _GAIN_IN_PLACE:
            names = [name for name in self._runs if self._ran_safely_for_flag(name, cls)]
            # To read the source is slow, so the proof comes only once there is something to gain.
            if names and self._what_if.in_place(self._runs_of(names)) >= self._least:
                program = Program(self._names, [self._trace])
                ownership = Ownership(program)
                names = [name for name in names if self._is_proved(name, program, ownership)]
                if names and (saved := self._what_if.in_place(self._runs_of(names))) >= self._least:
                    lines = self._building_lines(names, cls)
                    yield Saving("inplace", names, saved, cls.__name__, 0.0, _flag_advice(names, lines, cls), lines)

    def _ran_safely_for_flag(self, name: str, cls: type) -> bool:
        """Nothing else has saved its input, and nothing writes to its output, which it would then have saved."""
        module, timeline = self._names.module(name), self._timeline
        if module is None or type(module) is not cls or module.inplace:
            return False
        if min(getattr(module, "negative_slope", 0), getattr(module, "alpha", 0)) < 0:  # PyTorch refuses it in place
            return False
        for run in self._runs[name]:
            given, made = (
                timeline.blocks.get(each[0]) if len(each) == 1 else None for each in (run.inputs, run.outputs)
            )
            if given is None or made is None or given is made or not run.input_could_be_written:
                return False
            # In another step, a cast or a dropout before it may hand its own input on.
            origin = timeline.blocks.get(self._trace.origins.get(given.storage, given.storage))
            if origin is None or min(given.oldest_saver, origin.oldest_saver) < run.first_node:
                return False
            if given.newest_saver >= run.end_node or made.storage in timeline.last_writes:
                return False
        return True

    def _is_proved(self, name: str, program: Program, ownership: Ownership) -> bool:
        """The proof that lets a patch switch a flag off: only this module can reach its input."""
        try:
            calls = program.calls_of(name)
            is_private = bool(calls) and all(map(ownership.has_private_input, calls))
            if not (is_private and len(calls) == len(self._runs[name]) and idle_callers_look_safe(program, name)):
                return False
            return self._names.class_of(name) in _SAVE_ALIKE or not idle_code_may_write(program, name)
        except Unprovable:
            return False

    def _building_lines(self, names: list[str], cls: type) -> list[Frame]:
        """Empty unless the source shows the lines that build these modules, and they build no other."""
        callers = self._callers(names[0])

        def built_at(name: str) -> dict[tuple[object, ...], Construction]:
            return {(each.file, span_of(each.node)): each for each in constructor_calls(name, self._names, callers)}

        own = list(map(built_at, names))
        calls = {key: call for each in own for key, call in each.items()}
        modules = self._names.modules().items()
        alike = (name for name, each in modules if type(each) is cls and not getattr(each, "inplace", False))
        others = [built_at(name) for name in alike if name not in names]
        if not all(own) or any(not each or each.keys() & calls.keys() for each in others):
            return []
        return [frame_at(call.file, span_of(call.node), call.function) for call in calls.values()]

    def _callers(self, name: str) -> list[str]:
        return [code.co_filename for code, _ in self._runs[name][0].call.entry.stack()]

    def _runs_of(self, names: list[str]) -> list[ModuleRun]:
        return [run for name in names for run in self._runs[name]]


def _calling_line(run: ModuleRun) -> Frame:
    return frame_of(run.call.entry.innermost)


def _checkpoint_advice(names: list[str], edits: list[str], updates_statistics: bool) -> str:
    distinct = list(dict.fromkeys(edits))
    if all(distinct) and len(distinct) <= _MOST_EDITS:
        advice = f"{', and '.join(distinct)}"
    else:
        wrapped = "m.forward = functools.partial(checkpoint, m.forward, use_reentrant=False)"
        advice = f"once the model is built, set `{wrapped}` for each m of {fold_names(names)}"
    advice += ", with `checkpoint` from torch.utils.checkpoint. The forward then runs twice,"
    if updates_statistics:
        return f"{advice} so batch norm updates its running statistics twice in a step."
    return f"{advice} and so does any side effect in it."


def _checkpoint_edit(run: ModuleRun) -> str:
    """Empty unless a line of the user's calls the module itself, and not a container or a library."""
    site = run.call.entry
    if site.plumbing is None or not is_users(site.innermost[0].co_filename):
        return ""
    node = next(iter(nodes_around(site.innermost)), None)
    if not (isinstance(node, ast.Call) and site.plumbing and is_module_call(site.plumbing[-1])):
        return ""
    arguments = ", ".join(ast.unparse(each) for each in (node.func, *node.args, *node.keywords))
    where = location(_calling_line(run))
    return f"at {where}, replace `{ast.unparse(node)}` by `checkpoint({arguments}, use_reentrant=False)`"


def _flag_advice(names: list[str], lines: list[Frame], cls: type) -> str:
    if lines:
        advice = f"pass inplace=True at {', '.join(dict.fromkeys(map(location, lines)))}."
    else:
        advice = f"once the model is built, set `.inplace = True` on {fold_names(names)}, and on no other."
    masks = " On CUDA, dropout draws other masks in place, so a seeded run changes there." if cls is nn.Dropout else ""
    return f"{advice} Nothing else reads or has saved their inputs, so no value changes.{masks}"
