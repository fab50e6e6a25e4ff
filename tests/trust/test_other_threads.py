"""Threads that the user starts: each fit is tracked by itself, and a worker thread is left alone with a gap."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import leftovers
import lightning as L
import pytest
import torch
from support import QUIET, Net, assert_located, batches
from torch import nn
from torch.utils.data import DataLoader

from lightning_inplace import InplaceGuard, track

PATIENCE = 60  # seconds, and only to turn a hang into a failure


def taking_turns(self, x, y):
    hidden = self.first(x).tanh()  # saves
    self.meet()
    hidden = hidden.mul_(2) if self.is_faulty else hidden.mul(2)  # writes
    self.meet()
    return self.loss(hidden, y)


def built(is_faulty, meet=lambda: None):
    torch.manual_seed(0)
    return Net(taking_turns, is_faulty=is_faulty, meet=meet)


def trained(model, *callbacks):
    L.Trainer(callbacks=list(callbacks), **QUIET).fit(model, DataLoader(batches(), batch_size=None))
    return model.state_dict(), leftovers.thread_state()


@pytest.mark.parametrize("steps", [10, 2])
@pytest.mark.parametrize("second_is_faulty", [False, True])
def test_two_fits_in_two_threads_get_their_own_results_and_reports(second_is_faulty, steps):
    expected_weights, expected_state = trained(built(False))
    before, meeting = leftovers.everything(), threading.Barrier(2, timeout=PATIENCE)
    models = [built(False, lambda: meeting.wait()), built(second_is_faulty, lambda: meeting.wait())]
    guards = [InplaceGuard(fix=True, steps=count, dirpath=name) for name, count in (("one", 10), ("two", steps))]
    with ThreadPoolExecutor(2) as pool:
        for weights, state in pool.map(trained, models, guards):
            torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
            assert state == expected_state
    assert leftovers.everything() == before
    first, second = (guard.report for guard in guards)
    assert (first.status, first.tracked_batches, first.conflicts) == ("ok", 4, [])
    assert (second.status, second.tracked_batches) == ("repaired" if second_is_faulty else "ok", min(steps, 4))
    if second_is_faulty:
        assert_located(second.conflicts, taking_turns)


class Scattered(nn.Module):
    """Runs its network on a thread for each half of the batch, as nn.DataParallel does."""

    def __init__(self, middle):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), middle, nn.ReLU(inplace=True), nn.Linear(4, 4))

    def forward(self, x):
        with ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(self.net, x.chunk(2))))


def scattered_gradients(middle, **options):
    torch.manual_seed(0)
    model = Scattered(middle)
    with track(model, **options) if options else nullcontext() as tracker:
        model(torch.randn(6, 4)).square().sum().backward()
    return [each.grad for each in model.parameters()], tracker and tracker.report


@pytest.mark.parametrize("fix", [False, True])
def test_modules_on_another_thread_are_left_alone_with_a_gap(fix, capsys):
    gradients, report = scattered_gradients(nn.Identity(), fix=fix, dirpath="out")
    torch.testing.assert_close(gradients, scattered_gradients(nn.Identity())[0], rtol=0, atol=0)
    gap = report.unchecked[0]
    assert "another thread" in gap and gap in str(report)
    assert "no conflicts" not in str(report) and "no in-place fault" not in capsys.readouterr().err


@pytest.mark.parametrize("fix", [False, True])
def test_a_fault_on_another_thread_still_fails(fix):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scattered_gradients(nn.Sigmoid(), fix=fix)
