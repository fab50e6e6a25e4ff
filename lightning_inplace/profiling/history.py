"""Medians and the worst figures, over the batches measured."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from statistics import median, median_low

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_inplace._torch.tensors import viewed_bytes
from lightning_inplace.report import Layer
from lightning_inplace.tracking.naming import Names

MOST_BATCHES = 100
_TIMES = ("forward_ms", "backward_ms", "own_forward_ms", "own_backward_ms")
_COUNTS = ("calls", "output_bytes", "saved_bytes", "own_saved_bytes", "allocated_bytes")


class History:
    """Keeps each layer's latest batches only, so a loop of any length takes bounded memory."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._layers: defaultdict[str, deque[Layer]] = defaultdict(lambda: deque(maxlen=MOST_BATCHES))
        self._wholes: deque[Layer] = deque(maxlen=MOST_BATCHES)
        self._worst: dict[str | None, tuple[int, int]] = {}  # None stands for the whole step
        self._batches: Counter[str | None] = Counter()
        self._has_succeeded = False
        self.latest: list[Layer] = []  # the last batch's figures. The one named "" is the whole, if no module is.

    def add(self, layers: dict[str, Layer], whole: Layer, failed: bool) -> None:
        """A failed batch counts only until one succeeds, and only with its forward figures. It can be the worst."""
        for name, layer in (*layers.items(), (None, whole)):
            saved, own_saved = self._worst.get(name, (0, 0))
            self._worst[name] = max(saved, layer.saved_bytes), max(own_saved, layer.own_saved_bytes)
        if failed and self._has_succeeded:
            return
        if not self._has_succeeded:
            self._layers.clear()
            self._wholes.clear()
            self._batches.clear()
        self._batches.update([*layers, None])
        self._has_succeeded = not failed
        for layer in (*layers.values(), whole) if failed else ():
            layer.backward_ms = 0.0
            layer.own_backward_ms = 0.0
        for name, layer in layers.items():
            earlier = self._layers[name]
            if earlier:
                layer.module_class = earlier[-1].module_class
                layer.parameter_bytes = earlier[-1].parameter_bytes
                layer.own_parameter_bytes = earlier[-1].own_parameter_bytes
            elif (module := self._names.module(name)) is not None:
                layer.module_class = type(module).__name__
                layer.parameter_bytes = _bytes_of(module.parameters())
                layer.own_parameter_bytes = _bytes_of(module.parameters(recurse=False))
            earlier.append(layer)
        whole.parameter_bytes = sum(
            layer.parameter_bytes for name, layer in layers.items() if self._names.is_root(name)
        )
        self._wholes.append(whole)
        self.latest = list(({"": whole} | layers).values())

    def layers(self) -> list[Layer]:
        return [self._median(name, samples) for name, samples in self._layers.items() if samples]

    def whole_step(self) -> Layer | None:
        return self._median(None, self._wholes) if self._wholes else None

    def _median(self, name: str | None, samples: deque[Layer]) -> Layer:
        layer = replace(samples[-1], batches=self._batches[name])
        layer.worst_saved_bytes, layer.own_worst_saved_bytes = self._worst[name]
        for figures, middle in ((_TIMES, median), (_COUNTS, median_low)):
            for figure in figures:
                if values := [value for sample in samples if (value := getattr(sample, figure)) is not None]:
                    setattr(layer, figure, middle(values))
        return layer


def _bytes_of(parameters: Iterable[Tensor]) -> int:
    return sum(viewed_bytes(each) for each in parameters if not is_lazy(each))
