"""A repaired run equals the run of corrected code."""

import json
import pickle
import random
import sys
import weakref
from pathlib import Path
from types import ModuleType

import lightning as L
import numpy
import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from support import DATA, Net, assert_same, batches, fit
from torch import nn
from torch.nn import functional as F
from twins import Gan, Meter, Sample, actions, both_windows, repaired_like_twin, shifted

from lightning_inplace import InplaceError, InplaceGuard


class Stateful(Net):
    def __init__(self, fixed):
        super().__init__(None, norm=nn.BatchNorm1d(4), error=torchmetrics.MeanSquaredError(), fixed=fixed, start=1)
        self.calls, self.outputs, self.history, self.carried = 0, [], {"loss": []}, torch.zeros(4)
        self.generator, self.meter = torch.Generator().manual_seed(5), Meter()

    def training_step(self, batch, batch_idx):
        (x, y), self.index = batch, batch_idx
        self.calls += 1
        self.meter.total += 1
        noise = random.random() + numpy.random.rand() + torch.rand(1, generator=self.generator)
        hidden = shifted(self, F.dropout(self.norm(self.first(x * noise + self.carried))))
        self.carried = hidden.detach().mean(0)
        self.outputs.append(self.calls)
        self.error(hidden, y)
        loss = self.loss(hidden, y)
        self.history["loss"].append(batch_idx)
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log("count", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def with_scaler():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2))]


@both_windows
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 2},
        {"gradient_clip_val": 0.01},
        {"precision": "bf16-mixed"},
        {"plugins": with_scaler},
    ],
    ids=["plain", "accumulation", "clipping", "bf16", "scaler"],
)
def test_nothing_counts_twice(steps, options):
    run, twin, _ = repaired_like_twin(Stateful, steps, max_epochs=2, **options)
    for name in ("calls", "outputs", "history"):
        assert getattr(run.model, name) == getattr(twin.model, name)
    assert run.model.meter.total == 8
    assert run.trainer.fit_loop.state_dict() == twin.trainer.fit_loop.state_dict()


def simple(fixed, **parts):
    return Net(lambda self, x, y: self.loss(shifted(self, self.first(x)), y), fixed=fixed, **parts)


@both_windows
def test_other_callbacks_see_each_batch_once(steps):
    class Counter(L.Callback):
        starts = ends = steps = 0

        def on_train_batch_start(self, *_):
            self.starts += 1

        def on_train_batch_end(self, *_):
            self.ends += 1

        def on_before_optimizer_step(self, *_):
            self.steps += 1

    counter = Counter()
    fit(lambda: simple(False), InplaceGuard(fix=True, steps=steps), counter)
    assert (counter.starts, counter.ends, counter.steps) == (4, 4, 4)


@both_windows
def test_lbfgs(steps):
    def build(fixed):
        model = simple(fixed, start=1)
        model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        return model

    repaired_like_twin(build, steps)


def views_of_one_data_set():
    table = torch.randn(24, 8, generator=torch.Generator().manual_seed(2))
    return [(table[row : row + 6, :4], table[row : row + 6, 4:]) for row in range(0, 24, 6)]


@both_windows
@pytest.mark.parametrize("wrap", [tuple, lambda pair: dict(zip("xy", pair, strict=True)), lambda pair: Sample(*pair)])
def test_a_step_that_overwrites_its_batch_leaves_the_data_set_alone(steps, wrap):
    def step(self, *batch):
        if len(batch) == 1:
            batch = (batch[0].pop("x"), batch[0]["y"]) if isinstance(batch[0], dict) else (batch[0].x, batch[0].y)
        x, y = batch
        hidden = self.first(x)
        y = y + self.last.bias if self.fixed else y.add_(self.last.bias)
        return self.loss(hidden, y)

    made = []
    data = lambda: made.append(views_of_one_data_set()) or [wrap(pair) for pair in made[-1]]  # noqa: E731
    *_, report = repaired_like_twin(lambda fixed: Net(step, fixed=fixed), steps, data, max_epochs=2)
    assert actions(report) == ["copy_batch", "copy_saved"]
    torch.testing.assert_close(made[0], views_of_one_data_set(), rtol=0, atol=0)
    assert not any(tensor.requires_grad for pair in made[0] for tensor in pair)


