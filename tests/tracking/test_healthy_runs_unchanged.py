"""A run that works is left bit for bit alone, and raises no alarm."""

import gc
import subprocess
import sys
import warnings
import weakref

import leftovers
import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from support import QUIET, Net, assert_same, batches, fit, needs_torch, needs_torchscript
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from lightning_inplace import InplaceGuard, InplaceWarning, track

pytestmark = pytest.mark.also_on_device_thread


def assert_left_alone(build, **options):
    reference = fit(build, **options)
    for guard in (InplaceGuard(), InplaceGuard(fix=True, steps=2)):
        with warnings.catch_warnings():
            warnings.simplefilter("error", InplaceWarning)
            assert_same(fit(build, guard, **options), reference)
        assert (guard.report.conflicts, guard.report.patches, guard.report.status) == ([], [], "ok")


def harmless_inplace(self, x, y):
    hidden = self.norm(self.first(x)) + self.norm(y)
    hidden += x
    self.norm.running_mean.numpy()
    return self.loss(F.dropout(F.relu(hidden, inplace=True) * 2, inplace=True) + self.norm(x), y)


def product(self, x, y):
    return (self.first(x).sigmoid() + 0.5).prod(1).mean()


def frozen_transformer(self, x, y):
    padding = torch.arange(3) >= torch.tensor([[3], [2]])
    with torch.no_grad():
        target = self.teacher(y.view(2, 3, 4), src_key_padding_mask=padding)
    again = self.teacher.forward(x.view(2, 3, 4), src_key_padding_mask=padding)
    return self.loss(self.teacher(self.first(x).view(2, 3, 4)), target + again)


def function_transforms(self, x, y):
    slopes = torch.func.vmap(torch.func.grad(lambda row: self.first(row).tanh().sum()))(x)
    return self.loss(slopes + torch.func.jacrev(self.first)(x[0])[0], y)


class SlopeByFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value.sin()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * torch.func.grad(lambda value: value.sin().sum())(ctx.saved_tensors[0])


def double_backward(self, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(SlopeByFunc.apply(self.first(x)).tanh().sum(), x, create_graph=True)
    return self.loss(slope, y)


class WritesItsOwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, weight):
        ctx.save_for_backward(value, weight)
        return value @ weight

    @staticmethod
    def backward(ctx, upstream):
        value, weight = ctx.saved_tensors
        weight.grad = value.T @ upstream * value.gain
        return upstream @ weight.T, None


def saved_tensors_keep_their_identity(self, x, y):
    hidden = self.first(x)
    hidden.gain = 0.5
    return F.mse_loss(WritesItsOwnGradient.apply(hidden, self.last.weight), y)


def checkpoints(self, x, y):
    block = lambda value: F.dropout(self.first(value).relu_())  # noqa: E731
    hidden = checkpoint(block, checkpoint(block, self.first(x), use_reentrant=True), use_reentrant=False)
    return self.loss(hidden.sub_(1), y)


def users_hooks(self, x, y):
    def pack(tensor):
        self.packed += 1
        return tensor.half()

    with save_on_cpu():
        both = torch.cat([x, y])
        hidden = self.first(both[:6])
        both[6:] += 1
    with saved_tensors_hooks(pack, lambda tensor: tensor.float()):
        hidden = hidden.exp()
    return self.loss(hidden.add_(1), y)


def unusual_tensors(self, x, y):
    hidden = torch.sparse.mm(torch.eye(6).to_sparse(), self.first(x)) + torch.eye(6).to_sparse_csr() @ self.first(x)
    hidden = torch.fft.ifft(torch.fft.fft(hidden).conj() * 2j).real
    ragged = torch.nested.as_nested_tensor([hidden[:2], hidden[2:]], layout=torch.jagged)
    with torch.inference_mode():
        offset = (x + 1).mul_(2)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(hidden, x).sin()
        tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    return self.loss(ragged.sin().values() + offset + tangent, y)


class Tagged(torch.Tensor):
    pass


class Scale:
    def __rmul__(self, tensor):
        return tensor * 2

    __rpow__ = __rmul__


