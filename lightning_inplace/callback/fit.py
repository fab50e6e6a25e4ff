"""What the guard holds for the length of one `fit`."""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from lightning_inplace.callback import internals, keeping, strategies
from lightning_inplace.callback.publishing import publisher_for, say
from lightning_inplace.callback.ranks import Ranks
from lightning_inplace.callback.step import Step
from lightning_inplace.diagnosis.conflicts import distinct
from lightning_inplace.errors import InplaceError, is_inplace_error
from lightning_inplace.output.files import DIFF, never_raises
from lightning_inplace.output.message import describe, patch_text
from lightning_inplace.output.text import plural, short_path
from lightning_inplace.repair.copying import tensors_of_batch
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.repair.rules import Rule
from lightning_inplace.repair.source_fix.lasting_fix import LastingFix
from lightning_inplace.report import Conflict, Report, Status
from lightning_inplace.session import Session
from lightning_inplace.tracking.observer import Observer

if TYPE_CHECKING:
    from lightning_inplace.callback.guard import InplaceGuard


class GuardedFit:
    def __init__(self, guard: "InplaceGuard", trainer: Trainer, report: Report, patches: dict[str, Any] | None) -> None:
        self._guard, self.trainer, self.model, self.report = guard, trainer, trainer.lightning_module, report
        self.fix, self.profile = guard.fix, guard.profile
        self.session = Session(self.model, report, check_silent=guard.check_silent, model_is_step=True)
        self.session.offers_patch = not self.fix and not strategies.cannot_replay(trainer)
        self.patches = PatchSet(self.model)
        self.ranks = Ranks(trainer.world_size)
        self.cannot_replay = strategies.cannot_replay(trainer)
        self.generators = keeping.generators_of(self.model)  # a search before every step would be slow
        self.steps_done = self.batch_index = 0
        self.is_tracking = guard.steps > 0
        self._publisher = publisher_for(trainer, guard.dirpath)
        self._lasting_fix = LastingFix(self.model, self.session)
        self._step_kwargs: dict[str, Any] = {}
        self._backward_is_lightnings = False
        self._unwrap: Callable[[], None] | None = None
        if name := internals.missing_name(trainer):
            self._note(f"this Lightning has no {name}, so only the tracked steps are diagnosed, and none is repaired")
        else:
            self._unwrap = internals.wrap_steps(trainer, self._run_step)
            if patches and self.fix:
                self._resume_patches(patches)

    def batch_started(self, batch: object, batch_index: int) -> None:
        self.batch_index = batch_index
        if self.is_tracking:
            self.report.tracked_batches += 1
            self.session.next_batch()
            if self._unwrap is None:
                self.session.when = self.when()
                self.session.prepare(batch=tensors_of_batch(batch)).start()

    def batch_ended(self) -> None:
        trainer = self.trainer
        stepped = (self.batch_index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        self.steps_done += stepped
        if not self.is_tracking:
            return
        self.session.stop()
        if self._unwrap is None:
            self.step_succeeded(self.session.take_findings().conflicts)
        if stepped and trainer.is_global_zero:
            self._publisher.chart(self.session.history.latest, trainer.global_step - 1)
        if self.steps_done >= self._guard.steps:
            self._end_tracking()

    def backward_is_next(self) -> None:
        self._backward_is_lightnings = True

    def take_backward_notice(self) -> bool:
        notice, self._backward_is_lightnings = self._backward_is_lightnings, False
        return notice

    def when(self) -> str:
        return f"epoch {self.trainer.current_epoch}, batch {self.batch_index}"

    def repair_observers(self) -> list[Observer]:
        return [self._lasting_fix.watch_retry(self._step_kwargs)] if self.trainer.is_global_zero else []

    def step_succeeded(self, conflicts: list[Conflict]) -> None:
        if self.is_tracking and self._unwrap is not None and self.session.ledger.saves:
            # Part of the graph has outlived the step, so the optimizer's writes may matter to the next.
            self.session.prepare().start()
        if conflicts and (new := self.session.record(conflicts)):
            self._publish()
            self.session.warn_of([each for each in new if not each.ranks or self.trainer.global_rank == each.ranks[0]])

    def step_repaired(self, conflicts: list[Conflict], earlier: dict[Rule, int], extra_bytes: dict[Rule, int]) -> None:
        for rule in self.patches.rules.keys() - earlier.keys():
            self.patches.rules[rule] = extra_bytes.get(rule, 0)
        found = distinct([conflict for conflict in conflicts if conflict.patchable])
        self.session.record(found)
        self.report.status = Status.REPAIRED.value
        if self.trainer.is_global_zero:
            self._update_diff()
        path = self._publish()
        if self.trainer.is_global_zero:
            lines = [f"lightning-inplace: {describe(found)}\n"] if found else []
            lines += [patch_text(self.patches.patches(leaving_out=earlier))]
            lines += ["  The step was run again, and training goes on."]
            lines += [f"  report   {short_path(path)}"] if path else []
            lines += self._lasting_fix.notice(path and f"{self._publisher.folder}/{DIFF}")
            say("\n".join(lines))

    def step_failed(
        self, conflicts: list[Conflict], torch_message: str, notes: list[str], writer: int
    ) -> InplaceError | None:
        """The error to raise, or None if there is no diagnosis."""
        found = distinct(conflicts)
        self.session.record(found)
        self.report.status = Status.FAILED.value
        self.report.notes += notes if found else [torch_message, *notes]
        path = self._publish(writer)
        where = [f"the report is in {short_path(path)}"] if path else []
        return self.session.error(found, torch_message, [*notes, *where]) if found else None

    def close(self, error: BaseException | None) -> None:
        self.session.stop()
        if self._unwrap is not None:
            self._unwrap()
        if error is None:
            if self.is_tracking or not self._guard.steps:
                self._end_tracking()
        elif self.report.status != Status.FAILED:
            if is_inplace_error(error) and (conflicts := self.session.take_findings().conflicts):
                self.session.record(conflicts)
                self.report.status = Status.FAILED.value
                self._publish(self.trainer.global_rank)
            elif self.trainer.world_size == 1:  # else another rank may have failed first, and written the report
                self._publish()

    def _run_step(self, step: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        if self._guard not in vars(self.trainer)["callbacks"]:  # a Tuner has swapped the callbacks out
            return step()
        self.session.stop()
        self.session.when = self.when()
        self._step_kwargs, rules_before = kwargs, len(self.patches.rules)
        try:
            return Step(self, step, kwargs).run()
        finally:
            self._step_kwargs = {}
            if len(self.patches.rules) != rules_before:
                gc.collect()  # the failed attempts' tracebacks hold their snapshot in a cycle

    def _update_diff(self) -> None:
        fix, report, publisher = self._lasting_fix, self.report, self._publisher
        report.notes = [note for note in report.notes if note != fix.note]
        with never_raises("make fix.diff"):
            fix.update(self.patches.rules)
        report.notes += [fix.note] if fix.note else []
        publisher.diff_bytes, report.diff = (fix.diff.content, fix.diff.text) if fix.diff else (b"", "")

    def _resume_patches(self, state: dict[str, Any]) -> None:
        with never_raises("restore the checkpoint's patches"):
            self.patches.load(state)
        self.report.patches = self.patches.patches()
        if self.report.patches:
            self.report.status = Status.REPAIRED.value
            if self.trainer.is_global_zero:
                say(f"lightning-inplace: earlier patches are in force again\n{patch_text(self.report.patches)}")

    def _end_tracking(self) -> None:
        self.is_tracking = False
        path, report = self._publish(), self.report
        if self.trainer.is_global_zero and report.status == Status.OK:
            checked = f"{plural(self.steps_done, 'step')} ({plural(len(report.audit), 'in-place site')})"
            text = f"no fault in {checked}" if self._guard.steps else "no step was tracked, and none failed"
            say(f"lightning-inplace: {text}" + (f"; see {short_path(path)}" if path else ""))

    def _publish(self, writer: int = 0) -> str | None:
        with never_raises("complete its report"):
            self.session.complete_report()
            self.report.patches = self.patches.patches()
        if self.trainer.global_rank != writer:
            return None
        self._guard.hand_over(self.report, self.patches.state())
        return self._publisher.publish(self.report, self.trainer.global_step)

    def _note(self, note: str) -> None:
        self.report.notes.append(note)
        if self.trainer.is_global_zero:
            say(f"lightning-inplace: {note}")
