"""Other libraries, and the user's own code, find torch and the interpreter as they would with no tracking."""

import gc
import inspect
import os
import pickle
import sys
import time
import warnings
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import leftovers
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import run
from support import Net, assert_same, batches, fit
from torch import nn
from torch.nn import functional as F

from lightning_inplace import InplaceError, InplaceGuard, track


def healthy(self, x, y):
    return self.loss(self.first(x).relu_(), y)


def one_step(is_faulty=False):
    torch.manual_seed(0)
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    optimizer.zero_grad()
    hidden = layer(torch.ones(2, 4)).tanh()
    (hidden.mul_(2) if is_faulty else hidden.mul(2)).sum().backward()
    optimizer.step()
    return layer.weight


@pytest.mark.parametrize("patched_while_tracking", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(nn.Module, "_call_impl"), (torch.optim.Optimizer, "zero_grad"), (torch.autograd, "_engine_run_backward")],
)
def test_another_librarys_patch_outlives_ours(owner, name, patched_while_tracking):
    expected, original, calls = one_step(), getattr(owner, name), []

    def patch():
        inner = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: calls.append(name) or inner(*args, **kwargs))
        return getattr(owner, name)

    try:
        with track() if patched_while_tracking else nullcontext():
            theirs = patch()
        with track(fix=True) as tracker:
            assert torch.equal(one_step(is_faulty=True), expected)
        assert (tracker.report.status, calls) == ("repaired", [name])
        assert getattr(owner, name) is theirs
        assert torch.equal(one_step(), expected)
        assert calls == [name] * 2
        with pytest.raises(RuntimeError, match="inplace operation") as caught:
            one_step(is_faulty=True)
        assert not isinstance(caught.value, InplaceError)
    finally:
        setattr(owner, name, original)


