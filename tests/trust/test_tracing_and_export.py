"""Tracers and exporters that run inside a tracked step give what they give with no tracking."""

import tempfile
from pathlib import Path

import pytest
import torch
from support import Net, assert_same, fit, needs_torchscript
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lightning_inplace import InplaceGuard

pytestmark = pytest.mark.filterwarnings("ignore")


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.linear(x)
        hidden += x
        return self.act(hidden)


def jit_trace(module, x):
    traced = torch.jit.trace(module, x)
    return [node.kind() for node in traced.inlined_graph.nodes()], traced(x + 1).tolist()


def add_graph(module, x):
    folder = tempfile.mkdtemp(dir=".")
    with SummaryWriter(folder) as writer:
        writer.add_graph(module, x)
    return [(node.name, node.op, list(node.input)) for node in EventAccumulator(folder).Reload().Graph().node]


HAS_TWO_EXPORTERS = torch.__version__ >= "2.5"


def onnx_export(module, x, dynamo=True):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    path = Path(tempfile.mkdtemp(dir="."), "body.onnx")
    torch.onnx.export(module, (x,), str(path), verbose=False, **({"dynamo": dynamo} if HAS_TWO_EXPORTERS else {}))
    graph = onnx.load(path).graph
    nodes = [(node.op_type, list(node.input), list(node.output)) for node in graph.node]
    return nodes, {each.name: onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer}


def traced_onnx_export(module, x):
    return onnx_export(module, x, dynamo=False)


def export(module, x, strict=False):
    program = torch.export.export(module, (x,), strict=strict)
    return [str(node.target) for node in program.graph.nodes], program.module()(x + 1).tolist()


def strict_export(module, x):
    return export(module, x, strict=True)


def step(self, x, y):
    hidden = self.first(x).tanh()
    if self.index == 1:
        self.result = self.tool(self.body, x)
    hidden = hidden.mul_(2) if self.is_faulty else hidden.mul(2)
    return self.loss(self.body(hidden), y)


@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(jit_trace, marks=needs_torchscript),
        pytest.param(add_graph, marks=needs_torchscript),
        pytest.param(traced_onnx_export, marks=needs_torchscript),
        pytest.param(onnx_export, marks=pytest.mark.slow),
        pytest.param(export, marks=pytest.mark.slow),
        pytest.param(strict_export, marks=pytest.mark.slow),
    ],
)
def test_the_result_and_the_training_are_the_same(tool):
    plain = fit(lambda: Net(step, body=Body(), tool=tool, is_faulty=False))
    for is_faulty, status in ((False, "ok"), (True, "repaired")):
        guard = InplaceGuard(fix=is_faulty)
        guarded = fit(lambda: Net(step, body=Body(), tool=tool, is_faulty=is_faulty), guard)  # noqa: B023
        assert guarded.model.result == plain.model.result
        assert_same(guarded, plain)
        assert guard.report.status == status
