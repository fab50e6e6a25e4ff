"""Modules are named by their paths, however the model is first reached."""

import pytest
import torch
from torch import nn

from lightning_inplace import InplaceError, track


class Actor(nn.Module):
    def __init__(self, is_faulty=True):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.body = nn.Sequential(nn.Tanh(), nn.ReLU(inplace=is_faulty))

    def forward(self, x):
        return self.body(self.stem(x))


class Critic(Actor):
    pass


def names_in(step, model=None):
    with pytest.raises(InplaceError) as caught, track(model):
        step(torch.ones(4)).sum().backward()
    return sorted((conflict.save.module, conflict.write.module) for conflict in caught.value.conflicts)


WAYS = {
    "call": lambda net, x: net(x),
    "forward": lambda net, x: net.forward(x),
    "child first": lambda net, x: net(net.stem(x)),
    "grandchild first": lambda net, x: net(net.body[0](x)),
    "children only": lambda net, x: net.body(net.stem(x)),
    "leaves only": lambda net, x: net.body[1](net.body[0](net.stem(x))),
}


@pytest.mark.parametrize("is_given", [True, False], ids=["given", "found"])
@pytest.mark.parametrize("way", WAYS)
def test_the_path_does_not_depend_on_how_the_model_is_reached(way, is_given):
    net, prefix = Actor(), "" if is_given else "Actor."
    assert names_in(lambda x: WAYS[way](net, x), net if is_given else None) == [(f"{prefix}body.0", f"{prefix}body.1")]


def test_several_models_are_named_by_their_classes():
    actor, critic = Actor(), Critic()
    assert names_in(lambda x: critic.forward(actor(x))) == [
        ("Actor.body.0", "Actor.body.1"),
        ("Critic.body.0", "Critic.body.1"),
    ]


def test_two_models_of_one_class_are_told_apart():
    first, second = Actor(is_faulty=False), Actor()
    assert names_in(lambda x: second(first(x))) == [("Actor#2.body.0", "Actor#2.body.1")]


def test_a_model_beside_the_given_one_is_named_by_its_class():
    actor, critic = Actor(), Critic()
    assert names_in(lambda x: critic(actor(x)), actor) == [("Critic.body.0", "Critic.body.1"), ("body.0", "body.1")]


@pytest.mark.parametrize("steps", [0, None])
def test_a_model_that_is_gone_before_its_backward_is_still_named(steps):
    with pytest.raises(InplaceError) as caught, track(steps=steps):
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(inplace=True))(torch.randn(2, 8)).sum().backward()
    assert [(each.save.module, each.write.module) for each in caught.value.conflicts] == [
        ("Sequential.1", "Sequential.2")
    ]
