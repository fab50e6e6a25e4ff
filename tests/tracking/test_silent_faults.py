"""Faults that PyTorch lets through are reported once, and the run goes on unchanged."""

import warnings

import pytest
import torch
import transformers
from support import Net, assert_located, assert_same, fit, marked, needs_torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceGuard, InplaceWarning, track

pytestmark = pytest.mark.also_on_device_thread


def lost_on_a_list(self, x, y):
    hidden = self.first(x)
    hidden[:, [1]].add_(y[:, :1])  # writes
    return self.loss(hidden, y)


def lost_on_a_mask(self, x, y):
    hidden = self.first(x)
    hidden[x > 0].data.zero_()  # writes
    return self.loss(hidden, y)


def lost_through_two_indexes(self, x, y):
    y[[0, 1]][:, 0] += 1  # writes
    return self.loss(x, y)


def through_data(self, x, y):
    hidden = self.first(x).sigmoid()  # saves
    hidden.data.round_()  # writes
    return hidden.sum()


def data_replaced(self, x, y):
    loss = (self.first(x) * self.last.bias).sum()  # saves
    self.last.bias.data = self.last.bias.data * 2  # writes
    return loss


def through_numpy(self, x, y):
    hidden = self.first(x)  # saves
    x.numpy()[:] = 0  # writes
    return self.loss(hidden, y)


def fused_optimizer(self, x, y):
    loss = self.last(self.first(x)).sum()  # saves
    self.last.weight.grad = torch.ones(4, 4)
    torch.optim.Adam([self.last.weight], fused=True).step()  # writes
    return loss


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (lost_on_a_list, "lost_write"),
        (lost_on_a_mask, "lost_write"),
        (lost_through_two_indexes, "lost_write"),
        (through_data, "uncounted_write"),
        (data_replaced, "parameter"),
        (through_numpy, "uncounted_write"),
        pytest.param(fused_optimizer, "optimizer_step", marks=needs_torch("2.4", "a fused optimizer on a CPU")),
    ],
)
def test_warned_once_and_never_patched(step, kind):
    guard = InplaceGuard(fix=True)
    with pytest.warns(InplaceWarning, match="PyTorch does not notice") as caught:
        run = fit(lambda: Net(step), guard)
    assert_same(run, fit(lambda: Net(step)))
    assert [each.category for each in caught].count(InplaceWarning) == 1
    assert_located(guard.report.conflicts, step)
    assert [(each.kind, each.silent, each.patchable) for each in guard.report.conflicts] == [(kind, True, False)]
    assert guard.report.conflicts[0].write_seen == (step is not through_numpy)
    assert (guard.report.patches, guard.report.status) == ([], "warned")


def test_warnings_as_errors_stop_the_run_and_check_silent_switches_them_off():
    with warnings.catch_warnings():
        warnings.simplefilter("error", InplaceWarning)
        fit(lambda: Net(through_data), InplaceGuard(check_silent=False))
        with pytest.raises(InplaceWarning):
            fit(lambda: Net(through_data), InplaceGuard())


def gated(self, x):
    gate = self.first(x).sigmoid()  # saves
    gate = gate * 2 if self.fixed else gate.mul_(2)  # writes
    return self.last(gate)


def under(context):
    def step(self, x, y):
        with context():
            return self.loss(gated(self, x), y)

    return step


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x, y: self.loss(checkpoint(gated, self, x, use_reentrant=False), y),
        under(save_on_cpu),
        under(lambda: saved_tensors_hooks(lambda tensor: [tensor.detach()], lambda parcel: parcel[0])),
    ],
    ids=["checkpoint", "save_on_cpu", "own hooks"],
)
def test_a_conflict_hidden_by_hooks_is_reported_and_repaired(step):
    guard = InplaceGuard()
    with pytest.warns(InplaceWarning):
        run = fit(lambda: Net(step, fixed=False), guard)
    assert_same(run, fit(lambda: Net(step, fixed=False)))
    assert_located(guard.report.conflicts, gated)
    repaired = fit(lambda: Net(step, fixed=False), InplaceGuard(fix=True, steps=1))
    assert_same(repaired, fit(lambda: Net(step, fixed=True)), 1e-6)


def scaled(self, x, *, gain):
    return (self.first(x) * gain).tanh()  # saves


RECOMPUTED = {
    "keyword": lambda self, x, gain: checkpoint(scaled, self, x, gain=gain, use_reentrant=False),
    "container": lambda self, x, gain: checkpoint(lambda d: scaled(self, x, **d), {"gain": gain}, use_reentrant=False),
    "closure": lambda self, x, gain: checkpoint(lambda: scaled(self, x, gain=gain), use_reentrant=False),
}


