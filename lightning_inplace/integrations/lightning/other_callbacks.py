"""Lets the other callbacks' hooks run once in a step that runs twice, and notices what cannot be put back."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import version_of
from lightning_inplace.integrations.lightning import internals
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.repair.retry.fingerprint import Fingerprint, Named
from lightning_inplace.repair.retry.randomness import keep_randomness, states_in
from lightning_inplace.repair.retry.snapshot import Snapshot
from lightning_inplace.tracking.ledger import Ledger

_HOOKS_INSIDE_A_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_BY_A_HOOK = "the model from a callback's hook"


class OutsideState:
    """Follows what lies outside a step's snapshot.

    A retry undoes the step and skips the hooks that have run. That is exact only if the step changes nothing outside
    the snapshot, and the hooks nothing inside it. What is too large to read in every tracked step is read before and
    after the retry instead.
    """

    def __init__(self, trainer: Trainer, snapshot: Snapshot, ledger: Ledger) -> None:
        self._trainer = trainer
        self._snapshot = snapshot
        self._last_write = partial(_last_write, ledger)
        self._lost: str | None = None
        self._large: list[Named] | None = None  # set in the retry
        self._logs: defaultdict[object, list[list[Callable[[], None]]]] = defaultdict(list)  # of each call of a hook
        self._latest = self._read()

    def lost(self) -> str | None:
        """The first thing that was changed for good."""
        self._lost = self._lost or self._read().change_since(self._latest)
        return self._lost

    def begin_retry(self) -> None:
        self._large = self._read().unread
        self._latest = self._read()

    def run_hook_once(self, key: object, hook: Callable[[], Any]) -> None:
        is_retry = self._large is not None
        if is_retry and self._logs[key]:
            for log in self._logs[key].pop(0):
                log()
            return
        lost = self.lost()
        inside = None if is_retry else self._read_inside()
        self._lost = lost or _BY_A_HOOK  # it stands if the hook raises
        with internals.noting_logs(self._trainer) as logs:
            hook()
        self._logs[key] += [] if is_retry else [logs]
        if inside is None or not self._read_inside().change_since(inside):
            self._lost = lost
        self._latest = self._read()

    def _read(self) -> Fingerprint:
        trainer: Any = self._trainer
        callbacks = other_callbacks(trainer)
        roots = self._large
        if roots is None:
            # A progress bar is redrawn by a thread of its own.
            watched = (each for each in callbacks if each is not trainer.progress_bar_callback)
            roots = [(f"the callback {type(each).__name__}", _state_of(each)) for each in watched]
            roots += [("the data module", trainer.datamodule), *self._snapshot.unkept]
        skipped = self._snapshot.kept.union(map(id, callbacks))
        with without_function_modes():
            return Fingerprint(roots, skipped, self._last_write, is_quick=self._large is None)

    def _read_inside(self) -> Fingerprint:
        trainer = self._trainer
        model = trainer.lightning_module
        groups = [optimizer.param_groups for optimizer in trainer.optimizers]
        outside = {id(trainer), *(id(value) for _, value in self._snapshot.unkept)}
        with without_function_modes():
            gradients = [parameter.grad for parameter in model.parameters()]
            roots = [model, *gradients, *groups, states_in(keep_randomness(trainer.strategy.root_device))]
            return Fingerprint([(_BY_A_HOOK, each) for each in roots], outside, self._last_write, is_quick=False)


def _last_write(ledger: Ledger, tensor: Tensor) -> object:
    """A write through `.data` moves no version."""
    storage = ledger.find(tensor)
    return id(tensor), version_of(tensor), storage and storage.last_write


def _state_of(callback: object) -> list[object]:
    """Without what `hooks_sent_to` has put there."""
    return [type(callback), *(value for name, value in vars(callback).items() if name not in _HOOKS_INSIDE_A_STEP)]


def other_callbacks(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if not type(each).__module__.startswith("lightning_inplace.")]


def hooks_inside_a_step(trainer: Trainer) -> list[tuple[Any, str]]:
    """Each callback and hook that does something."""
    hooks = ((callback, name) for callback in other_callbacks(trainer) for name in _HOOKS_INSIDE_A_STEP)
    return [
        (each, name)
        for each, name in hooks
        if not getattr(getattr(each, name), "__qualname__", "").startswith(("Callback.", "InplaceGuard."))
    ]


@contextmanager
def hooks_sent_to(handler: Callable[[object, Callable[[], Any]], None], trainer: Trainer) -> Iterator[None]:
    """`handler` gets a key for the hook, and the call to make or skip."""

    def send(key: object, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        handler(key, partial(hook, *args, **kwargs))

    hooks = [(callback, name, vars(callback).get(name)) for callback, name in hooks_inside_a_step(trainer)]
    try:
        for callback, name, _ in hooks:
            vars(callback)[name] = partial(send, (id(callback), name), getattr(callback, name))
        yield
    finally:
        for callback, name, own in hooks:
            vars(callback).pop(name, None)
            vars(callback).update({name: own} if own else {})
