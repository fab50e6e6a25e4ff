"""The layer figures, the step's time and the peak of a whole run. A slip here is a gap, and the run goes on."""

from math import prod

from lightning_inplace._torch.allocators import is_out_of_memory
from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import is_dense, tensors_in, viewed_bytes
from lightning_inplace.profiling.batch_profile import BatchProfile, Path
from lightning_inplace.profiling.clocks import Clock
from lightning_inplace.profiling.history import History
from lightning_inplace.profiling.peak import InputSize, Peak
from lightning_inplace.profiling.step_time import Part, StepTimer
from lightning_inplace.report import TRIVIAL_BYTES, Layer, Report
from lightning_inplace.source.trace import Trace
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.state import TrackingState

_TASK = "measure the layers"


class Profiler:
    """Measures one batch at a time, and puts the medians into the report.

    The layers are measured while code is intercepted. The peak lasts the whole batch, the optimizer included.
    """

    def __init__(self, records: TrackingState) -> None:
        self._records = records
        self._gaps = records.gaps
        self._history = History(records.names)
        self._clock = Clock(records.observers)
        self.timer = StepTimer(records.names, self._clock, self._note_part)
        self._profile: BatchProfile | None = None
        self._input_shape: list[int] = []
        self._input = InputSize()
        self.peak = Peak(records.ledger, records.names)

    @property
    def notes(self) -> list[str]:
        return [*self._clock.notes, *self.peak.notes]

    @property
    def latest_layers(self) -> list[Layer]:
        return self._history.latest

    def note_input(self, batch: object) -> None:
        """A larger input is the usual sign that a batch will be the worst so far."""
        with without_function_modes(), self._gaps.guarding(_TASK):
            tensors = tensors_in(batch)
            lengths = (length for tensor in filter(is_dense, tensors) for length in tensor.shape[1:])
            self._input = InputSize(sum(map(viewed_bytes, tensors)), max(lengths, default=0))

    def begin(self, step: int, root: Path) -> list[Observer]:
        """Returns the observers that measure the batch. The model may have moved, or only now have been met."""
        self.peak.begin(step, self._input)
        self._clock.follow(self._records.names.devices())
        self._profile = BatchProfile(self._records.ledger, root, self._clock, self.timer.part is Part.FORWARD)
        return [self.timer, self._profile, *self.ongoing()[1:]]

    def ongoing(self) -> list[Observer]:
        """The observers for more code of a batch that has begun."""
        return [self.timer] if self.peak.footprint is None else [self.timer, self.peak.footprint]

    def pause(self, succeeded: bool) -> None:
        profile = self._profile
        self._profile = None
        if profile is None and self.peak.footprint is None:
            return
        with without_function_modes(), self._gaps.guarding(_TASK):
            self.peak.pause()
            if profile is not None:
                layers, whole = profile.close()
                self._history.add(layers, whole, failed=not succeeded)
                self._input_shape = max(profile.input_shape, self._input_shape, key=prod)
                self.peak.note_saved_bytes(whole.saved_bytes)

    def end(self, trace: Trace, has_compiled_code: bool, error: BaseException | None) -> None:
        """A batch that has failed has no peak, unless it ran out of memory."""
        self.pause(succeeded=error is None)
        with without_function_modes(), self._gaps.guarding("measure the peak"):
            if error is None or is_out_of_memory(error):
                self.peak.end(trace, has_compiled_code, ran_out=error is not None)
                if self.peak.memory is not None and self.peak.memory.peak_bytes >= TRIVIAL_BYTES:
                    self.peak.work_out_savings(self._history.latest)
            else:
                self.peak.discard()

    def discard(self) -> None:
        self._profile = None
        with without_function_modes(), self._gaps.guarding(_TASK):
            self.peak.discard()

    def fill_in(self, report: Report) -> None:
        report.layers = self._history.layers()
        report.whole_step = self._history.whole_step()
        report.peak_allocated_bytes = self._clock.peak_allocated()
        report.step_time = self.timer.medians()
        report.input_shape = self._input_shape
        report.memory = self.peak.memory
        report.savings = self.peak.savings(report.layers)

    def _note_part(self, part: Part) -> None:
        if self._profile is not None:
            self._profile.note_forward(part is Part.FORWARD)
        if self.peak.footprint is not None and part in (Part.FORWARD, Part.VALIDATION):
            self.peak.footprint.forward_phase = "forward" if part is Part.FORWARD else "validation"
