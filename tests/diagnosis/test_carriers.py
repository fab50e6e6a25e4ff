"""For stale weights and graphs, the error names the carrier, shows its lines, and spells out no edit."""

import contextlib
import gc
import weakref

import pytest
import torch
from following import edits_in, failure, run, written
from stale_programs import (
    ACTOR_CRITIC,
    GAN,
    GRADIENT_PENALTY,
    MODEL,
    NEVER_CLEARED,
    PENALTY,
    RECURRENT,
    STATE_IN_A_MODULE,
    UNROLLED,
    UPDATE,
)
from support import needs_indexing
from torch import nn

from lightning_inplace import InplaceError, track

with_and_without_retaining = pytest.mark.parametrize(
    ("flag", "kind"), [("", "freed_graph"), ("retain_graph=True", "kept_graph")], ids=["freed", "retained"]
)


def only_finding(source):
    path = written(source)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|backward through the graph a second"):
        run(path)
    error = failure(path)
    assert not edits_in(str(error))
    assert "`lightning-inplace solve`" in error.conflicts[0].advice
    # Each saver is a conflict of its own, but the message must tell the story once.
    assert len({(each.kind, each.carrier, each.cure, each.advice) for each in error.conflicts}) == 1
    assert str(error).count("runs the likely edits") == 1
    watched = failure(path, steps=0)
    assert {(each.kind, each.carrier, each.cure, each.advice) for each in watched.conflicts} == {
        (each.kind, each.carrier, each.cure, each.advice) for each in error.conflicts
    }
    return error.conflicts[0]


def story_of(conflict):
    return [(line.label, line.frame.source.strip()) for line in conflict.story]


def test_an_advantage_is_most_likely_a_constant():
    conflict = only_finding(ACTOR_CRITIC)
    assert (conflict.kind, conflict.carrier, conflict.cure) == ("optimizer_step", "surprise", "detach")
    assert "the graph of baseline" in conflict.advice
    assert story_of(conflict) == [
        ("computed", "surprise = returns - baseline(states)"),
        ("used", "policy_loss = -(policy(states).log_softmax(1)[:, :1] * surprise).mean()"),
        ("changed", "for_baseline.step()"),
        ("failed", "policy_loss.backward()"),
    ]


def test_a_generator_needs_a_new_verdict():
    conflict = only_finding(GAN)
    assert (conflict.kind, conflict.carrier, conflict.cure) == ("optimizer_step", "verdict", "recompute")
    assert "this loss trains painter through it" in conflict.advice


@with_and_without_retaining
@pytest.mark.parametrize("memory", ["memory", "box.memory", "store['memory']"])
def test_a_recurrent_state_is_named_wherever_it_is_kept(memory, flag, kind):
    conflict = only_finding(RECURRENT.format(memory=memory, flag=flag))
    assert (conflict.kind, conflict.carrier, conflict.cure) == (kind, memory, None)


@with_and_without_retaining
@pytest.mark.parametrize(
    ("source", "carrier", "cure"),
    [(UNROLLED, "memory", None), (STATE_IN_A_MODULE, "self.trace", None), (PENALTY, "shrinkage", "recompute")],
    ids=["unrolled", "in a module", "a penalty"],
)
def test_a_value_from_an_earlier_batch(source, carrier, cure, flag, kind):
    conflict = only_finding(source.format(flag=flag))
    assert (conflict.kind, conflict.carrier, conflict.cure) == (kind, carrier, cure)


@pytest.mark.parametrize(
    ("loop", "carrier"), [pytest.param(NEVER_CLEARED, "chances", marks=needs_indexing), (GRADIENT_PENALTY, "scores")]
)
def test_there_is_no_cure_where_intent_decides(loop, carrier):
    conflict = failure(written(MODEL + loop + UPDATE)).conflicts[0]
    assert (conflict.carrier, conflict.cure) == (carrier, None)


def test_an_attribute_that_the_constructor_computed_is_named():
    source = """
class Regressor(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.size = self.weight.norm()

    def fit(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        for _ in range(3):
            loss = self(torch.ones(4)).square().sum() + self.size
            loss.backward(retain_graph=True)
            optimizer.step()

model = Regressor()
model.fit()
"""
    assert failure(written(source)).conflicts[0].carrier == "self.size"


def test_many_stale_layers_are_one_finding():
    source = ACTOR_CRITIC.replace("nn.Linear(6, 1)", "*[nn.Linear(6, 6) for _ in range(30)], nn.Linear(6, 1)")
    assert only_finding(source).carrier == "surprise"
    assert str(failure(written(source))).count("for_baseline.step()") == 1


def test_finding_the_carrier_keeps_no_tensor_alive():
    references = []

    def train():
        cell = nn.RNNCell(3, 5)
        optimizer, memory = torch.optim.SGD(cell.parameters(), 0.1), torch.zeros(4, 5)
        for _ in range(3):
            inputs = torch.randn(4, 3)
            memory = cell(inputs, memory)
            references.extend(map(weakref.ref, [inputs, memory, *cell.parameters()]))
            memory.sum().backward(retain_graph=True)
            optimizer.step()

    # pytest.raises would keep the traceback, which holds the variables of `train`.
    with contextlib.suppress(InplaceError), track() as tracker:
        train()
    gc.collect()
    assert {each.carrier for each in tracker.report.conflicts} == {"memory"}
    assert [reference() for reference in references] == [None] * 18


def test_the_carrier_is_found_in_a_graph_of_100_000_nodes():
    cell, memory = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for _ in range(100_000):  # before tracking, which would make this slow
        memory = -memory
    with pytest.raises(InplaceError) as caught, track(profile=False):
        for _ in range(2):
            memory = cell(memory).tanh()
            memory.sum().backward(retain_graph=True)
            optimizer.step()
    found = {(each.kind, each.carrier, each.cure) for each in caught.value.conflicts}
    assert found == {("kept_graph", "memory", None)}
