"""Bytes are worked out from shapes, and times are checked by who sleeps."""

import time
from collections import Counter

import pytest
import torch
from support import Net, batches, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, InplaceGuard, track

FLOAT = 4
NAP_MS = 60


def layers_of(report):
    return {layer.name: layer for layer in report.layers}


def measured(model, run):
    with track(model) as tracker:
        run().backward()
    return layers_of(tracker.report)


def test_bytes_of_a_small_mlp_on_rows_of_a_data_set():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(inplace=True), nn.Linear(128, 16))
    data_set = torch.randn(1000, 64)
    layers = measured(model, lambda: model(data_set[32:64]).square().mean())
    figures = {
        name: (each.calls, each.output_bytes, each.saved_bytes, each.parameter_bytes) for name, each in layers.items()
    }
    assert figures == {
        "": (1, 32 * 16 * FLOAT, 24_576, (65 * 128 + 129 * 16) * FLOAT),
        "0": (1, 16_384, 8_192, 65 * 128 * FLOAT),
        "1": (1, 0, 16_384, 0),
        "2": (1, 32 * 16 * FLOAT, 16_384, 129 * 16 * FLOAT),
    }


class Outputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(100, 8)

    def forward(self, x):
        doubled = x * 2
        return {"pair": (doubled, doubled[:1]), "input": x, "cached": self.table[:2], "sum": x.sum(0)}


def test_shared_looped_frozen_and_structured_modules():
    model = nn.ModuleDict({"cell": nn.Linear(8, 8), "frozen": nn.Linear(8, 8).requires_grad_(False)})
    model.update({"outputs": Outputs(), "flat": nn.Flatten(0), "unused": nn.Linear(8, 8)})
    model["tied"] = model["cell"]

    def run():
        x = model["frozen"](torch.ones(2, 8))
        for name in ("cell", "tied", "cell"):
            x = model[name](x)
        return model["flat"](model["outputs"](x)["sum"]).sum()

    rows = 2 * 8 * FLOAT
    figures = {name: (each.calls, each.output_bytes, each.saved_bytes) for name, each in measured(model, run).items()}
    assert figures == {
        "frozen": (1, rows, 0),
        "cell": (3, 3 * rows, 3 * rows),
        "outputs": (1, rows + 8 * FLOAT, 0),
        "flat": (1, 0, 0),
    }


def test_a_checkpointed_block_keeps_nothing_and_is_called_once():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    layers = measured(model, lambda: checkpoint(model, torch.ones(2, 8), use_reentrant=False).sum())
    assert (layers[""].calls, layers[""].saved_bytes) == (1, 0)


class Nap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, upstream):
        time.sleep(NAP_MS / 1000)
        return upstream


