"""The ways to follow the recorder: observers and listeners only read, and an intervention changes the run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_inplace._torch.state import without_function_modes
from lightning_inplace.gaps import Gaps
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.reach import BackwardPass, FailedPass
from lightning_inplace.tracking.records import Fault, Save, Storage, Write

Event = tuple[Callable[..., None], ...]
# Given a refused write, it changes the operation's arguments and returns True if the operation is to run again.
SecondCall = Callable[[Fault], bool]


class Observer:
    """Follows a run, and changes nothing in it. Override the events that you need.

    Torch calls made in these methods are not recorded, and their time is not counted. An exception in one becomes a
    gap in the report, and the run goes on. During backward, several of the engine's threads may call them at once.
    """

    def entering(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A module of the model is about to run."""

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        """That module has returned, or has raised, and then `result` is None."""

    def repeating(self, call: Call) -> None:
        """In place of `entering`: a module is about to run as it did before, and nothing inside it will be seen."""

    def repeated(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        """That module has returned or raised."""

    def starting(self, operation: Operation) -> None:
        """An operation is about to run."""

    def calling(self, operation: Operation) -> None:
        """All preparations are made, and only the operation itself runs between this and `called`."""

    def called(self, operation: Operation) -> None:
        """The operation has returned or raised."""

    def writing(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        """The operation is expected to write to this tensor, or has just handed it to code that may, such as NumPy."""

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        """The operation saved `tensor`. `kept` is what stays in memory for it, which the user's hooks may change."""

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        """The operation wrote to this tensor."""

    def finished(self, operation: Operation, result: object) -> None:
        """The operation has returned."""

    def reading_grad(self, tensor: Tensor) -> None:
        """The step is reading this tensor's `.grad`."""

    def unpacked(self, save: Save) -> None:
        """Backward is reading a saved tensor."""

    def backward_started(self, call: Call) -> None:
        """An outermost backward pass begins."""

    def backward_ended(self, call: Call, completed: bool) -> None:
        """That pass has run to its end, or has raised."""

    def optimizer_started(self) -> None:
        """An optimizer is about to step, and its operations will not be seen."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        """An optimizer has stepped, seen or not."""

    def label_entered(self, label: Any) -> None:
        """A `record_function` begins, as around a DataLoader's fetch. Operations need not be intercepted then."""

    def label_left(self, label: Any) -> None:
        """It has ended."""

    def compiled_code_called(self) -> None:
        """Compiled code is about to run, and nothing inside it will be seen."""


@cache
def _events_of(kind: type[Observer]) -> tuple[str, ...]:
    """The methods that a class overrides, so that the other events cost it nothing."""
    return tuple(name for name in _EVENTS if getattr(kind, name) is not getattr(Observer, name))


_EVENTS = [name for name in vars(Observer) if not name.startswith("_")]


class Observers:
    """The current observers' methods, by event. `overhead` is the time that tracking has taken, in seconds."""

    entering: Event = ()
    leaving: Event = ()
    repeating: Event = ()
    repeated: Event = ()
    starting: Event = ()
    calling: Event = ()
    called: Event = ()
    writing: Event = ()
    saved: Event = ()
    wrote: Event = ()
    finished: Event = ()
    reading_grad: Event = ()
    unpacked: Event = ()
    backward_started: Event = ()
    backward_ended: Event = ()
    optimizer_started: Event = ()
    optimizer_stepped: Event = ()
    label_entered: Event = ()
    label_left: Event = ()
    compiled_code_called: Event = ()

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self.overhead = 0.0
        self._stopped_at: float | None = None

    def users_time(self, now: float) -> float:
        """A reading of `perf_counter`, on a clock that stands still while tracking works."""
        return now - self.overhead if self._stopped_at is None else self._stopped_at

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Counts the block as overhead, once, whatever is counted inside it."""
        outer = self._stopped_at
        stopped_at = self.users_time(perf_counter())
        self._stopped_at = stopped_at
        try:
            yield
        finally:
            self._stopped_at = outer
            self.overhead = perf_counter() - stopped_at

    def replace(self, observers: Iterable[Observer]) -> None:
        events: dict[str, Event] = dict.fromkeys(_EVENTS, ())
        for observer in observers:
            for name in _events_of(type(observer)):  # type: ignore[arg-type, unused-ignore]
                events[name] += (getattr(observer, name),)
        for name, event in events.items():
            setattr(self, name, event)

    def tell(self, event: Event, *details: object) -> None:
        """For callers that have already hidden their torch calls from function modes, and that count the time."""
        for listener in event:
            try:
                listener(*details)
            except Exception:
                self._gaps.internal_error(f"run {listener.__qualname__}")

    def announce(self, event: Event, *details: object) -> None:
        if event:
            began = perf_counter()
            with without_function_modes():
                self.tell(event, *details)
            self.overhead += perf_counter() - began


class Intervention:
    """Changes a run where PyTorch would have stopped it. This base class changes nothing.

    An intervention fails closed: if one of its methods raises, the run meets the error that it would have met anyway.
    """

    # Whether `before_operation` and `check_operation` need to be called at present, for every operation.
    is_following = False

    def before_operation(self, tensors: list[Tensor]) -> None:
        """An operation is about to run on these tensors, outside every backward pass."""

    def before_write(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        """The operation may write to this tensor."""

    def after_save(self, operation: Operation, save: Save) -> None:
        """The operation has saved a tensor, and may yet write to it."""

    def after_write(self, operation: Operation) -> list[Save]:
        """The operation has ended. Returns the watched saves that must now come under our hooks."""
        return []

    def substitute(self, save: Save, describe: Callable[[], Fault]) -> Tensor | None:
        """Backward has come to an overwritten save. Returns what it is to read, or None to let the fault stand."""
        return None

    def prepare_second_call(self, operation: Operation) -> SecondCall | None:
        """A write is about to run. Returns what to do if PyTorch refuses it."""
        return None

    def check_operation(self, operation: Operation, result: object) -> Fault | None:
        """The fault whose repair this finished operation shows to be unsafe, if there is one."""
        return None

    def check_read_in_backward(self, operation: Operation) -> Fault | None:
        """The same for an operation that is about to run inside a backward pass. It may change the arguments."""
        return None


class Listener:
    """Hears of the moments that shape a run, on the thread that started tracking. Unlike an observer, it may raise."""

    def model_called(self, call: Call, arguments: object) -> None:
        """A module is about to run with grad enabled, outside every other module and every backward pass."""

    def backward_started(self) -> None:
        """An outermost backward pass begins."""

    def backward_ended(self, backward: BackwardPass, completed: bool) -> None:
        """That pass has run to its end, or has raised."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        """An optimizer has taken a step."""

    def between_operations(self) -> None:
        """Outside every module, a backward pass has been settled or many operations have run.

        Torch may be about to put the function mode back, so a listener must not end the mode's use here.
        """


# Makes the error to raise, given the faults, PyTorch's message, and the backward pass if one has failed.
Explain = Callable[[list[Fault], str, FailedPass | None], Exception]
