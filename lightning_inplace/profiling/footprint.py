"""Follows one batch's memory, and makes its timeline.

The allocator says how high each operation, backward pass and optimizer step goes above where it began. Where it
began is the sum of the tensors that are known to be alive, unless the allocator keeps a total of its own.
"""

import sys
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_inplace._torch.allocators import NO_NODE, Allocator, Stretch, allocator_of, is_out_of_memory
from lightning_inplace._torch.state import next_node_number
from lightning_inplace._torch.tensors import (
    base_of,
    extent,
    has_history,
    is_dense,
    node_of,
    storage_bytes,
    tensors_in,
    viewed_bytes,
)
from lightning_inplace.profiling.holdings import Holdings, Sizes
from lightning_inplace.profiling.in_place import in_place_run
from lightning_inplace.profiling.optimizer_cost import temporary_bytes
from lightning_inplace.profiling.side_effects import SideEffects
from lightning_inplace.profiling.timeline import NEVER, Block, ModuleRun, Point, Timeline
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import BACKWARD, Operation
from lightning_inplace.tracking.own_copies import own_bytes
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import Owner, Save, Storage, Write

_MOST_POINTS = 40_000  # each takes about 5 KiB, mostly in the profiler that shows the allocations
_POINTS_BETWEEN_COUNTS = 200
_PLAIN_VIEWS = ("View", "UnsafeView", "Reshape", "Permute", "Transpose")
_IN_OPTIMIZER = object()

_TOO_LONG = f"The peak was not measured in a batch of more than {_MOST_POINTS:,} operations."


