"""Measures one batch: which module is running at each moment, and what each returns and keeps."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd.function import BackwardCFunction

from lightning_inplace._torch.tensors import (
    gradient_hook_tables,
    has_history,
    is_dense,
    node_of,
    storage_bytes,
    tensors_in,
    viewed_bytes,
)
from lightning_inplace.profiling.clocks import MOST_STAMPS, Clock, Stamp
from lightning_inplace.report import Layer
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import Owner, Save, Storage

Path = tuple[str, ...]

# Nodes that Python has touched are freed recursively, so a deep graph must not have too many.
_MOST_MARKED_NODES = 8000


@dataclass
class _Tally:
    """The figures of one module in one chain of callers."""

    calls: int = 0
    output_bytes: int = 0
    allocated_bytes: int | None = None
    kept: dict[object, int] = field(default_factory=dict)


@dataclass
class _Pattern:
    """A recorded call with grad off. Its repeats are only timed as a whole, and are taken to divide as it did."""

    call: Call
    outputs: list[tuple[Path, int]] = field(default_factory=list)  # the output bytes of each call inside it
    recorded_ms: defaultdict[Path, float] = field(default_factory=lambda: defaultdict(float))
    repeats: int = 0
    repeated_ms: float = 0.0


class BatchProfile(Observer):
    """Attributes one batch's time and memory to modules.

    Each change of module gets a time stamp. In forward, that is each call and return. In backward, it is each read of a
    saved tensor, and each arrival at the last node that a module made, which gets a hook for the purpose.
    """

    def __init__(self, ledger: Ledger, root: Path, clock: Clock, in_forward: bool) -> None:
        self._ledger = ledger
        self._clock = clock
        self._root = root
        self._path = root
        self._unseen_births: dict[Storage, int] = {}  # the outputs of compiled code, with their serial numbers
        self._first_serial = self._ledger.serial + 1
        self._is_setting_up = not root  # a plain loop may first make its data set, which is no part of the batch
        self._copied: dict[Storage, int] = {}  # each storage that a repair has backed up, with its version then
        self._tallies: defaultdict[Path, _Tally] = defaultdict(_Tally)
        self._tallies[self._root].calls = 1
        self._open: list[tuple[int, int | None]] = []
        self._paths: dict[str, Path] = {}
        self._in_backward = False
        self._in_forward = in_forward
        self.input_shape: list[int] = []
        self._last_output: weakref.ref[Tensor] | None = None
        self._marks_left = _MOST_MARKED_NODES
        self._stopped = False
        # A stamp, the path that runs from then on or None for no module, whether in backward, and the pattern if any.
        self._switches: list[tuple[Stamp, Path | None, bool, _Pattern | None]] = []
        self._spent: defaultdict[Path, list[float]] = defaultdict(lambda: [0.0, 0.0])  # forward and backward
        self._patterns: dict[Call, _Pattern] = {}
        self._recording: _Pattern | None = None
        self._switch_to(self._root)

    def note_forward(self, in_forward: bool) -> None:
        """Code outside every module counts only during a pass, and not while it loads data or steps an optimizer."""
        if in_forward != self._in_forward:
            self._in_forward = in_forward
            self._switch_to(self._path)

    def entering(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_setting_up = False
        if not self.input_shape and self._in_forward and is_grad_enabled():
            inputs = filter(is_dense, tensors_in((args, kwargs), depth=3))
            self.input_shape = next((list(tensor.shape) for tensor in inputs), [])
        if self._in_backward:  # checkpointing runs it again
            self._switch_to(self._paths.get(call.module.name, self._path))
            return
        if self._last_output is not None:
            self._mark_last_output(call.path[:-1])
        if self._ledger.quiet_since and self._recording is None:
            self._recording = _Pattern(call)
        self._paths[call.module.name] = call.path
        self._open.append((self._ledger.serial + 1, self._clock.allocated()))
        self._switch_to(call.path)

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        if self._in_backward or not self._open:
            return
        pattern = self._recording
        if pattern is not None and pattern.call is call:
            self._recording = None
        self._switch_to(call.path[:-1])
        if self._last_output is not None:
            self._mark_last_output(call.path)
        first_serial, allocated = self._open.pop()
        tally = self._tallies[call.path]
        tally.calls += 1
        if allocated is not None:
            tally.allocated_bytes = (tally.allocated_bytes or 0) + (self._clock.allocated() or 0) - allocated
        output_bytes = 0
        counted = []
        for tensor in tensors_in(result):
            storage = self._storage_of_output(tensor, args)
            if storage not in counted and self._unseen_births.get(storage, storage.born) >= first_serial:
                counted.append(storage)
                output_bytes += _bytes_of(storage, tensor)
        tally.output_bytes += output_bytes
        if pattern is not None:
            pattern.outputs.append((call.path, output_bytes))
            if pattern.call is call and not (call in self._patterns and self._patterns[call].repeats):
                self._patterns[call] = pattern

    def repeating(self, call: Call) -> None:
        if self._last_output is not None:
            self._mark_last_output(call.path[:-1])
        if (pattern := self._patterns.get(call)) is not None and (stamp := self._clock.stamp()) is not None:
            pattern.repeats += 1
            self._switches.append((stamp, None, False, pattern))

    def repeated(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        self._switch_to(call.path[:-1])

    def finished(self, operation: Operation, result: object) -> None:
        place = operation.place
        name = operation.op.name
        self._is_setting_up &= place.end_node == place.first_node
        if self._is_setting_up:
            self._first_serial = self._ledger.serial + 1
        if operation.backed_up:
            self._note_copies(operation)
        if self._in_backward or place.end_node == place.first_node:
            if name == "register_hook" and operation.tensors[0].grad_fn is not None:
                self._precede_tensor_hook(operation.tensors[0], operation.call.path)
            return
        is_custom = name.endswith(".apply")
        if operation.saves and not is_custom:  # to read those saves will show that backward has come to it
            self._last_output = None
            return
        if type(result) is not Tensor:
            result = next((tensor for tensor in tensors_in(result, depth=1) if tensor.requires_grad), None)
        if result is None:
            return
        if not is_custom:
            self._last_output = weakref.ref(result)
        elif isinstance(node := node_of(result), BackwardCFunction):
            node.register_prehook(partial(self._reached, operation.call.path))

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        if save.in_backward and operation.op.name != "backward":
            return
        sizes = self._tallies[operation.call.path].kept
        if kept is tensor:
            if operation.backed_up:
                self._note_copies(operation)
            is_beside_copy = self._copied.get(save.storage, save.version) < save.version
            self._count(sizes, save.storage, tensor, save.version if is_beside_copy else 0)
            return
        for each in tensors_in(kept):
            storage = self._ledger.storage_of(each, operation)
            if save.storage.owner is not Owner.PARAMETER:
                self._count(sizes, storage, each)

    def unpacked(self, save: Save) -> None:
        if self._in_backward:
            call = save.place.call_site.call
            path = self._paths.get(call.module.name, call.path) if save.in_backward else call.path
            if path != self._path:
                self._switch_to(path)

    def backward_started(self, call: Call) -> None:
        self._mark_last_output(self._path)
        self._in_backward = True
        self._switch_to(call.path)

    def backward_ended(self, call: Call, completed: bool) -> None:
        self._in_backward = False
        self._switch_to(call.path)

    def close(self) -> tuple[dict[str, Layer], Layer]:
        """The figures of each module, and of the whole batch."""
        self._switch_to(self._root)
        self._stopped = True
        self._add_up()
        for pattern in self._patterns.values():
            self._share_out(pattern)

        layers: dict[str | None, Layer] = {}
        kept: defaultdict[str | None, dict[object, int]] = defaultdict(dict)
        own_kept: defaultdict[str | None, dict[object, int]] = defaultdict(dict)
        for path, tally in self._tallies.items():
            forward_ms, backward_ms = self._spent[path]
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
            layer.saved_bytes = sum(kept[name].values())
            layer.own_saved_bytes = sum(own_kept[name].values())
        in_call_order = dict.fromkeys((*self._root, *self._paths))
        return {name: layers[name] for name in in_call_order if name in layers}, layers[None]

    def _add_up(self) -> None:
        switches = self._switches
        self._switches = self._switches[-1:]
        durations = self._clock.durations([switch[0] for switch in switches])
        for (_, path, backward, pattern), duration in zip(switches, durations, strict=False):
            if path is not None:
                self._spent[path][backward] += duration
                if pattern is not None:
                    pattern.recorded_ms[path] += duration
            elif pattern is not None:
                pattern.repeated_ms += duration

    def _share_out(self, pattern: _Pattern) -> None:
        for path, output_bytes in pattern.outputs:
            self._tallies[path].calls += pattern.repeats
            self._tallies[path].output_bytes += pattern.repeats * output_bytes
        whole = sum(pattern.recorded_ms.values())
        for path, duration in pattern.recorded_ms.items() if whole else ():
            self._spent[path][0] += pattern.repeated_ms * duration / whole

    def _switch_to(self, path: Path) -> None:
        self._path = path
        if not self._stopped and (stamp := self._clock.stamp()) is not None:
            counts = self._in_forward or self._in_backward or path != self._root
            self._switches.append((stamp, path if counts else None, self._in_backward, self._recording))
            if len(self._switches) > MOST_STAMPS and not self._in_backward:
                self._add_up()

    def _reached(self, path: Path, gradients: object) -> None:
        if path != self._path and self._in_backward:
            self._switch_to(path)

    def _mark_last_output(self, path: Path) -> None:
        tensor = self._last_output() if self._last_output else None
        self._last_output = None
        if tensor is not None and self._marks_left and (node := node_of(tensor)) is not None:
            self._marks_left -= 1
            node.register_prehook(partial(self._reached, path))

    def _precede_tensor_hook(self, tensor: Tensor, path: Path) -> None:
        """A tensor's hooks run before its node's, so ours must be one of them, and the first."""
        hooks = gradient_hook_tables(tensor)[0]
        users = dict(hooks)
        hooks.clear()
        tensor.register_hook(partial(self._reached, path))
        hooks.update(users)

    def _storage_of_output(self, tensor: Tensor, args: tuple[Any, ...]) -> Storage:
        storage = self._ledger.find(tensor)
        if storage is None:
            storage = self._ledger.storage_of(tensor)
            # Compiled code is not seen. Its output has a history, unless it is an argument handed back.
            if has_history(tensor) and all(self._ledger.find(each) is not storage for each in tensors_in(args)):
                self._unseen_births[storage] = self._ledger.serial + 1
        return storage

    def _note_copies(self, operation: Operation) -> None:
        for save in operation.backed_up:
            self._copied.setdefault(save.storage, save.version)

    def _count(self, sizes: dict[object, int], storage: Storage, tensor: Tensor, version: int = 0) -> None:
        """Where a repair keeps the old values too, each `version` of a storage takes memory of its own."""
        if storage.owner is Owner.PARAMETER:
            return
        # The key must not be an address, which a later storage could reuse.
        if storage.born >= self._first_serial or storage in self._unseen_births:
            sizes[storage, version] = _bytes_of(storage, tensor)
        else:
            viewed = viewed_bytes(tensor)
            sizes[storage, version, tensor.storage_offset() if is_dense(tensor) else 0, viewed] = viewed


def _bytes_of(storage: Storage, tensor: Tensor) -> int:
    untyped = storage()
    return storage_bytes(tensor) if untyped is None or not is_dense(tensor) else int(untyped.nbytes())
