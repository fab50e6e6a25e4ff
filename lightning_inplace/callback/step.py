"""One training step: run it, and if it fails, diagnose it, patch it and run it again."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_inplace.callback import internals, keeping, strategies
from lightning_inplace.callback.attempt import PATIENCE_WITH_FIX_SECONDS, Attempt, Ballot, Outcome, Sight
from lightning_inplace.callback.publishing import say
from lightning_inplace.errors import add_advice, is_inplace_error, without_own_frames
from lightning_inplace.output.files import never_raises
from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.repair.snapshot import BATCH, Snapshot
from lightning_inplace.report import Action, Conflict, Kind
from lightning_inplace.tracking.observer import Observer

if TYPE_CHECKING:
    from lightning_inplace.callback.fit import GuardedFit

MOST_RETRIES = 100
_LATE_PATIENCE_SECONDS = 3.0


class _GiveUp(Exception):
    """Why the step cannot be replayed or repaired. The text is empty if the diagnosis says it all."""


class Step:
    def __init__(self, fit: "GuardedFit", step: Callable[[], Any], kwargs: dict[str, Any]) -> None:
        self._fit, self._trainer, self._step, self._kwargs = fit, fit.trainer, step, kwargs
        self._tracked = fit.is_tracking
        self._sight = Sight.TRACKED if self._tracked else Sight.PATCHES
        # After the tracked steps a healthy step says nothing to other ranks, so a failing rank is on its own.
        self._together = fit.ranks.connected and self._tracked and not fit.cannot_replay
        self._alone = fit.trainer.world_size > 1 and not self._together
        self._conflicts: list[Conflict] = []
        self._before: Snapshot | None = None
        if "batch" in kwargs and not fit.cannot_replay:
            if fit.fix and not self._alone:
                self._before = keeping.for_retry(fit.trainer, kwargs["batch"], fit.batch_index, self._tracked)
            else:
                self._before = keeping.for_diagnosis(fit.trainer, kwargs["batch"], fit.generators)

    def run(self) -> Any:
        fit = self._fit
        if self._tracked or fit.patches.rules:
            outcome = self._attempt(self._sight)
        else:
            try:
                return self._step()
            except RuntimeError as error:
                if not is_inplace_error(error):
                    raise
                ballot = Ballot(self._trainer.global_rank, torch_message=str(error), diagnosed=False)
                outcome = Outcome([ballot], error=error)
        if outcome.crash:
            raise RuntimeError(f"another rank has failed, with {outcome.crash}")
        if not outcome.completed or (fit.fix and outcome.findings.remedies):
            outcome = self._recover(outcome)
        fit.step_succeeded(outcome.findings.conflicts)
        return outcome.result

    def _attempt(self, sight: Sight, *observers: Observer, profile: bool = True) -> Outcome:
        before = self._before
        if before is not None and self._fit.fix and sight is not Sight.PATCHES:
            before.watch_arrays()
            observers = (before, *observers)
        attempt = Attempt(self._fit, sight, self._together, observers)
        outcome = attempt.run(self._step, self._kwargs, profile and self._tracked and self._fit.profile)
        if before is not None and not attempt.saw_everything:
            before.has_missed_a_run = True
        return outcome

    def _recover(self, first: Outcome) -> Outcome:
        fit = self._fit
        diagnosis = first if first.diagnosed else self._diagnose_by_replay(first)
        self._conflicts += diagnosis.findings.conflicts
        earlier, notes = dict(fit.patches.rules), []
        if fit.fix:
            try:
                outcome = self._repair(diagnosis)
            except _GiveUp as reason:
                fit.patches.revert_to(earlier)
                notes = [f"not repaired: {reason}"] if str(reason) else []
            else:
                fit.step_repaired(self._conflicts, earlier, outcome.extra_bytes)
                return outcome
        if first.completed:  # a silent fault, so the step must stand as PyTorch ran it
            fit.report.notes += [note for note in notes if note not in fit.report.notes]
            return first if first.result is not None else self._run_again()
        self._fail(first, diagnosis, notes)

    def _run_again(self) -> Outcome:
        try:
            self._restore()
        except _GiveUp as reason:
            raise RuntimeError(f"lightning-inplace could not undo a failed repair: {reason}") from None
        outcome = self._attempt(self._sight)
        if outcome.error is not None:
            raise outcome.error
        return outcome

    def _repair(self, outcome: Outcome) -> Outcome:
        fit, patches = self._fit, self._fit.patches
        for _ in range(MOST_RETRIES):
            remedies = outcome.findings.remedies
            if not all(remedy.switch or remedy.copies for remedy in remedies):
                raise _GiveUp
            self._check_restorable(outcome)
            if not patches.advance(remedies, outcome.rejected):
                raise _GiveUp("the patch did not help, and is undone")
            outcome = self._retry(outcome, Sight.REPLAY, *fit.repair_observers())
            if outcome.completed and not outcome.findings.remedies:
                return self._as_compiled(outcome) if outcome.compiled else outcome
            if not outcome.diagnosed:
                raise _GiveUp(f"the retry failed with: {outcome.torch_message}")
            self._conflicts += outcome.findings.conflicts
            if any(rule.write_was_refused for rule in outcome.rejected):
                raise _GiveUp("other code reads the tensor afterwards, so inplace=False could change the model")
        raise _GiveUp(f"there were still new faults after {MOST_RETRIES} retries")

    def _as_compiled(self, eager: Outcome) -> Outcome:
        """The patches work in eager code. The step that counts is run compiled, if they work there as well."""
        patches = self._fit.patches
        if patches.has(Action.RUN_EAGERLY):
            return eager
        # If a patch for a silent fault missed, no error would show it.
        is_checked = not any(conflict.silent and conflict.patchable for conflict in self._conflicts)
        outcome = self._retry(eager, self._sight) if is_checked else eager
        if not (is_checked and outcome.completed):
            write = self._conflicts[0].write
            patches.add(Rule(Action.RUN_EAGERLY.value, Spot(write.module, write.op, "", write.line), site=write))
            outcome = self._retry(outcome, Sight.REPLAY)
            if not outcome.completed:
                raise _GiveUp("the patch did not help, and is undone")
        outcome.extra_bytes = eager.extra_bytes
        return outcome

    def _retry(self, previous: Outcome, sight: Sight, *observers: Observer) -> Outcome:
        self._check_restorable(previous)
        previous.release()
        self._restore()
        outcome = self._attempt(sight, *observers)
        if outcome.crash:
            raise _GiveUp(f"the retry raised {outcome.crash}")
        return outcome

    def _check_restorable(self, outcome: Outcome) -> None:
        self._check_replayable(outcome)
        if self._alone:
            raise _GiveUp(f"with several ranks only tracked steps are retried. {self._steps_advice()}")
        assert self._before is not None
        lost = " and ".join(self._before.lost())
        advice = "" if self._tracked else f" {self._steps_advice()}"
        self._agree(lost and f"the step has already changed {lost}, which cannot be restored.{advice}")

    def _check_replayable(self, outcome: Outcome) -> None:
        if self._before is None:
            raise _GiveUp(self._fit.cannot_replay or "a step that takes dataloader_iter cannot run again")
        if not outcome.all_heard:
            raise _GiveUp("the other ranks are waiting in a collective that this one did not reach")
        self._agree(strategies.cannot_replay(self._trainer))

    def _agree(self, objection: str | None) -> None:
        """Raises on every rank if one objects. It is also a barrier."""
        objections = [objection] if objection else []
        if self._together:
            objections, all_heard = self._fit.ranks.round().share(objection or None, PATIENCE_WITH_FIX_SECONDS)
            objections += [] if all_heard else ["not all ranks answered"]
        if objections:
            raise _GiveUp(min(objections))

    def _restore(self) -> None:
        assert self._before is not None
        objection = None
        try:
            internals.close_optimizer_step(self._trainer)
            strategies.reset(self._trainer)
            self._before.restore()
            self._fit.patches.set_flags()
        except Exception as error:
            objection = f"restoring the state raised {type(error).__name__}: {error}"
        self._agree(objection)

    def _diagnose_by_replay(self, failed: Outcome) -> Outcome:
        if self._alone:  # the launcher may kill this process at any moment
            say(f"[rank {self._trainer.global_rank}] RuntimeError: {failed.torch_message}")
        try:
            replay = self._replay(failed)
            if replay.torch_message and replay.diagnosed:
                return replay
            reason = f"the replay raised {replay.crash}" if replay.crash else "the replay did not fail"
        except _GiveUp as obstacle:
            reason = str(obstacle)
        except Exception as error:
            reason = f"the replay raised {type(error).__name__}: {error}"
        if reason.startswith(f"the replay raised {strategies.NeedsOtherRanks.__name__}"):
            reason = "the step needs the other ranks, so it cannot be replayed on one"
        advice = "Run once without torch.compile to get the lines." if self._tracked else self._steps_advice()
        self._fail(failed, failed, [f"no full diagnosis: {reason}. {advice}"])

    def _replay(self, failed: Outcome) -> Outcome:
        """Runs the step only to watch it, and leaves everything as the failure left it."""
        self._check_replayable(failed)
        assert self._before is not None
        self._agree("the step changed a batch too large to copy" if BATCH in self._before.lost() else None)
        self._before.has_missed_a_run = True
        failed.release()
        strategies.reset(self._trainer)
        after = keeping.for_retry(self._trainer, self._kwargs["batch"], self._fit.batch_index, optimizers=True)
        try:
            self._restore()
            with ExitStack() as stack:
                if self._alone:
                    stack.enter_context(strategies.alone(self._trainer))
                replay = self._attempt(Sight.REPLAY, after, profile=False)
            replay.release()
            return replay
        finally:
            with never_raises("undo its replay"):
                strategies.reset(self._trainer)
                after.restore()

    def _steps_advice(self) -> str:
        steps = self._fit.steps_done + 1
        return f"InplaceGuard(steps={steps}), or LIGHTNING_INPLACE_STEPS={steps}, would track this step."

    def _fail(self, first: Outcome, diagnosis: Outcome, notes: list[str]) -> NoReturn:
        fit, ballots = self._fit, diagnosis.ballots
        conflicts = self._conflicts or diagnosis.findings.conflicts
        if self._alone:
            ballots, _ = fit.ranks.round("late").share(ballots[0], _LATE_PATIENCE_SECONDS)
            conflicts = [conflict for ballot in ballots for conflict in ballot.findings.conflicts]
        if not self._tracked and any(each.kind == Kind.UNSEEN and each.save is None for each in conflicts):
            notes.append(self._steps_advice())
        # The first rank writes the report, unless it is stuck in a collective.
        everyone = self._together and diagnosis.all_heard
        writer = 0 if everyone else min(ballot.rank for ballot in ballots)
        error: BaseException | None
        error = fit.step_failed(conflicts, first.torch_message or diagnosis.torch_message, notes, writer)
        fit.ranks.part(self._trainer.world_size if everyone else len(ballots), _LATE_PATIENCE_SECONDS)
        if error is None:
            error = first.error or RuntimeError(first.torch_message)
            add_advice(error, " ".join(notes))
            raise error
        raise error.with_traceback(without_own_frames(first.error.__traceback__ if first.error else None)) from None
