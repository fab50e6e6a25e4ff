"""The watch: a late error is diagnosed with no replay, and a run that works is left alone."""

import gc
import subprocess
import tracemalloc
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from following import outcome, run, written
from support import Net, assert_located, assert_same, fit, marked, needs_torch, needs_torchscript
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, InplaceGuard, InplaceWarning, Report, track


class Late(nn.Module):
    """Runs `middle(hidden, is_late)` between two layers. It is late from the sixth call on."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle, self.calls = nn.Linear(4, 4), nn.Linear(4, 1), middle, 0

    def forward(self, x):
        self.calls += 1
        return self.last(self.middle(self.first(x), self.calls > 5))


def train(model, steps=8, optimizer=torch.optim.SGD):
    optimizer = optimizer(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()


def failure(middle, **options):
    model = Late(middle)
    with pytest.raises(RuntimeError) as caught, track(model, **{"steps": 2} | options):
        train(model)
    return caught.value


def bonus(hidden, is_late):
    hidden = hidden.sigmoid()  # saves
    if is_late:
        hidden += 1  # writes
    return hidden


def through_views(hidden, is_late):
    other = hidden.cos() + 1
    hidden = hidden.clone()
    hidden[:, :2].mul_(other[:, :2])  # saves
    if is_late:
        other.add_(1)  # writes
    return hidden


def stale_index(hidden, is_late):
    rows, columns = torch.tensor([0, 1, 2]), torch.tensor([1, 1, 0])
    picked = hidden[rows, columns]  # saves
    if is_late:
        columns.zero_()  # writes
    return hidden * picked[:, None]


def beside_a_data_write(hidden, is_late):
    hidden = hidden.tanh()  # saves
    hidden.data.mul_(1)
    if is_late:
        hidden.mul_(2)  # writes
    return hidden


def with_a_penalty(hidden, is_late):
    scale = torch.ones_like(hidden)
    (slope,) = torch.autograd.grad(hidden.sin(), hidden, scale, create_graph=True)  # saves
    if is_late:
        scale.mul_(2)  # writes
    return slope


def in_a_checkpoint(hidden, is_late):
    def block(x):
        x = x.exp()  # saves
        return x.mul_(2) if is_late else x  # writes

    return checkpoint(block, hidden, use_reentrant=True)


def into_a_checkpoint(hidden, is_late):
    result = checkpoint(torch.sin, hidden, use_reentrant=False)  # saves
    if is_late:
        hidden.mul_(2)  # writes
    return result


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        result = value.square()
        ctx.save_for_backward(value, result)
        return result

    @staticmethod
    def backward(ctx, upstream):
        value, result = ctx.saved_tensors
        return 2 * upstream * result / value


def custom_output(hidden, is_late):
    hidden = Square.apply(hidden)  # saves
    return hidden.mul_(2) if is_late else hidden  # writes


MIDDLES = [bonus, through_views, stale_index, beside_a_data_write, with_a_penalty, in_a_checkpoint, custom_output]


@pytest.mark.parametrize("middle", [*MIDDLES, into_a_checkpoint])
def test_a_late_error_names_both_lines(middle):
    if middle is stale_index and torch.__version__ < "2.10":
        pytest.skip("this torch does not show which of several saved indexes is stale")
    error = failure(middle)
    assert_located(error.conflicts, middle)
    assert not any(conflict.possible for conflict in error.conflicts)


@needs_torch("2.10", "to see a saved tensor's hooks")
def test_pytorch_keeps_its_own_saves():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with track(model, steps=0):
        result = model(torch.ones(2, 4))
        assert result.grad_fn._raw_saved_result.unpack_hook is None


def test_a_module_that_is_added_later_is_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())
    with pytest.raises(InplaceError) as caught, track(model, steps=1):
        train(model, 3)
        train(model.append(nn.Dropout(inplace=True)))
    assert [(each.save.module, each.write.module) for each in caught.value.conflicts] == [("1", "2")]


def test_a_write_that_was_not_seen_is_not_guessed():
    def hidden_write(hidden, is_late):
        hidden = hidden.clone().mul_(2).sigmoid_()  # saves
        if is_late:
            torch.autograd.graph.increment_version(hidden)
        return hidden

    (conflict,) = failure(hidden_write).conflicts
    assert (conflict.kind, conflict.write_seen) == ("unseen", False)
    assert {conflict.save.line} == marked(hidden_write, "saves")


def test_a_write_to_a_storage_that_was_swapped_in_is_not_blamed():
    def swapped(hidden, is_late):
        scale, other = torch.ones(4), torch.ones(4)
        hidden = hidden * scale
        other.mul_(2)
        if is_late:
            scale.add_(1)  # writes
            scale.data = other
        return hidden

    named = {each.write.line for each in failure(swapped).conflicts if each.write_seen}
    assert named <= marked(swapped, "writes")


def test_a_save_that_was_not_seen_is_not_guessed():
    early = torch.ones(3, requires_grad=True).exp()
    with pytest.raises(InplaceError) as caught, track(steps=0):
        early.cos()
        early.mul_(2).sum().backward()
    assert [(each.kind, each.save) for each in caught.value.conflicts] == [("unseen", None)]
    assert "ExpBackward0 keeps its output, float32[3]" in str(caught.value)


def test_without_the_watch_the_graph_still_tells_what_it_can():
    error = failure(bonus, watch=False)
    assert type(error) is RuntimeError
    assert "SigmoidBackward0 keeps its output, float32[3, 4]" in str(error)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    with pytest.raises(RuntimeError, match=r"keeps the parameter 1\.weight"), track(model, steps=0, watch=False):
        loss = model(torch.ones(4)).sum()
        nn.init.zeros_(model[1].weight)
        loss.backward()


LATE_SCRIPT = """
def middle(hidden, step):
    gate = hidden.sigmoid()
    kept = KEPT
    if step > 3:
        gate += 1
    return gate * 2, kept
