"""Tells a `Run` where the batches and steps of one `fit` begin and end."""

import gc
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lightning_inplace.integrations.lightning import internals, keeping, strategies
from lightning_inplace.integrations.lightning.loggers import Loggers
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.integrations.lightning.publishing import open_publisher
from lightning_inplace.integrations.lightning.replay import Replay
from lightning_inplace.integrations.lightning.step import Step, may_replay
from lightning_inplace.integrations.lightning.vote import Vote
from lightning_inplace.options import Options
from lightning_inplace.output.notices import say
from lightning_inplace.repair.replay.snapshot import Snapshot
from lightning_inplace.report import Report
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.life_cycle import Run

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
        self._trainer, self.model, self._is_wanted = trainer, trainer.lightning_module, is_wanted
        self._on_publish, self._loggers = on_publish, Loggers(trainer)
        publisher = partial(open_publisher, trainer, options.folder)
        front_end = FrontEnd(
            fix_option="InplaceGuard(fix=True)",
            steps_advice=_STEPS_ADVICE,
            open_publisher=publisher,
            model_is_step=True,
            switches_flags=True,
            replays=True,
            on_publish=self._published,
            ignore_option=ignore_option,
        )
        self.run = Run(options, self.model, front_end)
        self._generators = keeping.generators_of(self.model)  # a search before every step would be slow
        self._can_replay = not strategies.cannot_replay(trainer)
        self._step: Step | None = None
        self._step_numbers = itertools.count()
        self._batch_index = 0
        self._is_in_batch = self._is_closed = self._has_met_compiled = False
        self._unwrap: Callable[[], None] | None = None
        self.run.open()
        if name := internals.missing_name(trainer):
            self.run.add_note(note := f"this Lightning has no {name}, so no step can be replayed")
            if trainer.is_global_zero:
                say(note)
        else:
            self._unwrap = internals.wrap_steps(trainer, self._run_step)
        if patches and options.fix:
            self.run.resume_patches(patches)

    def batch_started(self, batch_index: int) -> None:
        self._batch_index, self._is_in_batch = batch_index, True
        self.run.publish_start()
        self.run.begin_batch(f"epoch {self._trainer.current_epoch}, batch {batch_index}")
        if self._unwrap is None:
            self.run.intercept()

    def before_backward(self, loss: Tensor) -> None:
        if self._step is not None and self.run.options.fix:
            self._step.before_backward(loss)

    def batch_ended(self) -> None:
        self._is_in_batch = False
        self.run.pause()
        self.run.end_batch(self._completes_step(), step_label=self._trainer.global_step)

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
        may_vote = run.options.fix and run.is_tracking and self._can_replay and run.ranks.rank is not None
        vote = Vote(run.ranks.store(f"step {next(self._step_numbers)}")) if may_vote else None
        step = Step(run, function, kwargs, vote)
        before = self._keep_state(step)
        try:
            self._step = step
            attempt = step.attempt([before] if before is not None and run.options.fix and run.is_tracking else [])
            self._has_met_compiled |= attempt.met_compiled
            if attempt.is_complete:
                result = attempt.result
            else:
                if before is not None and not attempt.is_diagnosed:
                    before.note_untracked_run()
                recovery = Replay(run, self._trainer, step, before, vote, self._batch_index).recover(attempt)
                if recovery.error is not None:
                    self.close(recovery.error, recovery.notes)
                    raise recovery.error from None
                result, attempt, before = recovery.result, None, None  # type: ignore[assignment]
                gc.collect()  # the failed attempt's traceback holds its snapshot in a cycle
            step.put_batch_back()
        finally:
            self._step = None
        if (run.is_tracking or run.is_watching) and run.ledger.has_live_saves():
            # Part of the graph has outlived the step, so the optimizer's writes may matter to the next.
            run.intercept(profiles=False)
        elif run.is_tracking and self.model.automatic_optimization and self._completes_step():
            run.await_optimizer()
        return result

    def _completes_step(self) -> bool:
        trainer = self._trainer
        return (self._batch_index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch

    def _keep_state(self, step: Step) -> Snapshot | None:
        run, trainer = self.run, self._trainer
        if not self._can_replay or step.batch_copy is None or not may_replay(run):
            return None
        with run.gaps.guarding("keep the state for a replay"):
            if not run.options.fix or (trainer.world_size > 1 and not run.is_tracking):
                return keeping.for_diagnosis(trainer, step, self._generators)
            # Only a tracked step with compiled code is likely to need a replay, so only then are weights copied.
            snapshot = keeping.for_repair(
                trainer, step, self._batch_index, lambda: self._has_met_compiled or run.is_in_compiled_step
            )
            if run.is_tracking:
                snapshot.watch_arrays()
            return snapshot
        return None
