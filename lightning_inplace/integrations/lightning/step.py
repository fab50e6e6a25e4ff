"""One call of Lightning's training step, under the run's interception."""

import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.state import running_eagerly, without_function_modes
from lightning_inplace.errors import InplaceError, is_inplace_error
from lightning_inplace.integrations.lightning.vote import Vote
from lightning_inplace.repair.batch import MOST_BYTES_FOR_REPLAY, BatchCopy
from lightning_inplace.report import Action
from lightning_inplace.run.life_cycle import Run
from lightning_inplace.tracking.observer import Observer


class _AnotherRankFailed(BaseException):
    """Unwinds a step that is going to run again. The user's `except Exception` must not catch it."""


@dataclass
class Attempt:
    """How one run of the step went. Any error but an in-place one is raised, and makes no attempt."""

    result: Any = None
    error: RuntimeError | None = None
    is_complete: bool = False
    is_diagnosed: bool = False  # all of it was tracked, so `error` names every line
    met_compiled: bool = False
    losses: list[Tensor] = field(default_factory=list)
    expected_losses: Sequence[Tensor] = ()
    differs: bool = False  # a loss was not the expected one

    def release(self) -> None:
        """Lets go of the attempt's graph, which its result and its traceback hold."""
        self.result = None
        error: BaseException | None = self.error
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            for frame, _ in traceback.walk_tb(error.__traceback__):
                frame.f_locals  # noqa: B018 - before Python 3.13, an earlier look left a copy, which this renews
            error = error.__context__


class Step:
    """Lightning's function for one step, with its batch. `vote` is for a step that ranks may replay together."""

    def __init__(self, run: Run, function: Callable[[], Any], kwargs: dict[str, Any], vote: Vote | None) -> None:
        self._run, self._function, self._vote = run, function, vote
        self._attempt = Attempt()
        self._is_first_attempt = True
        self.batch = kwargs.get("batch")
        self.batch_copy: BatchCopy | None = None
        if "batch" in kwargs:
            with run.gaps.guarding("look into the batch"):
                batch_copy = BatchCopy(self.batch)
                if run.patches.has(Action.COPY_BATCH):
                    batch_copy.copy_up_to(inf)
                elif may_replay(run):
                    batch_copy.copy_up_to(MOST_BYTES_FOR_REPLAY)
                self.batch_copy = batch_copy

    def attempt(
        self,
        observers: Sequence[Observer] = (),
        as_replay: bool = False,
        searches: bool = True,
        expected_losses: Sequence[Tensor] = (),
    ) -> Attempt:
        """Runs the step. `as_replay` tracks all of it, with compiled code run eagerly."""
        run = self._run
        attempt = self._attempt = Attempt(expected_losses=expected_losses)
        is_eager = as_replay or run.patches.has(Action.RUN_EAGERLY)
        batch = None if self.batch_copy is None else (self.batch, self.batch_copy)
        try:
            with running_eagerly() if is_eager else nullcontext():
                try:
                    run.intercept(sys._getframe(), batch, as_replay, searches, self._is_first_attempt, observers)
                    attempt.result = self._function()
                    attempt.is_complete = True
                finally:
                    run.pause(attempt.is_complete)
        except _AnotherRankFailed:
            pass
        except RuntimeError as error:
            if not is_inplace_error(error):
                raise
            attempt.error = error
        is_tracked = as_replay or run.is_tracking
        attempt.met_compiled = is_tracked and run.met_compiled
        attempt.is_diagnosed = isinstance(attempt.error, InplaceError) and is_tracked and not run.skipped_compiled
        self._is_first_attempt, self._attempt = False, Attempt()
        return attempt

    def before_backward(self, loss: Tensor) -> None:
        """Lightning is about to call backward. A replay that does not reproduce this loss must not be repaired."""
        attempt, run = self._attempt, self._run
        with without_function_modes():
            position = len(attempt.losses)
            attempt.losses.append(loss.detach().clone())
            if position < len(attempt.expected_losses):
                attempt.differs |= not _is_same(attempt.losses[position], attempt.expected_losses[position])
        if attempt.differs:
            run.repairer.stop_searching()
        is_first_backward = self._is_first_attempt and position == 0
        if self._vote and is_first_backward and not self._vote.may_begin_backward(waits=run.is_in_compiled_step):
            raise _AnotherRankFailed

    def put_batch_back(self) -> None:
        """Keeps an in-memory data set as it was, once a write to the batch has been repaired."""
        if self.batch_copy is not None and self._run.patches.has(Action.COPY_BATCH):
            self.batch_copy.put_back(for_replay=False)


def may_replay(run: Run) -> bool:
    """The watch diagnoses a step as it fails, so only a repair is then worth a replay."""
    return run.options.fix or not run.is_watching


def _is_same(loss: Tensor, expected: Tensor) -> bool:
    if loss.shape != expected.shape or loss.dtype != expected.dtype:
        return False
    # Some of a GPU's kernels add in no fixed order, so there the last bits may differ.
    tolerance = 0.0 if loss.is_cpu else 16 * torch.finfo(loss.dtype).eps
    return torch.allclose(loss, expected, rtol=tolerance, atol=0.0, equal_nan=True)
