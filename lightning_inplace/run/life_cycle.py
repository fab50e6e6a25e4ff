"""The life cycle of a run: tracked steps, then steps that are only watched or hold patches, and then its end."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_inplace._torch.devices import is_capturing
from lightning_inplace._torch.state import MODES_SEE_INDEXING, remember_function_modes, without_function_modes
from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.diagnosis.graph_hints import hints_from_traceback
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.errors import text_of
from lightning_inplace.gaps import Gaps, has_ended_well, logging_io_errors
from lightning_inplace.options import Options
from lightning_inplace.output import notices
from lightning_inplace.output.message import patch_text
from lightning_inplace.profiling.profiler import Profiler
from lightning_inplace.repair import stored
from lightning_inplace.repair.batch import BatchCopy
from lightning_inplace.repair.diff.batch import BatchLayout
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.repair.repairer import Repairer
from lightning_inplace.report import Report, Status
from lightning_inplace.run.diffs import Diffs
from lightning_inplace.run.ending import Ending, is_raised_by_torch
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.front_end import FrontEnd, end_listeners
from lightning_inplace.run.inquest import Inquest
from lightning_inplace.run.instruments import Instruments, Records
from lightning_inplace.run.measuring import Measuring
from lightning_inplace.run.mending import Mending
from lightning_inplace.run.ranks import Ranks
from lightning_inplace.run.reporting import Reporting, report_in
from lightning_inplace.tracking import routing
from lightning_inplace.tracking.interception import Interception
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Intervention, Observer, Observers
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.reach import BackwardPass, FailedPass, reaches_node_before
from lightning_inplace.tracking.records import Fault
from lightning_inplace.tracking.saving import OLDER_GRAPH, SaveHooks

_MOST_EXTRA_STEPS = 100
_NOT_MEASURED = "Compiled code runs untracked, so the layers inside it and what it saves are not measured."
_NOT_CHECKED = "Compiled code ran untracked, so silent faults inside it were not looked for."
_NOT_REPAIRED = "not repaired: this error came after the tracked steps, where no copy of a saved tensor is kept."
_NOT_REPAIRABLE = "{} can patch this, but only in a tracked step, and this error came after them."
_AFTER_END = "this backward pass ran after the code that tracked its graph, so no other save was checked or repaired."
_INDEXING = "This torch does not show `x[index]` to tracking. So a later write to the index is not checked or repaired."
_CAPTURED = "A step was captured into a CUDA graph, where values cannot be compared to find silent faults."


class LoopEvents:
    """What a front end may listen to, if it has to work out for itself where its steps begin and end."""

    def model_called(self, call: Call) -> None:
        """A module is about to run with grad enabled, outside every other module and every backward pass."""

    def backward_ended(self) -> None:
        """A backward pass has added to the gradients."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        """An optimizer has taken a step."""


class Run:
    """One training run under our eyes, in any framework.

    A front end calls `open`. For each batch it calls `begin_batch`, `intercept` and `end_batch`, with `pause` wherever
    the code that follows is not the step's. It ends with `close`.
    """

    def __init__(
        self, options: Options, model: Module | None, front_end: FrontEnd, loop: LoopEvents | None = None
    ) -> None:
        self.options, self._front_end, self._loop = options, front_end, loop or LoopEvents()
        self.gaps, self.ledger, self.ranks = Gaps(), Ledger(keeps_every_write=options.watch), Ranks()
        self._names = names = Names(self.ledger, model)
        self._records = records = Records(self.ledger, names)
        self._sites, self.patches, observers = Sites(names), PatchSet(names), Observers(self.gaps)
        self._observers, profiler = observers, Profiler(self.ledger, names, observers)
        self._measuring = Measuring(profiler, ("",) if front_end.model_is_step else (), self.gaps)
        self.mending = Mending(self.ledger, names, self._sites, self.patches)
        self._reporting = Reporting(
            front_end, options, self._sites, self.patches, records.uses, profiler, self.ranks, self.gaps
        )
        self.findings = Findings(
            options, self._sites, records, self.patches, self.mending, self._reporting, self.ranks, self.gaps
        )
        self._diffs = Diffs(front_end, self._reporting, self.gaps)
        self._ending = Ending(
            options, records, self.findings, self.mending, self._diffs, self._reporting, self.ranks, self.gaps
        )
        self._inquest = Inquest(self.ledger, names, self._sites, records, self.gaps)
        self.repairer = Repairer(self.ledger, self.patches, options.check_silent, self.findings.note_repair)
        self._intervention = self.repairer if options.fix else Intervention()
        self._hooks = SaveHooks(
            self.ledger, observers, self._intervention, self.gaps, self.findings.notice, options.check_silent
        )
        self._instruments = Instruments(
            options,
            type(model) if front_end.model_is_step else None,
            self.ledger,
            names,
            records,
            observers,
            self._hooks,
            self._intervention,
            self.patches,
            self._explain,
            self,
            self.gaps,
        )
        self._watched_batch: tuple[object, BatchCopy] | None = None
        self._step_label = self._extra_steps = 0
        self._has_given_verdict = self._owes_start = False
        self._restore_function_modes = remember_function_modes()
        self.steps_done = 0
        self.is_tracking = options.tracks(0)
        self.met_compiled = self.skipped_compiled = False  # in the latest interception

    @property
    def report(self) -> Report:
        with without_function_modes():
            if not self._front_end.replays:
                self._settle(exchanges=False)
            return self._reporting.complete()

    @property
    def _interception(self) -> Interception | None:
        return self._instruments.interception

    @property
    def is_watching(self) -> bool:
        return self.options.watch and not self.is_tracking

    @property
    def is_intercepting(self) -> bool:
        return self._interception is not None

    @property
    def is_between_calls(self) -> bool:
        """True unless a module or a backward pass is running."""
        return self._interception is None or self._interception.state.call.parent is None

    @property
    def is_in_compiled_step(self) -> bool:
        """Whether compiled code has run since interception began."""
        return self._interception is not None and self._interception.skipped_compiled

    @property
    def steps_advice(self) -> str:
        return self._front_end.steps_advice.format(self.steps_done + 1)

    def open(self) -> None:
        self._reporting.report.has_ended, self._hooks.explain_after_end = False, None
        self._owes_start = True
        self.ledger.open()
        self._restore_function_modes = remember_function_modes()
        if not MODES_SEE_INDEXING:
            self.add_note(_INDEXING)
        self._join_ranks()
        routing.listen_to_optimizers(self._optimizer_stepped, self.gaps)

    def publish_start(self) -> None:
        """For the first step, so that a run which is killed leaves a report with no end. Later calls do nothing."""
        if self._owes_start:
            self._owes_start = False
            with without_function_modes():
                self._reporting.publish_start(self._step_label)

    def withdraw(self) -> None:
        """Takes the files back, since another run turns out to have the training."""
        self._owes_start = True
        self._reporting.withdraw()

    def add_note(self, note: str) -> None:
        self._reporting.add_notes([note])

    def resume_patches(self, state: dict[str, Any]) -> None:
        with logging_io_errors("restore the checkpoint's patches"):
            self.mending.resume(stored.from_stored(state, self._names))
        if self.patches.rules and not self.ranks.rank:
            notices.say(f"earlier patches are in force again\n{patch_text(self.patches.patches())}")

    def stored_patches(self) -> dict[str, Any]:
        return stored.to_stored(self.patches.in_force)

    def begin_batch(self, when: str = "", start: int | None = None, begins_update: bool = True) -> None:
        """`start` is the last serial number before the batch, if that was a while ago."""
        self.ledger.batch_start = self.ledger.serial if start is None else start
        if begins_update:
            self.ledger.update_start = self.ledger.batch_start
        self.findings.begin_batch(when)
        self.mending.begin_batch()
        self._records.begin_batch()

    def restart_batch(self) -> None:
        """The batch is going to run again. Its patches stay."""
        self.ledger.batch_start = self.ledger.update_start = self.ledger.serial
        self._records.lost_writes.take_faults()
        self.findings.discard()
        self._measuring.discard()
        self._records.begin_batch()

    def intercept(
        self,
        frame: FrameType | None = None,
        batch: tuple[object, BatchCopy] | None = None,
        in_full: bool = False,
        searches: bool = True,
        profiles: bool = True,
        observers: Sequence[Observer] = (),
    ) -> None:
        """Intercepts the code that `frame` goes on to call: all of it in a tracked step, and else what is patched.

        The watch sees the rest, if it is on. `in_full` tracks a step that is not one of the tracked ones. Unless it
        `searches`, no new fault is repaired.
        """
        is_full = in_full or self.is_tracking
        if not (is_full or self.options.watch or self.patches.scopes()):
            self.pause()
            self._instruments.stop()
            return
        if self._interception is None:
            self.met_compiled = self.skipped_compiled = False
        self.repairer.begin(searches and is_full, batch and batch[1])
        if not is_full:
            self._watched_batch = batch
            self._instruments.hold_patches(frame)
            return
        with without_function_modes(), self.gaps.guarding("prepare to track a step"):
            self._names.refresh()
            self._label_batch(batch)
            if profiles and self.options.profile and self.is_tracking:
                if batch is not None:
                    self._measuring.note_input(batch[1].contents.tensors)
                observers = [*self._measuring.begin(self.steps_done), *observers]
            else:
                observers = [*self._measuring.ongoing(), *observers]
        self._instruments.track(frame, observers)

    def pause(self, succeeded: bool = True) -> None:
        """Stops intercepting, until the next call of `intercept`."""
        if self._interception is not None:
            self._note_compiled_code()
            self._instruments.pause()
            self._watched_batch = None
        self._measuring.pause(succeeded)

    def await_optimizer(self) -> None:
        """For a front end that pauses before the optimizer steps. What is allocated until then counts as its doing."""
        self._observers.announce(self._observers.optimizer_started)

    def end_batch(self, completes_step: bool, is_empty: bool = False, step_label: int | None = None) -> None:
        """`step_label` is the step to file events under, if it is not the number of steps done."""
        self.steps_done += 1 if completes_step else 0
        self._step_label = self.steps_done if step_label is None else step_label
        if self.is_tracking or self.mending.has_changed or self.findings.has_news:
            with without_function_modes():
                self._finish_batch(is_empty, error=None)
                self._report_news()
                if self.is_tracking and completes_step:
                    self._reporting.chart(max(self._step_label - 1, 0))
                if self.is_tracking and not (self.options.tracks(self.steps_done) or self._awaits_backward()):
                    self.is_tracking = False
                    if not self._has_given_verdict:
                        self._give_verdict()
            self.findings.warn()
        else:
            self.repairer.begin(searches=False)
        if self.options.tracks(self.steps_done):
            self.is_tracking = True

    def close(self, error: BaseException | None, notes: Sequence[str] = (), is_empty: bool = True) -> None:
        """Ends the run. An in-place error behind `error` gets the final diagnosis and `notes` into its text.

        `is_empty` says that no batch is under way.
        """
        if isinstance(error, KeyboardInterrupt):
            self._restore_function_modes()
        try:
            self._close(error, notes, is_empty)
        finally:
            for listener in list(end_listeners):
                listener(self._reporting.report)

    def _close(self, error: BaseException | None, notes: Sequence[str], is_empty: bool) -> None:
        is_success = has_ended_well(error)
        if is_empty:
            self._measuring.discard()
        self.pause(is_success)
        self._instruments.stop()
        routing.stop_listening(self._optimizer_stepped)
        self.repairer.end()
        self._reporting.report.has_ended, self._hooks.explain_after_end = True, self._explain_after_end
        self._finish_batch(is_empty, None if is_success else error)
        if error is not None and not is_success:
            self._fail(error, list(notes))
            return
        self.findings.receive()
        if (strict_error := self.findings.strict_error()) is not None:  # even if the script has caught it once
            self._fail(strict_error, [])
            raise strict_error
        self._report_news()
        self._give_verdict()
        self.findings.warn()

    def abandon(self) -> None:
        """Ends a run in which nothing happened, with no files and no word."""
        self.pause()
        self._instruments.stop()
        routing.stop_listening(self._optimizer_stepped)

    def model_called(self, call: Call, arguments: object) -> None:
        if self.is_tracking and not self._front_end.model_is_step:
            self._measuring.note_input(arguments)
        self._loop.model_called(call)

    def graph_hints(self, error: BaseException) -> list[str]:
        """What the graph alone tells of an error that came while nothing was recorded."""
        with without_function_modes(), self.gaps.guarding("read the graph"):
            self._names.refresh()
            return hints_from_traceback(error.__traceback__, text_of(error), self.ledger, self._sites)
        return []

    def backward_started(self) -> None:
        with without_function_modes():
            try:
                self._join_ranks()
                self._note_compiled_code()
                if self.is_tracking and self.options.check_silent and is_capturing():
                    self.gaps.add(_CAPTURED)
                self._collect_lost_writes()
                self._intervention.before_backward()
            except Exception:
                self.gaps.internal_error("prepare for backward")

    def backward_ended(self, backward: BackwardPass, completed: bool) -> None:
        self._intervention.after_backward()
        if backward.accumulates:
            self._loop.backward_ended()
        with without_function_modes():
            if completed and self._records.is_from_watch and self.ledger.backward_place is not None:
                self._records.journal.add_pass(self.ledger.backward_place, backward)
            if completed and self.is_tracking and self.options.check_silent:
                self._note_older_graph(backward)
            if completed:
                self._settle(exchanges=self.is_tracking)
            elif self.is_tracking and not self.ranks.owes_news:  # the cause may be that another rank has failed
                self.findings.receive()
        # Where a failed step is replayed, a strict run's error waits for the end of the batch.
        if completed and not (self.options.strict and self._front_end.replays):
            self.findings.warn()

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        with without_function_modes():
            self.ledger.add_optimizer_step(optimizer, self._instruments.site_of_step(sys._getframe()))
        self._observers.announce(self._observers.optimizer_stepped, optimizer)
        self._loop.optimizer_stepped(optimizer)

    def _awaits_backward(self) -> bool:
        """A generator's forward pass may be many critic steps before its backward, and tracking lasts until then."""
        self._extra_steps = self._extra_steps + 1 if self.options.fix and self.repairer.has_undecided_backups() else 0
        return 0 < self._extra_steps <= _MOST_EXTRA_STEPS

    def _join_ranks(self) -> None:
        if self.ranks.join():
            self._reporting.open_folder()

    def _label_batch(self, batch: tuple[object, BatchCopy] | None) -> None:
        if batch is not None:
            self.ledger.label_batch(batch[1].contents.tensors, batch[1].array_addresses)
            self.findings.set_batch(batch[1], BatchLayout.of(batch[0], self.ledger))

    def _explain(self, faults: list[Fault], torch_message: str, failed: FailedPass | None) -> Exception:
        self._join_ranks()
        self._label_batch(self._watched_batch)
        late_note = ""
        if self._records.is_from_watch and not self._front_end.replays:
            late_note = (_NOT_REPAIRED if self.options.fix else _NOT_REPAIRABLE).format(self._front_end.fix_option)
            late_note = f"{late_note} {self.steps_advice}"
        error = self.findings.explain(self._inquest.evidence(faults, torch_message, failed), torch_message, late_note)
        if not self._front_end.replays:
            self._settle(exchanges=True)
        return error

    def _explain_after_end(self, fault: Fault, torch_message: str) -> Exception:
        evidence = self._inquest.evidence([fault], torch_message, None)
        evidence.hints.append(_AFTER_END)
        return self.findings.explain(evidence, torch_message, "")

    def _note_older_graph(self, backward: BackwardPass) -> None:
        ledger = self.ledger
        with self.gaps.guarding("read the graph"):
            for root in tensors_in(backward.roots):
                ledger.storage_of(root)
            if ledger.has_met_older_graph and reaches_node_before(backward, ledger.node_at_open):
                self.gaps.add(OLDER_GRAPH)
            ledger.has_met_older_graph = False

    def _collect_lost_writes(self) -> None:
        for fault in self._records.lost_writes.take_faults():
            self.findings.notice(fault)

    def _settle(self, exchanges: bool) -> None:
        self._collect_lost_writes()
        self.findings.settle(exchanges)

    def _note_compiled_code(self) -> None:
        if (interception := self._interception) is not None:
            self.met_compiled, self.skipped_compiled = interception.met_compiled, interception.skipped_compiled
            if interception.skipped_compiled and interception.coverage.scopes is None:
                self.add_note(_NOT_MEASURED)
                self.gaps.add(_NOT_CHECKED)

    def _finish_batch(self, is_empty: bool, error: BaseException | None) -> None:
        if is_empty:
            self._measuring.discard()
        self._note_compiled_code()
        self._measuring.end(self._records.trace, self.skipped_compiled, error)
        self._reporting.report.model = self._names.model_classes() or self._reporting.report.model
        self._settle(exchanges=False)
        self.findings.revise_advice()
        self._reporting.report.tracked_batches += 1 if self.is_tracking and not is_empty else 0
        self.ledger.label_batch([], [])
        self.findings.set_batch(None, None)
        self.repairer.begin(searches=False)

    def _report_news(self) -> None:
        """Publishes what the batch has found, and tells of any repair."""
        conflicts, self.findings.new_in_batch = self.findings.new_in_batch, []
        if not self.mending.has_changed:
            if conflicts:
                self._reporting.publish(self._step_label)
            return
        rules_before = len(self.patches.rules)
        if self._front_end.switches_flags:
            with self.gaps.guarding("prove a flag needless"):
                self.mending.switch_flags()
        if len(self.patches.rules) != rules_before:
            self.findings.send()
        is_writer = self._reporting.is_writer
        if is_writer:
            self._diffs.update(self.mending.source_fix)
        folder = self._reporting.publish(self._step_label)
        patches = self.patches.patches(leaving_out=self.mending.rules_before_batch)
        repaired = [conflict for conflict in conflicts if conflict.repaired]
        if is_writer and repaired:
            notices.say(notices.repair_notice(repaired, patches, report_in(folder), self._diffs.remedy(folder)))
        self.mending.begin_batch()

    def _give_verdict(self) -> None:
        """Publishes the report, and says once how the tracked steps went. A repair has spoken for itself."""
        folder = self._reporting.publish(self._step_label)
        report = self._reporting.report
        is_wanted = self._front_end.open_publisher is not None and self._reporting.is_writer
        if is_wanted and not self._has_given_verdict and (report.status != Status.REPAIRED or report.unchecked):
            notices.say(notices.verdict(report, self.steps_done, report_in(folder)))
        self._has_given_verdict = True

    def _fail(self, error: BaseException, notes: list[str]) -> None:
        if not is_raised_by_torch(error):  # the step's repairs stand
            self._report_news()
        self._ending.fail(error, notes, self._step_label, self.is_tracking)
