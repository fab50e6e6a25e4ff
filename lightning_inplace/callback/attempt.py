"""Runs a step once, and says how that went on every rank."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch

from lightning_inplace.callback import strategies
from lightning_inplace.callback.ranks import Round
from lightning_inplace.errors import InplaceError, is_inplace_error
from lightning_inplace.repair.copying import tensors_of_batch
from lightning_inplace.repair.patcher import Patcher
from lightning_inplace.repair.private_batch import PrivateBatch
from lightning_inplace.repair.rules import Rule
from lightning_inplace.repair.trial import Trial
from lightning_inplace.report import Action
from lightning_inplace.session import Findings
from lightning_inplace.tracking.interception import Interception
from lightning_inplace.tracking.observer import Observer

if TYPE_CHECKING:
    from lightning_inplace.callback.fit import GuardedFit

# How long a failed rank waits for the others, which may be stuck in a collective that it will never join.
PATIENCE_SECONDS = 10.0
PATIENCE_WITH_FIX_SECONDS = 30.0


class Sight(Enum):
    PATCHES = auto()  # only what the patches need
    TRACKED = auto()  # everything but compiled code
    REPLAY = auto()  # everything, with compiled code run eagerly


class _CutShort(BaseException):
    """Unwinds a step that is going to run again. The user's `except Exception` must not catch it."""


@dataclass
class Ballot:
    """One rank's account of an attempt."""

    rank: int
    findings: Findings = field(default_factory=Findings)
    torch_message: str = ""  # set if it failed with an in-place error
    diagnosed: bool = True
    crash: str = ""  # any other exception
    rejected: list[Rule] = field(default_factory=list)
    compiled: bool = False


@dataclass
class Outcome:
    ballots: list[Ballot]
    all_heard: bool = True
    result: Any = None
    error: BaseException | None = None  # this rank's
    extra_bytes: dict[Rule, int] = field(default_factory=dict)

    @property
    def torch_message(self) -> str:
        return next((ballot.torch_message for ballot in self.ballots if ballot.torch_message), "")

    @property
    def crash(self) -> str:
        return next((ballot.crash for ballot in self.ballots if ballot.crash), "")

    @property
    def diagnosed(self) -> bool:
        return all(ballot.diagnosed for ballot in self.ballots)

    @property
    def compiled(self) -> bool:
        return any(ballot.compiled for ballot in self.ballots)

    @property
    def rejected(self) -> list[Rule]:
        return [rule for ballot in self.ballots for rule in ballot.rejected]

    @property
    def findings(self) -> Findings:
        found = [ballot.findings for ballot in self.ballots]
        return Findings([c for each in found for c in each.conflicts], [r for each in found for r in each.remedies])

    @property
    def completed(self) -> bool:
        return not (self.torch_message or self.crash or self.rejected)

    def release(self) -> None:
        """Lets go of the attempt's graph, which its result and its traceback hold."""
        self.result = None
        error = self.error
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


