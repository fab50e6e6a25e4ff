"""Finds the changes that would lower a batch's peak, and words them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from lightning_inplace._torch.modules import has_backward_hooks
from lightning_inplace.profiling.checkpoints import Checkpoints
from lightning_inplace.profiling.in_place import InPlaceGains
from lightning_inplace.profiling.timeline import InPlaceRun, ModuleRun, Timeline
from lightning_inplace.profiling.what_if import WhatIf
from lightning_inplace.report import Frame, Layer, Saving
from lightning_inplace.source.construction import Construction, constructor_calls
from lightning_inplace.source.flags import idle_callers_look_safe, idle_code_may_write
from lightning_inplace.source.ownership import Ownership
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.syntax import frame_at
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import fold_names, location
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.positions import span_of

LEAST_SHARE_OF_PEAK = 0.02
_MOST_SAVINGS = 5
_MOST_WITHHELD = 3
_AS_GOOD = 1.02
# The others with an `inplace` flag, such as SiLU, copy their input for backward when they work in place.
_GAIN_IN_PLACE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.Dropout)
# In place, the rest save their output instead of their input, so no later write may touch it.
_SAVE_ALIKE = (nn.ReLU, nn.Dropout)


class Savings:
    """The savings for one measured batch. `trace` is that batch's, and proves that a flag can be set."""

    def __init__(
        self, timeline: Timeline, trace: Trace, names: Names, layers: list[Layer], gains: InPlaceGains
    ) -> None:
        self._gains = gains
        self._timeline = timeline
        self._names = names
        self._what_if = WhatIf(timeline)
        self._trace = trace
        self._forward_ms = {layer.name: layer.forward_ms for layer in layers}
        self._least = LEAST_SHARE_OF_PEAK * timeline.peak_bytes()
        self._runs: defaultdict[str, list[ModuleRun]] = defaultdict(list)
        for run in timeline.runs:
            if run.end_node > run.first_node and not names.is_root(run.call.module.name):
                self._runs[run.call.module.name].append(run)
        self._checkpoints = Checkpoints(timeline, trace, names, dict(self._runs))

    def best(self) -> list[Saving]:
        safe = [name for name in self._runs if not self._checkpoints.obstacle(name)]
        best = _distinct([*self._in_place(), *self._out_of_place(), *self._checkpointed(safe)])[:_MOST_SAVINGS]
        for saving in (each for each in best if each.action == "checkpoint"):
            unreached = self._checkpoints.unreached(saving.modules)
            saving.modules = [*saving.modules, *unreached]
            edits = self._checkpoints.edits(saving.modules)
            cls = self._class_of(saving.modules)
            saving.advice = self._checkpoints.advice(saving.modules, edits, unreached)
            built = self._building_lines(saving.modules, cls) if cls and not edits else []
            saving.lines = built or self._checkpoints.calling_lines(saving.modules)
        return best

    def withheld(self, offered: list[Saving]) -> list[str]:
        """A sentence for each checkpoint that might have beaten all that is offered, and is not safe."""
        to_beat = _AS_GOOD * offered[0].peak_bytes_saved if offered else 0
        sentences = []
        for saving in _distinct(list(self._checkpointed(list(self._runs)))):
            obstacle = next(filter(None, map(self._checkpoints.obstacle, saving.modules)), "")
            if obstacle and saving.peak_bytes_saved > to_beat:
                sentences.append(f"A checkpoint on {fold_names(saving.modules)} is not offered: it {obstacle}.")
        return sentences[:_MOST_WITHHELD]

    def _checkpointed(self, candidates: list[str]) -> Iterator[Saving]:
        for names in self._checkpoints.groups(candidates):
            if (saved := self._what_if.checkpointed(self._runs_of(names))) >= self._least:
                extra_ms = sum(self._forward_ms.get(name, 0.0) for name in names)
                cls = self._class_of(names)
                yield Saving("checkpoint", names, saved, cls.__name__ if cls else "", extra_ms)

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
                    yield Saving(
                        "inplace", names, saved, cls.__name__, 0.0, _flag_advice(names, lines, cls, flag=True), lines
                    )

    def _out_of_place(self) -> Iterator[Saving]:
        """For the modules of each class whose flag costs memory, as it does after a `Linear` on 3-D input."""
        by_class: defaultdict[type, defaultdict[str, list[InPlaceRun]]] = defaultdict(lambda: defaultdict(list))
        for run in self._timeline.writes:
            name = run.place.module
            is_costly = run.is_view or (run.device.type == "cuda" and run.place.op == "dropout")
            if is_costly and name in self._runs and getattr(module := self._names.module(name), "inplace", False):
                by_class[type(module)][name].append(run)
        for cls, costly in by_class.items():
            if self._what_if.out_of_place(run for runs in costly.values() for run in runs) < self._least:
                continue
            program = Program(self._names, [self._trace])
            ownership = Ownership(program)
            names = [name for name in costly if self._has_private_input(name, program, ownership)]
            runs = [run for run in self._timeline.writes if run.place.module in names]
            if (saved := self._what_if.out_of_place(runs)) >= self._least:
                lines = self._building_lines(names, cls, flag=True)
                advice = _flag_advice(names, lines, cls, flag=False)
                yield Saving(
                    "out_of_place", names, saved, cls.__name__, self._gains.ms_saved(runs) or 0.0, advice, lines
                )

    def _ran_safely_for_flag(self, name: str, cls: type) -> bool:
        """Nothing else has saved its input, and nothing writes to its output, which it would then have saved."""
        module = self._names.module(name)
        timeline = self._timeline
        if module is None or type(module) is not cls or module.inplace:
            return False
        if cls is nn.Dropout and any(device.type == "cuda" for device in self._names.devices()):
            return False  # there its mask takes one byte for each element, and in place as many as the input does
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

    def _has_private_input(self, name: str, program: Program, ownership: Ownership) -> bool:
        """The proof that lets the diff switch a flag: only this module can reach its input."""
        try:
            has_every_call = len(program.calls_of(name)) == len(self._runs[name])
            return has_every_call and ownership.has_private_inputs(name) and idle_callers_look_safe(program, name)
        except Unprovable:
            return False

    def _is_proved(self, name: str, program: Program, ownership: Ownership) -> bool:
        with suppress(Unprovable):
            is_private = self._has_private_input(name, program, ownership)
            return is_private and (self._names.class_of(name) in _SAVE_ALIKE or not idle_code_may_write(program, name))
        return False

    def _building_lines(self, names: list[str], cls: type, flag: bool = False) -> list[Frame]:
        """Empty unless the source shows the lines that build these modules, and no other with that `flag`."""
        callers = self._callers(names[0])

        def built_at(name: str) -> dict[tuple[object, ...], Construction]:
            return {(each.file, span_of(each.node)): each for each in constructor_calls(name, self._names, callers)}

        own = list(map(built_at, names))
        calls = {key: call for each in own for key, call in each.items()}
        modules = self._names.modules().items()
        alike = (name for name, each in modules if type(each) is cls and getattr(each, "inplace", False) == flag)
        others = [built_at(name) for name in alike if name not in names]
        if not all(own) or any(not each or each.keys() & calls.keys() for each in others):
            return []
        return [frame_at(call.file, span_of(call.node), call.function) for call in calls.values()]

    def _class_of(self, names: list[str]) -> type | None:
        classes = set(map(self._names.class_of, names))
        return classes.pop() if len(classes) == 1 else None

    def _callers(self, name: str) -> list[str]:
        return [code.co_filename for code, _ in self._runs[name][0].call.entry.stack()]

    def _runs_of(self, names: list[str]) -> list[ModuleRun]:
        return [run for name in names for run in self._runs[name]]


