"""`InplaceGuard`: the front end for a Lightning Trainer. It hands each `fit` to a `GuardedFit`.

Example:
    Trainer(callbacks=[InplaceGuard(fix=True)]).fit(model)
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from lightning_inplace import environment
from lightning_inplace.callback.handover import Handover
from lightning_inplace.errors import InplaceError, shortened
from lightning_inplace.integrations.lightning.fit import GuardedFit
from lightning_inplace.integrations.lightning.packages import Callback, LightningModule, Trainer
from lightning_inplace.options import DEFAULT_STEPS, Options, check_switch, patterns_of
from lightning_inplace.report import Report

# Outside the checkpoint's callback states, so that it loads with no warning where the guard is absent.
CHECKPOINT_KEY = "lightning_inplace"


class InplaceGuard(Callback):
    """Names the lines behind an in-place autograd error, and on request repairs the step and trains on.

    Args:
        steps: Steps to track from the start of `fit`, or None for all. An accumulation window is one. A later error is
            diagnosed by running its step again.
        fix: Repair what can be repaired safely, and write `fix.diff`.
        profile: Measure memory and time for each layer in the tracked steps.
        check_silent: Look for faults that PyTorch lets through, in the tracked steps.
        enabled: If False, do nothing at all.
        dirpath: Where `report.json` and `fix.diff` go. By default, `inplace` in the run's log folder.
        watch: Diagnose a later error from a light record of each step, with no retry. It serves where a step cannot
            run twice.
        every: Also track one step in each `every`, to find a silent fault that begins later.
        strict: Make a silent fault an error.
        ignore: Patterns for the packages, files or modules whose silent faults are known. They stay in the report.

    Example:
        >>> guard = InplaceGuard(fix=True)
        >>> Trainer(callbacks=[guard]).fit(model)
        >>> print(guard.report)
    """

    _IGNORE_OPTION = 'ignore="{0}"'

    def __init__(
        self,
        *,
        steps: int | None = DEFAULT_STEPS,
        fix: bool = False,
        profile: bool = True,
        check_silent: bool = True,
        enabled: bool = True,
        dirpath: str | os.PathLike[str] | None = None,
        watch: bool = False,
        every: int | None = None,
        strict: bool = False,
        ignore: str | Sequence[str] | None = None,
    ) -> None:
        check_switch("enabled", enabled)
        # Plain attributes, which a user may set between two fits.
        self.steps: int | None = steps
        self.fix: bool = fix
        self.profile: bool = profile
        self.check_silent: bool = check_silent
        self.enabled: bool = enabled
        self.dirpath: str | None = Options(dirpath=dirpath).folder
        self.watch = watch
        self.every = every
        self.strict = strict
        self.ignore = patterns_of(ignore)
        self._options()  # a bad value is refused now
        self._report: Report = Report()
        self._fit: GuardedFit | None = None
        self._handover: Handover = Handover()
        self._patches: dict[str, Any] | None = None
        self._patched_model: weakref.ref[LightningModule] | None = None

    @property
    def report(self) -> Report:
        """The report of the current or latest `fit`."""
        if received := self._handover.receive():
            self._report, self._patches = received
        elif self._fit is not None:
            self._report = self._fit.run.report
        return self._report

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(None)
        if _chosen(trainer) is not self:
            return
        if self._patched_model is not None and self._patched_model() is not pl_module:
            self._patches = None
        options = environment.with_gate(self._options())
        self._fit = GuardedFit(
            options,
            trainer,
            self._patches,
            lambda: self in vars(trainer)["callbacks"],
            self._hand_over,
            self._IGNORE_OPTION,
        )
        self._report = self._fit.run.report

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.batch_started(batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._fit is not None:
            self._fit.before_backward(loss)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.batch_ended()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.validation_started()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.validation_ended()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)
        if isinstance(exception, InplaceError):
            exception.__traceback__ = shortened(exception.__traceback__, exception)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        patches = self._patches if self._fit is None else self._fit.stored_patches()
        if patches and patches["rules"] and _chosen(trainer) is self:
            checkpoint[CHECKPOINT_KEY] = patches

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if CHECKPOINT_KEY in checkpoint:
            self._patches = checkpoint[CHECKPOINT_KEY]
            self._patched_model = weakref.ref(pl_module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_patched_model": None}

    def _options(self) -> Options:
        given = {field.name: getattr(self, field.name) for field in fields(Options)}
        given["ignore"] = patterns_of(self.ignore)
        return Options(**given)

    def _hand_over(self, report: Report) -> None:
        if self._fit is not None:
            self._handover.send(report, self._fit.stored_patches())

    def _close(self, error: BaseException | None) -> None:
        fit = self._fit
        if fit is not None:
            try:
                fit.close(error)
            finally:
                self._patches = fit.stored_patches()
                self._patched_model = weakref.ref(fit.model)
                self._fit = None


class EnvironmentGuard(InplaceGuard):
    """The guard that LIGHTNING_INPLACE adds. Lightning appends it to the user's own list, where it may stay."""

    _IGNORE_OPTION = f"{environment.IGNORE}={{0}}"

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}{id(self)}"  # Lightning refuses two callbacks with one key


def _chosen(trainer: Trainer) -> InplaceGuard | None:
    """The one guard that runs. An explicit one wins, even if it is disabled."""
    if environment.is_trial():
        return None
    guards = [callback for callback in trainer.callbacks if isinstance(callback, InplaceGuard)]  # type: ignore[attr-defined]
    if explicit := [guard for guard in guards if not isinstance(guard, EnvironmentGuard)]:
        return next((guard for guard in explicit if guard.enabled), None)
    return guards[-1] if guards and environment.options() is not None else None
