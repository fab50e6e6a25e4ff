"""Ctrl-C arrives wherever it strikes in a tracked step, and leaves nothing behind.

The interpreter looks for signals as a function is entered and as a builtin returns. A profile function raises it at
each such point in turn.
"""

import gc
import inspect
import sys
from pathlib import Path

import leftovers
import pytest
import torch
from torch import nn

import lightning_inplace
from lightning_inplace import track
from lightning_inplace.gaps import RAISE_VARIABLE, InternalError, logging_io_errors

PACKAGE = str(Path(lightning_inplace.__file__).parent)


class Interrupter:
    """Lists the points that it passes in our code or in what that calls directly, and raises at `point`."""

    def __init__(self, point=None):
        self.point, self.passed, self.has_struck = point, {}, False

    def __call__(self, frame, event, argument):
        code = frame.f_code
        # Closing a generator counts as a call too, but no signal is handled there.
        if event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR):
            caller = frame.f_back or frame
            if PACKAGE not in code.co_filename and PACKAGE not in caller.f_code.co_filename:
                return
            point = (
                f"{event} at {code.co_filename}:{frame.f_lineno}, from {caller.f_code.co_filename}:{caller.f_lineno}"
            )
            self.passed[point] = None
            if point == self.point:
                self.has_struck = True
                raise KeyboardInterrupt


class Model(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.linear, self.act, self.is_faulty = nn.Linear(4, 4), nn.ReLU(inplace=True), is_faulty

    def forward(self, x):
        hidden = self.act(self.linear(x))
        return (hidden.mul_(2) if self.is_faulty else hidden.mul(2)).sum()


def is_interrupted(interrupter, is_faulty, batches):
    model = Model(is_faulty)
    try:
        with track(model, fix=is_faulty):
            sys.setprofile(interrupter)
            try:
                for _ in range(batches):
                    model(torch.ones(2, 4)).backward()
            finally:
                sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


def clean_up():
    """So that one leak is blamed on one point, and reaches no other test."""
    while leftovers.top_hooks() is not None:
        torch._C._autograd._pop_saved_tensors_default_hooks()
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()


@pytest.fixture
def no_collector():
    """A collection would run other tests' finalizers, which cannot raise."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("is_faulty", "batches", "most"), [(False, 2, 2000), (True, 1, 30)], ids=["healthy", "repaired"]
)
def test_it_arrives_and_leaves_no_hook_or_mode(is_faulty, batches, most, monkeypatch, no_collector):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    before, problems, strikes = leftovers.everything(), [], 0
    for _ in range(2):  # the first run fills the caches
        survey = Interrupter()
        assert not is_interrupted(survey, is_faulty, batches)
    # A repair reads the source, which is slow, so only some of its points are tried.
    for point in list(survey.passed)[:: len(survey.passed) // most + 1]:
        interrupter = Interrupter(point)
        try:
            if not is_interrupted(interrupter, is_faulty, batches) and interrupter.has_struck:
                problems.append(f"swallowed: {point}")
        except (Exception, InternalError) as error:
            problems.append(f"replaced by {error!r}: {point}")
        strikes += interrupter.has_struck
        if left := [name for name, value in leftovers.everything().items() if before.get(name) != value]:
            problems.append(f"left {left}: {point}")
            clean_up()
    assert not problems, "\n".join(problems)
    assert strikes > 15


def test_it_arrives_from_inside_code_whose_cleanup_raises_another_error(monkeypatch):
    monkeypatch.delenv(RAISE_VARIABLE)

    def interrupt(*arguments):
        try:
            raise KeyboardInterrupt
        finally:
            raise KeyError("the cleanup has failed")

    monkeypatch.setattr("lightning_inplace.fixes.source_fix.in_words", interrupt)
    with pytest.raises(KeyboardInterrupt), track(fix=True):
        Model(is_faulty=True)(torch.ones(2, 4)).backward()


def test_no_diff_is_made_from_half_the_evidence(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("lightning_inplace.fixes.overwrites.storages_in", interrupt)
    with pytest.raises(KeyboardInterrupt), track(fix=True) as tracker:
        Model(is_faulty=True)(torch.ones(2, 4)).backward()
    assert not tracker.report.diff


def test_one_that_has_arrived_is_not_raised_again_by_a_failed_write(caplog):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:

        def write():
            with logging_io_errors("write the report"):
                raise OSError("the disk is full")

        write()
    assert "the disk is full" in caplog.text