def test_the_private_batch_keeps_its_aliasing():
    def step(self, x, y):
        if self.fixed:
            return self.first(x).sum() + self.loss(x * 2, y * 2)
        total = self.first(x).sum()
        x *= 2
        return total + self.loss(x, y)

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed), data=lambda: [(x, x[:]) for x, _ in batches()])


@both_windows
def test_a_harmless_change_of_the_batch_is_not_made_twice(steps):
    def step(self, x, y):
        x.mul_(2).unsqueeze_(0)
        return self.loss(shifted(self, self.first(x[0])), y)

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed), steps)


def mlp(fixed):
    body = nn.Sequential(
        nn.Linear(4, 8), nn.ReLU(True), nn.Dropout(0.3, not fixed), nn.Linear(8, 4), nn.ELU(inplace=True)
    )
    return Net(through_body, body=body)


def through_body(self, x, y):
    return self.loss(self.body(x), y)


@both_windows
def test_no_flag_is_switched(steps):
    run, _, report = repaired_like_twin(mlp, steps)
    assert [getattr(layer, "inplace", None) for layer in run.model.body] == [None, True, True, None, True]
    assert [(patch.action, patch.site.module, patch.extra_bytes) for patch in report.patches] == [
        ("copy_saved", "body.2", 6 * 8 * 4)
    ]


@pytest.mark.parametrize("reader_from", [0, 3], ids=["reader now", "reader after the tracked steps"])
def test_a_flag_stays_on_if_other_code_can_read_the_tensor(reader_from):
    def step(self, x, y):
        hidden = self.first(x).tanh()
        hidden = hidden.clone() if self.fixed else hidden
        branch = self.relu(hidden) * 2
        return self.loss(branch + hidden if self.index >= reader_from else branch, y)

    run, _, report = repaired_like_twin(lambda fixed: Net(step, fixed=fixed, relu=nn.ReLU(True)), steps=1)
    assert run.model.relu.inplace
    assert actions(report) == ["copy_saved"]


def test_a_flag_stays_on_if_a_forward_hook_reads_the_input():
    def build(fixed):
        def step(self, x, y):
            return self.loss(self.relu(self.first(x).tanh().clone() if fixed else self.first(x).tanh()), y)

        model = Net(step, relu=nn.ReLU(True))
        model.relu.register_forward_hook(lambda module, inputs, output: output + inputs[0])
        return model

    assert repaired_like_twin(build)[0].model.relu.inplace


@pytest.mark.parametrize("functional", [False, True])
def test_a_refused_write_with_a_flag_runs_out_of_place_for_that_call(functional):
    def step(self, x, y):
        x.requires_grad_()
        return self.loss(self.first(F.relu(x, inplace=not self.fixed) if functional else self.relu(x)), y)

    run, _, report = repaired_like_twin(lambda fixed: Net(step, fixed=fixed, relu=nn.ReLU(not fixed)), steps=2)
    assert actions(report) == ["switch_argument"]
    assert run.model.relu.inplace


def test_a_flagged_write_to_a_piece_reaches_its_readers():
    def step(self, x, y):
        whole = self.first(x)
        left = whole[:, :2] if self.fixed else whole.chunk(2, 1)[0]
        return (self.relu(left) + left).sum() + whole.square().sum()

    *_, report = repaired_like_twin(lambda fixed: Net(step, fixed=fixed, relu=nn.ReLU(True)), steps=2)
    assert actions(report) == ["copy_view"]


def test_a_refused_write_whose_tensor_is_read_again_is_left_to_the_author():
    def step(self, x, y):
        return self.first(self.relu(x.requires_grad_()) + x).sum()

    model, guard = Net(step, relu=nn.ReLU(True)), InplaceGuard(fix=True)
    with pytest.raises(InplaceError, match=r"could\s+change\s+the\s+model"):
        fit(lambda: model, guard)
    assert not guard.report.patches


