"""`track`: diagnosis, layers and audit for plain PyTorch and Fabric loops."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

import torch
from torch.nn import Module

from lightning_inplace.errors import InplaceError, add_advice, is_inplace_error, without_own_frames
from lightning_inplace.report import Report, Status
from lightning_inplace.session import Session
from lightning_inplace.tracking.interception import Interception

_COMPILED = "compiled code cannot be tracked. Run once with TORCHDYNAMO_DISABLE=1 to get the lines inside it."


class Tracker:
    """A context manager. A batch ends where the module that opened it is called again after a backward pass."""

    def __init__(self, model: Module | None, *, profile: bool, check_silent: bool) -> None:
        self._session = Session(model, Report(), check_silent=check_silent, model_is_step=False)
        self._profile = profile
        self._interception: Interception | None = None
        self._opener: str | None = None
        self._has_stepped = False

    @property
    def report(self) -> Report:
        with torch._C.DisableTorchFunction():
            self._session.complete_report()
        return self._session.report

    def __enter__(self) -> "Tracker":
        if self._interception is not None:
            raise RuntimeError("this tracker is already running")
        self._interception = self._session.prepare()
        self._interception.before_model = self._before_model
        self._interception.around_backward = self._around_backward
        self._opener = None
        self._begin_batch()
        self._interception.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        interception = self._interception
        if interception is None:
            return
        self._end_batch(succeeded=error is None)
        self._session.stop()
        self._interception = None
        new = self._session.record(self._session.take_findings().conflicts)
        if error is None:
            self._session.warn_of(new)
        elif is_inplace_error(error):
            self._session.report.status = Status.FAILED.value
            if traceback is not None:
                error.__traceback__ = without_own_frames(traceback)
            if interception.saw_compiled or not isinstance(error, InplaceError):
                add_advice(error, _COMPILED)

    def _before_model(self, name: str) -> None:
        session = self._session
        if session.recorder.passes or not torch.is_grad_enabled():
            return
        # In a loop that never calls backward, a batch has ended once its graph is gone.
        if name == self._opener and (self._has_stepped or not session.ledger.saves):
            with torch._C.DisableTorchFunction():
                self._end_batch(succeeded=True)
                self._begin_batch()
        elif self._opener is None:
            self._opener = name

    @contextmanager
    def _around_backward(self) -> Iterator[None]:
        session = self._session
        try:
            yield
        except InplaceError:
            session.report.status = Status.FAILED.value
            raise
        finally:
            self._has_stepped |= session.recorder.passes[-1].accumulates
            with torch._C.DisableTorchFunction():
                new = session.record(session.take_findings().conflicts)
        session.warn_of(new)

    def _begin_batch(self) -> None:
        self._has_stepped = False
        self._session.next_batch()
        self._session.names.refresh()
        if self._profile:
            self._session.begin_profile()

    def _end_batch(self, succeeded: bool) -> None:
        self._session.report.tracked_batches += self._opener is not None or self._has_stepped
        self._session.end_profile(succeeded)


def track(model: Module | None = None, *, profile: bool = True, check_silent: bool = True) -> Tracker:
    """Tracks the code in a `with` block: one step, or a whole loop.

    Args:
        model: gives the modules their names. Without it, each outermost module is named by its class.
        profile: measure memory and time for each layer.
        check_silent: warn of faults that PyTorch lets through.
    """
    if not isinstance(model, Module | None):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for name, value in (("profile", profile), ("check_silent", check_silent)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    return Tracker(model, profile=profile, check_silent=check_silent)
