"""The callback."""

import os
import weakref
from numbers import Integral
from typing import Any

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_inplace import environment
from lightning_inplace.callback.fit import GuardedFit
from lightning_inplace.callback.handover import Handover
from lightning_inplace.report import Report

# Outside the checkpoint's callback states, so that it loads with no warning where the guard is absent.
CHECKPOINT_KEY = "lightning_inplace"


class InplaceGuard(Callback, pytorch_lightning.Callback):  # type: ignore[misc, unused-ignore]
    """Names the lines behind an in-place autograd error, and on request patches the culprit and retries the step.

    Args:
        steps: Steps to track from the start of `fit`. An accumulation window is one. A later error is diagnosed by
            replaying its step.
        fix: Patch what can be patched safely, and retry the step.
        profile: Measure memory and time for each layer in the tracked steps.
        check_silent: Look for faults that PyTorch lets through, in the tracked steps.
        enabled: If False, do nothing at all.
        dirpath: Where `report.json` and `fix.diff` go. By default, `inplace` in the run's log folder.
    """

    def __init__(
        self,
        *,
        steps: int = 10,
        fix: bool = False,
        profile: bool = True,
        check_silent: bool = True,
        enabled: bool = True,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(steps, bool) or not isinstance(steps, Integral):
            raise TypeError(f"steps must be a whole number, not {steps!r}")
        if steps < 0:
            raise ValueError(f"steps must be 0 or more, not {steps}")
        for name, value in {"fix": fix, "profile": profile, "check_silent": check_silent, "enabled": enabled}.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(dirpath, str | os.PathLike | None):
            raise TypeError(f"dirpath must be a path, a URL or None, not {dirpath!r}")
        if dirpath is not None and (not os.fspath(dirpath) or os.path.isfile(dirpath)):
            raise ValueError(f"dirpath must name a folder, and {os.fspath(dirpath)!r} does not")
        self.steps: int = int(steps)
        self.fix: bool = fix
        self.profile: bool = profile
        self.check_silent: bool = check_silent
        self.enabled: bool = enabled
        self.dirpath: str | None = None if dirpath is None else os.fspath(dirpath)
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
        elif self._fit is not None and self._fit.is_tracking:
            self._fit.session.complete_report()
        return self._report

    def hand_over(self, report: Report, patches: dict[str, Any]) -> None:
        self._handover.send(report, patches)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        self._close(None)
        if _chosen(trainer) is not self:
            return
        if self._patched_model is not None and self._patched_model() is not pl_module:
            self._patches = None
        self._report = Report()
        self._fit = GuardedFit(self, trainer, self._report, self._patches)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.batch_started(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._fit is not None:
            self._fit.backward_is_next()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.batch_ended()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        patches = self._patches if self._fit is None else self._fit.patches.state()
        if patches and patches["rules"] and _chosen(trainer) is self:
            checkpoint[CHECKPOINT_KEY] = patches

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if CHECKPOINT_KEY in checkpoint:
            self._patches, self._patched_model = checkpoint[CHECKPOINT_KEY], weakref.ref(pl_module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None, "_patched_model": None}

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            self._patches, self._patched_model = fit.patches.state(), weakref.ref(fit.model)
            fit.close(error)


class EnvironmentGuard(InplaceGuard):
    """The guard that LIGHTNING_INPLACE adds. Lightning appends it to the user's own list, where it may stay."""

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}{id(self)}"  # Lightning refuses two callbacks with one key


def _chosen(trainer: Trainer) -> InplaceGuard | None:
    """The one guard that runs. An explicit one wins, even if it is disabled."""
    guards = [callback for callback in trainer.callbacks if isinstance(callback, InplaceGuard)]  # type: ignore[attr-defined]
    if explicit := [guard for guard in guards if not isinstance(guard, EnvironmentGuard)]:
        return next((guard for guard in explicit if guard.enabled), None)
    return guards[-1] if guards and environment.options() is not None else None
