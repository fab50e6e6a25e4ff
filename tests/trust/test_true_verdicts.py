"""Writes that look like something else, and code that lies in unusual places, still get the right verdict."""

import ctypes
import os
import runpy
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import marked, needs_torch
from torch import nn
from typing_extensions import deprecated

from lightning_inplace import InplaceError, InplaceWarning, track
from lightning_inplace.origins import installed_package, is_plumbing, is_users

shows_saves = pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides saves")


def hooked_gradient(write):
    x = torch.full((4,), 1.0001, requires_grad=True)
    y = x * 1
    z = y.pow(2)
    z.grad_fn._raw_saved_self.register_hooks(lambda tensor: tensor.detach().half(), lambda tensor: tensor.float())
    if write:
        y += 1
    z.sum().backward()
    return x.grad


@shows_saves
@pytest.mark.parametrize("fix", [False, True])
@pytest.mark.parametrize("write", [False, True])
def test_hooks_on_one_saved_tensor_work_as_they_do_untracked(write, fix):
    with track(fix=fix) as tracker:
        gradient = hooked_gradient(write)
    assert torch.equal(gradient, hooked_gradient(write))
    assert tracker.report.status == "ok"


@shows_saves
def test_a_second_pair_of_hooks_is_refused_as_ever():
    with track():
        save = torch.ones(2, requires_grad=True).pow(2).grad_fn
        save._raw_saved_self.register_hooks(torch.clone, torch.clone)
        with pytest.raises(RuntimeError, match="already been set"):
            save._raw_saved_self.register_hooks(torch.clone, torch.clone)


@pytest.fixture
def fake_group():
    pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
    yield
    dist.destroy_process_group()


class Gate(nn.Module):
    def __init__(self, is_silent):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.is_silent = is_silent

    def forward(self, x):
        hidden = self.linear(x).sigmoid()
        (hidden.data if self.is_silent else hidden).mul_(2)
        return hidden


@needs_torch("2.6", "FSDP1 on a CPU")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "status"),
    [
        (lambda: Gate(is_silent=False), "repaired"),
        (lambda: Gate(is_silent=True), "warned"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.ReLU(inplace=True)), "repaired"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)), "ok"),
    ],
)
def test_a_write_inside_an_fsdp1_block_is_the_users(fake_group, build, status):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(build(), device_id=torch.device("cpu"))
    with suppress(InplaceError), track(model, fix=True) as tracker:
        model(torch.ones(2, 8)).sum().backward()
    assert tracker.report.status == status


