"""Lets the other callbacks' hooks run once in a step that runs twice, and notices what cannot be put back."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import version_of
from lightning_inplace.integrations.lightning import internals
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.repair.retry.fingerprint import fingerprint
from lightning_inplace.tracking.ledger import Ledger

_HOOKS_INSIDE_A_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_OUTSIDE = "a global, a callback or the data module"
_BY_A_HOOK = "the model from a callback's hook"


class OutsideState:
    """Follows the first attempt at one step. `kept` has the ids of all that the snapshot can put back.

    A retry undoes the step and skips the hooks that have run. That is exact only if the step has changed nothing
    outside the snapshot, and the hooks nothing inside it.
    """

    def __init__(self, trainer: Trainer, kept: Container[int], ledger: Ledger) -> None:
        self._trainer = trainer
        self._kept = kept
        self._ledger = ledger
        self._lost: set[str] = set()
        self._outside = self._read_outside()
        self._unrepeated: Counter[object] = Counter()

    def lost(self) -> list[str]:
        return sorted(self._lost | ({_OUTSIDE} if self._read_outside() != self._outside else set()))

    def note_hook(self, key: object, hook: Callable[[], Any]) -> None:
        with without_function_modes():
            self._lost.update(self.lost())
            inside = self._read_inside()
        self._unrepeated[key] += 1
        hook()
        with without_function_modes():
            self._lost.update([_BY_A_HOOK] if self._read_inside() != inside else [])
            self._outside = self._read_outside()

    def skip_if_it_has_run(self, key: object, hook: Callable[[], Any]) -> None:
        self._unrepeated[key] -= 1
        if self._unrepeated[key] < 0:
            hook()

    def _read_outside(self) -> list[object]:
        trainer: Any = self._trainer
        classes = {type(module): None for module in trainer.lightning_module.modules()}
        return fingerprint(
            [*other_callbacks(trainer), trainer.datamodule, tuple(classes)], self._kept, self._last_write
        )

    def _read_inside(self) -> list[object]:
        model = self._trainer.lightning_module
        gradients = [parameter.grad for parameter in model.parameters()]
        held = [model, gradients, internals.logged_values(self._trainer), torch.default_generator]
        # What the model's classes can reach is outside the snapshot.
        classes = {id(type(module)) for module in model.modules()}
        return fingerprint(held, {id(self._trainer), *classes}, self._last_write)

    def _last_write(self, tensor: Tensor) -> object:
        """A write through `.data` moves no version."""
        storage = self._ledger.find(tensor)
        return version_of(tensor), storage and storage.last_write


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