def users_modes_and_subclasses(self, x, y):
    with torch.device("cpu"), FlopCounterMode(display=False):
        hidden = self.first(x.as_subclass(Tagged))
        hidden = (hidden.relu_() * Scale()) ** Scale() + torch.ones(4)
    return self.loss(hidden.as_subclass(torch.Tensor), y)


def scripted(self, x, y):
    return self.loss(self.script(self.first(x)), y)


def swaps_data_and_back(self, x, y):
    loss = self.loss(self.first(x) * self.first.bias, y)
    kept = self.first.bias.data
    self.first.bias.data = kept.sign()
    self.first.bias.data = kept
    return loss


def catches_the_error_itself(self, x, y):
    try:
        torch.zeros(2).view(3)
    except RuntimeError:
        return self.loss(self.first(x), y)


def dead_stores_and_borrowed_memory(self, x, y):
    scratch, array = x.clone(), x.numpy().copy()
    scratch.add_(1)
    scratch = None
    torch.from_numpy(array).mul_(2)
    x[x > 0].mul_(2).sum().item()
    y = y.clone()
    y[y > 0] += 1
    return self.loss(self.first(torch.from_numpy(array)), y)


def views_made_without_grad(self, x, y):
    """Asking such a view for its grad_fn raises, once its base has changed."""
    with torch.no_grad():
        self.row = getattr(self, "row", self.first.weight[0])
        self.last.weight[1].fill_(0)
    nn.Embedding(5, 3, padding_idx=0)
    return self.loss(self.first(x), y)


@pytest.mark.parametrize(
    "step",
    [
        views_made_without_grad,
        harmless_inplace,
        product,
        frozen_transformer,
        function_transforms,
        double_backward,
        saved_tensors_keep_their_identity,
        checkpoints,
        users_hooks,
        unusual_tensors,
        pytest.param(users_modes_and_subclasses, marks=needs_torch("2.7", "a subclass under a dispatch mode")),
        pytest.param(scripted, marks=needs_torchscript),
        swaps_data_and_back,
        catches_the_error_itself,
        dead_stores_and_borrowed_memory,
    ],
)
def test_working_step(step):
    def build():
        teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        script = torch.jit.script(nn.Sequential(nn.ReLU(True), nn.Linear(4, 4))) if step is scripted else None
        parts = {"teacher": teacher.requires_grad_(False).eval(), "script": script}
        return Net(step, norm=nn.BatchNorm1d(4), packed=torch.tensor(0), **parts)

    assert_left_alone(build)


def test_a_teacher_made_in_inference_mode():
    teacher = torch.inference_mode()(lambda: nn.Linear(4, 4).requires_grad_(False))
    assert_left_alone(lambda: Net(lambda self, x, y: self.loss(self.first(x), self.teacher(y)), teacher=teacher()))


class Validated(Net):
    def __init__(self):
        super().__init__(harmless_inplace, norm=nn.BatchNorm1d(4), lr=0.1)

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.step(self, *batch))

    def val_dataloader(self):
        return DataLoader(batches(2), batch_size=None)


@pytest.mark.parametrize(
    "options",
    [
        {"detect_anomaly": True},
        {"profiler": "simple"},
        {"profiler": "advanced"},
        {"profiler": "pytorch"},
        {"fast_dev_run": 2},
        {"val_check_interval": 1},
        {"accumulate_grad_batches": 3},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
    ],
    ids=str,
)
def test_trainer_option(options):
    def build():
        model = Validated()
        model.step = product if "precision" in options else harmless_inplace
        return model

    assert_left_alone(build, **options)


def test_tuner_then_two_fits():
    def weights(*callbacks):
        L.seed_everything(0)
        model, trainer = Validated(), L.Trainer(callbacks=list(callbacks), **QUIET)
        data = DataLoader(batches(), batch_size=None)
        Tuner(trainer).lr_find(model, data, num_training=4, update_attr=False)
        trainer.fit(model, data)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, data)
        return model.state_dict()

    guard = InplaceGuard()
    torch.testing.assert_close(weights(guard), weights(), rtol=0, atol=0)
    assert guard.report.tracked_batches == 4


