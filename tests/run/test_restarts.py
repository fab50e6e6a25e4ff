"""The store outlives an elastic restart, and only the node that failed counts one."""

import itertools
import sys

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

from lightning_inplace.integrations.lightning.vote import Vote
from lightning_inplace.run import ranks
from lightning_inplace.run.ranks import Ranks, RankUpdate


@pytest.fixture
def become(monkeypatch):
    """Plays one rank's process at a time, all on one store."""
    store = dist.FileStore("store", -1)

    def become(rank, link=None, restarts=0):
        if dist.is_initialized():
            dist.destroy_process_group()
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(ranks, "_runs", itertools.count())
        dist.init_process_group("fake", rank=rank, world_size=2, store=store)
        link = link or Ranks()
        link.join()
        return link

    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # each group wraps it
    yield become
    dist.destroy_process_group()


@pytest.mark.parametrize("had_joined", [(0, 1), (0,), (1,)], ids=str)
def test_ranks_hear_each_other_and_nothing_from_before(become, had_joined):
    for rank in had_joined:
        link = become(rank)
        link.send(RankUpdate(rank, error="before the restart"))
        Vote(link.store("step 0")).may_begin_backward(waits=False)

    first = become(0, restarts=1)
    first.lead("the new folder")
    second = become(1)
    second.send(RankUpdate(1, notes=["after the restart"]))
    Vote(second.store("step 0")).may_begin_backward(waits=False)

    assert become(0, first).receive() == [RankUpdate(1, notes=["after the restart"])]
    assert ranks.count_of(first.store("step 0"), "arrived") == 1
    assert become(1, second).leaders_word() == ["the new folder"]