class OneBuffer(nn.Module):
    """Its weights lie in one storage, each with a version counter of its own, as a cuDNN RNN's do."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4, bias=False)
        self.second = nn.Linear(4, 4, bias=False)
        self.third = nn.Linear(4, 4, bias=False)
        nn.utils.vector_to_parameters(torch.randn(48), self.parameters())


def steps_one_of_three(model, foreach):
    x = torch.randn(2, 4, requires_grad=True)
    own = torch.optim.SGD(model.first.parameters(), 0.1, foreach=foreach)
    other = torch.optim.SGD(model.second.parameters(), 0.1, foreach=foreach)
    loss = model.third(model.first(x)).sum()  # saves
    model.second(model.first(x)).sum().backward()
    other.step()
    own.step()  # writes
    loss.backward()


@pytest.mark.parametrize("steps", [None, 0])
@pytest.mark.parametrize("foreach", [False, True])
def test_weights_in_one_storage_keep_their_own_writes(foreach, steps):
    model = OneBuffer()
    with pytest.raises(InplaceError) as raised, track(model, steps=steps, fix=True):
        steps_one_of_three(model, foreach)
    (conflict,) = raised.value.conflicts
    assert {conflict.write.line} == marked(steps_one_of_three, "writes")
    assert conflict.kind == "optimizer_step"
    assert conflict.tensor.role == "the parameter first.weight"


def silent_conflicts(write):
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.weight, 0.5)  # so that every score is above a half
    with pytest.warns(InplaceWarning), track(layer) as tracker:
        scores = layer(torch.ones(4)).sigmoid()
        write(scores.detach())
        scores.sum().backward()
    assert (layer.bias.grad < 0).all(), "a sigmoid's slope is positive, so the gradient is wrong"
    assert tracker.report.status == "warned"
    return tracker.report


@needs_torch("2.13", "to see every collective")
@pytest.mark.parametrize("is_async", [False, True])
def test_all_reduce_on_a_saved_tensor_is_a_silent_fault(monkeypatch, is_async):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.HashStore()
    peer = threading.Thread(target=lambda: dist.ProcessGroupGloo(store, 1, 2).allreduce([torch.ones(4)]).wait())
    peer.start()
    group = dist.ProcessGroupGloo(store, 0, 2)

    def write(scores):
        work = dist.all_reduce(scores, group=group, async_op=is_async)  # writes
        if is_async:
            work.wait()

    (conflict,) = silent_conflicts(write).conflicts
    peer.join()
    assert {conflict.write.line} == marked(write, "writes")
    assert conflict.kind == "uncounted_write"
    assert "`all_reduce`" in conflict.advice


def test_a_collective_on_a_copy_or_a_temporary_is_no_fault(fake_group):
    layer = nn.Linear(4, 4)
    with track(layer, strict=True) as tracker:
        scores = layer(torch.ones(4)).sigmoid()
        dist.all_reduce(scores.detach().clone())
        dist.all_gather([torch.empty(4), torch.empty(4)], scores.detach())
        scores.sum().backward()
    assert not tracker.report.conflicts


@pytest.mark.parametrize("spelling", ["packet", "overload", "keyword"])
def test_an_operator_that_declares_a_write_is_a_silent_fault(spelling):
    def kernel(step, target):
        target.numpy()[:] += step

    library = torch.library.Library("verdicts", "FRAGMENT")
    library.define("shift(float step, Tensor(a!) target) -> ()")
    library.impl("shift", kernel, "CPU")
    shift = torch.ops.verdicts.shift.default if spelling == "overload" else torch.ops.verdicts.shift

    def write(scores):
        shift(1.0, target=scores) if spelling == "keyword" else shift(1.0, scores)  # writes

    try:
        (conflict,) = silent_conflicts(write).conflicts
    finally:
        library._destroy()
    assert {conflict.write.line} == marked(write, "writes")


def test_a_write_through_a_bare_address_is_found_and_is_a_gap():
    def write(scores):
        (ctypes.c_float * 4).from_address(scores.data_ptr())[:] = [2.0] * 4

    assert any("address" in gap for gap in silent_conflicts(write).unchecked)


def test_an_address_that_a_framework_asks_for_is_no_gap():
    layer = nn.Linear(4, 4)
    with track(layer) as tracker:
        scores = layer(torch.ones(4)).sigmoid()
        torch.save(scores, "scores.pt")
        scores.sum().backward()
    assert not tracker.report.unchecked


def create(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    return [os.path.abspath(name) for name in names]


def test_a_package_from_pip_target_is_installed_and_the_files_beside_it_are_not():
    library, own, record = create("zoo/layers.py", "train.py", "zoo-1.0.dist-info/RECORD")
    Path(record).write_text("zoo/layers.py,sha256=0,0\n")
    assert installed_package(library) == "zoo"
    assert is_users(own)


def test_a_link_to_an_installed_package_is_installed_and_a_link_to_the_users_file_is_not():
    library, own, record = create("target/zoo/layers.py", "project/train.py", "target/zoo-1.0.dist-info/RECORD")
    Path(record).write_text("zoo/layers.py,sha256=0,0\n")
    os.symlink(os.path.dirname(library), "project/zoo")
    os.symlink(own, "latest.py")
    assert installed_package(os.path.abspath("project/zoo/layers.py")) == "zoo"
    assert is_users(os.path.abspath("latest.py"))


def test_a_deprecated_function_of_torchs_is_blamed_on_its_caller():
    scale = deprecated("as torch marks its own", category=FutureWarning)(partial(torch.Tensor.mul_))

    def write(scores):
        scale(scores.data, 4)  # writes

    with pytest.warns(FutureWarning):
        (conflict,) = silent_conflicts(write).conflicts
    assert {conflict.write.line} == marked(write, "writes")


def test_an_editable_project_and_a_namesake_of_a_framework_are_the_users():
    own, namesake, sources = create("mine/model.py", "lightning/system.py", "mine.egg-info/SOURCES.txt")
    Path(sources).write_text("mine/model.py\n")
    assert is_users(own)
    assert is_users(namesake)


def test_a_source_build_of_torch_is_never_the_users():
    layer, _ = create("pytorch/torch/nn/modules/activation.py", "pytorch/torch/autograd/function.py")
    assert is_plumbing(layer)


def test_an_installed_package_gets_no_edit_wherever_it_lies():
    library, record = create("vendor/zoo.py", "vendor/zoo-1.0.dist-info/RECORD")
    Path(record).write_text("zoo.py,,\n")
    Path(library).write_text("def gate(x):\n    h = x.sigmoid()\n    h *= 2\n    return h\n")
    gate = runpy.run_path(library)["gate"]
    with track(fix=True) as tracker:
        gate(torch.ones(2, requires_grad=True)).sum().backward()
    assert tracker.report.status == "repaired"
    assert "zoo.py" not in tracker.report.diff
