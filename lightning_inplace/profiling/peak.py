"""The peak of a whole run: which batches to measure, and which of them was the worst."""

from collections import defaultdict
from dataclasses import asdict
from math import inf
from typing import NamedTuple

from lightning_inplace._torch.allocators import exhausted_device
from lightning_inplace.options import DEFAULT_STEPS
from lightning_inplace.profiling.exhaustion import held_now
from lightning_inplace.profiling.footprint import Footprint
from lightning_inplace.profiling.growth import GrowthWatch
from lightning_inplace.profiling.holdings import Holdings
from lightning_inplace.profiling.in_place import InPlaceGains
from lightning_inplace.profiling.savings import LEAST_SHARE_OF_PEAK, Savings
from lightning_inplace.profiling.timeline import Timeline
from lightning_inplace.report import Activations, Layer, Memory, Saving
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import family_of
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names

_EARLY_STEPS = 2  # the second is the first to begin with the optimizer's state
_MOST_EARLY_BATCHES = 100
_GROWTH_WORTH_MEASURING = 1.02
_GROWTH_WORTH_A_NOTE = 1.1
_MOST_ACTIVATIONS = 3
_TOO_LOW = "The true peak may be higher: a batch whose peak was not measured kept more for backward than any that was."
_SURVIVED = "An allocation failed in a batch, and the program went on. The peak does not count that request."
_COMPILED = "On a CPU, the peak is not measured in a batch that runs compiled code."


class InputSize(NamedTuple):
    """A batch's memory grows with either. Attention's grows with the length, even if the bytes are held constant."""

    nbytes: int = 0
    length: int = 0  # of the longest dimension but the first