net, seen = nn.Linear(4, 4), []
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(6):
    optimizer.zero_grad()
    gate, kept = middle(net(torch.randn(3, 4)), step)
    (gate.sum() + kept[0].sum()).backward()
    optimizer.step()
    seen.append(kept[0].sum().item())
"""


def late_diff(source):
    subprocess.run(["git", "init", "-q"], check=True)
    path = written(source)
    with track(steps=2, fix=True, dirpath="out"):
        run(path)
    assert Report.load("out").status == "repaired"
    return path


def test_a_late_repair_gets_its_diff():
    source = LATE_SCRIPT.replace("KEPT", "[hidden]")
    path = late_diff(source)
    subprocess.run(["git", "apply", "out/fix.diff"], check=True)
    corrected = written(source.replace("gate += 1", "gate = gate + 1"))
    torch.testing.assert_close(outcome(path), outcome(corrected), rtol=0, atol=0)


def test_a_late_diff_never_hides_the_write_from_an_alias():
    source = LATE_SCRIPT.replace("KEPT", "[gate]")
    path = late_diff(source)
    subprocess.run(["git", "apply", "out/fix.diff"], check=True)
    corrected = written(source.replace("hidden.sigmoid()", "hidden.sigmoid().clone()"))
    torch.testing.assert_close(outcome(path), outcome(corrected), rtol=0, atol=0)


CHANGING_SCRIPT = """
import torch

torch.manual_seed(0)
net = torch.nn.Linear(4, 4)
optimizer, seen = torch.optim.SGD(net.parameters(), lr=0.1), []


def middle(hidden, shift, is_late):
    gate = hidden.sigmoid() if is_late else hidden + 1
    with torch.set_grad_enabled(GRAD):
        gate += shift
    return gate


for step in range(8):
    optimizer.zero_grad()
    loss = middle(net(torch.randn(3, 4)), SHIFT, step > 5).square().sum() + net.bias.sum()
    loss.backward()
    optimizer.step()
    seen.append(loss.item())