def test_users_hooks_fire_as_often_as_without_the_guard():
    def build():
        model = Net(lambda self, x, y: self.loss(self.first(x), y), fired=torch.zeros(3))
        model.first.register_forward_hook(lambda *_: model.fired[0].add_(1) is None or None)
        model.last.register_full_backward_hook(lambda *_: model.fired[1].add_(1) is None or None)
        model.first.weight.register_hook(lambda gradient: gradient * model.fired[2].add_(1))
        return model

    assert_left_alone(build)


def torch_state():
    """The optimizer's steps are still counted after the tracked ones, so that attribute is left out."""
    return {key: value for key, value in leftovers.everything().items() if key[1] != "_optimizer_step_code"}


@pytest.mark.parametrize("error", [ValueError("mine"), RuntimeError("mine")])
def test_other_exceptions_pass_through_and_leave_no_hooks(error):
    def step(self, x, y):
        self.first.register_forward_hook(lambda *_: (_ for _ in ()).throw(error))
        return self.first(x).sum()

    before = torch_state()
    with pytest.raises(type(error)) as caught:
        fit(lambda: Net(step), InplaceGuard(fix=True))
    assert caught.value is error
    assert error.args == ("mine",)
    assert torch_state() == before


def test_tracking_ends_after_the_window_which_counts_accumulation_as_one_step():
    before, seen = torch_state(), []

    def step(self, x, y):
        seen.append(torch_state() != before)
        return self.loss(x, y)

    fit(lambda: Net(step), InplaceGuard(steps=2), data=batches(8), accumulate_grad_batches=2)
    assert seen == [True] * 4 + [False] * 4


@pytest.mark.parametrize("options", [{}, {"fix": True}, {"steps": 0}], ids=str)
def test_no_tensor_lives_longer_than_without_the_guard(options):
    def lifetimes(*callbacks):
        storages, alive = [], []

        def step(self, x, y):
            alive.append([each() is not None for each in storages])
            x = x + 1
            for _ in range(3):
                x = self.first(x)
                storages.append(weakref.ref(x.untyped_storage()))
                x = checkpoint(lambda value: value.exp().sin(), x.tanh(), use_reentrant=False)
                storages.append(weakref.ref(x.untyped_storage()))
            alive.append([each() is not None for each in storages])
            return self.loss(x, y)

        gc.disable()
        try:
            fit(lambda: Net(step), *callbacks)
        finally:
            gc.enable()
        return alive

    assert lifetimes(InplaceGuard(**options)) == lifetimes()


def test_a_whole_loop_takes_bounded_memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())

    def objects_after(steps):
        for _ in range(steps):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        return len(gc.get_objects())

    with track(model):
        settled = objects_after(150)
        assert objects_after(3000) - settled < 1500  # the records are pruned about a thousand at a time


DEEP_GRAPH = """
import torch
from lightning_inplace import InplaceError, track

layer = torch.nn.Tanh()
with track(layer):
    state = torch.ones(2, requires_grad=True).exp().add_(1)
    for _ in range(80_000):
        state = layer(state)
    try:
        state.sum().backward()
    except InplaceError as error:
        print(len(error.conflicts))
del state
print("released")
"""


WORKING_DEEP_GRAPH = """
import torch
from lightning_inplace import track

with track(torch.nn.Identity()):
    state = torch.ones(2, requires_grad=True).neg()
    for _ in range(60_000):
        state = state.{}
    state.sum().backward()
del state
"""


@pytest.mark.parametrize("link", ["tanh()", "neg().add_(1)", "mul_(1)"])
@pytest.mark.slow
def test_a_deep_graph_that_works_is_released_without_a_crash(link):
    code = WORKING_DEEP_GRAPH.format(link)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_deep_graph_is_diagnosed_and_released_without_a_crash():
    done = subprocess.run([sys.executable, "-c", DEEP_GRAPH], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "released"]), done.stderr
