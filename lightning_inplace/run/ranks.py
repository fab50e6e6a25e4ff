"""How the ranks of a job share what they find, so that there is one report and every rank has every patch.

They use the process group's store, not collectives. So a healthy step never waits, and a failed rank is heard even
while the others are stuck in an all-reduce.
"""

import itertools
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any

import torch.distributed as dist

from lightning_inplace._torch.distributed import job_store
from lightning_inplace.fixes.source_fix import Plan
from lightning_inplace.repair.rules import Rule
from lightning_inplace.report import Conflict

_NEWS_PATIENCE_SECONDS = 10.0
_FAILURE_PATIENCE_SECONDS = 3.0
_SECONDS_BETWEEN_POLLS = 1.0

# Ranks match their runs by the order in which those join the group.
_runs = itertools.count()


@dataclass
class RankUpdate:
    """What one rank has found since it last told the others."""

    rank: int
    conflicts: list[Conflict] = field(default_factory=list)
    rules: dict[Rule, int] = field(default_factory=dict)
    plan: Plan = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    error: str = ""  # set if the rank has failed
    diff: tuple[str, bytes] = ("", b"")  # that of a failed rank, as text and as the file's content


class Ranks:
    """One run's link to the same run on the other ranks. With no process group, every method does nothing.

    The store is fetched for each use, because holding it would keep a destroyed group's server alive. Its errors are
    ignored: they mean that its host has left, and that the job is ending.
    """

    def __init__(self) -> None:
        self.rank: int | None = None  # None unless the run has joined a group of several ranks
        self._prefix = ""
        self._has_announced = False
        self._announced_keys: set[object] = set()
        self._last_poll = monotonic()
        self._is_withholding = False
        self._attempt = 0
        self._received = 0
        self._given_up_on = 0
        self._first_ranks_word: list[Any] = []

    def join(self) -> bool:
        """True the first time that there is a group to join."""
        if self.rank is not None or job_store("") is None:
            return False
        self.rank = dist.get_rank()
        self._prefix = f"lightning-inplace/{dist.get_world_size()}/{next(_runs)}"
        # The store can outlive an elastic restart, and each node counts those differently. So a rank that finds its
        # seat taken begins a new attempt.
        store = job_store(self._prefix)
        with suppress(RuntimeError):
            while store.add(f"{(attempt := count_of(store, 'attempt'))}/rank {self.rank}", 1) > 1:
                store.compare_set("attempt", str(attempt), str(attempt + 1))
        return True

    def store(self, topic: str = "") -> Any:
        """None if there is no group, or no longer one."""
        if self.rank is None or (store := job_store(self._prefix)) is None:
            return None
        with suppress(RuntimeError):
            # A rank that had no part in the earlier attempt learns of the new one only from the others.
            if (attempt := count_of(store, "attempt")) != self._attempt:
                self._attempt = attempt
                self._received = 0
                self._given_up_on = 0
                word = self._first_ranks_word
                self._first_ranks_word = []
                if self.rank == 0 and word:
                    self.lead(*word)
        return job_store(f"{self._prefix}/{self._attempt}/{topic}")

    def lead(self, word: object) -> None:
        """The first rank says that it writes the report, and where."""
        with suppress(RuntimeError):
            self.store().set("leader", pickle.dumps(word))
        self._first_ranks_word = [word]

    def leaders_word(self) -> list[Any]:
        """What the first rank has said, or an empty list if it is not known to be tracking."""
        if not self._first_ranks_word and (store := self.store()) is not None:
            with suppress(RuntimeError):
                self._first_ranks_word = [pickle.loads(store.get("leader"))] if store.check(["leader"]) else []
        return self._first_ranks_word

    def announce(self) -> None:
        """Says that news is coming. Said before gradients are exchanged, it is heard by the end of the same step."""
        if not self._has_announced and (store := self.store()) is not None:
            self._has_announced = True
            with suppress(RuntimeError):
                store.add("announced", 1)

    def announce_once(self, key: object) -> None:
        if self.rank is not None and key not in self._announced_keys:
            self._announced_keys.add(key)
            self.announce()

    def is_due_to_poll(self) -> bool:
        """After the tracked steps, the first rank asks for news only now and then."""
        if self.rank != 0 or monotonic() - self._last_poll < _SECONDS_BETWEEN_POLLS:
            return False
        self._last_poll = monotonic()
        return True

    @property
    def owes_news(self) -> bool:
        return self._has_announced

    def send(self, news: RankUpdate, withholds: bool = False) -> None:
        """`withholds` says that this rank has a late repair, which it will tell of in a few batches or at its end."""
        self.announce()
        self._has_announced = False
        if (store := self.store()) is not None:
            with suppress(RuntimeError):
                append_to(store, "news", news)
                store.add("withholding", withholds - self._is_withholding)
                self._is_withholding = withholds
                store.add("sent", 1)
                store.add("failed", 1 if news.error else 0)

    def receive(self, waits: bool = True) -> list[RankUpdate] | None:
        """The news since the last call, this rank's own included. None if the store cannot be reached.

        It `waits` for news that was announced. That is for ranks in step, since one that is ahead waits for this one.
        """
        if (store := self.store()) is not None:
            with suppress(RuntimeError):
                if not store.check(["announced"]):
                    return []
                announced = count_of(store, "announced")
                if waits and not wait_until(
                    lambda: count_of(store, "sent") + self._given_up_on >= announced, _NEWS_PATIENCE_SECONDS
                ):
                    self._given_up_on = announced - count_of(store, "sent")
                if count_of(store, "sent") <= self._received:
                    return []
                news: list[RankUpdate] = items_of(store, "news")[self._received :]
                self._received += len(news)
                return news
        return None

    def wait_for_late_repairs(self) -> None:
        """For the first rank at the end of its run, when the others are ending theirs."""
        if self.rank == 0 and (store := self.store()) is not None:
            with suppress(RuntimeError):
                wait_until(
                    lambda: (
                        count_of(store, "sent") + self._given_up_on >= count_of(store, "announced")
                        and count_of(store, "withholding") <= 0
                    ),
                    _NEWS_PATIENCE_SECONDS,
                )

    def wait_for_other_failures(self) -> None:
        """The launcher kills every rank once one exits, and most faults hit all ranks at about the same time."""
        if (store := self.store()) is not None:
            with suppress(RuntimeError):
                wait_until(lambda: count_of(store, "failed") >= dist.get_world_size(), _FAILURE_PATIENCE_SECONDS)


def is_first_rank() -> bool:
    """Also true with no group. Asking joins nothing."""
    return job_store("") is None or dist.get_rank() == 0


def append_to(store: Any, key: str, item: object) -> None:
    store.append(key, pickle.dumps(item).hex() + " ")


def items_of(store: Any, key: str) -> list[Any]:
    words = store.get(key).decode().split() if store.check([key]) else []
    return [pickle.loads(bytes.fromhex(word)) for word in words]


def count_of(store: Any, key: str) -> int:
    return int(store.add(key, 0))


def wait_until(is_over: Callable[[], bool], patience: float) -> bool:
    """False if `patience` seconds pass first."""
    began = monotonic()
    pause = 0.0002
    while not is_over():
        if monotonic() - began > patience:
            return False
        sleep(pause)
        pause = min(2 * pause, 0.01)
    return True
