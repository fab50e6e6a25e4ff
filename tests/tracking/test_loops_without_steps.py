"""A loop with no optimizer or no module keeps a bounded number of records, and a step by hand counts as a step."""

import gc

import pytest
import torch
from support import assert_located
from torch import nn

from lightning_inplace import InplaceError, track
from lightning_inplace.profiling.timeline import Block
from lightning_inplace.source.trace import Execution
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Storage


def count_records():
    gc.collect()
    return sum(type(each) in (Execution, Place, Storage, Block) for each in gc.get_objects())


def roll_out(weight, model):
    with torch.no_grad():
        return model(weight) * 2


ITERATIONS = {
    "preparing data": lambda weight, model: torch.ones(4) + 1,
    "only backward": lambda weight, model: (weight * weight).sum().backward(),
    "only grad": lambda weight, model: torch.autograd.grad((weight * weight).sum(), weight),
    "grad of a model": lambda weight, model: torch.autograd.grad(model(weight).sum(), weight),
    "never backward": lambda weight, model: weight.exp(),
    "a model and never backward": lambda weight, model: model(weight),
    "a roll-out": roll_out,
}


@pytest.mark.parametrize("name", ITERATIONS)
def test_the_records_stay_bounded(name, monkeypatch):
    monkeypatch.setattr("lightning_inplace.integrations.loop._LONGEST_BATCH", 40)
    monkeypatch.setattr("lightning_inplace.tracking.interception._OPERATIONS_BETWEEN_CALLS", 10)
    weight, model, counts = torch.ones(4, requires_grad=True), nn.Linear(4, 4), []
    with track(steps=10, fix=True):
        for _ in range(2):
            for _ in range(1000):
                _result = ITERATIONS[name](weight, model)  # so its graph lives into the next iteration
            counts.append(count_records())
    assert counts[1] - counts[0] < 900  # less than one record for each iteration


def test_the_trace_stays_bounded_beside_a_graph_that_is_kept(monkeypatch):
    monkeypatch.setattr("lightning_inplace.source.trace._MOST_RUNS", 100)
    before = count_records()
    with track(profile=False):
        kept = torch.ones(4, requires_grad=True).exp()
        for _ in range(2000):
            torch.ones(4) + 1
        assert count_records() - before < 1000
        kept.sum().backward()


def subtract(weight, gradient):
    with torch.no_grad():
        weight -= 0.1 * gradient


def subtract_from_data(weight, gradient):
    weight.data.sub_(0.1 * gradient)


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("update", [subtract, subtract_from_data])
@pytest.mark.parametrize("uses_grad", [False, True])
@pytest.mark.parametrize("has_module", [False, True])
def test_a_step_by_hand_ends_tracking(has_module, uses_grad, update, watch):
    model = nn.Linear(4, 1, bias=False)
    weight = model.weight if has_module else torch.ones(4, requires_grad=True)
    with track(steps=3, watch=watch) as tracker:
        for _ in range(8):
            loss = (model(torch.ones(4)) if has_module else weight).exp()
            if uses_grad:
                (gradient,) = torch.autograd.grad(loss.sum(), weight)
            else:
                loss.sum().backward()
                gradient = weight.grad
            update(weight, gradient)
    assert tracker.report.tracked_batches in (3, 4)  # with no module, a step is counted with the pass after it
    assert not torch._C._len_torch_function_stack()


def test_an_attack_on_the_input_is_no_step():
    model, delta = nn.Linear(4, 1), torch.zeros(4, requires_grad=True)
    with track(model, steps=1) as tracker:
        for _ in range(6):
            model(delta).sum().backward()
            subtract(delta, delta.grad)
    assert tracker.report.tracked_batches == 6


def test_a_late_fault_in_a_loop_by_hand_names_both_lines():
    def program(weight):
        for step in range(8):
            hidden = weight.exp()  # saves
            if step == 6:
                hidden += 1  # writes
            hidden.sum().backward()
            subtract(weight, weight.grad)

    with pytest.raises(InplaceError) as caught, track(steps=2):
        program(torch.ones(4, requires_grad=True))
    assert_located(caught.value.conflicts, program)
