"""Decides whether a write to a tensor that is no activation is meant to outlive its step."""

from collections.abc import Sequence
from enum import Enum, auto

from torch import UntypedStorage
from torch.nn import Module
from torch.utils.data import DataLoader, default_collate

from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.repair.batch import BatchContents
from lightning_inplace.source.iterations import (
    Iteration,
    is_read_afterwards,
    is_spelt_as_state,
    stores_results,
    stores_values,
)
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.records import Owner, Storage, Write


class Lifetime(Enum):
    """What the tensor is. The first that fits counts."""

    NEW = auto()  # the step has made it
    BATCH = auto()  # the loop has taken it, and the write stores no results in it
    STATE = auto()  # the line names it as lasting, or it is a whole buffer, or a whole table that takes results
    SLICE = auto()  # a part or an element of something larger, and the step computes with what it wrote
    UNDECIDED = auto()


class Step:
    """One round of training. If the front end does not say what its `batch` is, the loop's variables tell."""

    def __init__(self, ledger: Ledger, names: Names, iteration: Iteration | None, batch: object) -> None:
        self._ledger = ledger
        self._names = names
        self.iteration = iteration
        # A loop over agents or models has items too, but only data is moved to a device as a whole.
        self._batch = BatchContents.of(batch if iteration is None else list(filter(_may_be_batch, iteration.items())))

    def lifetime_of(self, storage: Storage, write: Write) -> Lifetime:
        iteration = self.iteration
        is_given = iteration is None and self._is_in_batch(storage)  # a front end's word outranks our guess
        if self._has_made(storage) and not is_given:
            return Lifetime.NEW
        if self._is_in_batch(storage):
            return Lifetime.UNDECIDED if stores_values(write) else Lifetime.BATCH
        is_element = iteration is not None and self.holds(iteration.elements(), storage)
        is_part = write.to_part or is_element or is_borrowed(storage)
        if iteration is not None and iteration.carried_variable:
            # `rows[i] *= 2`, or a slice that was passed in, may as well be data.
            return Lifetime.UNDECIDED if write.to_part and not stores_values(write) else Lifetime.STATE
        is_attribute = self.holds([list(vars(module).values()) for module in self._names.modules().values()], storage)
        takes_values = stores_results(write) or (is_attribute and stores_values(write))
        if (not is_part and (storage.owner is Owner.BUFFER or takes_values)) or is_spelt_as_state(write.place):
            return Lifetime.STATE
        is_computed_with = is_read_afterwards(write.place) and not stores_values(write)
        return Lifetime.SLICE if is_part and is_computed_with and not is_attribute else Lifetime.UNDECIDED

    def holds(self, value: object, storage: Storage) -> bool:
        return any(self._ledger.find(tensor) is storage for tensor in tensors_in(value, depth=5))

    def _has_made(self, storage: Storage) -> bool:
        """`torch.as_tensor` makes a new storage, but on the memory of an old array."""
        is_from_set_up = self.iteration and storage.maker and not self.iteration.includes(storage.maker)
        return storage.born > self._ledger.batch_start and not (is_from_set_up or is_borrowed(storage))

    def _is_in_batch(self, storage: Storage) -> bool:
        if self.holds(self._batch.tensors, storage):
            return True
        untyped = storage()
        start = untyped.data_ptr() if untyped is not None and is_borrowed(storage) else None
        return start is not None and any(start in addresses for addresses in self._batch.array_addresses())


def is_borrowed(storage: Storage) -> bool:
    """True for memory that torch does not own, such as that of a NumPy array."""
    untyped = storage()
    return isinstance(untyped, UntypedStorage) and not (untyped.resizable() or storage.exposure)


def collates(sources: Sequence[object]) -> bool:
    """Whether these are loaders that copy their samples into each batch, so that no write can reach the data set."""
    loaders = [each for each in sources if isinstance(each, DataLoader)]
    return (bool(loaders) or any(each is DataLoader for each in sources)) and all(
        each.batch_sampler is not None and each.collate_fn is default_collate for each in loaders
    )


def _may_be_batch(item: object) -> bool:
    is_plain = isinstance(item, (tuple, list, dict)) or hasattr(type(item), "__array__") or bool(tensors_in(item))
    return is_plain or (hasattr(type(item), "to") and not isinstance(item, Module))