def _distinct(savings: list[Saving]) -> list[Saving]:
    """Best first. Of two on the same layers that save about as much, the quicker stays. A part of a group goes."""
    kept: list[Saving] = []
    for saving in sorted(savings, key=lambda each: (each.extra_ms, -each.peak_bytes_saved)):
        as_good = (each for each in kept if _AS_GOOD * each.peak_bytes_saved >= saving.peak_bytes_saved)
        if not any(each.action == saving.action and _is_within(each.modules, saving.modules) for each in as_good):
            kept.append(saving)
    wholes = [set(each.modules) for each in kept if each.action == "checkpoint"]
    kept = [
        each for each in kept if each.action != "checkpoint" or not any(set(each.modules) < other for other in wholes)
    ]
    return sorted(kept, key=lambda each: -each.peak_bytes_saved)


def _is_within(inner: list[str], outer: list[str]) -> bool:
    prefixes = tuple(f"{name}." for name in outer)
    return all(f"{name}.".startswith(prefixes) for name in inner)


def _flag_advice(names: list[str], lines: list[Frame], cls: type, flag: bool) -> str:
    if lines:
        advice = f"pass inplace={flag} at {', '.join(dict.fromkeys(map(location, lines)))}."
    else:
        advice = f"once the model is built, set `.inplace = {flag}` on {fold_names(names)}, and on no other."
    advice += " In the model as it was built for this run, nothing else reads the input."
    if flag:
        advice += " Check its other configurations: after an Identity, the write could reach a skip connection."
    return advice + (" On CUDA, dropout then draws other masks, so a seeded run changes." if cls is nn.Dropout else "")
