"""Runs a failed step again, for what repair inside the step cannot reach: a late fault, or one in compiled code."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from lightning_inplace._torch.distributed import NeedsOtherRanks
from lightning_inplace._torch.state import CAN_RUN_EAGERLY
from lightning_inplace.diagnosis.kinds import is_patchable, why_not_repaired
from lightning_inplace.errors import InplaceError, shortened
from lightning_inplace.integrations.lightning import internals, keeping, strategies
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.integrations.lightning.step import Attempt, Step, may_replay
from lightning_inplace.integrations.lightning.vote import Vote
from lightning_inplace.output.notices import say
from lightning_inplace.repair.batch import BATCH
from lightning_inplace.repair.replay.snapshot import LAZY_MODULE, Snapshot
from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Action, Kind
from lightning_inplace.run.life_cycle import Run

# Each replay for a repair must add a patch, and one replay nearly always adds them all.
_MOST_REPLAYS = 20
_CANNOT_RUN_EAGERLY = "to replay compiled code takes torch 2.6 or later"
_OTHER_LOSS = "the replay gave another loss, so the step depends on state that could not be restored"


class _Refusal(Exception):
    """Why the step cannot be replayed or repaired. The text is empty if the diagnosis says it all."""


@dataclass
class Recovery:
    """The result of a step that was repaired after all, or else the error to raise and the notes for its message."""

    result: Any = None
    error: BaseException | None = None
    notes: tuple[str, ...] = ()


class Replay:
    """Deals with one failed step. `before` is the state to run it again from, or None if there is none."""

    def __init__(
        self, run: Run, trainer: Trainer, step: Step, before: Snapshot | None, vote: Vote | None, batch_index: int
    ) -> None:
        self._run, self._trainer, self._step, self._before = run, trainer, step, before
        self._shared_vote, self._vote, self._batch_index = vote, Vote(None), batch_index
        self._has_peers = trainer.world_size > 1
        self._after: Snapshot | None = None  # the state that the failure left
        self._diagnosis: Attempt | None = None
        self._watched: Attempt | None = None  # the failed attempt, if the watch has diagnosed it
        self._has_compiled_code = False
        self._notes: list[str] = []
        self._hints: list[str] = []

    def recover(self, failed: Attempt) -> Recovery:
        run = self._run
        self._diagnosis, self._has_compiled_code = failed if failed.is_diagnosed else None, failed.met_compiled
        self._watched = failed if run.is_watching and isinstance(failed.error, InplaceError) else None
        if not may_replay(run):
            return Recovery(error=self._error_for(failed), notes=tuple(self._notes))
        if failed.error is not None and not isinstance(failed.error, InplaceError):
            self._hints = run.graph_hints(failed.error)  # now, since a replay lets go of the graph
        # Ranks can replay only together, and only for a repair. A process that is alone first watches the step fail
        # again, which also shows what the failed attempt has changed unseen.
        if self._diagnosis is None and not self._has_peers:
            self._diagnose(failed)
        if run.options.fix and self._is_worth_replaying(failed):
            try:
                return Recovery(self._repair(failed))
            except _Refusal as refusal:
                self._notes += [f"not repaired: {refusal}"] if str(refusal) else []
        if self._diagnosis is None and self._has_peers and failed.error is not None and self._watched is None:
            self._diagnose(failed)
        if self._after is not None:
            with run.gaps.guarding("undo its replay"):
                strategies.reset(self._trainer)
                self._after.restore()
        return Recovery(error=self._error_for(failed), notes=tuple(self._notes))

    def _is_worth_replaying(self, failed: Attempt) -> bool:
        failure = self._run.findings.failure
        if self._diagnosis is None or failure is None:
            return self._has_peers
        if failed.is_diagnosed:  # repair was on all along, so only a write that came too suddenly for it is left
            return self._copy_at_once()
        obstacles = [why_not_repaired(fault) for fault in failure.faults if not (is_patchable(fault) or fault.possible)]
        self._notes += [f"not repaired: {obstacle}" for obstacle in dict.fromkeys(obstacles)]
        return not obstacles

    def _repair(self, failed: Attempt) -> Any:
        run = self._run
        self._check_replayable()
        if self._has_peers:
            if self._shared_vote is None:
                raise _Refusal(f"with several ranks, only a tracked step can run again. {run.steps_advice}")
            if not self._shared_vote.stop():
                raise _Refusal("the other ranks have gone on, and wait in a collective that this one did not reach")
            self._vote = self._shared_vote
        eager = self._search(failed)
        if not self._any_rank(run.mending.has_changed):
            raise _Refusal(f"the replay did not fail. {self._advice()}")
        if self._any_rank(eager.met_compiled or self._has_compiled_code):
            return self._run_as_compiled(failed, eager)
        # With no loss to reproduce, the replay must reproduce its own. A manual step has stepped its optimizers by now.
        if self._any_rank(not failed.losses and self._trainer.lightning_module.automatic_optimization):
            return self._rerun(eager, eager).result
        return eager.result

    def _search(self, failed: Attempt) -> Attempt:
        """Replays the step eagerly, with repair on, until it passes."""
        # Compiled code rounds in other places, and draws other random numbers. Its later run is compared instead.
        attempt, expected = failed, () if self._has_compiled_code else failed.losses
        for _ in range(_MOST_REPLAYS):
            self._restore(attempt)
            attempt = self._attempt(as_replay=True, expected_losses=expected)
            self._diagnosis = attempt if attempt.is_diagnosed else self._diagnosis
            can_go_on = attempt.is_complete or self._copy_at_once()
            self._agree(_OTHER_LOSS if attempt.differs else None if can_go_on else "")
            if not self._any_rank(not attempt.is_complete):
                return attempt
        raise _Refusal(f"there were still new faults after {_MOST_REPLAYS} replays")

    def _run_as_compiled(self, failed: Attempt, eager: Attempt) -> Any:
        """The patches work in eager code. The step that counts is run compiled, if they can work there as well."""
        run, patches = self._run, self._run.patches
        run.mending.switch_flags()
        new = [rule for rule in patches.in_force if rule not in run.mending.rules_before_batch]
        has_silent = any(conflict.silent and conflict.repaired for conflict in run.findings.new_in_batch)
        # A patch for a silent fault could miss in compiled code, and no error would show it.
        if not self._any_rank(has_silent or any(rule.save_is_compiled and rule.slot is not None for rule in new)):
            self._restore(eager)
            compiled = self._attempt(searches=False, expected_losses=failed.losses)
            self._agree(_OTHER_LOSS if compiled.differs else None)
            if not self._any_rank(not compiled.is_complete):
                return compiled.result
            compiled.release()
        culprit = next((rule for rule in new if rule.save_is_compiled), next(iter(patches.rules)))
        patches.add(Rule(Action.RUN_EAGERLY.value, culprit.write, site=culprit.site))
        return self._rerun(eager, eager).result

    def _rerun(self, previous: Attempt, reference: Attempt) -> Attempt:
        self._restore(previous)
        attempt = self._attempt(searches=False, expected_losses=reference.losses)
        self._agree(_OTHER_LOSS if attempt.differs else None if attempt.is_complete else "the patch did not help")
        return attempt

    def _diagnose(self, failed: Attempt) -> None:
        """Runs the step only to watch it, on this rank alone."""
        run, self._vote = self._run, Vote(None)
        if self._has_peers:  # the launcher may kill this process at any moment
            say(f"[rank {self._trainer.global_rank}] RuntimeError: {failed.error}")
        try:
            self._check_replayable()
            if self._before is not None and BATCH in self._before.lost():
                raise _Refusal("the step changed a batch too large to copy")
            if self._before is not None and LAZY_MODULE in self._before.lost():
                raise _Refusal(f"the step initialised {LAZY_MODULE}")
            self._restore(failed, exactly=False)
            with strategies.alone(self._trainer) if self._has_peers else nullcontext():
                replay = self._attempt(as_replay=True, searches=False)
            replay.release()
            if replay.met_compiled and not CAN_RUN_EAGERLY:
                raise _Refusal(_CANNOT_RUN_EAGERLY)
            if not replay.is_diagnosed:
                raise _Refusal("the replay did not fail")
            self._diagnosis, self._has_compiled_code = replay, replay.met_compiled
        except _Refusal as refusal:
            run.findings.discard()
            outcome = "no full diagnosis" if self._watched is None else "not repaired"
            self._notes.append(f"{outcome}: {refusal}. {self._advice()}")

    def _attempt(self, **options: Any) -> Attempt:
        observers = [snapshot for snapshot in (self._before, self._after) if snapshot is not None]
        if self._before is not None:
            self._before.watch_arrays()
        try:
            return self._step.attempt(observers, **options)
        except NeedsOtherRanks:
            raise _Refusal("the step needs the other ranks, so it cannot be replayed on one") from None
        except Exception as error:
            raise _Refusal(f"the replay raised {type(error).__name__}: {error}") from None

    def _check_replayable(self) -> None:
        if self._before is None or self._step.batch_copy is None:
            fallback = "a step cannot run again unless its batch is known, which it is not with dataloader_iter"
            raise _Refusal(strategies.cannot_replay(self._trainer) or fallback)
        if self._has_compiled_code and not CAN_RUN_EAGERLY:
            raise _Refusal(_CANNOT_RUN_EAGERLY)

    def _restore(self, previous: Attempt, exactly: bool = True) -> None:
        """Puts back the state before the step. Unless it must be done `exactly`, what is lost is left as it is."""
        trainer, before = self._trainer, self._before
        assert before is not None
        lost = " and ".join(before.lost()) if exactly else ""
        advice = "" if self._run.is_tracking else f" {self._run.steps_advice}"
        objection = f"the step has already changed {lost}, which cannot be restored.{advice}" if lost else None
        if exactly:
            objection = objection or strategies.cannot_repair_by_replay(trainer, self._batch_index)
        self._agree(objection or strategies.cannot_replay(trainer))
        previous.release()
        objection = None
        try:
            strategies.reset(trainer)
            if self._after is None:
                self._after = keeping.after_failure(trainer, self._step, self._batch_index)
            internals.close_optimizer_step(trainer)
            before.restore()
            self._run.patches.set_flags()
        except Exception as error:
            objection = f"restoring the state raised {type(error).__name__}: {error}"
        self._run.restart_batch()
        self._agree(objection)

    def _copy_at_once(self) -> bool:
        failure = self._run.findings.failure
        return failure is not None and self._run.mending.copy_at_once(failure.faults)

    def _agree(self, objection: str | None) -> None:
        """Raises on every rank if one objects. It is also a barrier."""
        answers = self._vote.share(objection)
        objections = ["not all ranks answered"] if answers is None else [each for each in answers if each is not None]
        if objections:
            raise _Refusal(max(objections, key=len))

    def _any_rank(self, holds: bool) -> bool:
        answers = self._vote.share(holds)
        if answers is None:
            raise _Refusal("not all ranks answered")
        return any(answers)

    def _advice(self) -> str:
        return "Run once without torch.compile to get the lines." if self._run.is_tracking else self._run.steps_advice

    def _error_for(self, failed: Attempt) -> BaseException:
        self._diagnosis = self._diagnosis or self._watched
        error = self._diagnosis.error if self._diagnosis else failed.error
        if error is None:
            return RuntimeError("another rank has failed with an in-place error. Its output has the diagnosis")
        if self._diagnosis is not None and isinstance(error, InplaceError):
            self._run.findings.reinstate(error)
        elif isinstance(error, InplaceError):  # it is only a part of the truth
            self._run.findings.discard()
            error = RuntimeError(error.torch_message)
        if self._diagnosis is None:
            self._notes[:0] = self._hints
        is_unseen = isinstance(error, InplaceError) and any(
            each.kind == Kind.UNSEEN and not each.save for each in error.conflicts
        )
        if is_unseen and not self._run.is_tracking:
            self._notes.append(self._run.steps_advice)
        return error.with_traceback(shortened((failed.error or error).__traceback__, error))
