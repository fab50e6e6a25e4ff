"""Puts together the recorders and observers that each level of tracking needs, and switches them on and off."""

from collections.abc import Sequence
from types import FrameType

from lightning_inplace.gaps import Gaps
from lightning_inplace.options import Options
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.source.trace import Trace, Tracer
from lightning_inplace.tracking import routing
from lightning_inplace.tracking.inplace_uses import InplaceUses
from lightning_inplace.tracking.interception import Coverage, Interception, Milestones
from lightning_inplace.tracking.journal import Journal
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.lost_writes import LostWrites
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.node_log import NodeLog
from lightning_inplace.tracking.observer import Intervention, Observer, Observers
from lightning_inplace.tracking.places import LOOP_SCOPE, CallSite, CallSites, ModuleInfo
from lightning_inplace.tracking.quiet_calls import QuietCalls
from lightning_inplace.tracking.recorder import Explain, Level, Recorder
from lightning_inplace.tracking.saving import SaveHooks
from lightning_inplace.tracking.watch import Watch

_MOST_RUNS_TRACED_BY_THE_WATCH = 20_000


class Records:
    """The observers whose records a diagnosis reads."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self.uses, self.lost_writes = InplaceUses(), LostWrites()
        self.node_log, self.journal = NodeLog(), Journal()
        self.tracer, self.watch_tracer = Tracer(ledger, names), Tracer(ledger, names)
        self.is_from_watch = False  # whether the latest code that was intercepted ran under the watch

    @property
    def trace(self) -> Trace:
        return (self.watch_tracer if self.is_from_watch else self.tracer).trace

    def begin_batch(self) -> None:
        if self.tracer.trace.runs:
            self.tracer.begin_batch()
        self.node_log.begin_batch()


class Instruments:
    """One run's interception. `root` is the model if its own row covers the whole step, and else None."""

    def __init__(
        self,
        options: Options,
        root: type | None,
        ledger: Ledger,
        names: Names,
        records: Records,
        observers: Observers,
        hooks: SaveHooks,
        intervention: Intervention,
        patches: PatchSet,
        explain: Explain,
        milestones: Milestones,
        gaps: Gaps,
    ) -> None:
        self._options, self._ledger, self._names, self._records = options, ledger, names, records
        self._observers, self._patches, self._milestones, self._gaps = observers, patches, milestones, gaps
        self._root, self._root_scope, self._sites = ModuleInfo("", root), "" if root else LOOP_SCOPE, CallSites()

        def recorder(level: Level, explain: Explain | None, intervention: Intervention) -> Recorder:
            return Recorder(level, ledger, hooks, observers, intervention, gaps, explain, options.check_silent)

        self._full = recorder(Level.FULL, explain, intervention)
        self._patched = recorder(Level.PATCHED, explain if options.watch else None, intervention)
        self._watch: Watch | None = None
        if options.watch:
            light, tracer = recorder(Level.LIGHT, explain, Intervention()), records.watch_tracer
            self._watch = Watch(ledger, self._sites, records.journal, light, observers, tracer, self._may_trace)
        self._late_coverage: tuple[object, Coverage] | None = None  # with the patches that it is for
        self._holds_attributes = False
        self.interception: Interception | None = None

    def track(self, frame: FrameType | None, observers: Sequence[Observer]) -> None:
        """Intercepts all that `frame` goes on to call."""
        records = self._records
        records.is_from_watch = False
        records.uses.begin_batch()
        quiet_calls = QuietCalls(self._ledger)
        own = [quiet_calls, records.uses, records.node_log, records.tracer]
        self._observers.replace([*own, *([records.lost_writes] if self._options.check_silent else []), *observers])
        self._cover(frame, self._coverage(self._full, None, None, quiet_calls))

    def hold_patches(self, frame: FrameType | None) -> None:
        """Intercepts what is patched, and has the watch see the rest if it is on."""
        self._records.is_from_watch = self._watch is not None
        if self._late_coverage is None or self._late_coverage[0] is not self._patches.in_force:
            coverage = self._coverage(self._patched, self._watch, self._patches.scopes())
            self._late_coverage = self._patches.in_force, coverage
        if self.interception is None or self.interception.coverage is not self._late_coverage[1]:
            if self._watch is None:
                self._observers.replace([])
            else:
                self._watch.begin()
            self._cover(frame, self._late_coverage[1])

    def pause(self) -> None:
        """Stops intercepting, but leaves torch's attributes replaced."""
        if self.interception is not None:
            routing.stop(self.interception)
            self.interception = None

    def stop(self) -> None:
        self.pause()
        if self._holds_attributes:
            self._observers.replace([])
            routing.restore_attributes(self)
            self._holds_attributes = False

    def site_of_step(self, frame: FrameType) -> CallSite | None:
        """The line that is stepping an optimizer. None if no later error could be explained anyway."""
        if self.interception is not None:
            state = self.interception.state
            return self._sites.site(state.call, "step", frame, state.anchor)
        if self._watch is None:
            return None
        return self._sites.site(self._sites.call(None, self._root, self._root_scope, None, 0), "step", frame, 0)

    def _may_trace(self) -> bool:
        return len(self._records.watch_tracer.trace.runs) < _MOST_RUNS_TRACED_BY_THE_WATCH

    def _coverage(
        self, recorder: Recorder, watch: Watch | None, scopes: set[str] | None, quiet_calls: QuietCalls | None = None
    ) -> Coverage:
        patched = self._patches.scopes()
        return Coverage(
            recorder,
            watch,
            scopes,
            classes={self._names.class_of(scope) for scope in patched} - {None},
            quiet_calls=quiet_calls,
            has_patches=bool(patched),
            holds_compiled_saves=any(rule.save_is_compiled for rule in self._patches.in_force),
        )

    def _cover(self, frame: FrameType | None, coverage: Coverage) -> None:
        self._ledger.quiet_since = 0
        if self.interception is not None:
            self.interception.change_coverage(coverage)
            return
        if not self._holds_attributes:
            self._holds_attributes = True
            routing.replace_attributes(self, self._gaps)
        root = self._sites.call(None, self._root, self._root_scope, frame, 0)
        self.interception = Interception(
            coverage,
            root,
            id(frame),
            self._ledger,
            self._sites,
            self._names,
            self._observers,
            self._milestones,
            self._gaps,
        )
        routing.start(self.interception)
