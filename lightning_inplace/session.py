"""Joins recording, diagnosis and profiling into one report. Both `track` and `InplaceGuard` work through this."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor
from torch.nn import Module

from lightning_inplace.diagnosis.audit import audit_of
from lightning_inplace.diagnosis.conflicts import conflicts_of, merge
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.errors import InplaceError, InplaceWarning
from lightning_inplace.output.findings import fold
from lightning_inplace.output.message import describe, error_text
from lightning_inplace.profiling.batch_profile import BatchProfile
from lightning_inplace.profiling.clocks import HostClock, clock_for
from lightning_inplace.profiling.history import History
from lightning_inplace.repair.patcher import Patcher
from lightning_inplace.repair.rules import Remedy, remedies_for
from lightning_inplace.report import Conflict, Report, Status
from lightning_inplace.tracking.inplace_uses import InplaceUses
from lightning_inplace.tracking.interception import Interception
from lightning_inplace.tracking.lost_writes import LostWrites
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Listeners, Observer
from lightning_inplace.tracking.places import Call, ModuleInfo
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.records import Clash, Owner

NOT_MEASURED = "Compiled code runs untracked, so the layers inside it and what it saves are not measured."


@dataclass
class Findings:
    """What one attempt at a step brought to light."""

    conflicts: list[Conflict] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)


class Session:
    """If `model_is_step`, the model's own row covers the whole step, as a LightningModule's does."""

    def __init__(self, model: Module | None, report: Report, *, check_silent: bool, model_is_step: bool) -> None:
        self.report = report
        self.when = ""
        self.offers_patch = False  # whether messages should mention fix=True
        self.recorder = Recorder(self._explain, self._notice)
        self.recorder.faults.check_silent = self._check_silent = check_silent
        self.ledger = self.recorder.ledger
        self.names = Names(self.ledger, model)
        self.sites = Sites(self.names.class_of)
        self.history = History(self.names)
        self._root = ModuleInfo("", type(model) if model_is_step else None)
        self._root_path = ("",) if model_is_step else ()
        self._uses = InplaceUses()
        self._observers: list[Observer] = []
        self._profile: BatchProfile | None = None
        self._clock: HostClock | None = None
        self._interception: Interception | None = None
        self._findings = Findings()
        self._silent: list[Clash] = []

    def prepare(
        self,
        frame: FrameType | None = None,
        observers: Sequence[Observer] = (),
        scopes: set[str] | None = None,
        batch: Iterable[Tensor] = (),
        patcher: Patcher | None = None,
    ) -> Interception:
        """Readies an interception for the code that `frame` calls. With `scopes`, it only holds patches."""
        self.stop()
        recorder = self.recorder
        recorder.call = Call(None, self._root, self._root_path, frame)
        recorder.partial = scopes is not None
        recorder.faults.check_silent = self._check_silent and not recorder.partial
        self.names.refresh(label=not recorder.partial)
        self._observers = list(observers)
        if not recorder.partial:
            for tensor in batch:
                self.ledger.label(tensor, Owner.BATCH)
            self._uses.begin_batch()
            self._observers.append(self._uses)
            if self._check_silent:
                self._observers.append(LostWrites(self.ledger, self._notice))
        recorder.on = Listeners(self._observers)
        self._interception = Interception(recorder, self.names, scopes)
        recorder.copy_at_once = patcher.copies_at_once if patcher else None
        recorder.patched_here = patcher.saves_here if patcher else None
        self._interception.hold_compiled_saves = patcher is not None and patcher.holds_compiled_saves
        return self._interception

    def stop(self) -> None:
        interception, self._interception = self._interception, None
        if interception is not None:
            interception.stop()
            self._observers = []
            self.recorder.on = Listeners()
            self.recorder.copy_at_once = self.recorder.patched_here = None
            if interception.saw_compiled and not self.recorder.partial and NOT_MEASURED not in self.report.notes:
                self.report.notes.append(NOT_MEASURED)

    def next_batch(self) -> None:
        self.ledger.step += 1
        self._uses.begin_batch()

    def begin_profile(self) -> None:
        if self._clock is None or not self.names.is_root(""):  # with no model, the device shows only later
            self._clock = clock_for(self.recorder, self.names.device())
        self._profile = BatchProfile(self.recorder, self._clock)
        self.recorder.on = Listeners([*self._observers, self._profile])

    def stop_clock(self) -> None:
        if self._profile is not None:
            self._profile.stop()

    def end_profile(self, succeeded: bool) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            self.recorder.on = Listeners(self._observers)
            try:
                self.history.add(*profile.close(), failed=not succeeded)
            except Exception:
                self.recorder.stumbled()

    def take_findings(self) -> Findings:
        silent, self._silent = self._silent, []
        try:
            if silent:
                self._diagnose(silent)
        except Exception:
            self.recorder.stumbled()
        findings, self._findings = self._findings, Findings()
        return findings

    def record(self, conflicts: list[Conflict]) -> list[Conflict]:
        """Adds conflicts to the report, and returns the new ones."""
        new = merge(self.report.conflicts, conflicts)
        if new and self.report.status == Status.OK:
            self.report.status = Status.WARNED.value
        return new

    def error(self, conflicts: list[Conflict], torch_message: str, notes: Sequence[str] = ()) -> InplaceError:
        audit = audit_of(self._uses.uses.values(), [*self.report.conflicts, *conflicts], self.sites)
        text = error_text(conflicts, torch_message, notes, sum(entry.safe for entry in audit), self.offers_patch)
        return InplaceError(text, conflicts, torch_message)

    def warn_of(self, conflicts: list[Conflict]) -> None:
        for finding in fold([conflict for conflict in conflicts if conflict.silent]):
            site, text = finding.first.write, describe(finding.conflicts, self.offers_patch)
            warnings.warn_explicit(text + "\n", InplaceWarning, site.file, site.line)

    def complete_report(self) -> None:
        report = self.report
        report.layers, report.whole_step = self.history.layers(), self.history.whole_step()
        report.audit = audit_of(self._uses.uses.values(), report.conflicts, self.sites)
        report.peak_allocated_bytes = self._clock.peak_allocated() if self._clock else None

    def _notice(self, clash: Clash) -> None:
        self._silent.append(clash)

    def _explain(self, clashes: list[Clash], torch_message: str) -> InplaceError:
        return self.error(self._diagnose(clashes), torch_message)

    def _diagnose(self, clashes: list[Clash]) -> list[Conflict]:
        conflicts = conflicts_of(clashes, self.sites, self.ledger.step, self.when)
        writes = [use.write for use in self._uses.uses.values()]
        remedies = remedies_for(clashes, writes, self.sites, self.ledger.step)
        merge(self._findings.conflicts, conflicts)
        # A silent fault with no remedy is only warned of, and must not stand in the way of other repairs.
        self._findings.remedies += [remedy for remedy in remedies if remedy.copies or not remedy.silent]
        return conflicts
