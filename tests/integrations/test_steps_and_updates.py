"""What a step is in a loop that no framework announces, and which saves belong to the update that reads them."""

import copy
from contextlib import nullcontext

import pytest
import torch
from support import assert_located
from torch import nn

from lightning_inplace import InplaceError, track


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def descend(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()


def doubled(hidden, is_faulty):
    hidden = hidden.sigmoid()
    return hidden.mul_(2) if is_faulty else hidden.mul(2)


# Each loop makes five steps, and has the fault in the steps that are in `faulty`. It returns what it has trained.
def one_optimizer(faulty):
    model = nn.Linear(4, 4)
    optimizer = sgd(model)
    for step in range(5):
        descend(optimizer, doubled(model(torch.randn(4)), step in faulty).sum())
    return model.state_dict()


def three_optimizers(faulty):
    parts = nn.ModuleList([policy := nn.Linear(4, 4), critic := nn.Linear(4, 1), gain := nn.Linear(1, 1)])
    for_policy, for_critic, for_gain = map(sgd, parts)
    for step in range(5):
        seen = torch.randn(3, 4)
        action = policy(seen)
        descend(for_gain, gain(action.detach().mean()[None]).square().sum())
        descend(for_critic, critic(policy(seen + 1).detach()).square().mean())
        descend(for_policy, critic(doubled(action, step in faulty)).mean())
    return parts.state_dict()


def accumulation(faulty):
    model = nn.Linear(4, 4)
    optimizer = sgd(model)
    for batch in range(15):
        is_last = batch % 3 == 2
        doubled(model(torch.randn(4)), is_last and batch // 3 in faulty).sum().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def no_modules(faulty):
    weight = torch.randn(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(5):
        descend(optimizer, doubled(weight * torch.randn(4), step in faulty).sum())
    return weight.detach()


def no_optimizer(faulty):
    model = nn.Linear(4, 4)
    for step in range(5):
        model.zero_grad()
        doubled(model(torch.randn(4)), step in faulty).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return model.state_dict()


def seeded(loop, *arguments):
    torch.manual_seed(0)
    return loop(*arguments)


LOOPS = {one_optimizer: 1, three_optimizers: 1, accumulation: 3, no_modules: 1}  # with the batches in a step


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_last_tracked_step_is_tracked_to_its_end_and_the_next_is_not(loop, watch):
    with pytest.raises(InplaceError) as caught, track(steps=3, watch=watch):
        loop({2})
    assert "after the" not in str(caught.value)
    late = pytest.raises(RuntimeError, match=None if watch else r"steps=4\)\s+would\s+track\s+it")
    with late as caught, track(steps=3, watch=watch) as tracker:
        loop({3})
    assert type(caught.value) is (InplaceError if watch else RuntimeError)
    assert (tracker.report.status, tracker.report.tracked_batches) == ("failed", 3 * LOOPS[loop])


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("loop", [*LOOPS, no_optimizer])
def test_a_patch_holds_after_the_tracked_steps(loop, watch):
    with track(fix=True, steps=2, watch=watch) as tracker:
        weights = seeded(loop, {1, 2, 3, 4})
    torch.testing.assert_close(weights, seeded(loop, ()), rtol=0, atol=0)
    assert tracker.report.status == "repaired"


def test_a_loop_with_no_optimizer_is_watched_after_its_steps_by_hand():
    with pytest.raises(InplaceError) as caught, track(steps=2) as tracker:
        no_optimizer({4})
    assert [conflict.kind for conflict in caught.value.conflicts] == ["underscore_method"]
    assert tracker.report.tracked_batches == 2


def test_a_policy_that_is_called_twice_in_an_update_is_no_kept_graph():
    policy, critic, gain = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(1, 1)
    for_policy, for_critic, for_gain = sgd(policy), sgd(critic), sgd(gain)

    def update(seen):
        value = critic(policy(seen)).mean()  # saves
        descend(for_gain, gain(torch.ones(1)).sum())
        for_critic.zero_grad()
        critic(policy(seen + 1).detach()).mean().backward()
        for_critic.step()  # writes
        descend(for_policy, value)

    with pytest.raises(InplaceError) as caught, track(fix=True):
        update(torch.randn(3, 4))
    assert_located(caught.value.conflicts, update)
    assert [conflict.kind for conflict in caught.value.conflicts] == ["optimizer_step"]


def gan(is_faulty, critic_steps):
    maker = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.2, inplace=is_faulty), nn.Linear(4, 4))
    critic = nn.Linear(4, 1)
    for_maker, for_critic = sgd(maker), sgd(critic)
    for _ in range(4):
        fake = maker(torch.randn(3, 4))
        for _ in range(critic_steps):
            descend(for_critic, critic(fake.detach()).mean() - critic(torch.randn(3, 4)).mean())
        descend(for_maker, -critic(fake).mean())
    return maker.state_dict(), critic.state_dict()


@pytest.mark.parametrize("steps", [None, 1, 4])
@pytest.mark.parametrize("critic_steps", [1, 3])
def test_a_generators_activation_that_is_read_after_the_critic_has_stepped_is_repaired(critic_steps, steps):
    with track(fix=True, steps=steps) as tracker:
        weights = seeded(gan, True, critic_steps)
    torch.testing.assert_close(weights, seeded(gan, False, critic_steps), rtol=0, atol=0)
    assert [(each.kind, each.repaired) for each in tracker.report.conflicts] == [("inplace_flag", True)]


def test_a_save_from_an_earlier_update_is_not_repaired():
    def train(model):
        optimizer, state, scale = sgd(model), torch.zeros(4), torch.ones(4)
        for _ in range(3):
            scale.mul_(0.9)  # writes
            state = state + model(torch.ones(4)) * scale  # saves
            descend(optimizer, state.sum(), retain_graph=True)

    with pytest.raises(InplaceError) as caught, track(model := nn.Linear(4, 4), fix=True) as tracker:
        train(model)
    assert_located(caught.value.conflicts, train)
    assert [(each.kind, each.repaired) for each in caught.value.conflicts] == [("kept_graph", False)]
    assert (tracker.report.status, tracker.report.patches) == ("failed", [])


def test_a_critics_weights_from_before_its_step_are_not_repaired():
    def train(parts, context):
        maker, critic = parts
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught, context:
            score = critic(maker(torch.ones(4))).sum()
            descend(sgd(critic), score, retain_graph=True)
            descend(sgd(maker), -score)
        return caught.value

    parts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])
    plain, tracker = copy.deepcopy(parts), track(parts, fix=True)
    train(plain, nullcontext())
    assert [(each.kind, each.repaired) for each in train(parts, tracker).conflicts] == [("optimizer_step", False)]
    assert not tracker.report.patches
    torch.testing.assert_close(parts.state_dict(), plain.state_dict(), rtol=0, atol=0)
