"""What a signal handler raises, such as a timeout, reaches the user's code even if the signal arrives in ours."""

import signal
from functools import partial

import leftovers
import pytest
import torch
from torch import nn

from lightning_inplace import track
from lightning_inplace.gaps import RAISE_VARIABLE, logging_io_errors
from lightning_inplace.tracking.ledger import Ledger


def time_out(number, frame):
    raise TimeoutError


def time_out_once(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Deadline:
    def __call__(self, label, number, frame):
        raise TimeoutError(label)


@pytest.fixture(params=[time_out, time_out_once, partial(Deadline(), "late")], ids=["plain", "once", "object"])
def handler(request, monkeypatch):
    monkeypatch.delenv(RAISE_VARIABLE)
    previous = signal.signal(signal.SIGUSR1, request.param)
    yield
    signal.signal(signal.SIGUSR1, previous)


def signal_in_first_call(monkeypatch, name):
    original = getattr(Ledger, name)

    def interrupted(*args):
        monkeypatch.setattr(Ledger, name, original)
        signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(Ledger, name, interrupted)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))


@pytest.mark.parametrize("name", ["next_serial", "add_save", "add_outputs"])
def test_a_timeout_arrives_and_training_goes_on(name, handler, monkeypatch):
    plain, model, batch = make_model(), make_model(), torch.ones(2, 4)
    plain(batch).sum().backward()
    before = leftovers.everything()

    with track(model) as tracked:
        signal_in_first_call(monkeypatch, name)
        with pytest.raises(TimeoutError):
            model(batch).sum().backward()
        model(batch).sum().backward()

    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    assert leftovers.everything() == before
    assert any("A signal handler raised TimeoutError" in sentence for sentence in tracked.report.unchecked)


def test_a_timeout_is_not_taken_for_a_failed_write_of_a_file(handler):
    with pytest.raises(TimeoutError), logging_io_errors("write the report"):
        signal.raise_signal(signal.SIGUSR1)