class Sleeper(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def forward(self, x):
        if self.where == "forward":
            time.sleep(NAP_MS / 1000)
        x = Nap.apply(x) if self.where == "function" else x + 1
        if self.where == "hook":
            x.register_hook(lambda _: time.sleep(NAP_MS / 1000))
        return x


def test_time_goes_to_the_layer_that_sleeps():
    def step(self, x, y):
        time.sleep(NAP_MS / 1000)
        return Nap.apply(self.loss(self.body(self.first(x)), y))

    body = nn.Sequential(
        Sleeper("forward"), nn.ReLU(True), Sleeper("function"), Sleeper(""), Sleeper("hook"), nn.Tanh()
    )
    guard = InplaceGuard()
    fit(lambda: Net(step, body=body), guard, data=batches(3))
    layers = layers_of(guard.report)
    for figure, sleepers in (("own_forward_ms", {"", "body.0"}), ("own_backward_ms", {"", "body.2", "body.4"})):
        slowest_first = sorted(layers, key=lambda name: -getattr(layers[name], figure))
        assert set(slowest_first[: len(sleepers)]) == sleepers
        assert all(getattr(layers[name], figure) >= NAP_MS for name in sleepers)
    assert layers[""].backward_ms >= layers["body"].backward_ms + NAP_MS >= 3 * NAP_MS


def test_figures_are_medians_per_batch_and_the_loss_is_the_roots_own():
    data = [(torch.ones(rows, 4), torch.ones(rows, 4)) for rows in (2, 50, 3)]
    guard = InplaceGuard()
    fit(lambda: Net(lambda self, x, y: self.loss(x, y)), guard, data=data)
    layers, rows = layers_of(guard.report), 3 * 4 * FLOAT
    assert (layers["last"].calls, layers["last"].saved_bytes) == (1, rows)
    assert (layers[""].saved_bytes, layers[""].own_saved_bytes) == (3 * rows, 2 * rows)


def faulty(self, x, y):
    return self.loss(self.first(x).exp().add_(1), y)


def test_a_first_step_that_fails_for_good_still_has_forward_figures():
    guard = InplaceGuard()
    with pytest.raises(InplaceError):
        fit(lambda: Net(faulty), guard)
    first = layers_of(guard.report)["first"]
    assert (first.saved_bytes, first.backward_ms) == (6 * 4 * FLOAT, 0)
    assert first.forward_ms > 0


def test_failed_attempts_are_not_counted():
    guard = InplaceGuard(fix=True)
    fit(lambda: Net(faulty), guard, data=batches(1))
    assert layers_of(guard.report)["first"].calls == 1
    assert layers_of(guard.report)["first"].backward_ms > 0


def test_profile_false_measures_nothing():
    guard = InplaceGuard(profile=False)
    fit(lambda: Net(lambda self, x, y: self.loss(x, y)), guard)
    assert guard.report.layers == []


def test_totals_agree_with_torch_profiler():
    """Both look at the very same step, so a slow machine slows both alike."""
    model = nn.TransformerEncoderLayer(256, 4, 2048, dropout=0.0, batch_first=True)
    x = torch.randn(8, 128, 256)
    model(x).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profiler, track(model) as tracker:
        with torch.profiler.record_function("forward"):
            output = model(x.clone())
        loss = output.sum()
        with torch.profiler.record_function("backward"):
            loss.backward()
    spans = {event.name: event for event in profiler.events()}
    whole = layers_of(tracker.report)[""]
    assert 0.5 < whole.forward_ms / (spans["forward"].cpu_time_total / 1000) <= 1.01
    assert 0.5 < whole.backward_ms / (spans["backward"].cpu_time_total / 1000) <= 1.01
    # What forward allocated and did not free is what it keeps, and its output.
    assert whole.saved_bytes + whole.output_bytes == spans["forward"].cpu_memory_usage


def audit_of(*layers):
    model = nn.Sequential(*layers)
    with track(model) as tracker:
        model(torch.ones(2, 8)).sum().backward()
    return tracker.report.audit


def kept_bytes(*layers):
    """By plain PyTorch."""
    sizes = Counter()

    def pack(tensor):
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        nn.Sequential(*layers)(torch.ones(2, 8))
    return sizes.total()


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.RReLU, nn.SiLU, nn.Mish, nn.Hardswish, nn.ReLU6, nn.Dropout],
)
def test_audit_knows_whether_the_spared_bytes_would_have_been_kept(activation):
    around = lambda inplace: (nn.Linear(8, 8), activation(inplace=inplace), nn.Linear(8, 8))  # noqa: E731
    (entry,) = audit_of(*around(True))
    assert (entry.safe, entry.site.module) == (True, "1")
    assert entry.reason.startswith("Linear does not keep its output")
    assert entry.spared_bytes * entry.kept == kept_bytes(*around(False)) - kept_bytes(*around(True))


def test_audit_lists_safe_and_unsafe_sites_and_leaves_out_what_is_off_the_graph():
    def step(self, x, y):
        self.count += 1
        hidden = self.first(x)
        hidden += x
        hidden = hidden.exp()
        hidden *= 2
        return self.loss(hidden, y)

    guard = InplaceGuard(fix=True)
    fit(lambda: Net(step, count=torch.zeros(1)), guard)
    rows = 6 * 4 * FLOAT
    assert [(each.site.op, each.safe, each.spared_bytes, each.kept) for each in guard.report.audit] == [
        ("add_", True, rows, False),
        ("mul_", False, rows, True),
    ]
    assert "keeps its output" in guard.report.audit[1].reason
