"""Runs a failed step again: to repair what no backup can reach, or to find the lines of an error that ends the run."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.distributed import NeedsOtherRanks
from lightning_inplace._torch.state import CAN_RUN_EAGERLY, without_function_modes
from lightning_inplace.diagnosis.kinds import is_patchable
from lightning_inplace.errors import InplaceError, shortened
from lightning_inplace.integrations.lightning import internals, keeping, strategies
from lightning_inplace.integrations.lightning.other_callbacks import OutsideState, hooks_inside_a_step, hooks_sent_to
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.integrations.lightning.vote import Vote
from lightning_inplace.output.notices import say
from lightning_inplace.repair.retry.bookmark import Bookmark
from lightning_inplace.repair.retry.kept_tensor import Part
from lightning_inplace.repair.retry.snapshot import Snapshot
from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Action
from lightning_inplace.run.findings import Failure
from lightning_inplace.run.run import Phase, Run, StepResult
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Fault

_CANNOT_RUN_EAGERLY = "to run compiled code eagerly takes torch 2.6 or later"
_DID_NOT_FAIL = "the step did not fail when it ran again"
_OTHER_LOSS = "the step gave another loss when it ran again, so it depends on state that could not be restored"
# Some of a GPU's kernels add in no fixed order, so there the last bits of a loss may differ.
_DEVICE_TOLERANCE = 2e-6


class AnotherRankFailed(BaseException):
    """Unwinds a step that is going to run again. The user's `except Exception` must not catch it."""


class _Refusal(Exception):
    """Why the step cannot run again, or be repaired. The text is empty if the diagnosis says it all."""


@dataclass
class Step:
    """Lightning's function for one step, and what was kept before it ran.

    Attributes:
        before: The state to run it again from, if there is one.
        outside: Set if that state is whole enough for a repair.
        vote: Set if ranks may run it again together.
        losses: Those of the latest attempt, if it may be repaired.
    """

    function: Callable[[], Any]
    batch: object
    index: int
    before: Snapshot | Bookmark | None = None
    outside: OutsideState | None = None
    vote: Vote | None = None
    losses: list[Tensor] = field(default_factory=list)
    is_retried: bool = False


@dataclass
class Recovery:
    """The result of a step that was repaired after all, or else the error to raise and the notes for its message."""

    value: Any = None
    error: BaseException | None = None
    notes: tuple[str, ...] = ()


class _Forewarning(Observer):
    """A retry comes to each line by another stack, so it must be told which lines wrote with no sign of that."""

    def __init__(self, faults: list[Fault]) -> None:
        sites = (write.place.call_site for fault in faults for write in fault.writes)
        self._keys = {site.key for site in sites if site.has_written_unannounced}

    def starting(self, operation: Operation) -> None:
        site = operation.place.call_site
        site.has_written_unannounced |= site.key in self._keys


