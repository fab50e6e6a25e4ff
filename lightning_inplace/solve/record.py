"""What a trial notes of the training, as plain data, and how two such records are compared.

A tensor is kept as a sketch: the sums of its elements in a few buckets. Two tensors differ by about as much as their
sketches do.
"""

from dataclasses import dataclass, field
from math import inf

import numpy

# The weight's number or the buffer's name, and how many times it has been noted before.
Key = tuple[int | str, int]

# Rounding leaves a gradient that should be zero at about this share of the tolerance for the largest one.
_FLOOR = 0.01


@dataclass
class Sketch:
    """`paths` counts the ways through the graph by which a gradient came. They show even a term of weight zero."""

    sums: "numpy.ndarray"
    norm: float
    paths: int = 0


@dataclass
class TrainingRecord:
    """The last updates of one trial.

    Attributes:
        gradients: What each optimizer's step saw. With no optimizer, each backward pass's loss and gradients.
        buffers: The modules' buffers at the last few backward passes.
        draws: By backward pass, how many random draws had been made, dropout aside. Only a frozen trial counts them.
        leaks: The failing loss's gradient was mixed with one from before another optimizer's step.
        updates: How many times the failing loss has been trained on.
    """

    gradients: dict[Key, Sketch] = field(default_factory=dict)
    buffers: dict[Key, Sketch] = field(default_factory=dict)
    draws: dict[int, int] = field(default_factory=dict)
    leaks: bool = False
    uses_half_precision: bool = False
    updates: int = 0

    @property
    def shows_training(self) -> bool:
        """False if every gradient is zero or not finite, which any edit would match."""
        return any(0 < each.norm < inf for each in self.gradients.values())


def difference(reference: TrainingRecord, other: TrainingRecord, of_graphs: bool) -> float:
    """The largest relative difference. An edit `of_graphs` must keep the paths, and any other edit the buffers."""
    ours = reference.gradients
    theirs = other.gradients
    common = ours.keys() & theirs.keys()
    if {weight for weight, _ in ours} != {weight for weight, _ in common}:
        return inf
    if of_graphs and any(ours[key].paths != theirs[key].paths for key in common):
        return inf
    return max(_largest(ours, theirs), 0.0 if of_graphs else _largest(reference.buffers, other.buffers))


def _largest(ours: dict[Key, Sketch], theirs: dict[Key, Sketch]) -> float:
    floor = _FLOOR * max((each.norm for each in ours.values() if each.norm < inf), default=0.0)
    return max((_between(ours[key], theirs[key], floor) for key in ours.keys() & theirs.keys()), default=0.0)


def _between(one: Sketch, other: Sketch, floor: float) -> float:
    if not (one.norm < inf and other.norm < inf):  # a scaler expects some steps to overflow
        return inf if one.norm < inf or other.norm < inf else 0.0
    distance = max(sum((one.sums - other.sums) ** 2) ** 0.5, abs(one.norm - other.norm))
    return float(distance and distance / (max(one.norm, other.norm) + floor))


def starves(reference: TrainingRecord, other: TrainingRecord) -> bool:
    """Whether some weight that learns in the reference gets no gradient at all."""

    def learners(record: TrainingRecord) -> set[int | str]:
        return {weight for (weight, _), sketch in record.gradients.items() if sketch.paths}

    return bool(learners(reference) - learners(other))


def draws_anew(reference: TrainingRecord, other: TrainingRecord) -> bool:
    last = max(reference.draws.keys() & other.draws.keys(), default=0)
    return reference.draws.get(last) != other.draws.get(last)
