"""Medians and the worst figures, over the batches measured."""

from collections import defaultdict, deque
from statistics import median, median_low

from torch.nn.parameter import is_lazy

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
        self._has_succeeded = False
        self.latest: list[Layer] = []  # the last batch's figures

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
        self._has_succeeded = not failed
        for layer in (*layers.values(), whole) if failed else ():
            layer.backward_ms = layer.own_backward_ms = 0.0
        for name, layer in layers.items():
            earlier = self._layers[name]
            if earlier:
                layer.module_class, layer.parameter_bytes = earlier[-1].module_class, earlier[-1].parameter_bytes
            elif (module := self._names.module(name)) is not None:
                layer.module_class = type(module).__name__
                parameters = [each for each in module.parameters() if not is_lazy(each)]
                layer.parameter_bytes = sum(each.numel() * each.element_size() for each in parameters)
            earlier.append(layer)
        whole.parameter_bytes = sum(
            layer.parameter_bytes for name, layer in layers.items() if self._names.is_root(name)
        )
        self._wholes.append(whole)
        self.latest = list(layers.values())

    def layers(self) -> list[Layer]:
        return [_median(samples, *self._worst[name]) for name, samples in self._layers.items() if samples]

    def whole_step(self) -> Layer | None:
        return _median(self._wholes, *self._worst[None]) if self._wholes else None


def _median(samples: deque[Layer], worst_saved_bytes: int, own_worst_saved_bytes: int) -> Layer:
    last = samples[-1]
    layer = Layer(last.name, module_class=last.module_class, parameter_bytes=last.parameter_bytes)
    layer.worst_saved_bytes, layer.own_worst_saved_bytes = worst_saved_bytes, own_worst_saved_bytes
    for figures, middle in ((_TIMES, median), (_COUNTS, median_low)):
        for figure in figures:
            if values := [value for sample in samples if (value := getattr(sample, figure)) is not None]:
                setattr(layer, figure, middle(values))
    return layer
