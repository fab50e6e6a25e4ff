"""How ranks agree. They use the process group's store, not collectives, so a failed rank can always be heard."""

import itertools
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_fits = itertools.count()


class Round:
    """One occasion on which every rank is expected. This base class is the round of a process that is alone."""

    def gate(self) -> bool:
        """Waits for the other ranks to come this far. False if one of them is in trouble."""
        return True

    def post(self, item: object, trouble: bool) -> None:
        """This rank's last word in the round."""
        self._items: list[Any] = [] if item is None else [item]

    def collect(self, patience: float | None = None) -> tuple[list[Any], bool]:
        """What the ranks have posted, and whether all were heard within `patience` seconds."""
        return self._items, True

    def share(self, item: T | None, patience: float | None = None) -> tuple[list[T], bool]:
        self.post(item, trouble=False)
        return self.collect(patience)


class StoreRound(Round):
    def __init__(self, store: Any, world_size: int) -> None:
        self._store, self._world_size = store, world_size
        self._gates = itertools.count()

    def gate(self) -> bool:
        key = f"gate {next(self._gates)}"
        self._store.add(key, 1)
        # A rank that has finished its step will come to no more gates.
        _wait(lambda: self._count(key) + self._count("posted") >= self._world_size or self._count("trouble") > 0, None)
        return not self._count("trouble")

    def post(self, item: object, trouble: bool) -> None:
        if item is not None:
            self._store.append("items", pickle.dumps(item).hex() + " ")
        if trouble:
            self._store.add("trouble", 1)
        self._store.add("posted", 1)

    def collect(self, patience: float | None = None) -> tuple[list[Any], bool]:
        complete = _wait(lambda: self._count("posted") >= self._world_size, patience)
        posted = self._store.get("items").decode().split() if self._store.check(["items"]) else []
        return [pickle.loads(bytes.fromhex(item)) for item in posted], complete

    def _count(self, key: str) -> int:
        return int(self._store.add(key, 0))


class Ranks:
    def __init__(self, world_size: int) -> None:
        self.connected = world_size > 1 and dist.is_available() and dist.is_initialized()
        self._world_size = world_size
        self._prefix = f"lightning-inplace/{next(_fits)}"
        self._rounds = itertools.count()

    def round(self, name: str | None = None) -> Round:
        """Rounds with no name are matched by their order, so every rank must open each one."""
        if not self.connected:
            return Round()
        c10d: Any = dist.distributed_c10d
        prefix = f"{self._prefix}/{name or next(self._rounds)}"
        return StoreRound(c10d.PrefixStore(prefix, c10d._get_default_store()), self._world_size)

    def part(self, ranks: int, patience: float) -> None:
        """Waits for the failing ranks, since the launcher kills them all as soon as one exits."""
        parting = self.round("parting")
        if isinstance(parting, StoreRound):
            with suppress(RuntimeError):  # the store's host may have left already
                parting.post(None, trouble=False)
                _wait(lambda: parting._count("posted") >= ranks, patience)


def _wait(is_over: Callable[[], bool], patience: float | None) -> bool:
    began, pause = time.monotonic(), 0.0002
    while not is_over():
        if patience is not None and time.monotonic() - began > patience:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
    return True
