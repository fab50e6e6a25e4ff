"""Calls under `no_grad` get few records, and still nothing is missed or miscounted."""

import pytest
import torch
from support import assert_located
from torch import nn

from lightning_inplace import InplaceError, InplaceWarning, track


def is_intercepted():
    return bool(torch._C._len_torch_function_stack())


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(is_intercepted())
        return x + 1


def test_repeats_run_unseen_but_count_in_the_layer_figures():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), probe := Probe())
    with track(model) as tracker:
        with torch.no_grad():
            for _ in range(20):
                model(torch.ones(2, 4))
        model[0].bias.sum().backward()
    assert probe.seen == [True] * 2 + [False] * 18
    figures = {layer.name: (layer.calls, layer.output_bytes) for layer in tracker.report.layers}
    assert figures == {"": (20, 20 * 64), "0": (20, 20 * 64), "1": (20, 0), "2": (20, 20 * 64)}
    whole, *parts = tracker.report.layers
    assert whole.forward_ms == pytest.approx(whole.own_forward_ms + sum(part.forward_ms for part in parts))
    assert min(whole.own_forward_ms, *(part.forward_ms for part in parts)) > 0


def test_the_watch_lets_repeats_run_unseen_until_there_is_a_graph():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), probe := Probe())
    with track(model, steps=0):
        for step in range(6):
            torch.ones(4, requires_grad=step == 4).exp()
            with torch.no_grad():
                model(torch.ones(2, 4))
    assert probe.seen == [True, True, False, False, True, True]


def test_the_watch_sees_a_repeat_write_to_what_an_older_graph_has_saved():
    def program(act):
        hidden = torch.ones(4, requires_grad=True).exp()  # saves
        torch.ones(4, requires_grad=True).sum().backward()
        for step in range(6):
            with torch.no_grad():
                act(hidden.detach() if step == 5 else torch.ones(4))  # writes
        hidden.sum().backward()

    with pytest.raises(InplaceError) as caught, track(steps=0):
        program(nn.ReLU(inplace=True))
    assert_located(caught.value.conflicts, program)


def mask_first_row(x):
    x[torch.tensor([0])].zero_()  # writes
    return x


class Rare(nn.Module):
    def forward(self, x, is_rare):
        return mask_first_row(x * 2) if is_rare else x * 2


def test_a_lost_write_on_a_rare_branch_is_found():
    model = Rare()
    with pytest.warns(InplaceWarning), track(model) as tracker, torch.no_grad():
        for step in range(20):
            model(torch.ones(2, 4), step == 15)
    assert_located(tracker.report.conflicts, mask_first_row)


class Sampler(nn.Module):
    def forward(self, x, is_faulty):
        with torch.enable_grad():
            energy = x.requires_grad_().exp()  # saves
            energy = energy.mul_(2) if is_faulty else energy  # writes
            return torch.autograd.grad(energy.sum(), x)[0]


def test_a_model_that_switches_grad_on_is_tracked_in_every_call():
    model = Sampler()
    with pytest.raises(InplaceError) as caught, track(model), torch.no_grad():
        for step in range(20):
            model(torch.ones(4), step == 15)
    assert_located(caught.value.conflicts, Sampler)


def test_a_write_under_no_grad_to_a_saved_tensor_is_seen_in_every_call():
    def program(act):
        for step in range(20):
            hidden = torch.ones(4, requires_grad=step == 15).exp()  # saves
            with torch.no_grad():
                act(hidden)  # writes
            if step == 15:
                hidden.sum().backward()

    with pytest.raises(InplaceError) as caught, track():
        program(nn.ReLU(inplace=True))
    assert_located(caught.value.conflicts, program)
