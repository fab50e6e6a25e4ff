"""Tells a `Run` where the batches and steps of one `fit` begin and end."""

import gc
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from lightning_inplace._torch.state import without_function_modes
from lightning_inplace.integrations.lightning import internals, keeping, strategies
from lightning_inplace.integrations.lightning.loggers import Loggers
from lightning_inplace.integrations.lightning.other_callbacks import OutsideState, hooks_sent_to
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.integrations.lightning.publishing import open_publisher
from lightning_inplace.integrations.lightning.retry import AnotherRankFailed, Retry, Step, note_loss
from lightning_inplace.integrations.lightning.vote import Vote
from lightning_inplace.options import Options
from lightning_inplace.output.notices import say
from lightning_inplace.profiling.step_time import Part
from lightning_inplace.repair.retry.snapshot import Snapshot
from lightning_inplace.report import Report
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.run import Phase, Run, StepResult

_STEPS_ADVICE = "InplaceGuard(steps={0}), or LIGHTNING_INPLACE_STEPS={0}, would track this step."


class GuardedFit:
    """What the guard holds for the length of one `fit`.

    `is_wanted` says whether the guard is among the Trainer's callbacks at present, since a Tuner swaps them out.
    """

    def __init__(
        self,
        options: Options,
        trainer: Trainer,
        patches: dict[str, Any] | None,
        is_wanted: Callable[[], bool],
        on_publish: Callable[[Report], None],
        ignore_option: str,
    ) -> None:
        self.model = trainer.lightning_module
        self._trainer = trainer
        self._is_wanted = is_wanted
        self._on_publish = on_publish
        self._loggers = Loggers(trainer)
        publisher = partial(open_publisher, trainer, options.folder)
        front_end = FrontEnd(
            fix_option="InplaceGuard(fix=True)",
            steps_advice=_STEPS_ADVICE,
            open_publisher=publisher,
            on_publish=self._published,
            ignore_option=ignore_option,
        )
        self.run = Run(options, self.model, front_end)
        self._timer = self.run.recorders.profiler.timer
        self._bookmarks = keeping.Bookmarks(trainer)
        self._can_retry = not strategies.why_no_retry(trainer)
        self._step: Step | None = None
        self._step_numbers = itertools.count()
        self._batch_index = 0
        self._is_in_batch = False
        self._is_closed = False
        self._has_met_compiled = False
        self._unwrap: Callable[[], None] | None = None
        self.run.recorders.repairer.data_set.loaders = [trainer.train_dataloader]
        self.run.open()
        if name := internals.missing_name(trainer):
            self.run.findings.add_notes([note := f"this Lightning has no {name}, so no step can run again"])
            if trainer.is_global_zero:
                say(note)
        else:
            self._unwrap = internals.wrap_steps(trainer, self._run_step)
        if patches and options.fix:
            self.run.findings.patching.resume(patches)

    def stored_patches(self) -> dict[str, Any]:
        return self.run.findings.patching.stored()

    def batch_started(self, batch_index: int) -> None:
        self._batch_index = batch_index
        self._is_in_batch = True
        self._timer.close(self)  # a batch that was skipped has no end
        self._timer.open(self, Part.OTHER)
        self.run.publish_start()
        self.run.begin_batch(f"epoch {self._trainer.current_epoch}, batch {batch_index}")
        if self._unwrap is None:
            self.run.intercept(root=self.run.model_root)

    def before_backward(self, loss: Tensor) -> None:
        if self._step is not None:
            note_loss(self._step, loss, self.run)

    def batch_ended(self) -> None:
        self._is_in_batch = False
        self.run.pause()
        self._timer.close(self)
        self.run.end_batch(self._completes_step(), step_label=self._trainer.global_step)

    def validation_started(self) -> None:
        self._timer.open(Part.VALIDATION, Part.VALIDATION)

    def validation_ended(self) -> None:
        self._timer.close(Part.VALIDATION)

    def close(self, error: BaseException | None, notes: tuple[str, ...] = ()) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self._unwrap is not None:
                self._unwrap()
            self.run.close(error, notes, is_empty=not self._is_in_batch)

    def _published(self, report: Report, diff: bytes) -> None:
        self._on_publish(report)
        self._loggers.publish(report, diff)

    def _run_step(self, function: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        run = self.run
        if self._is_closed or not self._is_wanted():
            return function()
        run.pause()
        is_tracking = run.phase is Phase.TRACKING
        step = Step(function, kwargs.get("batch"), self._batch_index)
        if self._can_retry and "batch" in kwargs and (is_tracking or run.options.fix or not run.options.watch):
            try:
                with run.own_work(), without_function_modes():
                    if is_tracking and run.options.fix:
                        self._keep_for_repair(step)
                    else:
                        step.before = self._bookmarks.make(step.batch)
            except Exception:
                run.records.gaps.internal_error("keep the state for a retry")
        result = self._first_attempt(step)
        value = result.value
        if result.error is not None or step.is_retried:
            value = self._recover(step, result)
            del result, step
            gc.collect()  # the failed attempt's traceback holds its snapshot in a cycle
        if (is_tracking or run.options.watch) and run.records.ledger.has_live_saves():
            # Part of the graph has outlived the step, so the optimizer's writes may matter to the next.
            run.intercept(root=run.model_root, profiles=False)
        elif is_tracking and self.model.automatic_optimization and self._completes_step():
            # What is allocated from here on counts as the optimizer's doing.
            run.records.observers.announce(run.records.observers.optimizer_started)
        return value

    def _keep_for_repair(self, step: Step) -> None:
        run = self.run
        trainer = self._trainer
        if run.ranks.rank is not None:
            step.vote = Vote(run.ranks.store(f"step {next(self._step_numbers)}"))
        # Only a step with compiled code is likely to need a retry, so only then are large weights copied.
        step.before = keeping.in_full(
            trainer, step.batch, step.index, lambda: self._has_met_compiled or run.recorders.skipped_compiled
        )
        step.outside = OutsideState(trainer, step.before, run.records.ledger)

    def _first_attempt(self, step: Step) -> StepResult:
        """All steps begin on one line, since what is learnt of a write holds only for the stack that led to it."""
        outside = step.outside
        snapshots = [step.before] if isinstance(step.before, Snapshot) else []
        try:
            self._step = None if outside is None else step
            with nullcontext() if outside is None else hooks_sent_to(outside.run_hook_once, self._trainer):
                result = self.run.step(step.function, step.batch, observers=snapshots)
        except AnotherRankFailed:
            step.is_retried = True
            result = StepResult(met_compiled=self.run.recorders.met_compiled)
        finally:
            self._step = None
        self._has_met_compiled |= result.met_compiled
        if snapshots and not result.is_diagnosed:
            snapshots[0].stop_copying()
        return result

    def _recover(self, step: Step, failed: StepResult) -> Any:
        try:
            self._step = step
            recovery = Retry(self.run, self._trainer, step, failed).recover()
        finally:
            self._step = None
        if recovery.error is not None:
            self.close(recovery.error, recovery.notes)
            raise recovery.error from None
        return recovery.value

    def _completes_step(self) -> bool:
        trainer = self._trainer
        return (self._batch_index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
