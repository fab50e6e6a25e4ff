"""The state machine that every front end drives.

    TRACKING ---> LIGHT <---> INSPECTING
        ^-----------'  (with `every`)          and from any of them to ENDED

Example:
    run.open()
    for batch in batches:
        run.begin_batch()
        result = run.step(partial(train_on, batch), batch)
        run.end_batch(completes_step=True)
    run.close(error=None)

A front end that cannot call the step itself uses `intercept` and `pause` in place of `step`.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any

from torch.nn import Module

from lightning_inplace._torch.allocators import is_out_of_memory
from lightning_inplace._torch.state import (
    MODES_SEE_INDEXING,
    remember_function_modes,
    running_eagerly,
    without_function_modes,
)
from lightning_inplace.diagnosis.graph_hints import hints_from_traceback
from lightning_inplace.errors import InplaceError, is_inplace_error, text_of
from lightning_inplace.gaps import has_ended_well
from lightning_inplace.options import Options
from lightning_inplace.report import Report
from lightning_inplace.run.exchange import Exchange
from lightning_inplace.run.failure import report_failure, say_out_of_memory
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.front_end import FrontEnd, end_listeners
from lightning_inplace.run.passes import BackwardPasses
from lightning_inplace.run.publishing import Output, publish_news, publish_verdict
from lightning_inplace.run.ranks import Ranks, is_first_rank
from lightning_inplace.run.recorders import Recorders
from lightning_inplace.tracking.observer import Listener, Observer
from lightning_inplace.tracking.places import ModuleInfo
from lightning_inplace.tracking.records import Level
from lightning_inplace.tracking.state import TrackingState

_MOST_BATCHES_INSPECTED = 10
_NOT_MEASURED = "Compiled code runs untracked, so the layers inside it and what it saves are not measured."
_NOT_CHECKED = "Compiled code ran untracked, so silent faults inside it were not looked for."
_INDEXING = "This torch does not show `x[index]` to tracking. So a later write to the index is not checked or repaired."


class Phase(Enum):
    """How the present batch is treated."""

    TRACKING = auto()  # it is recorded in full, and measured
    LIGHT = auto()  # only as much is intercepted as a diagnosis or a repair needs, with the watch or without
    INSPECTING = auto()  # a late fault was repaired, so it is recorded in full to find the saving line and the edit
    ENDED = auto()


@dataclass
class StepResult:
    """How one call of a step went. Only an in-place error from PyTorch is returned, and any other is raised.

    Attributes:
        value: What the step returned.
        error: What it raised.
        is_diagnosed: All of the step was recorded, so `error` names every line.
        met_compiled: It called compiled code, if only to run that eagerly.
    """

    value: Any = None
    error: RuntimeError | None = None
    is_diagnosed: bool = False
    met_compiled: bool = False


class Run:
    """One training run, in any framework. `listeners` are the front end's, if it must find its steps by itself."""

    def __init__(
        self, options: Options, model: Module | None, front_end: FrontEnd, listeners: Sequence[Listener] = ()
    ) -> None:
        self.options = options
        self.ranks = Ranks()
        self.records = TrackingState(model, on_new_fault=self.ranks.announce_once)
        self.recorders = Recorders(options, self.records, front_end.repairer)
        self.findings = Findings(options, front_end, self.recorders)
        self.output = Output(front_end, self.ranks)
        self._exchange = Exchange(self.findings, self.ranks, self.output, self.records.gaps, options)
        passes = BackwardPasses(self.recorders, self.findings, self._exchange, options.check_silent)
        self.recorders.listeners += [*listeners, passes]
        self.recorders.recorder.explain = self.findings.explain
        self.model_root = ModuleInfo("", type(model))
        self.phase = Phase.ENDED
        self.steps_done = 0
        self._batches_to_inspect = 0
        self._has_published_start = False
        self._has_given_verdict = False
        self._restore_function_modes = remember_function_modes()

    @property
    def report(self) -> Report:
        with without_function_modes():
            return self.findings.complete_report()

    def open(self) -> None:
        self._enter_next_phase()
        self.findings.report.has_ended = False
        self.recorders.open()
        self._has_published_start = False
        self._restore_function_modes = remember_function_modes()
        if not MODES_SEE_INDEXING:
            self.findings.add_notes([_INDEXING])
        self._exchange.join()

    def own_work(self) -> AbstractContextManager[None]:
        """Keeps a block out of the times that are measured."""
        return self.records.observers.own_work() if self.phase is Phase.TRACKING else nullcontext()

    def publish_start(self) -> None:
        """For the first step, so that a run which is killed leaves a report with no end. Later calls do nothing."""
        if not self._has_published_start:
            self._has_published_start = True
            if self.output.front_end.open_publisher is not None and is_first_rank():
                with self.own_work(), without_function_modes():
                    self.output.write(self.findings)

    def withdraw(self) -> None:
        """Takes the files back, since another run turns out to have the training."""
        self._has_published_start = False
        self.output.withdraw()

    def begin_batch(self, when: str = "", start: int | None = None, begins_update: bool = True) -> None:
        """`start` is the last serial number before the batch, if that was a while ago."""
        ledger = self.records.ledger
        with self.own_work():
            self.recorders.begin_batch(ledger.serial if start is None else start)
        if begins_update:
            ledger.update_start = ledger.batch_start
        self.findings.when = when
        self.findings.next_step = self.steps_done + 1

    def step(
        self, function: Callable[[], Any], batch: object, is_retry: bool = False, observers: Sequence[Observer] = ()
    ) -> StepResult:
        """Runs the model's own step. A retry is recorded in full in any phase, with compiled code run eagerly."""
        recorders = self.recorders
        result = StepResult()
        data_set = recorders.repairer.data_set
        is_eager = is_retry or self.findings.patching.patches.runs_eagerly
        try:
            with running_eagerly() if is_eager else nullcontext():
                succeeded = False
                try:
                    with self.own_work():
                        data_set.begin_step(batch)
                    recorders.profiler.timer.open_step(function)
                    self.intercept(sys._getframe(), self.model_root, is_retry=is_retry, observers=observers)
                    result.value = function()
                    succeeded = True
                finally:
                    self.pause(succeeded)
                    data_set.end_step()
                    recorders.profiler.timer.close(function)
        except RuntimeError as error:
            if not is_inplace_error(error) or (isinstance(error, InplaceError) and not error.torch_message):
                raise
            result.error = error
        is_recorded = self.records.level is Level.TRACKED and not recorders.skipped_compiled
        result.is_diagnosed = is_recorded and isinstance(result.error, InplaceError)
        result.met_compiled = recorders.met_compiled
        return result

    def restart_batch(self) -> None:
        """The batch is going to run again. Its patches stay."""
        self.findings.discard()
        self.recorders.profiler.discard()
        self.recorders.profiler.timer.set_step_aside()
        self.begin_batch(self.findings.when)

    def intercept(
        self,
        frame: FrameType | None = None,
        root: ModuleInfo | None = None,
        is_retry: bool = False,
        observers: Sequence[Observer] = (),
        profiles: bool = True,
    ) -> None:
        """Intercepts what `frame` goes on to call, as closely as the phase says. `root` is the module that it is in."""
        recorders = self.recorders
        profiler = self.recorders.profiler
        if self.phase is Phase.LIGHT and not is_retry:
            recorders.intercept_lightly(frame, root)
            return
        with self.own_work(), without_function_modes(), self.records.gaps.guarding("prepare to track a step"):
            self.records.names.refresh()
            if (batch := recorders.repairer.data_set.batch) is not None:
                profiler.note_input(recorders.label_batch(batch))
            if profiles and self.options.profile and self.phase is Phase.TRACKING and not is_retry:
                observers = [*profiler.begin(self.steps_done, ("",) if root else ()), *observers]
            else:
                observers = [*profiler.ongoing(), *observers]
        with self.own_work():
            recorders.track(frame, root, observers)

    def pause(self, succeeded: bool = True) -> None:
        """Stops intercepting, until the next call of `intercept` or `step`."""
        self._note_compiled_code()
        with self.own_work():
            self.recorders.pause()
            self.recorders.profiler.pause(succeeded)

    def end_batch(self, completes_step: bool, is_empty: bool = False, step_label: int | None = None) -> None:
        """`step_label` is the step to file events under, if it is not the number of steps done."""
        findings = self.findings
        phase = self.phase
        self.steps_done += 1 if completes_step else 0
        self.output.step = self.steps_done if step_label is None else step_label
        is_polling = phase is Phase.LIGHT and self.ranks.is_due_to_poll()
        if phase is Phase.LIGHT and not (is_polling or findings.has_news or findings.late_repairs):
            self._enter_next_phase()
            return
        with self.own_work(), without_function_modes():
            with self.records.gaps.guarding("time a step"):
                self.recorders.profiler.timer.end_batch(completes_step)
            self._finish_batch(is_empty, error=None)
            if phase is Phase.TRACKING and completes_step and self.options.profile:
                with self.records.gaps.guarding("look for growth"):
                    self.recorders.profiler.peak.step_ended()
            if is_polling:
                self._exchange.receive()
            self._follow_late_repairs()
            self._exchange.send_news()
            publish_news(findings, self.output)
            self._enter_next_phase()
            if phase is Phase.TRACKING and completes_step:
                self.output.chart(self.recorders.profiler, self.steps_done)
            if phase is Phase.TRACKING and self.phase is not Phase.TRACKING and not self._has_given_verdict:
                self._has_given_verdict = True
                publish_verdict(findings, self.output, self.steps_done)
        findings.warn()

    def close(self, error: BaseException | None, notes: Sequence[str] = (), is_empty: bool = True) -> None:
        """Ends the run. An in-place error behind `error` gets the final diagnosis and `notes` into its text.

        `is_empty` says that no batch is under way.
        """
        if isinstance(error, KeyboardInterrupt):
            self._restore_function_modes()
        try:
            self._close(None if has_ended_well(error) else error, notes, is_empty)
        finally:
            self._exchange.leave()
            self.phase = Phase.ENDED
            for listener in list(end_listeners):
                listener(self.findings.report)

    def abandon(self) -> None:
        """Ends a run in which nothing happened, with no files and no word."""
        self.pause()
        self.recorders.close()
        self._exchange.leave()
        self.phase = Phase.ENDED

    def graph_hints(self, error: BaseException) -> list[str]:
        """What the graph alone tells of an error that came while no line was recorded."""
        with without_function_modes(), self.records.gaps.guarding("read the graph"):
            self.records.names.refresh()
            return hints_from_traceback(error.__traceback__, text_of(error), self.records.ledger, self.findings.sites)
        return []

    def _enter_next_phase(self) -> None:
        self.phase = self._next_phase()
        self.recorders.profiler.timer.turn(self.options.profile and self.phase is Phase.TRACKING)

    def _next_phase(self) -> Phase:
        if self.options.tracks(self.steps_done):
            return Phase.TRACKING
        return Phase.INSPECTING if self.findings.late_repairs else Phase.LIGHT

    def _follow_late_repairs(self) -> None:
        """A late repair is in the report at once. Its notice waits a few batches, in case a tracked one meets it."""
        if not self.findings.late_repairs:
            return
        if self.phase is Phase.LIGHT:
            self._batches_to_inspect = _MOST_BATCHES_INSPECTED
            self.output.write(self.findings)
        else:
            self._batches_to_inspect -= 1
            if self._batches_to_inspect <= 0:
                self.findings.settle_late_repairs()

    def _finish_batch(self, is_empty: bool, error: BaseException | None) -> None:
        recorders = self.recorders
        report = self.findings.report
        if is_empty:
            recorders.profiler.discard()
        self._note_compiled_code()
        recorders.profiler.end(recorders.trace, recorders.skipped_compiled, error)
        report.model = self.records.names.model_classes() or report.model
        report.tracked_batches += 1 if self.phase is Phase.TRACKING and not is_empty else 0
        self.findings.settle()
        self.findings.revise_advice()
        recorders.label_batch(None)

    def _note_compiled_code(self) -> None:
        if self.recorders.skipped_compiled and self.phase is Phase.TRACKING:
            self.findings.add_notes([_NOT_MEASURED])
            self.records.gaps.add(_NOT_CHECKED)

    def _close(self, error: BaseException | None, notes: Sequence[str], is_empty: bool) -> None:
        findings = self.findings
        if is_empty:
            self.recorders.profiler.discard()
        self.pause(succeeded=error is None)
        self.recorders.close()
        findings.report.has_ended = True
        self._exchange.join()
        self._finish_batch(is_empty, error)
        findings.settle_late_repairs()
        if error is not None:
            explains_memory = self.options.profile and is_out_of_memory(error)
            if explains_memory:
                with without_function_modes(), self.records.gaps.guarding("see what holds the memory"):
                    self.recorders.profiler.peak.ran_out(error, self.steps_done)
            path = report_failure(error, notes, findings, self._exchange, self.output)
            if explains_memory:
                say_out_of_memory(error, findings, path)
            return
        self._exchange.send_news()
        self._exchange.receive()
        if (strict_error := findings.strict_error()) is not None:  # even if the script has caught it once
            report_failure(strict_error, [], findings, self._exchange, self.output)
            raise strict_error
        publish_news(findings, self.output)
        if self._has_given_verdict:
            self.output.write(findings)
        else:
            self._has_given_verdict = True
            publish_verdict(findings, self.output, self.steps_done)
        findings.warn()
