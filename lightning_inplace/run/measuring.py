"""Begins and ends the measuring of each tracked batch. A slip here is a gap, and the run goes on."""

from lightning_inplace._torch.allocators import is_out_of_memory
from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import is_dense, tensors_in, viewed_bytes
from lightning_inplace.gaps import Gaps
from lightning_inplace.profiling.batch_profile import Path
from lightning_inplace.profiling.peak import InputSize
from lightning_inplace.profiling.profiler import Profiler
from lightning_inplace.source.trace import Trace
from lightning_inplace.tracking.observer import Observer

_TASK = "measure the layers"


class Measuring:
    """The layers are measured while code is intercepted. The peak lasts the whole batch, the optimizer included."""

    def __init__(self, profiler: Profiler, root: Path, gaps: Gaps) -> None:
        self._profiler, self._peak, self._root, self._gaps = profiler, profiler.peak, root, gaps
        self._input = InputSize()

    def note_input(self, batch: object) -> None:
        """A larger input is the usual sign that a batch will be the worst so far."""
        with without_function_modes(), self._gaps.guarding(_TASK):
            tensors = tensors_in(batch)
            lengths = (length for tensor in filter(is_dense, tensors) for length in tensor.shape[1:])
            self._input = InputSize(sum(map(viewed_bytes, tensors)), max(lengths, default=0))

    def begin(self, step: int) -> list[Observer]:
        self._peak.begin(step, self._input)
        return [self._profiler.begin(self._root), *self.ongoing()]

    def ongoing(self) -> list[Observer]:
        """The observers for more code of a batch that has begun."""
        return [] if self._peak.footprint is None else [self._peak.footprint]

    def pause(self, succeeded: bool) -> None:
        if self._profiler.is_measuring or self._peak.footprint is not None:
            with without_function_modes(), self._gaps.guarding(_TASK):
                self._peak.pause()
                self._profiler.end(succeeded)

    def end(self, trace: Trace, has_compiled_code: bool, error: BaseException | None) -> None:
        """A batch that has failed has no peak, unless it ran out of memory."""
        self.pause(succeeded=error is None)
        with without_function_modes(), self._gaps.guarding("measure the peak"):
            if error is None or is_out_of_memory(error):
                self._peak.end(trace, has_compiled_code, ran_out=error is not None)
            else:
                self._peak.discard()

    def discard(self) -> None:
        with without_function_modes(), self._gaps.guarding(_TASK):
            self._profiler.discard()