class Footprint(Observer):
    """Measures one batch. `earlier` is the latest that was measured: some of its tensors may live on."""

    def __init__(self, ledger: Ledger, names: Names, holdings: Holdings, earlier: "Footprint | None") -> None:
        self._ledger = ledger
        self._names = names
        self._holdings = holdings
        self._survivors: list[Block] = earlier.survivors() if earlier else []
        self._reset()

    def _reset(self) -> None:
        self._allocator = Allocator()
        self.timeline = Timeline()
        self.forward_phase = "forward"  # or "validation"
        self.obstacle = ""  # why the timeline is not to be used
        self._points = self.timeline.points
        self._blocks = self.timeline.blocks
        self._unburied: dict[Storage, Block] = {}
        self._deaths: list[Block] = []
        self._live = 0
        self._activations = 0
        self._gradients = 0
        self._state = 0
        self._counted_at = 0
        self._newest_node = 0
        # For each storage from before the batch: its size, and the parts of it that were used.
        self._older: dict[Storage, tuple[int, list[tuple[int, int, int]]]] = {}
        self._first_uses: dict[Storage, int] = {}  # of each weight, by node
        self._node_paths: list[tuple[int, tuple[str, ...]]] = []
        self._open_runs: list[ModuleRun] = []
        self._side_effects = SideEffects(self._ledger, self._names, self.timeline, self._open_runs)
        self._window: object = None  # whatever opened it
        self._start = 0
        self._awaiting_gradient: list[Tensor] = []
        self._known_optimizers = set(map(id, self._holdings.optimizers()))
        self._latest_error = 0
        self._has_begun = False  # all that comes before may be the making of a data set or a model
        self._model_bytes = 0  # the weights and buffers from before the batch
        self._has_called_module = False
        self._has_trained = False  # a backward pass has begun
        self._trial_nodes: set[int] = set()  # the first of each convolution that cuDNN may try algorithms for

    def entering(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._window is _IN_OPTIMIZER:
            self.close_window()
        if self._window is not None:
            return
        if self._has_begun and not self._open_runs and self._was_building():
            self._reset()
        self._has_called_module = True
        if self.obstacle:
            return
        tensors = tensors_in(args)
        if not self._has_begun:
            self._begin(tensors)
        elif not self._open_runs and self._counted_at + _POINTS_BETWEEN_COUNTS < len(self._points):
            self._count_holdings()
        inputs = [self._ledger.storage_of(tensor) for tensor in tensors]
        for tensor, storage in zip(tensors, inputs, strict=True):
            self._note_older(tensor, storage)
        if self._ledger.quiet_since:  # its operations are not seen one by one
            self._open_window(call)
            return
        run = ModuleRun(call, len(self._points), next_node_number(), self._ledger.serial + 1, inputs)
        if len(args) == 1 and type(args[0]) is Tensor and has_history(args[0]):
            run.input_is_view = base_of(args[0]) is not args[0]
            run.input_could_be_written = _could_be_written(args[0], inputs[0])
        self._open_runs.append(run)
        self._side_effects.entering(run, args, kwargs)

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        if self._window is call:
            self._close_with_point(self.forward_phase, call.path, may_try_algorithms=True)
            for tensor in tensors_in(result):
                self._note_new(tensor, self._ledger.storage_of(tensor), self._ledger.batch_start, is_activation=False)
        elif self._window is None and self._open_runs and self._open_runs[-1].call is call:
            self._side_effects.leaving(self._open_runs[-1], args)
            run = self._open_runs.pop()
            run.end_point = len(self._points)
            run.end_node = next_node_number()
            run.end_serial = self._ledger.serial + 1
            run.outputs = [self._ledger.storage_of(tensor) for tensor in tensors_in(result)]
            if result is not None:  # else it has raised
                self.timeline.runs.append(run)

    def calling(self, operation: Operation) -> None:
        if self._window is _IN_OPTIMIZER:
            self.close_window()
        if self._window is not None:
            return
        if not (self._has_called_module or self._has_trained) and (trained := _trained_by(operation)):
            if self._has_begun and trained[0].device != self._holdings.device and not self._ledger.saves:
                self._reset()
            if not self._has_begun:
                self._begin(trained)
        if self.obstacle or not self._has_begun:
            return
        if operation.op is BACKWARD:
            self._has_trained = True
            self._weigh_models()
            self._count_holdings()
            weights = self._holdings.weights()
            self._awaiting_gradient = [weight for weight in weights if weight.is_leaf and weight.grad is None]
        self._open_window(operation.place)
        if operation.op is BACKWARD and self._window is not None:
            self._allocator.begin_backward()

    def called(self, operation: Operation) -> None:
        if self._window is not operation.place:
            return
        if operation.op is BACKWARD:
            self._close_backward(operation.call.path)
            return
        place = operation.place
        is_convolution = "conv" in place.op
        if is_convolution and torch.backends.cudnn.benchmark:
            self._trial_nodes.add(place.first_node)
        phase = "optimizer" if place.in_optimizer else self.forward_phase
        self._close_with_point(phase, operation.call.path, is_convolution)

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        if self.obstacle or (self._window is not operation.place and (self._window is not None or not self._has_begun)):
            return
        for each in tensors_in(kept):
            storage = self._ledger.storage_of(each, operation)
            is_activation = not _is_weight(each, storage)
            block = self._note_new(each, storage, operation.serial - 1, is_activation)
            self._note_saved(block if is_activation else None, save)

    def wrote(self, operation: Operation, write: Write, tensor: Tensor, storage: Storage) -> None:
        if self._window is not None or not self._has_begun or self.obstacle:
            return
        self.timeline.last_writes[storage] = write.serial
        self._side_effects.wrote(storage)
        if run := in_place_run(operation, write, tensor, storage, len(self._points) - 1):
            self.timeline.writes.append(run)
        for save in operation.backed_up:  # with the diff applied, the step would hold as much
            if save.backup is not None and (copy := save.backup.read()) is not None:
                self._note_saved(self._note_new(copy, self._ledger.storage_of(copy), -1, is_activation=True), save)

    def finished(self, operation: Operation, result: object) -> None:
        if self._window is not None or not self._has_begun or self.obstacle or operation.op is BACKWARD:
            return
        place = operation.place
        outputs = tensors_in(result, depth=2)
        before = self._activations
        for tensor, storage in zip(outputs, operation.outputs, strict=False):
            self._note_new(tensor, storage, operation.serial - 1, is_activation=has_history(tensor))
        if self._points:
            self._points[-1].activation_bytes += self._activations - before
        has_nodes = place.end_node > place.first_node
        if has_nodes:
            self._node_paths.append((place.first_node, operation.call.path))
        self._side_effects.finished(operation)
        # To pick a batch out of a data set, or to take a view of it, is no use of the whole.
        is_use = has_nodes or (bool(self._open_runs) and not set(operation.outputs) & set(operation.storages))
        for tensor, storage in zip(operation.tensors, operation.storages, strict=True) if is_use else ():
            if storage.owner is Owner.PARAMETER or (tensor.requires_grad and storage not in self._blocks):
                self._first_uses.setdefault(storage, place.first_node)
            self._note_older(tensor, storage)

    def backward_started(self, call: Call) -> None:
        self._side_effects.before_backward()

    def unpacked(self, save: Save) -> None:
        # A device's thread numbers the nodes that it recomputes from 0, though they are the newest.
        self._allocator.mark(save.place.first_node + (self._newest_node if save.in_backward else 0))

    def optimizer_started(self) -> None:
        if self._window is None and self._has_begun and not self.obstacle:
            self._count_holdings()
            self._open_window(_IN_OPTIMIZER)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self._window not in (None, _IN_OPTIMIZER) or not self._has_begun or self.obstacle:
            return
        was_open = self._window is _IN_OPTIMIZER
        live = self._live
        allocated = self._close_with_point("optimizer", ()) if was_open else 0
        self._count_holdings()
        if id(optimizer) not in self._known_optimizers:  # what state it had already has been there all along
            self._known_optimizers.add(id(optimizer))
            earlier = max(sum(self._holdings.state_of([optimizer]).values()) - allocated - (live - self._live), 0)
            for point in self._points:
                point.optimizer_bytes += earlier
                if self._allocator.allocated() is None:
                    point.start = point.start + earlier
                    point.highest = point.highest + earlier
        if self._points and self._points[-1].phase == "optimizer":
            point = self._points[-1]
            point.optimizer_bytes = self._state
            record = self._allocator.record()
            if record is not None:
                level = (self._allocator.allocated() or 0) + temporary_bytes(optimizer, self._holdings)
                point.highest = max(point.highest, min(level, record) - own_bytes(self._holdings.device))

    def close_window(self) -> None:
        """For whatever has cut a window short, and for a wait on an optimizer that did not step."""
        if self._window is not None:
            self._close_with_point("optimizer" if self._window is _IN_OPTIMIZER else "forward", ())

    def close(self) -> Timeline:
        self._side_effects.close()
        self.close_window()
        self._bury()
        timeline = self.timeline
        held = self._weigh_models() | self._holdings.gradients() | self._holdings.state_of(self._holdings.optimizers())
        older = [
            entry for each, entry in self._older.items() if id(each()) not in held and each.owner is not Owner.BUFFER
        ]
        if (total := self._allocator.allocated()) is not None:
            known = self._activations + self._gradients + self._state
            timeline.unknown_at_end = total - own_bytes(self._holdings.device) - known
        else:
            timeline.constant_bytes = self._model_bytes
            timeline.constant_bytes += sum(min(size, sum(nbytes for *_, nbytes in parts)) for size, parts in older)
        self._survivors = [block for block in self._living() if id(block()) not in held]
        return timeline

    def survivors(self) -> list[Block]:
        """Call it after `close`."""
        return [block for block in self._survivors if block() is not None]

    def _weigh_models(self) -> Sizes:
        """Returns the weights and buffers. A model that is local to a function may be gone when the batch ends."""
        weights = self._holdings.sizes(self._holdings.weights())
        sizes = weights | self._holdings.buffers()
        if sum(weights.values()) >= self.timeline.parameter_bytes:
            self.timeline.parameter_bytes = sum(weights.values())
            made_here = {id(block()) for block in self._living()}  # a model that the batch has built counts already
            self._model_bytes = sum(size for key, size in sizes.items() if key not in made_here)
        return sizes

    def _living(self) -> list[Block]:
        return [block for block in self._unburied.values() if block() is not None]

    def _begin(self, tensors: list[Tensor]) -> None:
        """Only now is the model sure to have been met, and to be on its device."""
        holdings = self._holdings
        holdings.device = holdings.main_device() or (tensors[0].device if tensors else holdings.device)
        self._allocator = allocator_of(holdings.device)
        self._add_earlier_blocks()
        self._count_holdings()

    def _was_building(self) -> bool:
        """Whether all that was measured before this call of a model was the making of it, or was on its old device."""
        if self._has_trained or (self._has_called_module and self._ledger.saves):
            return False
        has_moved = self._holdings.main_device() not in (None, self._holdings.device)
        return has_moved or not (self._has_called_module or self._ledger.saves)

    def _add_earlier_blocks(self) -> None:
        """What earlier batches have left. It is activations for as long as a graph keeps it."""
        left = {block.storage: block.nbytes for block in self._survivors}
        for save in self._ledger.saves.newest_first():
            maker = save.storage.maker
            if maker and maker.end_node > maker.first_node and (tensor := save.held()) is not None:
                left.setdefault(save.storage, storage_bytes(tensor))
        for storage, nbytes in left.items():
            held = storage()  # the garbage collector may run at any time
            if held is not None and held.device == self._holdings.device and storage.owner is not Owner.PARAMETER:
                self._add_block(storage, nbytes, is_activation=bool(storage.saves)).born = -1

    def _highest_in(self, stretch: Stretch, before: int, may_try_algorithms: bool) -> int:
        """`cudnn.benchmark` tries each new convolution once, in all the memory that is free. That is no peak."""
        is_trial = may_try_algorithms and torch.backends.cudnn.benchmark and self._holdings.device.type == "cuda"
        return max(before, self._start + stretch.last) if is_trial else self._start + stretch.highest

    def _open_window(self, owner: object) -> None:
        self._bury()
        total = self._allocator.allocated()
        known = self._live + self._gradients + self._state
        self._start = known if total is None else total - own_bytes(self._holdings.device)
        self._window = owner
        if len(self._points) > _MOST_POINTS:
            self._window = None
            self.obstacle = _TOO_LONG
        elif not self._allocator.open():
            self._window = None
            self.obstacle = self._allocator.why_closed

    def _close_window(self) -> list[Stretch]:
        stretches = self._allocator.close()
        self._window = None
        if not stretches:
            self.obstacle = self._allocator.why_closed
        return stretches

    def _close_with_point(self, phase: str, path: tuple[str, ...], may_try_algorithms: bool = False) -> int:
        """Returns how much more is allocated than before."""
        stretches = self._close_window()
        highest = max(
            (self._highest_in(each, self._start, may_try_algorithms) for each in stretches), default=self._start
        )
        self._points.append(Point(phase, path, self._start, highest, self._activations, self._gradients, self._state))
        self._note_if_ran_out()
        return stretches[-1].last if stretches else 0

    def _close_backward(self, path: tuple[str, ...]) -> None:
        stretches = self._close_window()
        first = len(self._points)
        # Backward runs from the newest node down. So a node is done with once an older one has begun.
        oldest_begun = list(accumulate((NEVER if each.node == NO_NODE else each.node for each in stretches), min))

        def done_with(node: int) -> int:
            return bisect_right(oldest_begun, -node, key=lambda number: -number)

        freed = [0] * (len(stretches) + 1)
        gained = [0] * (len(stretches) + 1)
        activations = self._activations
        gradients = self._gradients
        for block in self._bury():
            block.died = first + done_with(block.oldest_saver)
            freed[block.died - first] += block.nbytes if block.is_activation else 0
        for weight in self._awaiting_gradient:
            if weight.grad is not None:
                made_at = done_with(self._first_uses.get(self._ledger.storage_of(weight), 0))
                gained[max(made_at - 1, 0)] += sum(self._holdings.sizes([weight.grad]).values())
        self._awaiting_gradient = []
        level = self._start
        for stretch, less, more in zip(stretches, freed, gained, strict=False):
            activations = activations - less
            gradients = gradients + more
            maker = bisect_left(self._node_paths, stretch.node + 1, key=lambda entry: entry[0]) - 1
            # The nodes that checkpointing makes in backward are newer than all, and count with the one that runs them.
            path = self._node_paths[maker][1] if maker >= 0 and stretch.node < self._newest_node else path
            # The convolutions that a checkpoint runs again are not known by their nodes.
            is_unknown = not 0 <= stretch.node < self._newest_node
            highest = self._highest_in(stretch, level, is_unknown or stretch.node in self._trial_nodes)
            self._points.append(
                Point("backward", path, level, highest, activations, gradients, self._state, stretch.node)
            )
            level = self._start + stretch.last
        self._note_if_ran_out()
        self._count_holdings()

    def _note_if_ran_out(self) -> None:
        """Code that runs while the error is handled meets it again, and is not where the memory ran out."""
        error = sys.exc_info()[1]
        if error is not None and id(error) != self._latest_error and is_out_of_memory(error):
            self._latest_error = id(error)
            self.timeline.failed_point = len(self._points) - 1

    def _count_holdings(self) -> None:
        """A block that has become a gradient or an optimizer's state counts as that from now on."""
        gradients = self._holdings.gradients()
        state = self._holdings.state_of(self._holdings.optimizers())
        self._gradients = sum(gradients.values())
        self._state = sum(state.values())
        self._has_begun = True
        self._counted_at = len(self._points)
        self._newest_node = next_node_number()
        self._deaths += [block for block in self._living() if id(block()) in gradients or id(block()) in state]
        self._bury()

    def _note_new(self, tensor: Tensor, storage: Storage, born_after: int, is_activation: bool) -> Block | None:
        block = self._blocks.get(storage)
        is_new = block is None and storage.born > born_after and storage.owner is Owner.STEP
        if is_new and storage not in self._older and tensor.device == self._holdings.device:
            nbytes = storage_bytes(tensor) if is_dense(tensor) else viewed_bytes(tensor)
            return self._add_block(storage, nbytes, is_activation)
        return block

    def _add_block(self, storage: Storage, nbytes: int, is_activation: bool) -> Block:
        # The callback is not written in Python, because Ctrl-C is lost if it arrives inside one.
        block = Block(storage(), self._deaths.append)
        self._blocks[storage] = block
        self._unburied[storage] = block
        block.storage = storage
        block.nbytes = nbytes
        block.is_activation = is_activation
        block.born = len(self._points) - (1 if self._window is None else 0)
        self._live += nbytes
        self._activations += nbytes if is_activation else 0
        return block

    def _note_saved(self, block: Block | None, save: Save) -> None:
        if block is not None:
            block.oldest_saver = min(block.oldest_saver, save.place.first_node)
            block.newest_saver = max(block.newest_saver, save.place.first_node)
            if not block.is_activation and block.died == NEVER and block.born >= 0:
                block.is_activation = True
                self._activations += block.nbytes

    def _note_older(self, tensor: Tensor, storage: Storage) -> None:
        """A tensor from before the batch counts only with the parts that the batch uses."""
        if storage in self._blocks or storage.owner is Owner.PARAMETER or tensor.device != self._holdings.device:
            return
        nbytes = viewed_bytes(tensor)
        first, end = (int(tensor.storage_offset()), extent(tensor)) if is_dense(tensor) else (0, nbytes)
        parts = self._older.setdefault(storage, (storage_bytes(tensor), []))[1]
        if not any(
            start <= first and end <= stop and nbytes <= size for start, stop, size in (*parts[:4], *parts[-4:])
        ):
            parts.append((first, end, nbytes))

    def _bury(self) -> list[Block]:
        """Takes the blocks that have been freed out of the sums, and returns them."""
        buried = []
        while self._deaths:
            block = self._deaths.pop()
            if block.died == NEVER:
                block.died = len(self._points)
                self._unburied.pop(block.storage, None)
                self._live -= block.nbytes
                self._activations -= block.nbytes if block.is_activation else 0
                buried.append(block)
        return buried


def _trained_by(operation: Operation) -> list[Tensor]:
    """The operands that it would pass gradient to. To fill a weight with its first values is no such use."""
    if not torch.is_grad_enabled() or any(not has_history(target) for target in operation.targets):
        return []
    return [tensor for tensor in operation.tensors if tensor.requires_grad and not tensor.is_meta]


def _is_weight(tensor: Tensor, storage: Storage) -> bool:
    base = base_of(tensor)
    return storage.owner in (Owner.PARAMETER, Owner.BUFFER) or (base.requires_grad and not has_history(base))


def _could_be_written(tensor: Tensor, storage: Storage) -> bool:
    """Autograd refuses a write to many kinds of view, so only the plainest, of a whole tensor, will do."""
    if not is_dense(tensor) or viewed_bytes(tensor) != storage_bytes(tensor) or viewed_bytes(tensor) != tensor.nbytes:
        return False
    base = base_of(tensor)
    if base is tensor:
        return True
    return has_history(base) and storage.origin is None and node_of(tensor).name().startswith(_PLAIN_VIEWS)
