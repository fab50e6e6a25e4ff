"""`track` in plain PyTorch, Fabric and notebooks."""

import subprocess
import sys
import threading

import lightning as L
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from support import assert_located
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceError, InplaceWarning, track


def mlp(faulty=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(0.5, inplace=faulty), nn.Linear(4, 1))


def train(model, backward=torch.Tensor.backward):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        backward(model(torch.randn(3, 4)).sum())
        optimizer.step()
    return model.state_dict()


def test_a_whole_loop_is_left_alone_and_measured_per_batch():
    with track(model := mlp()) as tracker:
        weights = train(model)
    torch.testing.assert_close(weights, train(mlp()), rtol=0, atol=0)
    report = tracker.report
    assert (report.tracked_batches, report.status, len(report.audit)) == (5, "ok", 1)
    assert [(layer.name, layer.calls) for layer in report.layers] == [(name, 1) for name in ("", *"0123")]


def test_fabric():
    fabric = L.Fabric(accelerator="cpu")
    model = fabric.setup(mlp(faulty=True))
    with pytest.raises(InplaceError), track(model) as tracker:
        train(model, fabric.backward)
    assert [each.write.module.rpartition(".")[2] for each in tracker.report.conflicts] == ["2"]
    assert tracker.report.status == "failed"


def test_without_a_model_modules_are_named_by_class():
    with pytest.raises(InplaceError) as caught, track():
        train(mlp(faulty=True))
    assert [(each.save.module, each.write.module) for each in caught.value.conflicts] == [
        ("Sequential.1", "Sequential.2")
    ]


def test_a_gan_loop_blames_the_optimizer_and_not_a_kept_graph():
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)

    def step():
        score = critic(maker(torch.ones(2)))  # saves
        score.backward(retain_graph=True)
        optimizer.step()  # writes
        (-score).backward()

    with pytest.raises(InplaceError) as caught, track(nn.ModuleDict({"maker": maker, "critic": critic})):
        step()
    assert_located(caught.value.conflicts, step)
    assert [each.kind for each in caught.value.conflicts] == ["optimizer_step"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_write_to_the_input_of_a_checkpoint(reentrant):
    def step():
        hidden = layer(torch.ones(4))
        branch = checkpoint(layer, hidden, use_reentrant=reentrant)  # saves
        hidden += branch  # writes
        hidden.sum().backward()

    with pytest.raises(InplaceError) as caught, track(layer := nn.Linear(4, 4)):
        step()
    assert_located(caught.value.conflicts, step)


@pytest.mark.parametrize(
    "make", [lambda: torch.eye(4).to_sparse(), lambda: torch.eye(4) * 1j], ids=["sparse", "complex"]
)
def test_sparse_and_complex_tensors(make):
    def step():
        matrix = make()
        product = matrix @ torch.ones(4, 4, dtype=matrix.dtype, requires_grad=True)  # saves
        matrix.mul_(2)  # writes
        product.abs().sum().backward()

    with pytest.raises(InplaceError) as caught, track():
        step()
    assert_located(caught.value.conflicts, step)


def test_a_fault_that_only_double_backward_meets():
    def step():
        x, gain = torch.ones(3, requires_grad=True), torch.ones(3)
        (slope,) = torch.autograd.grad(x.sin(), x, gain, create_graph=True)  # saves
        gain += 1  # writes
        slope.sum().backward()

    with pytest.raises(InplaceError) as caught, track():
        step()
    assert_located(caught.value.conflicts, step)


def test_silent_faults_are_warned_of():
    with pytest.warns(InplaceWarning, match="was lost"), track():
        torch.ones(3)[[0]].zero_()


def test_other_threads_are_left_alone():
    model, results = mlp(), []
    with track(model) as tracker:
        thread = threading.Thread(target=lambda: results.append(train(model)))
        thread.start()
        thread.join()
    assert (len(results), tracker.report.layers) == (1, [])


def test_code_typed_in_a_notebook():
    shell = InteractiveShell()
    shell.run_cell("import torch\nfrom lightning_inplace import track\nweight = torch.ones(3, requires_grad=True)")
    cell = "with track():\n    größe = weight.exp()\n    größe += 1\n    größe.sum().backward()"
    error = shell.run_cell(cell, store_history=True).error_in_exec
    assert "      größe = weight.exp()\n              ^^^^^^^^^^^^ keeps its output" in str(error)
    assert "      größe += 1\n      ^^^^^^^^^^ overwrites it" in str(error)


def test_bad_arguments():
    with pytest.raises(TypeError, match="model"):
        track(mlp)
    with pytest.raises(TypeError, match="profile"):
        track(mlp(), profile="no")


@pytest.mark.slow
def test_lightning_is_not_imported():
    code = "import sys; from lightning_inplace import track\nwith track(): pass\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded
    assert not {"lightning", "pytorch_lightning", "tensorboard"} & set(loaded)