def test_patches_are_undone_if_another_fault_is_the_authors():
    def step(self, x, y):
        left, _ = self.first(x).chunk(2, 1)
        left = self.relu(left)
        self.first.bias.mul_(2)

    model, guard = Net(step, relu=nn.ReLU(True)), InplaceGuard(fix=True)
    with pytest.raises(InplaceError) as caught:
        fit(lambda: model, guard)
    assert len(caught.value.conflicts) == 2
    assert model.relu.inplace
    assert not guard.report.patches


def test_a_version_that_is_moved_through_the_graph_never_passes_unreported():
    def step(self, x, y):
        hidden = self.first(x).exp()
        if not self.fixed:
            torch.autograd.graph.increment_version(hidden.grad_fn._saved_result)
        return hidden.mean()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(lambda: Net(step, fixed=False))
    repaired_like_twin(lambda fixed: Net(step, fixed=fixed))


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("options", [{"profiler": "simple"}, {"plugins": with_scaler}], ids=["profiler", "scaler"])
def test_manual_optimization_after_the_first_optimizer_has_stepped(start, options):
    repaired_like_twin(lambda fixed: Gan(fixed, start), **options)


def test_a_late_manual_fault_after_an_optimizer_step_is_repaired():
    repaired_like_twin(lambda fixed: Gan(fixed, start=2), steps=1)


def test_its_diagnosis_leaves_the_state_as_the_failure_left_it():
    def failed_model(*callbacks):
        made = []
        with pytest.raises(RuntimeError) as caught:
            fit(lambda: made.append(Gan(False, start=2)) or made[0], *callbacks)
        return made[0].state_dict(), torch.get_rng_state(), caught.value

    *state, error = failed_model(InplaceGuard(steps=1))
    assert isinstance(error, InplaceError)
    torch.testing.assert_close(state, failed_model()[:2], rtol=0, atol=0)


def with_moving_average(fixed):
    def step(self, x, y):
        self.teacher.weight.data.lerp_(self.first.weight.data, 0.5)
        return self.loss(shifted(self, self.first(x)), y + self.teacher(x))

    return Net(step, fixed=fixed, start=2, teacher=nn.Linear(4, 4).requires_grad_(False))


@both_windows
def test_a_moving_average_counts_once(steps):
    repaired_like_twin(with_moving_average, steps)


def reading_gradients(fixed):
    def step(self, x, y):
        gain = 1 if self.last.weight.grad is None else self.last.weight.grad.norm()
        return self.loss(shifted(self, self.first(x * gain)), y)

    return Net(step, fixed=fixed, start=2)


@both_windows
def test_a_step_that_reads_the_last_gradients(steps):
    repaired_like_twin(reading_gradients, steps)


@both_windows
def test_a_lazy_module(steps):
    def step(self, x, y):
        return shifted(self, self.lazy(x)).sum()

    repaired_like_twin(lambda fixed: Net(step, fixed=fixed, lazy=nn.LazyLinear(4)), steps)


@both_windows
def test_a_step_that_takes_dataloader_iter(steps):
    class Iterating(Net):
        index = 0

        def training_step(self, dataloader_iter):
            (x, y), _, _ = next(dataloader_iter)
            return self.loss(shifted(self, self.first(x)), y)

    repaired_like_twin(lambda fixed: Iterating(None, fixed=fixed), steps)


def test_a_retry_that_does_not_fail_raises_the_original_error():
    calls = []

    def step(self, x, y):
        calls.append(None)
        self.fixed = len(calls) != 3
        return self.loss(shifted(self, self.first(x)), y)

    with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
        fit(lambda: Net(step), InplaceGuard(steps=1))
    assert type(caught.value) is RuntimeError
    assert "steps=3" in str(caught.value)


def test_an_exception_in_a_retry_does_not_replace_the_original():
    keys = [0]

    def step(self, x, y):
        keys.pop()
        return self.loss(shifted(self, self.first(x)), y)

    with pytest.raises(RuntimeError, match=r"(?s)modified by an inplace operation.*IndexError"):
        fit(lambda: Net(step, fixed=False), InplaceGuard(steps=0))


def two_patches(fixed):
    model = mlp(fixed)
    model.fixed, model.step = fixed, shifted_body
    return model