class Peak:
    """Measures each batch of the first two steps. After those, only one that is likely to be worse, and a few more."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self._ledger = ledger
        self._names = names
        self._holdings = Holdings(ledger, names)
        self.footprint: Footprint | None = None
        self._earlier: Footprint | None = None
        self._step = 0
        self._batches = 0
        self._most_saved_bytes = 0
        self._most_measured_saved_bytes = 0
        self._most_input = InputSize()
        self._is_due = False
        self._live_bytes = 0  # the most that a measured batch began with
        self._optimizers = 0  # how many had stepped when the latest one ended
        self._worst: tuple[Timeline, Trace] | None = None  # until its savings are worked out
        self._savings: list[Saving] = []
        self.gains = InPlaceGains(Timeline())  # in the batch that the savings are for
        self._uncharted_bytes: int | None = None
        self.memory: Memory | None = None
        self._notes: dict[str, None] = {}
        self._growth = GrowthWatch(ledger, names)

    @property
    def notes(self) -> list[str]:
        is_too_low = self.memory and self._most_saved_bytes > _GROWTH_WORTH_A_NOTE * self._most_measured_saved_bytes
        return [*self._notes, *([_TOO_LOW] if is_too_low else [])]

    def begin(self, step: int, input_size: InputSize) -> None:
        """Does nothing if the batch has begun already, as when an optimizer calls its closure again."""
        if self.footprint is not None:
            return
        is_early = step < (_EARLY_STEPS if self.memory else DEFAULT_STEPS) and self._batches < _MOST_EARLY_BATCHES
        sizes = list(zip(input_size, self._most_input, strict=True))
        is_larger = any(now > _GROWTH_WORTH_MEASURING * most for now, most in sizes)
        live_bytes = sum(nbytes for _, nbytes in self._ledger.living())
        margin = (_GROWTH_WORTH_MEASURING - 1) * self.memory.peak_bytes if self.memory else inf
        holds_more = live_bytes > self._live_bytes + margin or len(self._holdings.optimizers()) > self._optimizers
        # Memory can also grow with no such sign, as in an operation's workspace.
        is_sampled = step >= max(2 * self._step, DEFAULT_STEPS)
        if is_early or is_larger or holds_more or is_sampled or self._is_due:
            self._live_bytes = max(live_bytes, self._live_bytes)
            self._most_input = InputSize(*map(max, sizes))
            self._is_due = False
            self._step = step
            self._batches = self._batches + 1
            self.footprint = Footprint(self._ledger, self._names, self._holdings, self._earlier)

    def note_saved_bytes(self, nbytes: int) -> None:
        """A batch can grow while its input does not, as when a layer unfreezes. Then the next one is measured."""
        self._is_due |= self.footprint is None and nbytes > _GROWTH_WORTH_MEASURING * self._most_saved_bytes
        self._most_saved_bytes = max(nbytes, self._most_saved_bytes)
        if self.footprint is not None:
            self._most_measured_saved_bytes = max(nbytes, self._most_measured_saved_bytes)

    def pause(self) -> None:
        if self.footprint is not None:
            self.footprint.close_window()

    def discard(self) -> None:
        self.pause()
        self.footprint = None

    def end(self, trace: Trace, has_compiled_code: bool, ran_out: bool) -> None:
        footprint = self.footprint
        self.footprint = None
        if footprint is None:
            return
        self._optimizers = len(self._holdings.optimizers())
        timeline = footprint.close()
        device = self._holdings.device
        obstacle = footprint.obstacle or (_COMPILED if has_compiled_code and device.type == "cpu" else "")
        if note := obstacle or (_SURVIVED if timeline.failed_point >= 0 and not ran_out else ""):
            self._notes[note] = None
        has_moved = self._holdings.main_device() not in (None, device)
        if obstacle or has_moved or not timeline.points or (ran_out and timeline.failed_point < 0):
            return
        self._earlier = footprint
        timeline.ran_out = ran_out
        if has_compiled_code:
            timeline.count_unseen_as_activations()
        self._uncharted_bytes = max(timeline.peak_bytes(), self._uncharted_bytes or 0)
        if ran_out or self.memory is None or timeline.peak_bytes() > self.memory.peak_bytes:
            self._worst = (timeline, trace)
            self.memory = self._memory_of(timeline)

    def step_ended(self) -> None:
        """For each tracked step, measured or not."""
        self._growth.step_ended()
        if self.memory is not None:
            self.memory.growth = self._growth.growth

    def ran_out(self, error: BaseException, step: int) -> None:
        """The run ends with this error. No other batch's figures, and no other device's, may stand for that moment."""
        device = exhausted_device(error, self._holdings.main_device() or self._holdings.device)
        if not (self.memory and self.memory.ran_out and self.memory.device == str(device)):
            self.memory = held_now(error, device, self._ledger, self._names)
            self.memory.step = step
            self.memory.growth = self._growth.growth
            self._worst = None
            self._savings = []

    def take_latest_bytes(self) -> int | None:
        """The peak of the batches that were measured since the last call."""
        latest = self._uncharted_bytes
        self._uncharted_bytes = None
        return latest

    def work_out_savings(self, layers: list[Layer]) -> None:
        """A model that is local to a function is gone before the run ends. Then an earlier batch's savings stand."""
        worst = self._worst
        self._worst = None
        if worst is not None and self.memory is not None:
            self.gains = InPlaceGains(worst[0])
            if self._names.roots() or not self._savings:
                savings = Savings(*worst, self._names, layers, self.gains)
                self._savings = savings.best()
                self.memory.withheld = savings.withheld(self._savings)

    def savings(self, layers: list[Layer]) -> list[Saving]:
        """A checkpoint costs its modules' forward time, which the later batches measure better."""
        self.work_out_savings(layers)
        forward_ms = {layer.name: layer.forward_ms for layer in layers}
        for saving in (each for each in self._savings if each.action == "checkpoint"):
            saving.extra_ms = sum(forward_ms.get(name, 0.0) for name in saving.modules)
        return self._savings

    def _memory_of(self, timeline: Timeline) -> Memory:
        index = timeline.peak_index()
        parts = timeline.parts_at(index)
        return Memory(
            **asdict(parts),
            peak_bytes=parts.total_bytes,
            module_class=self._class_name(parts.module) if timeline.points[index].path else "",
            device=str(self._holdings.device),
            step=self._step,
            ran_out=timeline.ran_out,
            timeline=timeline.thinned(),
            growth=self._growth.growth,
            largest_activations=self._largest_activations(timeline, index),
        )

    def _largest_activations(self, timeline: Timeline, index: int) -> list[Activations]:
        sizes = timeline.activations_at(index)
        families: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for name in sizes:
            if name is not None:
                families[family_of(name), self._class_name(name)].append(name)
        found = [Activations(names, cls, sum(map(sizes.__getitem__, names))) for (_, cls), names in families.items()]
        found.append(Activations([], "", sizes[None]))
        found.sort(key=lambda each: -each.nbytes)
        return [each for each in found[:_MOST_ACTIVATIONS] if each.nbytes > LEAST_SHARE_OF_PEAK * timeline.peak_bytes()]

    def _class_name(self, module: str) -> str:
        cls = self._names.class_of(module)
        return cls.__name__ if cls else ""
