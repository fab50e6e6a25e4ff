"""What is in a step's batch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_inplace._torch.tensors import extent
from lightning_inplace.repair.contents import contents_of, is_writable

_DEEPEST_NESTING = 8


@dataclass
class BatchContents:
    """The leaves of a batch, each of them once."""

    tensors: list[Tensor] = field(default_factory=list)
    arrays: list[NDArray[Any]] = field(default_factory=list)
    others: list[object] = field(default_factory=list)

    @classmethod
    def of(cls, batch: object) -> "BatchContents":
        found = cls()
        seen = set()
        pending = [(batch, 0)]
        while pending:
            value, depth = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                found.tensors.append(value)  # type: ignore[arg-type]
            elif issubclass(type(value), numpy.ndarray):
                found.arrays.append(value)  # type: ignore[arg-type]
            elif depth < _DEEPEST_NESTING and (contents := contents_of(value)) is not None:
                pending += [(item, depth + 1) for item in contents]
            else:
                found.others.append(value)
        return found

    def array_tensors(self) -> Iterator[Tensor]:
        """A tensor on each array that the step could write to through torch."""
        for array in self.arrays:
            if is_writable(array):
                with suppress(TypeError, ValueError):  # torch lacks its dtype or its strides
                    yield torch.from_numpy(array)

    def array_addresses(self) -> list[range]:
        return [addresses_of(tensor) for tensor in self.array_tensors()]


def addresses_of(tensor: Tensor) -> range:
    """The bytes that a dense tensor spans."""
    length = max(extent(tensor) - int(tensor.storage_offset()), 0)
    return range(tensor.data_ptr(), tensor.data_ptr() + length * tensor.element_size())