def shifted_body(self, x, y):
    return self.loss(shifted(self, self.body(x)), y)


def test_patches_come_back_from_a_checkpoint_that_is_plain_data():
    first = fit(lambda: two_patches(False), InplaceGuard(fix=True))
    first.trainer.save_checkpoint("patched.ckpt")
    assert b"lightning_inplace." not in pickle.dumps(torch.load("patched.ckpt", weights_only=True))
    assert pickle.loads(pickle.dumps(first.model)).body[2].inplace

    guard = InplaceGuard(fix=True, steps=1)
    resumed = fit(lambda: two_patches(False), guard, ckpt_path="patched.ckpt", max_epochs=2)
    assert_same(resumed, fit(lambda: two_patches(True), ckpt_path="patched.ckpt", max_epochs=2), 1e-6)
    assert actions(guard.report) == ["copy_saved", "copy_saved"]


# The lines that patches-format-1.json names, by their numbers in the file that it was written for.
STORED_LINES = {
    27: "def shifted(self, hidden):",
    28: "    hidden = hidden.sigmoid()",
    33: "    hidden += 0.5",
    34: "    return hidden",
    414: "def shifted_body(self, x, y):",
    415: "    return self.loss(shifted(self, self.body(x)), y)",
}


def resume_stored_patches(monkeypatch, lines):
    """Checks that the run trains like its twin. Returns the stored rules, the report, and the rules stored anew."""
    path, module = Path("test_repair.py").resolve(), ModuleType("test_repair")
    path.write_text("".join(lines.get(number, "") + "\n" for number in range(1, max(lines) + 1)))
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(path.read_text(), path, "exec"), vars(module))

    def build():
        model = mlp(False)
        model.step = module.shifted_body
        return model

    stored = json.loads((DATA / "patches-format-1.json").read_text())
    fit(lambda: two_patches(True)).trainer.save_checkpoint("old.ckpt")
    torch.save(torch.load("old.ckpt") | {"lightning_inplace": stored}, "old.ckpt")
    guard = InplaceGuard(fix=True)
    resumed = fit(build, guard, ckpt_path="old.ckpt", max_epochs=2)
    resumed.trainer.save_checkpoint("new.ckpt")
    assert_same(resumed, fit(lambda: two_patches(True), ckpt_path="old.ckpt", max_epochs=2), 1e-6)
    return stored["rules"], guard.report, torch.load("new.ckpt")["lightning_inplace"]["rules"]


def test_stored_format_1_patches_load_whole(monkeypatch):
    stored, report, stored_anew = resume_stored_patches(monkeypatch, STORED_LINES)
    assert report.status == "repaired"
    assert all(any(rule["write"] == anew["write"] for anew in stored_anew) for rule in stored)


def test_a_stored_patch_whose_line_has_changed_lapses_and_is_found_anew(monkeypatch):
    *_, stored_anew = resume_stored_patches(monkeypatch, STORED_LINES | {33: "", 32: "    hidden += 0.5"})
    assert {rule["write"]["line"] for rule in stored_anew} == {415, 32}


def test_patches_hold_in_a_second_fit_of_the_same_model():
    guard = InplaceGuard(fix=True, steps=1)
    model = fit(lambda: two_patches(False), guard).model
    fit(lambda: model, guard)
    assert actions(guard.report) == ["copy_saved", "copy_saved"]
    fit(lambda: two_patches(True), guard)
    assert not guard.report.patches


@both_windows
def test_in_a_deep_loop_only_the_overwritten_tensor_is_copied(steps):
    alive = {False: [], True: []}

    def step(self, x, y):
        storages = []
        for depth in range(20):
            x = self.first(x).relu()
            if depth == 7:
                x = x + 1 if self.fixed else x.add_(1)
            storages.append(weakref.ref(x.untyped_storage()))
        alive[self.fixed].append(sum(each() is not None for each in storages))
        return self.loss(x, y)

    *_, report = repaired_like_twin(lambda fixed: Net(step, fixed=fixed), steps)
    assert [patch.extra_bytes for patch in report.patches] == [6 * 4 * 4]
    assert alive[False][-1] == alive[True][-1]
