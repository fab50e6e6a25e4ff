"""Measures one batch: whose turn it is at each moment, and what each module returns and keeps."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_inplace.profiling.clocks import HostClock
from lightning_inplace.report import Layer
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.records import Memory, Owner, Save
from lightning_inplace.tracking.tensors import has_history, is_dense, node_of, storage_bytes, tensors_in, viewed_bytes

Path = tuple[str, ...]

# Nodes that Python has touched are freed recursively, so a deep graph must not have too many.
_MOST_MARKED_NODES = 8000


@dataclass
class _Tally:
    calls: int = 0
    output_bytes: int = 0
    allocated_bytes: int | None = None
    kept: dict[object, int] = field(default_factory=dict)


class BatchProfile(Observer):
    """Backward changes hands when it reads a saved tensor, or comes to the last node of a stretch of forward code."""

    def __init__(self, recorder: Recorder, clock: HostClock) -> None:
        self._recorder, self._ledger, self._clock = recorder, recorder.ledger, clock
        self._root = self._path = recorder.call.path
        self._first_serial = self._ledger.serial + 1
        self._tallies: defaultdict[Path, _Tally] = defaultdict(_Tally)
        self._tallies[self._root].calls = 1
        self._open: list[tuple[int, int | None]] = []
        self._paths: dict[str, Path] = {}
        self._in_backward = False
        self._last_output: weakref.ref[Tensor] | None = None
        self._marks_left = _MOST_MARKED_NODES
        self._stopped = False
        self._turns: list[tuple[Any, Path, bool]] = []
        self._turn(self._root)

    def entering(self, call: Call, args: tuple[Any, ...]) -> None:
        if self._in_backward:  # checkpointing runs it again
            self._turn(self._paths.get(call.module.name, self._path))
            return
        self._mark_last_output(call.path[:-1])
        self._paths[call.module.name] = call.path
        self._open.append((self._ledger.serial + 1, self._clock.allocated()))
        self._turn(call.path)

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        if self._in_backward or not self._open:
            return
        self._turn(call.path[:-1])
        self._mark_last_output(call.path)
        first_serial, allocated = self._open.pop()
        tally = self._tallies[call.path]
        tally.calls += 1
        if allocated is not None:
            tally.allocated_bytes = (tally.allocated_bytes or 0) + (self._clock.allocated() or 0) - allocated
        outputs = {self._memory_of_output(tensor, args): tensor for tensor in tensors_in(result)}
        for memory, tensor in outputs.items():
            if memory.born >= first_serial:
                tally.output_bytes += storage_bytes(tensor)

    def finished(self, operation: Operation, result: object) -> None:
        if type(result) is not Tensor:
            if operation.op.name == "register_hook" and operation.tensors[0].grad_fn is not None:
                self._precede_tensor_hook(operation.tensors[0], operation.call.path)
            result = next((tensor for tensor in tensors_in(result, depth=1) if tensor.requires_grad), None)
        if result is not None and result.requires_grad and not self._in_backward and has_history(result):
            if operation.op.name.endswith(".apply") and isinstance(result.grad_fn, BackwardCFunction):
                result.grad_fn.register_prehook(partial(self._reached, operation.call.path))
            # An operation that hands back its argument unchanged has made no node.
            elif operation.targets or operation.version_before(result) is None:
                self._last_output = weakref.ref(result)

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        if save.in_backward and operation.op.name != "backward":
            return
        sizes = self._tallies[operation.call.path].kept
        if kept is tensor:
            self._count(sizes, save.memory, tensor)
            return
        for each in tensors_in(kept):
            memory = self._ledger.memory_of(each, operation)
            if save.memory.owner is not Owner.PARAMETER:
                self._count(sizes, memory, each)

    def unpacked(self, save: Save) -> None:
        if self._in_backward:
            path = save.place.call.path
            self._reached(self._paths.get(save.place.module, path) if save.in_backward else path, None)

    def backward_started(self) -> None:
        self._mark_last_output(self._path)
        self._in_backward = True
        self._turn(self._recorder.call.path)

    def backward_ended(self) -> None:
        self._in_backward = False
        self._turn(self._recorder.call.path)

    def stop(self) -> None:
        self._turn(self._root)
        self._stopped = True

    def close(self) -> tuple[dict[str, Layer], Layer]:
        """The figures of each module, and of the whole batch."""
        self.stop()
        turns, self._turns = self._turns, []
        times = self._clock.milliseconds([turn[0] for turn in turns])
        spent: defaultdict[Path, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for (_, path, backward), began, ended in zip(turns, times, times[1:], strict=False):
            spent[path][backward] += max(ended - began, 0.0)

        layers: dict[str | None, Layer] = {}
        kept: defaultdict[str | None, dict[object, int]] = defaultdict(dict)
        own_kept: defaultdict[str | None, dict[object, int]] = defaultdict(dict)
        for path, tally in self._tallies.items():
            forward_ms, backward_ms = spent[path]
            # None stands for the whole batch, which owns what runs outside every module.
            for name in dict.fromkeys((None, *path)):
                layer = layers.get(name) or layers.setdefault(name, Layer(name or ""))
                layer.forward_ms += forward_ms
                layer.backward_ms += backward_ms
                kept[name].update(tally.kept)
            for name in (*path[-1:], *([None] if path == self._root else [])):
                layer = layers[name]
                layer.calls += tally.calls
                layer.output_bytes += tally.output_bytes
                layer.own_forward_ms += forward_ms
                layer.own_backward_ms += backward_ms
                own_kept[name].update(tally.kept)
                if tally.allocated_bytes is not None:
                    layer.allocated_bytes = (layer.allocated_bytes or 0) + tally.allocated_bytes
        for name, layer in layers.items():
            layer.saved_bytes, layer.own_saved_bytes = sum(kept[name].values()), sum(own_kept[name].values())
        in_call_order = dict.fromkeys((*self._root, *self._paths))
        return {name: layers[name] for name in in_call_order if name in layers}, layers[None]

    def _turn(self, path: Path) -> None:
        self._path = path
        if not self._stopped:
            self._turns.append((self._clock.stamp(), path, self._in_backward))

    def _reached(self, path: Path, gradients: object) -> None:
        if path != self._path and self._in_backward:
            self._turn(path)

    def _mark_last_output(self, path: Path) -> None:
        tensor, self._last_output = self._last_output() if self._last_output else None, None
        if tensor is not None and self._marks_left and (node := node_of(tensor)) is not None:
            self._marks_left -= 1
            node.register_prehook(partial(self._reached, path))

    def _precede_tensor_hook(self, tensor: Tensor, path: Path) -> None:
        """A tensor's hooks run before its node's, so the turn has to change among them. They run in their order."""
        hooks: Any = tensor._backward_hooks
        users = dict(hooks)
        hooks.clear()
        tensor.register_hook(partial(self._reached, path))
        hooks.update(users)

    def _memory_of_output(self, tensor: Tensor, args: tuple[Any, ...]) -> Memory:
        memory = self._ledger.find(tensor)
        if memory is None:
            memory = self._ledger.memory_of(tensor)
            # Compiled code is not seen. Its output has a history, unless it is an argument handed back.
            if has_history(tensor) and all(self._ledger.find(each) is not memory for each in tensors_in(args)):
                memory.born = self._ledger.serial = self._ledger.serial + 1
        return memory

    def _count(self, sizes: dict[object, int], memory: Memory, tensor: Tensor) -> None:
        if memory.owner is Owner.PARAMETER:
            return
        # The key must not be an address, which a later storage could reuse.
        if memory.born >= self._first_serial:
            sizes[memory] = storage_bytes(tensor)
        else:
            viewed = viewed_bytes(tensor)
            sizes[memory, tensor.storage_offset() if is_dense(tensor) else 0, viewed] = viewed