def gain_halved(self, x, y):
    gain = y.exp()
    hidden = self.run(self, x, gain.clone() if self.fixed else gain)
    gain.mul_(0.5)  # writes
    return self.loss(hidden + gain, y)


@pytest.mark.parametrize("run", RECOMPUTED.values(), ids=RECOMPUTED)
def test_a_write_to_what_a_checkpoint_reads_again_is_reported_and_never_patched(run):
    guard = InplaceGuard(fix=True)
    with pytest.warns(InplaceWarning, match="made before the call"):
        guarded = fit(lambda: Net(gain_halved, run=run, fixed=False), guard)
    assert_same(guarded, fit(lambda: Net(gain_halved, run=run, fixed=False)))
    (conflict,) = guard.report.conflicts
    assert ({conflict.save.line}, {conflict.write.line}) == (marked(scaled, "saves"), marked(gain_halved, "writes"))
    assert (conflict.silent, conflict.patchable, guard.report.patches) == (True, False, [])

    guard = InplaceGuard(fix=True)
    advised = fit(lambda: Net(gain_halved, run=run, fixed=True), guard)
    assert_same(advised, fit(lambda: Net(gain_halved, run=lambda m, x, gain: scaled(m, x, gain=gain), fixed=True)))
    assert guard.report.conflicts == []
    assert not torch.equal(guarded.model.first.weight, advised.model.first.weight)


def stepped_too_early(self, x, y):
    loss = checkpoint(lambda hidden: self.last(hidden), self.first(x), use_reentrant=False).sum()  # saves
    self.last.weight.grad = torch.ones(4, 4)
    torch.optim.SGD([self.last.weight]).step()  # writes
    return loss


def test_an_optimizer_step_hidden_by_a_checkpoint_is_reported():
    guard = InplaceGuard(fix=True)
    with pytest.warns(InplaceWarning):
        assert_same(fit(lambda: Net(stepped_too_early), guard), fit(lambda: Net(stepped_too_early)))
    assert_located(guard.report.conflicts, stepped_too_early)
    assert [(each.kind, each.patchable) for each in guard.report.conflicts] == [("optimizer_step", False)]


def test_no_false_alarm_when_checkpointed_code_writes_to_its_own_state():
    def block(self, x):
        self.scratch.copy_(x.detach())  # the recomputation puts each call's values back
        return self.norm(self.first(x) * self.scratch)

    def step(self, x, y):
        for _ in range(2):
            x = checkpoint(block, self, x, use_reentrant=False)
        return self.loss(x, y)

    def build():
        return Net(step, norm=nn.BatchNorm1d(4), scratch=torch.zeros(6, 4))

    guard = InplaceGuard(fix=True)
    assert_same(fit(build, guard), fit(build))
    assert guard.report.conflicts == []


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
WHISPER = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
WHISPER |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
LIBRARY_MODELS = {
    "BertForMaskedLM": {"vocab_size": 20, **SMALL},
    "GPT2LMHeadModel": {
        "vocab_size": 20,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 1,
        "eos_token_id": 1,
    },
    "T5ForConditionalGeneration": {
        "vocab_size": 20,
        "d_model": 16,
        "d_ff": 32,
        "num_layers": 2,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": {"image_size": 16, "patch_size": 8, **SMALL},
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "WhisperForConditionalGeneration": {
        "vocab_size": 20,
        "d_model": 16,
        "num_mel_bins": 8,
        "max_source_positions": 8,
        **WHISPER,
    },
}


def inputs_for(name):
    generator = torch.Generator().manual_seed(3)
    tokens = torch.randint(2, 20, (2, 6), generator=generator)
    if "Image" in name:
        return {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator), "labels": torch.tensor([0, 1])}
    if "Whisper" in name:
        return {"input_features": torch.randn(2, 8, 16, generator=generator), "labels": tokens}
    return {"input_ids": tokens, "attention_mask": (tokens > 3).long(), "labels": tokens}


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_no_false_alarm_on_a_library_model(name):
    def build():
        model_class = getattr(transformers, name)
        model = model_class(model_class.config_class(**LIBRARY_MODELS[name]))
        if model.supports_gradient_checkpointing and name.startswith(("T5", "ViT")):
            model.gradient_checkpointing_enable()
        return Net(lambda self, batch: self.model(**batch).loss, model=model)

    guard = InplaceGuard(fix=True)
    assert_same(fit(build, guard, data=[inputs_for(name)] * 3), fit(build, data=[inputs_for(name)] * 3))
    assert guard.report.conflicts == []
    assert sum(isinstance(module, nn.Linear) for module in build().modules()) < len(guard.report.layers)


def test_a_write_to_a_new_tensor_that_copies_nothing_is_not_lost():
    with track() as tracker:
        torch.empty(3).uniform_()
        nn.init.kaiming_uniform_(torch.empty(3, 3))
    assert tracker.report.conflicts == []
