"""Works out where the batches and steps of a loop begin and end, when no framework says so."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_inplace import environment
from lightning_inplace._torch.state import next_node_number
from lightning_inplace.errors import InplaceError, inplace_error_behind
from lightning_inplace.options import Options, absolute_folder
from lightning_inplace.report import Kind
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.run import Phase, Run
from lightning_inplace.tracking.observer import Listener, Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.records import Level, Owner, Storage, Write

if TYPE_CHECKING:
    from lightning_inplace.output.publisher import Publisher

_COMPILED = (
    "compiled code cannot be tracked. For the lines inside it, use `lightning-inplace solve`, or run once with "
    "TORCHDYNAMO_DISABLE=1."
)
_LATE = "this error came after the tracked steps, so it was {}. {}"
_LONGEST_BATCH = 20_000  # in operations, unless its graph is still in use
_BY_HAND = 0  # stands for an optimizer's id


class _WritesByHand(Observer):
    """Passes on the writes that the loop's own code makes."""

    def __init__(self, hear: Callable[[Write, Storage], None]) -> None:
        self._hear = hear

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        if operation.call.parent is None and not (write.place.in_optimizer or write.place.in_sharding):
            self._hear(write, storage)


class Loop(Listener):
    """Drives a `Run` through any training loop.

    A batch ends when the loop comes round: the same module is called from the same place in the program as before the
    last backward pass. A second call from another line, as when an update evaluates its policy twice, is not that. A
    step is the batches up to and including one in which an optimizer steps, however many optimizers do.

    Until an optimizer has stepped, a write to the weights after a backward pass is a step too. If no module is called
    either, a batch ends with its backward pass. Where nothing shows an end, a batch is cut, so that its records can go.

    `default_folder` is where the files go if the options name no folder. With neither, there are no files.
    """

    def __init__(
        self,
        options: Options,
        model: Module | None,
        front_end: FrontEnd,
        default_folder: str | None = None,
        rank: int | None = None,
    ) -> None:
        dirpath = options.folder and absolute_folder(options.folder)
        has_files = dirpath or default_folder
        open_publisher = partial(self._open_publisher, dirpath, default_folder, rank) if has_files else None
        self.run = Run(environment.with_gate(options), model, replace(front_end, open_publisher=open_publisher), [self])
        self.is_idle = True  # nothing has happened that is worth a report
        # A milestone is the end of a backward pass or of an optimizer's step.
        self._milestones = 0
        self._serial_at_milestone = 0
        self.backward_passes = 0
        self._visits: dict[Call, int] = {}  # each way that a module was called in this batch, with the milestones then
        self._stepped: dict[int, int] = {}  # each optimizer that stepped in this batch, with the backward passes then
        self._optimizers_of_a_step: set[int] = set()
        self._has_backward = False
        self._has_optimizer = False
        self._steps_by_hand = False
        self._awaits_step = False  # a backward pass has run, and no module since
        self._writes_by_hand = _WritesByHand(self._wrote_by_hand)
        self._node_at_pass = next_node_number()
        self._serial_at_pass = 0
        self._start_after_pass: int | None = None  # that of the next batch, if the latest pass has ended this one

    @property
    def has_trained(self) -> bool:
        return self._milestones > 0

    def open(self) -> None:
        self.run.open()
        self._begin_batch(start=None, begins_update=True)

    def close(self, error: BaseException | None) -> None:
        run = self.run
        inplace_error = inplace_error_behind(error)
        notes = []
        was_tracking = run.phase is Phase.TRACKING
        is_empty = self._is_empty()
        if error is None and not is_empty:
            run.pause()
            try:
                run.end_batch(completes_step=bool(self._stepped))
            except Exception as raised:  # the run is strict, or the user has made warnings raise
                run.close(raised)
                raise
            is_empty = True
        if (
            inplace_error is not None
            and run.recorders.skipped_compiled
            and (was_tracking or _has_unseen_save(inplace_error))
        ):
            notes.append(_COMPILED)
        elif inplace_error is not None and not was_tracking and not isinstance(inplace_error, InplaceError):
            outcome = "neither diagnosed nor repaired" if run.options.fix else "not diagnosed"
            notes += [*run.graph_hints(inplace_error), _LATE.format(outcome, run.findings.steps_advice)]
        run.close(error, notes, is_empty)

    def model_called(self, call: Call, arguments: object) -> None:
        self._note_activity()
        is_tracking = self.run.phase is Phase.TRACKING
        if is_tracking:
            with self.run.own_work():
                self.run.recorders.profiler.note_input(arguments)
        if self._visits.get(call, self._milestones) < self._milestones:
            self._next_batch(self._serial_at_milestone)
            if not is_tracking:  # the wait for its data was not timed
                self.run.recorders.profiler.timer.set_step_aside()
        elif is_tracking and call is next(iter(self._visits), None) and not self.run.records.ledger.has_live_saves():
            # In a loop that never calls backward, a batch has ended once its graph is gone.
            self._next_batch(self._serial_at_milestone)
        self._visits[call] = self._milestones
        self._awaits_step = False

    def backward_ended(self, backward: BackwardPass, completed: bool) -> None:
        if backward.accumulates:
            self.backward_passes += 1
            self._has_backward = True
            self._pass_milestone()
        if completed and not self._has_optimizer:
            self._note_pass_with_no_optimizer(backward)

    def between_operations(self) -> None:
        run = self.run
        ledger = self.run.records.ledger
        start = self._start_after_pass
        self._start_after_pass = None
        if start is not None:
            interception = run.recorders.interception
            if interception and not interception.is_trapping and (self._stepped or run.phase is Phase.INSPECTING):
                run.records.need(Level.WATCHED)  # the phase may change, and the mode cannot be taken off here
            self._next_batch(start)
        elif run.phase is Phase.TRACKING and ledger.serial - ledger.batch_start > _LONGEST_BATCH:
            start = ledger.serial - _LONGEST_BATCH // 2
            if all(save.serial > start for save in ledger.saves.newest_first()):
                stepped = self._stepped
                self._stepped = {}  # so that the phase stays
                self._next_batch(start)
                self._stepped = stepped

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self._stepped.pop(_BY_HAND, None)
        interception = self.run.recorders.interception
        if interception is None or interception.is_trapping:
            self._count_unseen_step(id(optimizer))
            return
        steps_again = self._stepped.get(id(optimizer), self.backward_passes) < self.backward_passes
        self._stepped[id(optimizer)] = self.backward_passes
        self._pass_milestone()
        # With no module call to go by, the step is all that shows where a batch ends.
        if (steps_again or not self._visits) and interception.state.call.parent is None:
            self._next_batch(self._serial_at_milestone)

    def _open_publisher(self, dirpath: str | None, default_folder: str | None, rank: int | None) -> "Publisher":
        return new_publisher(dirpath, default_folder, rank)

    def _note_pass_with_no_optimizer(self, backward: BackwardPass) -> None:
        ledger = self.run.records.ledger
        is_tracking = self.run.phase is Phase.TRACKING
        self._awaits_step = True
        self._has_backward = True
        if next_node_number() == self._node_at_pass:  # it is one more pass through the same graphs
            return
        if self._steps_by_hand and not is_tracking:  # the writes are no longer seen
            self._stepped[_BY_HAND] = 0
            self._pass_milestone()
        if not self._visits:
            if is_tracking and not ledger.has_live_saves():
                self._start_after_pass = ledger.serial
            elif self._stepped or not (is_tracking or backward.keeps_graph):
                self._start_after_pass = self._serial_at_pass  # this batch's graphs may still be in use
        self._node_at_pass = next_node_number()
        self._serial_at_pass = ledger.serial

    def _wrote_by_hand(self, write: Write, storage: Storage) -> None:
        """Beside a model, a leaf that is no parameter is an input that is optimized within a step, as in an attack."""
        is_weight = storage.owner is Owner.PARAMETER or (not self._visits and (write.to_leaf or storage.data_aliases))
        if is_weight and self._awaits_step and not self._has_optimizer:
            self._steps_by_hand = True
            self.run.recorders.profiler.timer.stepped()
            self._stepped[_BY_HAND] = 0
            self._pass_milestone()

    def _count_unseen_step(self, optimizer: int) -> None:
        """After the tracked steps, only the optimizers show how far the loop has come. The count may be too high."""
        self._pass_milestone()
        if optimizer in self._stepped:
            self._next_batch(self._serial_at_milestone)
        self._stepped[optimizer] = 0
        if self._stepped.keys() >= self._optimizers_of_a_step:
            self._next_batch(self._serial_at_milestone)

    def _note_activity(self) -> None:
        self.is_idle = False
        self.run.publish_start()

    def _pass_milestone(self) -> None:
        self._note_activity()
        self._milestones += 1
        self._serial_at_milestone = self.run.records.ledger.serial

    def _is_empty(self) -> bool:
        return not (self._visits or self._has_backward)

    def _next_batch(self, start: int) -> None:
        """The new batch began at the last milestone, though only now is that known."""
        completes_step = bool(self._stepped)
        if completes_step and self.run.phase is Phase.TRACKING:
            self._optimizers_of_a_step = set(self._stepped)
        try:
            self.run.end_batch(completes_step, self._is_empty())
        finally:  # the run may be strict, or the user may have made warnings raise
            self._begin_batch(start, completes_step)

    def _begin_batch(self, start: int | None, begins_update: bool) -> None:
        self._visits = {}
        self._stepped = {}
        self._has_backward = False
        self.run.begin_batch(start=start, begins_update=begins_update)
        self.run.intercept(observers=() if self._has_optimizer else [self._writes_by_hand])


def _has_unseen_save(fault: BaseException) -> bool:
    return not isinstance(fault, InplaceError) or any(each.kind == Kind.UNSEEN for each in fault.conflicts)


def new_publisher(dirpath: str | None, default_folder: str | None, rank: int | None) -> "Publisher":
    """A rank other than the first writes only if it cannot reach the first, and then into a folder of its own."""
    from lightning_inplace.output.folders import claim_folder
    from lightning_inplace.output.publisher import Publisher

    if rank is None and os.environ.get("RANK", "").isdecimal():
        rank = int(os.environ["RANK"])
    if rank is not None:
        dirpath = (dirpath or os.path.join(default_folder or "", "inplace")) + (f"/rank_{rank}" if rank else "")
    return Publisher(claim_folder(dirpath, beside=default_folder or ""))
