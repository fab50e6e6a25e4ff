"""A step's own copy of its batch."""

import copy
from typing import Any

from torch import Tensor

from lightning_inplace.repair.contents import CONTAINERS, contents_of, refill, slots_of
from lightning_inplace.repair.copying import aliased_copies, tensors_of_batch
from lightning_inplace.tracking.tensors import PLAIN_TYPES, storage_bytes, storage_of


class PrivateBatch:
    """`batch` has the same build as the original. Only tensors, and the containers around them, are copies."""

    def __init__(self, original: Any) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id, as deepcopy wants them
        self._tensors = tensors_of_batch(original, self._copies)
        self._containers: list[Any] = []
        self._sort_containers(original, set())
        self.nbytes = self._copy_tensors()
        self.batch = copy.deepcopy(original, self._copies)

    def hand_back(self) -> None:
        """What the step has put into the batch, such as its predictions, is meant for callbacks to see."""
        pairs = [(each, self._copies[id(each)]) for each in self._containers if id(each) in self._copies]
        originals = {id(self._copies[id(each)]): each for each in self._tensors}
        originals |= {id(duplicate): original for original, duplicate in pairs}

        def items_of(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
            return [(key, originals.get(id(value), value)) for key, value in mapping.items()]

        for original, duplicate in pairs:
            if isinstance(original, dict):
                refill(original, items_of(duplicate))
            elif isinstance(original, CONTAINERS):
                refill(original, [originals.get(id(item), item) for item in duplicate])
            elif hasattr(original, "__dict__"):
                refill(vars(original), items_of(vars(duplicate)))
            for name, value in items_of(slots_of(duplicate)):
                object.__setattr__(original, name, value)

    def _sort_containers(self, value: object, seen: set[int]) -> None:
        """One that holds no tensor is shared."""
        if isinstance(value, Tensor) or id(value) in seen or id(value) in self._copies:
            return
        seen.add(id(value))
        if not tensors_of_batch(value):
            self._copies[id(value)] = value
            return
        self._containers.append(value)
        for item in contents_of(value) or ():
            self._sort_containers(item, seen)

    def _copy_tensors(self) -> int:
        by_storage: dict[int, list[Tensor]] = {}
        for tensor in self._tensors:
            by_storage.setdefault(id(storage_of(tensor)), []).append(tensor)
        sizes: dict[int, int] = {}
        for tensors in by_storage.values():
            # A clone of a tensor that requires grad passes its gradient on to the original.
            in_graph = any(tensor.requires_grad for tensor in tensors)
            copies = [tensor.clone() for tensor in tensors] if in_graph else aliased_copies(tensors)
            for tensor, duplicate in zip(tensors, copies, strict=True):
                if type(tensor) not in (*PLAIN_TYPES, type(duplicate)):
                    duplicate = duplicate.as_subclass(type(tensor))
                vars(duplicate).update(vars(tensor))
                self._copies[id(tensor)] = duplicate
                sizes[id(storage_of(duplicate))] = storage_bytes(duplicate)
        return sum(sizes.values())
