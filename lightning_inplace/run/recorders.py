"""Puts together the recorder and the observers that each level of tracking needs, and switches them on and off."""

import sys
from collections.abc import Sequence
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from lightning_inplace._torch.holders import can_find_saves_later
from lightning_inplace._torch.state import without_function_modes
from lightning_inplace.options import Options
from lightning_inplace.profiling.profiler import Profiler
from lightning_inplace.repair.batch import BatchContents
from lightning_inplace.repair.repairer import Repairer
from lightning_inplace.source.aliases import Aliases
from lightning_inplace.source.trace import Trace, Tracer
from lightning_inplace.tracking import routing
from lightning_inplace.tracking.inplace_uses import InplaceUses
from lightning_inplace.tracking.interception import Interception
from lightning_inplace.tracking.lost_writes import LostWrites
from lightning_inplace.tracking.node_log import NodeLog
from lightning_inplace.tracking.observer import Listener, Observer
from lightning_inplace.tracking.places import LOOP_SCOPE, Call, CallSite, ModuleInfo
from lightning_inplace.tracking.quiet_calls import QuietCalls
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.records import Level
from lightning_inplace.tracking.state import TrackingState


class Recorders:
    """All that looks at one run's steps.

    Attributes:
        listeners: They hear of each module call and backward pass that is intercepted.
        interception: The one that is active, if any.
        latest: That one, or else the last.
    """

    def __init__(self, options: Options, records: TrackingState, repairer: type[Repairer] | None = None) -> None:
        self.records = records
        self.repairer = (repairer or Repairer)(records, options.check_silent)
        self.recorder = Recorder(records, self.repairer if options.fix else None, options.check_silent)
        self.profiler = Profiler(records)
        self.uses = InplaceUses()
        self.lost_writes = LostWrites()
        self.node_log = NodeLog()
        self.aliases = Aliases(records.ledger, records.names)
        self.listeners: list[Listener] = []
        self.interception: Interception | None = None
        self.latest: Interception | None = None
        self._tracer = Tracer(records.ledger, records.names)
        self._check_silent = options.check_silent
        self._late_level = Level.WATCHED if options.watch else Level.TRAPPED if options.fix else Level.OFF
        self._loop_root = ModuleInfo("")
        self._step_call: Call | None = None

    @property
    def trace(self) -> Trace:
        """What each line did in this batch. It is empty unless the batch is tracked."""
        return self._tracer.trace if self.records.level is Level.TRACKED else Trace()

    @property
    def skipped_compiled(self) -> bool:
        return self.latest is not None and self.latest.skipped_compiled

    @property
    def met_compiled(self) -> bool:
        return self.latest is not None and self.latest.met_compiled

    def open(self) -> None:
        if self._late_level is Level.WATCHED:
            can_find_saves_later()  # its probe makes nodes, so it runs before the ledger opens
        self.records.ledger.open()
        self.repairer.is_on = True
        self.recorder.hooks.explain_after_end = None
        routing.listen_to_optimizers(self._optimizer_stepped, self.records)

    def close(self) -> None:
        self.stop()
        routing.stop_listening(self._optimizer_stepped)
        self.repairer.is_on = False
        self.repairer.data_set.put_back()
        self.recorder.hooks.explain_after_end = self.recorder.explain

    def begin_batch(self, start: int) -> None:
        """`start` is the last serial number before the batch."""
        ledger = self.records.ledger
        # What the batch before has left stays, since its graph may still be in use.
        self.records.undo_log.begin_batch(keep_after=ledger.batch_start)
        self.repairer.begin_batch(keep_after=ledger.batch_start)
        ledger.batch_start = start
        ledger.mark_moment()
        if self._tracer.trace.runs:
            self._tracer.begin_batch()
        self.node_log.begin_batch()

    def label_batch(self, batch: object) -> list[Tensor]:
        """Marks the batch's storages, so that a write to one is told from any other. Returns its tensors."""
        contents = BatchContents.of(batch)
        self.records.ledger.label_batch(contents.tensors, contents.array_addresses())
        return contents.tensors

    def track(self, frame: FrameType | None, root: ModuleInfo | None, observers: Sequence[Observer]) -> None:
        """Records all that `frame` goes on to call. `root` is the module whose own code that is, if any."""
        self.uses.begin_batch()
        quiet_calls = QuietCalls(self.records.ledger)
        own = [quiet_calls, self.uses, self.node_log, self._tracer, *([self.lost_writes] if self._check_silent else [])]
        self.records.observers.replace([*own, *([self.aliases] if self.aliases.is_on else []), *observers])
        self._intercept(frame, root, Level.TRACKED).quiet_calls = quiet_calls

    def intercept_lightly(self, frame: FrameType | None, root: ModuleInfo | None) -> None:
        """Intercepts only as much as the options and the repairs so far need."""
        if not (self._late_level or self.records.least_level):
            self.stop()
            self.records.level = Level.OFF
            self.latest = None
            return
        if self.records.level not in (Level.TRAPPED, Level.WATCHED, Level.RECORDED) or not self.records.replaced_for:
            self.records.observers.replace([self.records.journal])
        self.records.journal.drop_old_sites(self.records.sites.generation)
        self._intercept(frame, root, self._late_level).quiet_calls = QuietCalls(self.records.ledger)

    def pause(self) -> None:
        """Stops intercepting, but leaves torch's attributes replaced."""
        if self.interception is not None:
            routing.stop(self.interception)
            self.interception = None

    def stop(self) -> None:
        self.pause()
        if self.records.replaced_for:
            self.records.observers.replace([])
            routing.restore_attributes(self.records)

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        observers = self.records.observers
        with without_function_modes():
            self.records.ledger.add_optimizer_step(optimizer, self._site_of_step(sys._getframe()))
        observers.announce(observers.optimizer_stepped, optimizer)
        for listener in self.listeners:
            listener.optimizer_stepped(optimizer)

    def _site_of_step(self, frame: FrameType) -> CallSite | None:
        """The line that is stepping an optimizer. None if no later error could be explained anyway."""
        sites = self.records.sites
        if self.records.level is Level.TRAPPED or (self.interception is None and self._late_level < Level.WATCHED):
            return None
        if self.interception is None:
            return sites.site(
                self._root_call(None, self.latest.state.call.module if self.latest else None), "step", frame, 0
            )
        return sites.site(self.interception.state.call, "step", frame, self.interception.state.anchor)

    def _root_call(self, frame: FrameType | None, root: ModuleInfo | None) -> Call:
        is_module = root is not None and root is not self._loop_root
        return self.records.sites.call(None, root or self._loop_root, "" if is_module else LOOP_SCOPE, frame, 0)

    def _intercept(self, frame: FrameType | None, root: ModuleInfo | None, level: Level) -> Interception:
        self.records.ledger.quiet_since = 0
        if self.interception is not None:
            routing.set_level(self.interception, level)
            return self.interception
        # A front end reaches every step by the same long stack, so only a tracked one reads it anew.
        if level is Level.TRACKED or frame is None or self._step_call is None:
            call = self._root_call(frame, root)
            self._step_call = self._step_call or (frame and call)
        else:
            call = self._step_call
        self.interception = Interception(self.records, self.recorder, self.listeners, call, id(frame))
        self.latest = self.interception
        routing.set_level(self.interception, level)
        routing.start(self.interception)
        return self.interception