def described(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # some builtins have none
        signature = None
    return function.__name__, function.__doc__, signature


def test_our_wrappers_keep_names_signatures_and_docstrings():
    before = leftovers.functions()
    with track():
        during = leftovers.functions()
    assert leftovers.functions() == before
    replaced = [key for key in before if during[key] is not before[key]]
    assert (nn.Module, "_call_impl") in replaced
    unbound = lambda function: getattr(function, "__func__", function)  # noqa: E731
    for key in replaced:
        assert described(unbound(during[key])) == described(unbound(before[key])), key


def warns_in_python():
    F.l1_loss(torch.ones(3, 1), torch.ones(3))
    F.l1_loss(torch.ones(3, 1), torch.ones(3))
    F.softmax(torch.ones(3, 2))


def warns_in_cpp():
    torch.ones(1).var()
    torch.ones(1).var()
    torch.add(torch.ones(3), 1, out=torch.ones(2))


def warns_in_a_stock_module():
    nn.MSELoss()(torch.ones(3, 1), torch.ones(3))


def warns_of_a_missing_gradient():
    assert (torch.ones(1, requires_grad=True) * 2).grad is None


@pytest.mark.parametrize("code", [warns_in_python, warns_in_cpp, warns_in_a_stock_module, warns_of_a_missing_gradient])
@pytest.mark.parametrize("action", ["always", "default"])
def test_torchs_warnings_name_the_same_lines(code, action):
    def warned(context):
        with warnings.catch_warnings(record=True) as seen, context:
            warnings.simplefilter(action)
            code()
            code()
        return [(each.filename, each.lineno, str(each.message)) for each in seen]

    expected = warned(nullcontext())
    assert expected
    assert warned(track()) == expected


@pytest.mark.parametrize("code", [warns_in_python, warns_in_cpp])
def test_a_filter_on_the_users_module_still_matches(code):
    with warnings.catch_warnings(), pytest.raises(UserWarning), track():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", module=__name__)
        code()


LOGGING = """
import logging
import sys

import {0}
from lightning_utilities.core import rank_zero as shared
from {0}.utilities import rank_zero


def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    real = [each for each in loggers if isinstance(each, logging.Logger)]
    return {{each.name: (each.level, each.propagate, each.disabled, list(each.handlers)) for each in real}}


before, used = state(), shared.log
from lightning_inplace import *

InplaceGuard(), track()
after = state()
assert {{name: after[name] for name in before}} == before
assert shared.log is used, shared.log
heard, handler = [], logging.Handler()
handler.emit = heard.append
logging.getLogger("{0}").addHandler(handler)
rank_zero.rank_zero_info("a message")
assert len(heard) == 1
print("unchanged")
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_importing_us_changes_nobodys_logging(package):
    assert "unchanged" in run(sys.executable, "-c", LOGGING.format(package))


@pytest.mark.parametrize("clock", ["time", "monotonic", "perf_counter"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_mocked_clock_is_read_by_the_user_alone(clock, is_faulty):
    with track(fix=True, dirpath="earlier"):  # importing a library may read the clock
        one_step(is_faulty)
    readings = []
    with (
        mock.patch.object(time, clock, side_effect=[1.0, 2.0, 3.0]) as mocked,
        track(fix=True, dirpath="out") as tracker,
    ):
        for _ in range(3):
            one_step(is_faulty)
            readings.append(getattr(time, clock)())
    assert (readings, mocked.call_count) == ([1.0, 2.0, 3.0], 3)
    assert tracker.report.unchecked == []
    assert Path("out/report.json").exists() and list(Path("out").glob("events.out.tfevents.*"))


@pytest.mark.parametrize("clock", ["time", "monotonic"])
def test_the_guard_takes_no_reading_from_a_mocked_clock(clock):
    def readings(*callbacks):
        with mock.patch.object(time, clock, side_effect=map(float, range(10_000))) as mocked:
            fit(lambda: Net(healthy), *callbacks)
        return mocked.call_count

    fit(lambda: Net(healthy), InplaceGuard())  # importing a library may read the clock
    assert readings(InplaceGuard()) == readings()


@pytest.mark.parametrize("is_the_root", [False, True], ids=["a folder of its own", "the root folder"])
def test_the_checkpoint_folder_holds_only_checkpoints(is_the_root, tmp_path):
    def listed(root, *callbacks):
        folder = root if is_the_root else root / "checkpoints"
        saver = ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1)
        fit(lambda: Net(healthy), saver, *callbacks, enable_checkpointing=True, default_root_dir=root)
        return sorted(os.listdir(folder))

    expected = listed(tmp_path / "plain")
    assert len(expected) == 2
    assert listed(tmp_path / "guarded", InplaceGuard()) == expected


class Greedy(nn.Module):
    def forward(self, x):
        hidden = x.exp()
        self.activation = weakref.ref(hidden.untyped_storage())
        hidden.sin().mul_(2)
        raise torch.cuda.OutOfMemoryError("tried to allocate too much")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def is_freed_after_failing(module, code):
    try:
        code()
    except torch.cuda.OutOfMemoryError:
        assert module.activation() is not None
    return module.activation() is None


@pytest.mark.parametrize("options", [None, {}, {"fix": True}, {"fix": True, "steps": 0}], ids=str)
def test_activations_are_freed_at_once_when_a_fit_runs_out_of_memory(options, no_collector):
    greedy, guards = Greedy(), [] if options is None else [InplaceGuard(**options)]
    build = lambda: Net(lambda self, x, y: self.greedy(self.first(x)), greedy=greedy)  # noqa: E731
    assert is_freed_after_failing(greedy, lambda: fit(build, *guards))


@pytest.mark.parametrize("fix", [False, True])
def test_activations_are_freed_at_once_when_a_loop_runs_out_of_memory(fix, no_collector):
    model = nn.Sequential(nn.Linear(4, 4), Greedy())
    tracker = track(model, fix=fix)

    def tracked():
        with tracker:
            model(torch.ones(2, 4))

    assert is_freed_after_failing(model[1], tracked)
    with track(model, fix=fix):
        assert is_freed_after_failing(model[1], lambda: model(torch.ones(2, 4)))


class Recursive(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x, depth):
        self.reached = depth
        return self(self.linear(x).relu_(), depth - 1) if depth else x


@pytest.mark.parametrize("fix", [False, True])
def test_a_recursive_model_goes_as_deep_as_it_does_untracked(fix):
    model, x, limit = Recursive(), torch.ones(1, 2), sys.getrecursionlimit()
    with pytest.raises(RecursionError):
        model(x, limit)
    deepest = limit - model.reached - 1
    expected = torch.autograd.grad(model(x, deepest).sum(), model.linear.bias)
    with track(model, fix=fix) as tracker:
        gradient = torch.autograd.grad(model(x, deepest).sum(), model.linear.bias)
    torch.testing.assert_close(gradient, expected, rtol=0, atol=0)
    assert (tracker.report.unchecked, sys.getrecursionlimit()) == ([], limit)


def test_endless_recursion_still_ends(monkeypatch):
    monkeypatch.delenv("LIGHTNING_INPLACE_RAISE_INTERNAL")  # the limit may be met in our own code
    model, before = Recursive(), leftovers.everything()
    with pytest.raises(RecursionError), track(model):
        model(torch.ones(1, 2), -1)
    assert leftovers.everything() == before


class Closed:
    """Answers no question about itself."""

    def __getattribute__(self, name):
        if name == "__class__":
            return Closed
        raise PermissionError(name)


class ClosedDict(dict):
    def refuse(self):
        raise PermissionError("not to be listed")

    __iter__ = keys = values = items = refuse


class LazyRecord:
    __slots__ = ("loaded", "unset")

    def __init__(self):
        self.loaded = {}

    def __getattr__(self, name):
        return self.loaded[name]


def dead_proxy():
    return weakref.proxy(nn.Identity())


class Holder(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (*batch, self.extra[0]()) if self.in_batch else batch

    def training_step(self, batch, batch_idx):
        return healthy(self, *batch[:2])


class AddsTheObject(L.Callback):
    def on_train_start(self, trainer, model):
        vars(model)["held"] = None if model.in_batch else model.extra[0]()


@pytest.mark.parametrize("options", [{}, {"fix": True}, {"fix": True, "steps": 0}], ids=str)
@pytest.mark.parametrize("in_batch", [False, True], ids=["on the model", "in the batch"])
@pytest.mark.parametrize("make", [Closed, ClosedDict, LazyRecord, dead_proxy])
def test_an_object_that_cannot_be_looked_into_never_costs_the_run(make, in_batch, options, monkeypatch):
    monkeypatch.delenv("LIGHTNING_INPLACE_RAISE_INTERNAL")
    build, guard = lambda: Holder(None, extra=[make], in_batch=in_batch), InplaceGuard(**options)
    plain = fit(build, AddsTheObject(), data=batches(2))
    assert_same(fit(build, AddsTheObject(), guard, data=batches(2)), plain)
    assert guard.report.status == "ok"


class Pickler(L.Callback):
    """Does what spawned data workers do to a data module, which holds the Trainer."""

    def on_train_batch_end(self, trainer, *_):
        loop = pickle.loads(pickle.dumps(trainer.fit_loop.epoch_loop.manual_optimization))
        self.run_in_copy = getattr(loop.run, "func", None) or loop.run.__func__


def test_a_guarded_trainer_can_be_pickled():
    pickler = Pickler()
    fit(lambda: Net(healthy), InplaceGuard(fix=True), pickler)
    assert pickler.run_in_copy.__qualname__ == "_ManualOptimization.run"