"""


@pytest.mark.parametrize(
    ("grad", "shift"),
    [("not is_late", "1"), ("True", "torch.randn(4, dtype=torch.float64 if step > 5 else torch.float32)")],
)
def test_a_late_edit_holds_for_the_write_that_failed_and_not_only_for_the_first(grad, shift):
    source = CHANGING_SCRIPT.replace("GRAD", grad).replace("SHIFT", shift)
    path = written(source)
    with track(steps=2, fix=True, dirpath="out") as tracker:
        run(path)
    assert "gate = gate + shift`" not in str(tracker.report)
    if Path("out/fix.diff").exists():
        subprocess.run(["git", "init", "-q"], check=True)
        subprocess.run(["git", "apply", "out/fix.diff"], check=True)
        corrected = written(source.replace("hidden.sigmoid()", "hidden.sigmoid().clone()"))
        torch.testing.assert_close(outcome(path), outcome(corrected), rtol=0, atol=0)


@pytest.mark.parametrize("watch", [True, False])
def test_every_finds_a_silent_fault_after_a_warm_up(watch):
    def lost_write(hidden, is_late):
        if is_late:
            hidden[torch.tensor([0])].zero_()  # writes
        return hidden

    model = Late(lost_write)
    with warnings.catch_warnings(), track(model, steps=2, watch=watch):
        warnings.simplefilter("error")
        train(model, 12)
    model = Late(lost_write)
    with pytest.warns(InplaceWarning), track(model, steps=2, every=4, watch=watch) as tracker:
        train(model, 12)
    assert_located(tracker.report.conflicts, lost_write)
    assert (tracker.report.status, tracker.report.tracked_batches) == ("warned", 2 + 3)


def test_every_under_a_trainer():
    def step(self, x, y):
        hidden = self.first(x).tanh()
        hidden.data.mul_(2 if self.index > 0 else 1)
        return self.loss(hidden, y)

    with pytest.warns(InplaceWarning):
        guarded = fit(lambda: Net(step), guard := InplaceGuard(steps=1, every=3))
    assert (guard.report.status, guard.report.tracked_batches) == ("warned", 2)
    assert_same(guarded, fit(lambda: Net(step)))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("middle", [through_views, with_a_penalty, in_a_checkpoint, custom_output])
def test_a_run_that_works_is_unchanged(middle, optimizer):
    def trained(context):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = nn.Sequential(layer, nn.BatchNorm1d(4), Late(lambda hidden, _: middle(hidden, False)))
        with context:
            train(model, optimizer=optimizer)
            with torch.no_grad():
                results = [layer.eval()(torch.randn(2, 3, 4)) for _ in range(4)]
        return model.state_dict(), results, torch.get_rng_state()

    torch.testing.assert_close(trained(track(steps=1)), trained(nullcontext()), rtol=0, atol=0)


def test_compiled_code_stays_compiled():
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    torch.compiler.reset()
    model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), backend=backend)
    with track(model, steps=2):
        train(model, 8)
    assert (len(graphs), len(runs)) == (1, 8)


@pytest.mark.parametrize("steps", [0, 2])
@needs_torchscript
def test_a_traced_module_trains_as_it_does_untracked(steps):
    def trained(context):
        torch.manual_seed(0)
        model = nn.Sequential(torch.jit.trace(nn.Linear(4, 4), torch.ones(3, 4)), nn.Linear(4, 1))
        with context:
            train(model)
        return model.state_dict()

    torch.testing.assert_close(trained(track(steps=steps)), trained(nullcontext()), rtol=0, atol=0)


@pytest.mark.parametrize("device", [nullcontext, lambda: torch.device("cpu")])
def test_the_mode_comes_back_after_an_optimizer_has_raised(device):
    weight = torch.ones(3, requires_grad=True)
    weight.grad, optimizer = torch.ones(3).to_sparse(), torch.optim.Adam([weight])
    with pytest.raises(InplaceError) as caught, track(steps=0):
        with device(), pytest.raises(RuntimeError, match="sparse"):
            optimizer.step()
        assert len(torch.overrides._get_current_function_mode_stack()) == 1
        bonus(weight, is_late=True).sum().backward()
    assert_located(caught.value.conflicts, bonus)


@pytest.mark.parametrize("steps", [0, None])
def test_a_default_device_ends_with_its_block(steps):
    model = nn.Linear(4, 1)
    with track(model, steps=steps):
        with torch.device("cpu"):
            train(model, 2)
        with torch.device("meta"):
            torch.optim.SGD(model.parameters()).zero_grad()
        assert torch.ones(1).is_cpu
    assert not torch.overrides._get_current_function_mode_stack()


def tree(depth):
    """Each call reaches its operations by another path, so the call sites never repeat."""
    value = torch.ones(1, requires_grad=True).sin()
    if not depth:
        return value
    return tree(depth - 1) + value if torch.rand(()) < 0.5 else value * tree(depth - 1)


LOOPS = {
    "training": lambda model, steps: train(model, steps),
    "no backward": lambda model, steps: [model(torch.ones(3, 4)).sum().item() and None for _ in range(steps)],
    "a new module each step": lambda model, steps: [nn.Tanh()(model(torch.ones(4))).item() for _ in range(steps)],
}


@pytest.mark.parametrize("loop", LOOPS)
def test_memory_stays_flat(loop):
    model = Late(lambda hidden, _: hidden.relu_())
    with track(steps=0):
        LOOPS[loop](model, 300)
        tracemalloc.start()
        try:
            sizes = []
            for _ in range(2):
                LOOPS[loop](model, 2000)
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert sizes[1] - sizes[0] < 300_000  # tables swell and shrink by less, and a record for each step is more


def test_a_program_whose_call_sites_never_repeat_is_still_diagnosed(monkeypatch):
    monkeypatch.setattr("lightning_inplace.tracking.places._MOST_FRAMES_HELD", 20_000)
    with pytest.raises(InplaceError) as caught, track(steps=0):
        for _ in range(100):
            tree(12).backward()
        bonus(tree(12), is_late=True).backward()
    assert_located(caught.value.conflicts, bonus)


def test_the_guard_diagnoses_a_step_with_side_effects_without_running_it_twice():
    calls = []

    def step(self, x, y):
        calls.append(self.index)
        return self.loss(bonus(self.first(x), self.index == 3), y)

    with pytest.raises(InplaceError) as caught:
        fit(lambda: Net(step), guard := InplaceGuard(steps=1, watch=True))
    assert calls == [0, 1, 2, 3]
    assert_located(caught.value.conflicts, bonus)
    assert_located(guard.report.conflicts, bonus)


def test_the_guard_still_repairs_by_replay_under_the_watch():
    def step(self, x, y):
        hidden = self.first(x).sigmoid()
        return self.loss(hidden.mul_(2) if self.is_faulty and self.index > 1 else hidden.mul(2), y)

    repaired = fit(lambda: Net(step, is_faulty=True), guard := InplaceGuard(steps=1, watch=True, fix=True))
    assert_same(repaired, fit(lambda: Net(step, is_faulty=False)))
    assert guard.report.status == "repaired"


class FromAnIterator(Net):
    def training_step(self, dataloader_iter):
        (x, y), index, _ = next(dataloader_iter)
        return self.loss(bonus(self.first(x), index == 3), y)


def test_the_watch_serves_a_step_that_cannot_run_again():
    with pytest.raises(InplaceError) as caught:
        fit(lambda: FromAnIterator(None), InplaceGuard(steps=1, watch=True))
    assert_located(caught.value.conflicts, bonus)
    with pytest.raises(RuntimeError, match="SigmoidBackward0 keeps its output"):
        fit(lambda: FromAnIterator(None), InplaceGuard(steps=1))


def test_the_guard_names_a_state_that_is_carried_over_late():
    def step(self, x, y):
        state = self.first(x + self.state).tanh()
        self.state = state if self.index > 1 else state.detach()
        return self.loss(state, y)

    with pytest.raises(InplaceError) as caught:
        fit(lambda: Net(step, state=0), InplaceGuard(steps=1, watch=True))
    assert {(each.kind, each.carrier, each.cure) for each in caught.value.conflicts} == {
        ("freed_graph", "self.state", None)
    }
