"""In a trial: follows which backward pass leaves gradient in which weight, and notes what each step sees."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_inplace._torch.tensors import version_of
from lightning_inplace.diagnosis.cuts import LossGraph
from lightning_inplace.solve.record import Key, Sketch, TrainingRecord
from lightning_inplace.tracking.ledger import weights_of

# The user's lines on the stack of a backward pass.
UserStack = tuple[tuple[str, int], ...]

_BUCKETS = 61  # a prime, so that no layer's width lines up with it
_MODULUS = 2**61 - 1  # paths double with each residual block
_MOST_STEPS = 256
_MOST_PASSES = 4


@dataclass
class _Weight:
    """`sources` has, for each site that its present gradient comes from, the paths and the steps taken by then."""

    number: int
    steps: int = 0
    last_step: int = -1
    last_reached: int = -1  # how many steps had been taken when a pass last left gradient in it
    sources: dict[UserStack, tuple[int, int]] = field(default_factory=dict)
    gradient: tuple[int, int] | None = None  # its id and version, as the latest pass left it


class Gradients:
    """Weights are numbered as optimizers are given them, which no edit changes."""

    def __init__(self) -> None:
        self.steps = 0
        self.has_optimizer = False
        self.leaking_sites: set[UserStack] = set()
        self._weights = WeakIdKeyDictionary()
        self._numbers = count()
        self._noted: deque[list[tuple[Key, Tensor, int]]] = deque(maxlen=_MOST_STEPS)
        self._buffers: deque[list[tuple[Key, Tensor, int]]] = deque(maxlen=_MOST_PASSES)

    def add_weights(self, weights: Iterable[Tensor]) -> None:
        self.has_optimizer = True
        for weight in weights:
            if weight not in self._weights:
                self._weights[weight] = _Weight(next(self._numbers))

    def knows(self, weight: Tensor) -> bool:
        return weight in self._weights

    def before_pass(self, paths: dict[Tensor, int]) -> None:
        for weight in paths:
            self._forget_if_zeroed(weight)

    def after_pass(self, paths: dict[Tensor, int], site: UserStack) -> None:
        for weight, number in paths.items():
            if (known := self._weights.get(weight)) is not None and weight.grad is not None:
                known.sources[site] = (known.sources.get(site, (0, 0))[0] + number) % _MODULUS, self.steps
                known.last_reached = self.steps
                known.gradient = id(weight.grad), version_of(weight.grad)

    def note_step(self, optimizer: Optimizer) -> None:
        self.add_weights(weights := weights_of(optimizer))
        self._noted.append([self._entry_for(weight) for weight in weights])
        for known in (self._weights[weight] for weight in weights):
            known.steps += 1
            known.last_step = self.steps
            if len({steps for _, steps in known.sources.values()}) > 1:
                self.leaking_sites.update(known.sources)
        self.steps += 1

    def note_pass(self, number: int, losses: list[Tensor], gradients: list[Tensor]) -> None:
        """For a script with no optimizer. The sum does not depend on the order in which the weights were met."""
        parts = {"loss": losses, "gradient": gradients}
        sums = {name: sum(_sketch(each).cpu() for each in tensors) for name, tensors in parts.items()}
        self._noted.append([((name, number), each, 0) for name, each in sums.items() if isinstance(each, Tensor)])

    def note_buffers(self, number: int, roots: dict[str, Module]) -> None:
        buffers = (pair for name, root in roots.items() for pair in root.named_buffers(prefix=name))
        plain = ((name, buffer) for name, buffer in buffers if type(buffer) is Tensor and not buffer.is_meta)
        self._buffers.append([((name, number), _sketch(buffer), 0) for name, buffer in plain])

    def awaiting_step(self, since: int) -> list[Tensor]:
        """The weights that have had a gradient but no step, since so many steps were taken."""
        return [weight for weight, known in self._weights.items() if known.last_step < since <= known.last_reached]

    def leaked_into(self, weights: Iterable[Tensor], site: UserStack) -> list[Tensor]:
        """Those that hold another site's gradient, from before a step that was not theirs."""

        def has_leak(known: _Weight) -> bool:
            return any(
                known.last_step < steps < self.steps for each, (_, steps) in known.sources.items() if each != site
            )

        return [weight for weight in weights if weight in self._weights and has_leak(self._weights[weight])]

    def record(self, since: int) -> TrainingRecord:
        """For a weight whose optimizer has yet to step, it is noted that a loss reaches it."""
        awaiting = (self._weights[weight] for weight in self.awaiting_step(since))
        pending: list[tuple[Key, Tensor, int]] = [
            ((f"awaiting {known.number}", 0), torch.zeros(_BUCKETS + 1, device="cpu"), 1) for known in awaiting
        ]
        return TrainingRecord(_plain([*self._noted, pending]), _plain(self._buffers))

    def _entry_for(self, weight: Tensor) -> tuple[Key, Tensor, int]:
        self._forget_if_zeroed(weight)
        known = self._weights[weight]
        sketch = torch.zeros(_BUCKETS + 1, device="cpu") if weight.grad is None else _sketch(weight.grad)
        return (known.number, known.steps), sketch, sum(paths for paths, _ in known.sources.values()) % _MODULUS

    def _forget_if_zeroed(self, weight: Tensor) -> None:
        known = self._weights.get(weight)
        gradient = weight.grad
        if known is None or not known.sources:
            return
        # A write through `.data` moves no version, so the values are looked at after any step, too.
        is_untouched = gradient is not None and known.gradient == (id(gradient), version_of(gradient))
        is_untouched &= any(steps == self.steps for _, steps in known.sources.values())
        if gradient is None or not (is_untouched or _dense(gradient).any()):
            known.sources.clear()


def paths_in(graph: LossGraph, inputs: Iterable[Any]) -> dict[Tensor, int]:
    """How many ways lead from the loss to each weight that the pass is for."""
    paths = Counter(graph.roots)
    waiting = {node: len(parents) for node, parents in graph.parents.items()}
    ready = [node for node, parents in waiting.items() if not parents]
    while ready:
        node = ready.pop()
        for child in graph.children[node]:
            paths[child] = (paths[child] + paths[node]) % _MODULUS
            waiting[child] -= 1
            if not waiting[child]:
                ready.append(child)
    wanted = set(map(id, inputs))
    return {weight: paths[node] for node, weight in graph.weights.items() if not wanted or id(weight) in wanted}


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _sketch(tensor: Tensor) -> Tensor:
    """The buckets' sums, and then the norm. It stays on the device, so that nothing waits for it."""
    flat = _dense(tensor).flatten().float()
    rows = functional.pad(flat, (0, -len(flat) % _BUCKETS)).view(-1, _BUCKETS)
    return torch.cat([rows.sum(0), torch.linalg.vector_norm(flat)[None]])


def _plain(noted: Iterable[list[tuple[Key, Tensor, int]]]) -> dict[Key, Sketch]:
    arrays = ((key, sketch.cpu().double().numpy(), paths) for entries in noted for key, sketch, paths in entries)
    return {key: Sketch(array[:-1], float(array[-1]), paths) for key, array, paths in arrays}