class Retry:
    """Deals with one failed step. If `failed` has no error, another rank has stopped it."""

    def __init__(self, run: Run, trainer: Trainer, step: Step, failed: StepResult) -> None:
        self._run = run
        self._trainer = trainer
        self._step = step
        self._failed = failed
        self._has_peers = trainer.world_size > 1
        self._is_late = run.phase is not Phase.TRACKING
        self._vote = Vote(None)
        self._after: Snapshot | None = None  # the state that the failure left
        self._diagnosis: tuple[InplaceError, Failure] | None = None
        self._is_diagnosed = False
        self._notes: list[str] = []

    def recover(self) -> Recovery:
        run = self._run
        failed = self._failed
        self._step.is_retried = True
        self._keep_diagnosis(failed)
        # The graph is read now, since a retry lets go of it.
        hints = run.graph_hints(failed.error) if failed.error is not None and self._diagnosis is None else []
        if self._is_worth_repairing():
            try:
                return Recovery(self._repair())
            except _Refusal as refusal:
                self._notes += [f"not repaired: {refusal}"] if str(refusal) else []
        if failed.error is not None and not self._is_diagnosed and not self._has_both_lines():
            self._diagnose()
        if self._after is not None:
            with run.records.gaps.guarding("undo its retry"):
                strategies.reset(self._trainer)
                self._after.restore()
        return Recovery(error=self._error(), notes=(*(hints if self._diagnosis is None else ()), *self._notes))

    def _is_worth_repairing(self) -> bool:
        """In eager code the repair was on all along, so only a write that came too suddenly for it is left."""
        if not self._run.options.fix or self._is_late:
            return False
        if not self._is_diagnosed or self._diagnosis is None:
            return True
        faults = [fault for fault in self._diagnosis[1].faults if not fault.possible]
        is_mendable = all(fault.save and is_patchable(fault) for fault in faults)
        if not all(fault.writes for fault in faults):
            return is_mendable and self._run.recorders.repairer.expect_unseen_writes(faults)
        return is_mendable and not all(fault.had_backup for fault in faults)

    def _has_both_lines(self) -> bool:
        """The watch may have named them. With no `fix`, it also stands for the wish that no later step runs twice."""
        options = self._run.options
        is_named = self._diagnosis is not None and not self._failed.met_compiled
        return options.watch and self._is_late and (is_named or not options.fix)

    def _repair(self) -> Any:
        step = self._step
        patches = self._run.findings.patching.patches
        before = self._check_retry()
        if self._has_peers:
            if step.vote is None or not step.vote.stop():
                raise _Refusal("the other ranks have gone on, and wait in a collective that this one did not reach")
            self._vote = step.vote
        self._agree("the state before the step could not be kept" if step.outside is None else None)
        assert step.outside is not None
        assert isinstance(before, Snapshot)
        self._agree_that_nothing_is_lost(*(part.value for part in before.lost()), step.outside.lost())
        self._agree(strategies.why_no_repair_by_retry(self._trainer, step.index))
        is_compiled = self._any_rank(self._failed.met_compiled)
        expected_losses = step.losses
        step.losses = []
        step.outside.begin_retry()
        self._restore()
        with hooks_sent_to(step.outside.run_hook_once, self._trainer):
            result = self._attempt()
        self._agree("" if result.error is not None else None)
        self._agree_that_nothing_is_lost(step.outside.lost())
        # Compiled code rounds in other places and draws other random numbers, so its loss says nothing.
        self._agree(None if is_compiled or all(map(_is_same, step.losses, expected_losses)) else _OTHER_LOSS)
        if not self._any_rank(bool(patches.uncommitted)):
            raise _Refusal(f"{_DID_NOT_FAIL}. {self._advice()}")
        if is_compiled:
            patches.runs_eagerly = True
            for rule in sorted(patches.uncommitted, key=lambda rule: not rule.save_is_compiled)[:1]:
                patches.add(Rule(Action.RUN_EAGERLY.value, rule.write, site=rule.site))
        for snapshot in filter(None, (before, self._after)):
            snapshot.stop_copying()
        return result.value

    def _diagnose(self) -> None:
        """Runs the step only to watch it fail, on this rank alone."""
        self._vote = Vote(None)
        if self._has_peers:  # the launcher may kill this process at any moment
            say(f"[rank {self._trainer.global_rank}] RuntimeError: {self._failed.error}")
        try:
            before = self._check_retry()
            if isinstance(before, Snapshot) and Part.LAZY_MODULE in before.lost():
                raise _Refusal("the step initialised a lazy module")
            self._watch_it_fail(skips_hooks=True)
            if not self._is_diagnosed and hooks_inside_a_step(self._trainer):  # the write may be in one of them
                self._watch_it_fail(skips_hooks=False)
            if not self._is_diagnosed:
                raise _Refusal(_DID_NOT_FAIL)
        except _Refusal as refusal:
            self._notes.append(f"no full diagnosis: {refusal}. {self._advice()}")

    def _watch_it_fail(self, skips_hooks: bool) -> None:
        self._restore()
        repairer = self._run.recorders.repairer
        with ExitStack() as stack:
            repairer.mends_new_faults = False
            stack.callback(setattr, repairer, "mends_new_faults", True)
            if skips_hooks:
                stack.enter_context(hooks_sent_to(lambda key, hook: None, self._trainer))
            if self._has_peers:
                stack.enter_context(strategies.alone(self._trainer))
            result = self._attempt()
        _release(result)
        if result.met_compiled and not CAN_RUN_EAGERLY:
            raise _Refusal(_CANNOT_RUN_EAGERLY)

    def _attempt(self) -> StepResult:
        step = self._step
        observers: list[Observer] = [each for each in (step.before, self._after) if isinstance(each, Snapshot)]
        observers += [_Forewarning(self._diagnosis[1].faults)] if self._diagnosis else []
        try:
            result = self._run.step(step.function, step.batch, is_retry=True, observers=observers)
        except NeedsOtherRanks:
            raise _Refusal("the step needs the other ranks, so it cannot run again on one") from None
        except Exception as error:
            raise _Refusal(f"when it ran again, the step raised {type(error).__name__}: {error}") from None
        if result.is_diagnosed:
            self._keep_diagnosis(result)
        return result

    def _keep_diagnosis(self, result: StepResult) -> None:
        failure = self._run.findings.failure
        if isinstance(result.error, InplaceError) and failure is not None:
            if result is not self._failed and self._diagnosis is not None and self._is_late:
                failure.refusals = self._diagnosis[1].refusals or failure.refusals
            self._diagnosis = result.error, failure
            self._is_diagnosed = result.is_diagnosed

    def _check_retry(self) -> Snapshot | Bookmark:
        if self._step.before is None:
            fallback = "a step cannot run again unless its batch is known, which it is not with dataloader_iter"
            raise _Refusal(strategies.why_no_retry(self._trainer) or fallback)
        if self._failed.met_compiled and not CAN_RUN_EAGERLY:
            raise _Refusal(_CANNOT_RUN_EAGERLY)
        return self._step.before

    def _restore(self) -> None:
        """Puts back the state before the step, as far as it was kept."""
        trainer = self._trainer
        step = self._step
        assert step.before is not None
        self._agree(strategies.why_no_retry(trainer))
        _release(self._failed)
        objection = None
        try:
            strategies.reset(trainer)
            if self._after is None:
                self._after = keeping.in_full(trainer, step.batch, step.index, lambda: True)
            internals.close_optimizer_step(trainer)
            step.before.restore()
        except Exception as error:
            objection = f"restoring the state raised {type(error).__name__}: {error}"
        self._run.restart_batch()
        self._agree(objection)

    def _agree(self, objection: str | None) -> None:
        """Raises on every rank if one objects. It is also a barrier."""
        if objections := [each for each in self._share(objection) if each is not None]:
            raise _Refusal(max(objections, key=len))

    def _agree_that_nothing_is_lost(self, *changes: str | None) -> None:
        lost = " and ".join(filter(None, changes))
        self._agree(
            f"the step would have to run again, but it changes {lost}, which cannot be put back" if lost else None
        )

    def _any_rank(self, holds: bool) -> bool:
        return any(self._share(holds))

    def _share(self, item: object) -> list[Any]:
        answers = self._vote.share(item)
        if answers is None:
            raise _Refusal("not all ranks answered")
        return answers

    def _advice(self) -> str:
        return self._run.findings.steps_advice if self._is_late else "Run once without torch.compile to get the lines."

    def _error(self) -> BaseException:
        findings = self._run.findings
        first = self._failed.error
        if self._diagnosis is None:
            findings.discard()
            error = first or RuntimeError(
                "another rank has failed with an in-place error. Its output has the diagnosis"
            )
        else:
            error, failure = self._diagnosis
            findings.reinstate(failure, error)
            is_out_of_reach = all(is_patchable(fault) or fault.possible for fault in failure.faults)
            if self._run.options.fix and self._is_late and is_out_of_reach:
                failure.refusals = ["not repaired: after the tracked steps, no copy can be made before this write."]
                failure.hints = [*dict.fromkeys([*failure.hints, findings.steps_advice])]
        return error.with_traceback(shortened((first or error).__traceback__, error))


def note_loss(step: Step, loss: Tensor, run: Run) -> None:
    """Lightning is about to call backward."""
    if step.outside is not None:
        with without_function_modes():
            step.losses.append(loss.detach().clone())
    is_first_backward = not step.is_retried and len(step.losses) == 1
    if step.vote and is_first_backward and not step.vote.may_begin_backward(waits=run.recorders.skipped_compiled):
        raise AnotherRankFailed


def _is_same(loss: Tensor, expected: Tensor) -> bool:
    if loss.shape != expected.shape or loss.dtype != expected.dtype:
        return False
    return torch.allclose(loss, expected, rtol=0.0 if loss.is_cpu else _DEVICE_TOLERANCE, atol=0.0, equal_nan=True)


def _release(result: StepResult) -> None:
    """Lets go of an attempt's graph, which its value and its traceback hold."""
    result.value = None
    error: BaseException | None = result.error
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018 - before Python 3.13, an earlier look left a copy, which this renews
        error = error.__context__