class Attempt:
    """With `together`, all ranks make this attempt, and none enters or leaves backward while another is in trouble."""

    def __init__(self, fit: "GuardedFit", sight: Sight, together: bool, observers: Sequence[Observer] = ()) -> None:
        self._fit, self._sight, self._together = fit, sight, together
        self._round = fit.ranks.round() if together else Round()
        self._observers = list(observers)
        self._interception: Interception | None = None
        self._patcher: Patcher | None = None
        self._trial: Trial | None = None
        self._batch_bytes = 0

    def run(self, step: Callable[[], Any], kwargs: dict[str, Any], profile: bool = False) -> Outcome:
        fit, result, error = self._fit, None, None
        try:
            with ExitStack() as cleanup:
                self._set_up(cleanup, kwargs)
                if self._interception and profile:
                    fit.session.begin_profile()
                result = step()
        except _CutShort:
            pass
        except BaseException as raised:
            error = raised
        ballot = self._ballot(error)
        trouble = error is not None or bool(ballot.rejected)
        news = trouble or ballot.findings.conflicts or (ballot.compiled and self._sight is Sight.REPLAY)
        self._round.post(ballot if news else None, trouble)
        is_replays_crash = self._sight is Sight.REPLAY and isinstance(error, Exception)
        if error is not None and ballot.crash and not is_replays_crash:
            fit.session.end_profile(succeeded=False)
            raise error
        patience = (PATIENCE_WITH_FIX_SECONDS if fit.fix else PATIENCE_SECONDS) if trouble else None
        if profile:
            fit.session.stop_clock()
        ballots, all_heard = self._round.collect(patience)
        outcome = Outcome(sorted(ballots, key=lambda each: each.rank), all_heard, result, error, self._extra_bytes())
        fit.session.end_profile(outcome.completed)
        return outcome

    @property
    def saw_everything(self) -> bool:
        interception = self._interception
        return interception is not None and self._sight is not Sight.PATCHES and not interception.missed_some

    def _set_up(self, cleanup: ExitStack, kwargs: dict[str, Any]) -> None:
        patches, session = self._fit.patches, self._fit.session
        if patches.has(Action.COPY_BATCH) and "batch" in kwargs:
            cleanup.callback(kwargs.__setitem__, "batch", kwargs["batch"])
            private = PrivateBatch(kwargs["batch"])
            cleanup.callback(private.hand_back)
            kwargs["batch"], self._batch_bytes = private.batch, private.nbytes
        if self._sight is Sight.REPLAY or patches.has(Action.RUN_EAGERLY):
            cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        scopes = patches.scopes() if self._sight is Sight.PATCHES else None
        if scopes is not None and not scopes:
            return
        observers = list(self._observers)
        if patches.rules:
            self._patcher = Patcher(patches.rules, session.ledger)
            observers.append(self._patcher)
        if scopes is None and any(rule.is_switch for rule in patches.rules):
            self._trial = Trial(patches.rules, session.ledger)
            observers.insert(0, self._trial)
        batch = tensors_of_batch(kwargs.get("batch")) if scopes is None else ()
        self._interception = interception = session.prepare(sys._getframe(1), observers, scopes, batch, self._patcher)
        if scopes is None:
            interception.around_backward = self._around_backward
        cleanup.callback(session.stop)
        interception.start()

    @contextmanager
    def _around_backward(self) -> Iterator[None]:
        fit, faults = self._fit, self._fit.session.recorder.faults
        # Only Lightning's own backward calls are sure to come in the same order on every rank.
        gated = fit.take_backward_notice() and self._together
        gated = gated and (fit.model.automatic_optimization or strategies.syncs_gradients(fit.trainer))
        with torch._C.DisableTorchFunction():
            if self._trial is not None:
                self._trial.settle()
                if self._trial.rejected:
                    raise _CutShort
            # Stopping early spares the user's gradient hooks a second call, and other ranks a wait.
            if gated or fit.fix or self._sight is Sight.REPLAY:
                faults.check_ahead()
        self._pass_gate(gated)
        faults.finish_backward = gated
        try:
            yield
        finally:
            faults.finish_backward = False
        self._pass_gate(gated)

    def _pass_gate(self, gated: bool) -> None:
        if gated:
            with self._fit.session.recorder.off_the_clock():
                if not self._round.gate():
                    raise _CutShort

    def _ballot(self, error: BaseException | None) -> Ballot:
        fit, interception = self._fit, self._interception
        ballot = Ballot(fit.trainer.global_rank)
        if interception is not None:
            ballot.findings, ballot.compiled = fit.session.take_findings(), interception.saw_compiled
        for conflict in ballot.findings.conflicts if fit.trainer.world_size > 1 else ():
            conflict.ranks = [ballot.rank]
        if self._trial is not None:
            ballot.rejected = list(self._trial.rejected)
        if error is None:  # the step has caught any error itself, so only silent faults are left to repair
            ballot.findings.remedies = [remedy for remedy in ballot.findings.remedies if remedy.silent]
        elif not is_inplace_error(error):
            ballot.crash = f"{type(error).__name__}: {error}"
        elif isinstance(error, InplaceError):
            ballot.torch_message = error.torch_message
            ballot.diagnosed = self.saw_everything
        else:
            ballot.torch_message, ballot.diagnosed = str(error), False
        return ballot

    def _extra_bytes(self) -> dict[Rule, int]:
        measured = {rule: max(nbytes, 0) for rule, nbytes in self._patcher.extra_bytes.items()} if self._patcher else {}
        copiers = [rule for rule in self._fit.patches.rules if rule.action == Action.COPY_BATCH]
        return measured | dict.fromkeys(copiers[:1], self._batch_bytes)
