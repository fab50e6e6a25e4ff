"""The printed edit is applied, and plain PyTorch must then train each network as hand-corrected code does."""

import contextlib
import gc
import weakref

import pytest
import torch
from following import corrected, failure, followed, outcome, run, written
from torch import nn

from lightning_inplace import InplaceError, track

ACTOR_CRITIC = """
policy = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
baseline = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
for_policy, for_baseline = torch.optim.SGD(policy.parameters(), 0.1), torch.optim.SGD(baseline.parameters(), 0.1)
seen = []
for _ in range(3):
    states, returns = torch.randn(8, 5), torch.randn(8, 1)
    surprise = returns - baseline(states)
    value_loss = surprise.square().mean()
    policy_loss = -(policy(states).log_softmax(1)[:, :1] * surprise).mean()
    for_baseline.zero_grad()
    value_loss.backward(retain_graph=True)
    for_baseline.step()
    for_policy.zero_grad()
    policy_loss.backward()
    for_policy.step()
    seen += [value_loss.item(), policy_loss.item()]
"""

GAN = """
painter = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 3))
judge = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
for_painter, for_judge = torch.optim.SGD(painter.parameters(), 0.1), torch.optim.SGD(judge.parameters(), 0.1)
seen = []
for _ in range(3):
    real, forged = torch.randn(8, 3), painter(torch.randn(8, 2))
    verdict = judge(forged)
    judge_loss = verdict.mean() - judge(real).mean()
    for_judge.zero_grad()
    judge_loss.backward(retain_graph=True)
    for_judge.step()
    painter_loss = -verdict.mean()
    for_painter.zero_grad()
    painter_loss.backward()
    for_painter.step()
    seen += [judge_loss.item(), painter_loss.item()]
"""

# `{memory}` is where the state is kept from batch to batch.
RECURRENT = """
class Box:
    pass

box, store = Box(), dict()
cell, head = nn.GRUCell(3, 5), nn.Linear(5, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1)
seen = []
{memory} = torch.zeros(4, 5)
for _ in range(3):
    inputs = torch.randn(4, 3)
    {memory} = cell(inputs, {memory})
    loss = head({memory}).square().mean()
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

UNROLLED = """
cell, head = nn.RNNCell(3, 5), nn.Linear(5, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1)
seen = []
memory = torch.zeros(4, 5)
for _ in range(3):
    sequence = torch.randn(6, 4, 3)
    for inputs in sequence:
        memory = cell(inputs, memory)
    loss = head(memory).square().mean()
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

STATE_IN_A_MODULE = """
class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)
        self.trace = torch.zeros(4, 3)

    def forward(self, inputs):
        self.trace = self.mix(inputs + self.trace).tanh()
        return self.trace

model = Smoother()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
seen = []
for _ in range(3):
    loss = model(torch.randn(4, 3)).square().mean()
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

PENALTY = """
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
seen = []
shrinkage = model.weight.square().sum()
for _ in range(3):
    loss = model(torch.randn(5, 4)).square().mean() + 0.3 * shrinkage
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

U_NET = """
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(8, 1)

    def forward(self, x):
        skips = []
        h = self.down(x).tanh()
        skips.append(h)
        h += 1
        h = self.middle(h)
        return self.up(torch.cat([h, skips.pop()], 1))

model = UNet()
loss = model(torch.randn(5, 3)).square().mean()
loss.backward()
seen = [loss.item()]
"""

with_and_without_retaining = pytest.mark.parametrize(
    ("flag", "kind"), [("", "freed_graph"), ("retain_graph=True", "kept_graph")], ids=["freed", "retained"]
)


