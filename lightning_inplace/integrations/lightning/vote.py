"""How ranks agree to run a step again. Only a fault that no backup can reach, as in compiled code, needs this."""

import itertools
from typing import Any

import torch.distributed as dist

from lightning_inplace.run.ranks import append_to, count_of, items_of, wait_until

# Another rank may still be compiling. One that has begun its backward pass either fails soon, or never does.
_PATIENCE_SECONDS = 30.0
_BACKWARD_PATIENCE_SECONDS = 5.0


class Vote:
    """The ranks' agreement about one tracked step, through the keys in `store`. With no store, a rank is alone."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._rounds = itertools.count()

    def may_begin_backward(self, waits: bool) -> bool:
        """False if another rank has failed in its forward pass. A rank that ran compiled code `waits` to hear."""
        store = self._store
        store.add("arrived", 1)
        if waits:
            wait_until(
                lambda: count_of(store, "arrived") >= dist.get_world_size() or self._has_failure(), _PATIENCE_SECONDS
            )
            if self._has_failure():
                return False
        store.add("in backward", 1)
        return True

    def stop(self) -> bool:
        """This rank has stopped short. Returns whether all the others have too, so that they can retry together."""
        store = self._store
        store.add("stopped", 1)

        def all_stopped() -> bool:
            return count_of(store, "stopped") >= dist.get_world_size()

        wait_until(lambda: all_stopped() or count_of(store, "in backward") > 0, _PATIENCE_SECONDS)
        # A rank that comes too late must not think that the others are still waiting for it.
        outcome = "together" if wait_until(all_stopped, _BACKWARD_PATIENCE_SECONDS) else "apart"
        return bool(store.compare_set("outcome", "", outcome) == b"together")

    def share(self, item: object) -> list[Any] | None:
        """What every rank has put in, or None if one does not answer. It is also a barrier."""
        if self._store is None:
            return [item]
        key = f"round {next(self._rounds)}"
        append_to(self._store, key, item)
        is_complete = wait_until(lambda: len(items_of(self._store, key)) >= dist.get_world_size(), _PATIENCE_SECONDS)
        return items_of(self._store, key) if is_complete else None

    def _has_failure(self) -> bool:
        return count_of(self._store, "stopped") > 0
