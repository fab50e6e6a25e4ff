"""Splits each step's wall time into data, forward, backward, optimizer and the rest."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import astuple
from enum import Enum, auto
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.optim import Optimizer

from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.profiling.clocks import MOST_STAMPS, Clock, Stamp
from lightning_inplace.profiling.history import MOST_BATCHES
from lightning_inplace.report import StepTime
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call


class Part(Enum):
    """What the program is doing. What the last two count as is known only from what follows them."""

    DATA = auto()
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    OTHER = auto()
    VALIDATION = auto()
    BETWEEN = auto()  # the loop's own code
    FETCHED = auto()  # the same, once a DataLoader has given it a batch


_LOOPS_OWN = (Part.BETWEEN, Part.FETCHED)
_PASSES = (Part.FORWARD, Part.BACKWARD)
_WORK = (*_PASSES, Part.OPTIMIZER)
_UNDIVIDED = (Part.DATA, Part.VALIDATION)
# How the labels begin that torch sets for its own profiler.
_LABELS = {"enumerate(DataLoader)": Part.DATA, "Optimizer.step": Part.OPTIMIZER, "Optimizer.zero_grad": Part.OTHER}


class _Scope(NamedTuple):
    owner: object
    part: Part
    after: Part | None  # what follows it, or None for the part of the scope around it


class StepTimer(Observer):
    """Stamps each change of part. A batch ends with its last pass or step, and what follows is the next one's.

    `on_switch` hears of each change. `latest` is the last step that was timed, if the last one was.
    """

    def __init__(self, names: Names, clock: Clock, on_switch: Callable[[Part], None]) -> None:
        self._names = names
        self._clock = clock
        self._on_switch = on_switch
        self.is_on = False
        self.part = Part.BETWEEN
        self.latest: StepTime | None = None
        self._scopes: list[_Scope] = []
        self._switches: list[tuple[Stamp, Part]] = []
        self._done = 0  # how many stretches lie before the end of the latest backward pass or step
        self._trained: set[str] = set()  # the outermost modules that have run with grad on
        self._spent: Counter[Part] = Counter()  # in this step, in nanoseconds
        self._has_worked = False
        self._is_validating = False
        self._is_typical = False
        self._typical: deque[StepTime] = deque(maxlen=MOST_BATCHES)
        self._untypical: StepTime | None = None
        self._batches: deque[StepTime] = deque(maxlen=MOST_BATCHES)

    def turn(self, on: bool) -> None:
        if on != self.is_on:
            self.is_on = on
            self._scopes = []
            self._switches = []
            self._done = 0
            self.switch(Part.BETWEEN)

    def set_step_aside(self) -> None:
        """This step runs twice, or its start was not seen. Like the first, it counts only if there is no other."""
        self._is_typical = False

    def medians(self) -> StepTime | None:
        """In a loop that never steps, each batch after the first stands for a step."""
        batches = list(islice(self._batches, len(self._batches) > 1, None))
        steps = self._typical or ([self._untypical] if self._untypical else batches)
        return StepTime(*map(median, zip(*map(astuple, steps), strict=True))) if steps else None

    def switch(self, part: Part) -> None:
        self.part = part
        if self.is_on and (stamp := self._clock.stamp()) is not None:
            self._switches.append((stamp, part))
            self._on_switch(part)

    def open(self, owner: object, part: Part, after: Part | None = None) -> None:
        if self.is_on and not (self._scopes and self._scopes[-1].part in _UNDIVIDED):
            self._scopes.append(_Scope(owner, part, after))
            self.switch(part)

    def open_step(self, owner: object) -> None:
        """For a step that a framework calls, which is forward from its first line."""
        if self.is_on:
            self.open(owner, Part.OTHER)
            self.switch(Part.FORWARD)

    def close(self, owner: object) -> None:
        """Also closes the scopes inside it, whose ends an error may have hidden."""
        for index, scope in enumerate(self._scopes):
            if scope.owner is owner:
                del self._scopes[index:]
                self.switch(scope.after or self._part_of_scope())
                return

    def end_batch(self, completes_step: bool) -> None:
        self.latest = None
        if not self.is_on:
            return
        self.switch(self.part)
        if spent := self._add_up():
            self._batches.append(_step_time(spent))
        if completes_step and self._spent:
            self.latest = _step_time(self._spent)
            if self._is_typical:
                self._typical.append(self.latest)
            else:
                self._untypical = self.latest
            self._spent = Counter()
            self._is_typical = True

    def stepped(self) -> None:
        """The weights have changed. If the start of that was not seen, it took all the time since the last switch."""
        if self._switches and self.part not in (Part.OPTIMIZER, Part.BACKWARD):
            self._switches[-1] = self._switches[-1][0], Part.OPTIMIZER
            self.part = self._part_of_scope()
        self.switch(self.part)
        self._done = max(len(self._switches) - 1, 0)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self.stepped()

    def label_entered(self, label: Any) -> None:
        part = _LABELS.get(label.name.partition("#")[0])
        if part is Part.DATA and self.part in _LOOPS_OWN:
            self.open(label, part, Part.FETCHED)
        elif part is not None:
            self.open(label, part, None if part is Part.OPTIMIZER else self.part)

    def label_left(self, label: Any) -> None:
        self.close(label)

    def entering(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_outside_passes():
            return
        name = call.module.name
        module = self._names.module(name)
        if name not in self._trained or self.part is not Part.FORWARD:
            weights = [] if module is None else islice(module.parameters(), 1)
            self._follow([*weights, *tensors_in((args, kwargs), depth=3)])
        if is_grad_enabled():
            self._trained.add(name)
            self._is_validating = False
            self.open(call, Part.FORWARD, Part.FORWARD)
        else:
            self.repeating(call)

    def repeating(self, call: Call) -> None:
        if self._is_outside_passes():
            module = self._names.module(call.module.name) if call.module.name in self._trained else None
            self._is_validating |= module is not None and not module.training  # a loss function's flag says nothing
            is_validation = self._is_validating and module is not None and self.part in _LOOPS_OWN
            after = Part.BETWEEN if self.part in _LOOPS_OWN else self.part
            self.open(call, Part.VALIDATION if is_validation else Part.FORWARD, after)

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        if self._scopes and self._scopes[-1].owner is call:
            self.close(call)
            if len(self._switches) > MOST_STAMPS:
                self._add_up()

    repeated = leaving

    def starting(self, operation: Operation) -> None:
        """With no module to go by, forward begins where a weight is used."""
        if self._trained or self.part is Part.FORWARD or not (is_grad_enabled() and self._is_outside_passes()):
            return
        if operation.op.may_save and any(tensor.requires_grad and tensor.is_leaf for tensor in operation.tensors):
            self._follow(operation.tensors)
            self.switch(Part.FORWARD)

    def compiled_code_called(self) -> None:
        if is_grad_enabled() and self.part in _LOOPS_OWN:
            self.switch(Part.FORWARD)

    def backward_started(self, call: Call) -> None:
        self.open(Part.BACKWARD, Part.BACKWARD)

    def backward_ended(self, call: Call, completed: bool) -> None:
        self.close(Part.BACKWARD)
        self._done = max(len(self._switches) - 1, 0)

    def _follow(self, tensors: Iterable[Tensor]) -> None:
        """The model may have moved, or only now have been met."""
        self._clock.follow([*self._names.devices(), *(tensor.device for tensor in tensors)])

    def _part_of_scope(self) -> Part:
        return self._scopes[-1].part if self._scopes else Part.BETWEEN

    def _is_outside_passes(self) -> bool:
        return self._part_of_scope() in (Part.BETWEEN, Part.OPTIMIZER, Part.OTHER)

    def _add_up(self) -> Counter[Part]:
        parts = [part for _, part in self._switches[:-1]]
        work = [index for index, part in enumerate(parts) if part in _WORK]
        if not work:
            del self._switches[: -MOST_STAMPS // 2]
            self._done = 0
            return Counter()
        # All that comes before the first batch is asked for may be the making of a data set or a model.
        fetches = (index for index in reversed(range(work[0])) if parts[index] is Part.DATA)
        first = 0 if self._has_worked else next(fetches, work[0])
        end = self._done or work[-1] + 1
        self._done = 0
        durations = self._clock.durations([stamp for stamp, _ in self._switches[first : end + 1]])
        del self._switches[:end]
        self._has_worked = True
        spent: Counter[Part] = Counter()
        for part, milliseconds in zip(_settled(parts[first:end]), durations, strict=False):
            spent[part] += round(1e6 * milliseconds)
        self._spent += spent
        return spent


def _settled(parts: list[Part]) -> list[Part]:
    """What each stretch of a batch counts as. With no DataLoader, the loop's code before forward gets the data."""
    upcoming = [Part.OTHER]
    for part in reversed(parts):
        upcoming.append(part if part in (*_WORK, Part.VALIDATION) else upcoming[-1])
    stretches = list(zip(parts, reversed(upcoming[1:]), strict=True))
    has_loader = any(part is Part.DATA and work is not Part.VALIDATION for part, work in stretches)
    has_begun = False
    settled = []
    for part, work in stretches:
        has_begun |= part in _PASSES
        if work is Part.VALIDATION:
            settled.append(Part.OTHER)
        elif part not in _LOOPS_OWN:
            settled.append(part)
        elif work is Part.BACKWARD:  # it has computed the loss
            settled.append(Part.FORWARD)
        else:
            is_fetching = not has_loader and (work is Part.FORWARD or not has_begun)
            settled.append(Part.DATA if part is Part.FETCHED or is_fetching else Part.OTHER)
    return settled


def _step_time(spent: Counter[Part]) -> StepTime:
    return StepTime(*(spent[part] / 1e6 for part in (Part.DATA, *_WORK, Part.OTHER)))