def only_finding(source, *corrections):
    """Follows the advice, compares with the hand-corrected program, and returns the first conflict."""
    path = written(source)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|backward through the graph a second"):
        run(path)
    error = failure(path)
    torch.testing.assert_close(outcome(followed(path, error)), outcome(corrected(source, *corrections)), rtol=0, atol=0)
    # Each saver is a conflict of its own, but the message must tell the story once.
    assert len({(each.kind, each.carrier, each.cure, each.advice) for each in error.conflicts}) == 1
    assert str(error).count(error.conflicts[0].advice.splitlines()[-1]) == 1
    watched = failure(path, steps=0)
    # Only a tracked step gives the edit for an overwritten tensor.
    assert {(each.kind, each.carrier, each.cure, each.patchable or each.advice) for each in watched.conflicts} == {
        (each.kind, each.carrier, each.cure, each.patchable or each.advice) for each in error.conflicts
    }
    return error.conflicts[0]


def story_of(conflict):
    return [(line.label, line.frame.source.strip()) for line in conflict.story]


def test_an_advantage_is_detached_in_the_policys_loss_alone():
    conflict = only_finding(ACTOR_CRITIC, ("* surprise)", "* surprise.detach())"))
    assert (conflict.kind, conflict.carrier, conflict.cure) == ("optimizer_step", "surprise", "detach")
    assert "It still trains policy." in conflict.advice
    assert story_of(conflict) == [
        ("computed", "surprise = returns - baseline(states)"),
        ("used", "policy_loss = -(policy(states).log_softmax(1)[:, :1] * surprise).mean()"),
        ("changed", "for_baseline.step()"),
        ("failed", "policy_loss.backward()"),
    ]


def test_a_generator_goes_through_the_stepped_discriminator_again():
    conflict = only_finding(GAN, ("-verdict.mean()", "-judge(forged).mean()"))
    assert (conflict.kind, conflict.carrier, conflict.cure) == ("optimizer_step", "verdict", "recompute")
    assert "would take this loss's gradient from painter" in conflict.advice


@with_and_without_retaining
@pytest.mark.parametrize("memory", ["memory", "box.memory", "store['memory']"])
def test_a_recurrent_state_is_detached_wherever_it_is_kept(memory, flag, kind):
    source = RECURRENT.format(memory=memory, flag=flag)
    conflict = only_finding(source, (f"cell(inputs, {memory})", f"cell(inputs, {memory}.detach())"))
    assert (conflict.kind, conflict.carrier, conflict.cure) == (kind, memory, "detach")
    assert "retain_graph=True is no cure" in conflict.advice


@with_and_without_retaining
def test_an_unrolled_state_is_detached_once_in_each_batch_and_not_at_each_time_step(flag, kind):
    correction = ("    for inputs in", "    memory = memory.detach()\n    for inputs in")
    conflict = only_finding(UNROLLED.format(flag=flag), correction)
    assert (conflict.kind, conflict.carrier, conflict.cure) == (kind, "memory", "detach")


@with_and_without_retaining
def test_a_state_that_a_module_keeps_is_detached_in_its_forward(flag, kind):
    conflict = only_finding(STATE_IN_A_MODULE.format(flag=flag), ("+ self.trace", "+ self.trace.detach()"))
    assert (conflict.kind, conflict.carrier, conflict.cure) == (kind, "self.trace", "detach")


@with_and_without_retaining
def test_a_penalty_on_the_weights_is_computed_in_each_step(flag, kind):
    conflict = only_finding(PENALTY.format(flag=flag), ("0.3 * shrinkage", "0.3 * model.weight.square().sum()"))
    assert (conflict.kind, conflict.carrier, conflict.cure) == (kind, "shrinkage", "recompute")


def test_many_stale_layers_are_one_finding():
    source = ACTOR_CRITIC.replace("nn.Linear(6, 1)", "*[nn.Linear(6, 6) for _ in range(30)], nn.Linear(6, 1)")
    assert only_finding(source, ("* surprise)", "* surprise.detach())")).carrier == "surprise"
    assert str(failure(written(source))).count("for_baseline.step()") == 1


def test_a_write_that_a_skip_list_must_see_stays_in_place():
    conflict = only_finding(U_NET, ("skips.append(h)\n        h += 1", "h = h + 1\n        skips.append(h)"))
    assert "h = h + 1" not in conflict.advice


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
    assert found == {("kept_graph", "memory", "detach")}
