"""The events that the recorder announces. Profiling, patching and the other checks all listen through these."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import Tensor

from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import Memory, Save, Write

Event = tuple[Callable[..., None], ...]


class Observer:
    """Override what you need. Torch calls made in these methods are not recorded, and their time is not counted."""

    def entering(self, call: Call, args: tuple[Any, ...]) -> None:
        """A module of the model is about to run."""

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        """That module has returned, or has raised, and then `result` is None."""

    def starting(self, operation: Operation) -> None:
        """An operation is about to run. Its `kwargs` may still be changed."""

    def writing(self, operation: Operation, tensor: Tensor, memory: Memory) -> None:
        """The operation is expected to write to this tensor, or has just handed it to code that may, such as NumPy."""

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        """The operation saved `tensor`. `kept` is what stays in memory for it, which the user's hooks may change."""

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, memory: Memory) -> None:
        """The operation wrote to this tensor."""

    def finished(self, operation: Operation, result: object) -> None:
        """The operation has returned."""

    def reading_grad(self, tensor: Tensor) -> None:
        """The step is reading this tensor's `.grad`."""

    def unpacked(self, save: Save) -> None:
        """Backward is reading a saved tensor."""

    def backward_started(self) -> None:
        """An outermost backward pass begins."""

    def backward_ended(self) -> None:
        """That pass has ended, one way or another."""


@cache
def events_of(kind: type[Observer]) -> tuple[str, ...]:
    """The methods that a class overrides, so that the other events cost it nothing."""
    events = (name for name in vars(Observer) if not name.startswith("_"))
    return tuple(name for name in events if getattr(kind, name) is not getattr(Observer, name))


class Listeners:
    """The observers' methods, by event."""

    entering: Event = ()
    leaving: Event = ()
    starting: Event = ()
    writing: Event = ()
    saved: Event = ()
    wrote: Event = ()
    finished: Event = ()
    reading_grad: Event = ()
    unpacked: Event = ()
    backward_started: Event = ()
    backward_ended: Event = ()

    def __init__(self, observers: Iterable[Observer] = ()) -> None:
        for observer in observers:
            for name in events_of(type(observer)):  # type: ignore[arg-type, unused-ignore]
                setattr(self, name, (*getattr(self, name), getattr(observer, name)))
