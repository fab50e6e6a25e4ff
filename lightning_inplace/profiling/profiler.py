"""The layer figures and the peak of a whole run."""

from lightning_inplace.profiling.batch_profile import BatchProfile, Path
from lightning_inplace.profiling.clocks import HostClock, clock_for, missing_figures
from lightning_inplace.profiling.history import History
from lightning_inplace.profiling.peak import Peak
from lightning_inplace.report import Layer, Report
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observer, Observers


class Profiler:
    """Measures one batch at a time, and puts the medians into the report."""

    def __init__(self, ledger: Ledger, names: Names, observers: Observers) -> None:
        self._ledger, self._names, self._observers = ledger, names, observers
        self._history = History(names)
        self._clock: HostClock | None = None
        self._profile: BatchProfile | None = None
        self._device_notes: list[str] = []
        self.peak = Peak(ledger, names)

    @property
    def notes(self) -> list[str]:
        return [*self._device_notes, *self.peak.notes]

    @property
    def latest_layers(self) -> list[Layer]:
        return self._history.latest

    @property
    def is_measuring(self) -> bool:
        return self._profile is not None

    def begin(self, root: Path) -> Observer:
        """Returns the observer that measures the batch. The model may have moved, or only now have been met."""
        devices = self._names.devices()
        self._clock, self._device_notes = clock_for(self._observers, devices), missing_figures(devices)
        self._profile = BatchProfile(self._ledger, root, self._clock)
        return self._profile

    def end(self, succeeded: bool) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            layers, whole = profile.close()
            self._history.add(layers, whole, failed=not succeeded)
            self.peak.note_saved_bytes(whole.saved_bytes)

    def discard(self) -> None:
        self._profile = None
        self.peak.discard()

    def fill_in(self, report: Report) -> None:
        report.layers, report.whole_step = self._history.layers(), self._history.whole_step()
        report.peak_allocated_bytes = self._clock.peak_allocated() if self._clock else None
        report.memory, report.savings = self.peak.memory, self.peak.savings(report.layers)
