"""torch.compile and TorchScript."""

import pytest
import torch
from support import Net, assert_located, assert_same, batches, fit, needs_eager_retry, needs_torchscript
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from lightning_inplace import InplaceError, InplaceGuard, track


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Counting:
    """A backend that counts its compilations, and the runs of the compiled forward code."""

    def __init__(self):
        self.compilations = self.runs = 0

    def __call__(self, graph, inputs):
        self.compilations += 1
        compiled = aot_autograd(fw_compiler=torch._dynamo.backends.debugging.boxed_nop)(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(4, 4))

    def forward(self, x):
        return self.body(x).sigmoid()


def through_block(self, x, y):
    return self.loss(self.block(self.first(x)), y)


def compiled_part(**options):
    return Net(through_block, block=torch.compile(Block(), fullgraph=True, **options))


def compiled_in_place(**options):
    model = Net(through_block, block=Block())
    model.block.compile(**options)
    return model


def compiled_whole(**options):
    return torch.compile(Net(through_block, block=Block()), **options)


@pytest.mark.parametrize("build", [compiled_part, compiled_in_place, compiled_whole])
def test_a_working_run_is_compiled_as_without_the_guard(build):
    plain, guarded, guard = Counting(), Counting(), InplaceGuard(steps=2, fix=True)
    reference = fit(lambda: build(backend=plain))
    torch.compiler.reset()
    assert_same(fit(lambda: build(backend=guarded), guard), reference)
    assert vars(guarded) == vars(plain)
    assert plain.runs >= len(batches())
    assert any("not measured" in note for note in guard.report.notes)


@pytest.mark.slow
def test_inductor_dropout_draws_the_same_masks():
    guard = InplaceGuard(steps=2)
    assert_same(fit(compiled_part, guard), fit(compiled_part))
    assert {"first", "block", "last"} <= {layer.name for layer in guard.report.layers}


def shifted_inside(self, x):
    hidden = self.first(x).sigmoid()  # saves
    if self.fixed:
        return (hidden + 1).sin()
    hidden += 1  # writes
    return hidden.sin()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("steps", [10, 0])
@needs_eager_retry
def test_a_fault_inside_compiled_code_gets_its_lines_and_a_tracked_one_is_repaired_eagerly(backend, steps):
    def build(fixed):
        inner = torch.compile(shifted_inside, backend=backend)
        return Net(lambda self, x, y: self.loss(inner(self, x), y), fixed=fixed)

    with pytest.raises(InplaceError) as caught:
        fit(lambda: build(False), InplaceGuard(steps=steps))
    assert_located(caught.value.conflicts, shifted_inside)
    guard = InplaceGuard(fix=True, steps=steps)
    if not steps:
        with pytest.raises(InplaceError, match=r"steps=1\b") as caught:
            fit(lambda: build(False), guard)
        assert_located(caught.value.conflicts, shifted_inside)
        return
    assert_same(fit(lambda: build(False), guard), fit(lambda: build(True)), 1e-6)
    assert "run_eagerly" in [patch.action for patch in guard.report.patches]


@needs_eager_retry
def test_a_write_to_the_output_of_compiled_code_is_repaired_and_stays_compiled():
    def step(self, x, y):
        hidden = self.block(x)
        return self.loss(hidden + 1 if self.fixed else hidden.add_(1), y)

    def build(fixed, backend):
        return Net(step, fixed=fixed, block=torch.compile(Block(), backend=backend))

    backend, guard = Counting(), InplaceGuard(fix=True, steps=1)
    assert_same(fit(lambda: build(False, backend), guard), fit(lambda: build(True, Counting())), 1e-6)
    assert [patch.action for patch in guard.report.patches] == ["copy_saved"]
    assert backend.runs == len(batches())


def test_track_says_how_to_get_the_lines_in_compiled_code():
    model = Net(None, fixed=False)
    with pytest.raises(RuntimeError, match="TORCHDYNAMO_DISABLE=1"), track(model):
        torch.compile(shifted_inside, backend="aot_eager")(model, torch.ones(4)).sum().backward()


@pytest.mark.parametrize("steps", [10, 0])
@needs_torchscript
def test_torchscript_that_saves_or_writes(steps):
    def step(self, x, y):
        hidden = self.squash(self.first(x))  # saves
        hidden = hidden.clone() if self.fixed else hidden
        hidden = self.rectify(hidden)  # writes
        return self.loss(hidden, y)

    def build(fixed):
        return Net(step, fixed=fixed, squash=torch.jit.script(nn.Tanh()), rectify=torch.jit.script(nn.ReLU(True)))

    guard = InplaceGuard(fix=True, steps=steps)
    assert_same(fit(lambda: build(False), guard), fit(lambda: build(True)), 1e-6)
    assert_located(guard.report.conflicts, step)
