"""Runs the same faulty programs under each tool, and reads off what the tool said and did."""

import inspect
import re
import traceback
import warnings

import torch
from harness import Task, fit, print_table
from overhead import anomalies, mutation_allowed, profiled
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import InplaceGuard


def residual(x, fixed):
    gate = x.sigmoid()  # saves
    gate = gate + x if fixed else gate.add_(x)  # writes
    return gate


def two_faults(x, fixed):
    first = x.tanh()  # saves
    first = first * 2 if fixed else first.mul_(2)  # writes
    second = first.exp()  # saves
    return second - 1 if fixed else second.sub_(1)  # writes


def offset_view(x, fixed):
    both = torch.cat([x, x * 2], 1)
    waves = both[:, 4:].sin()  # saves
    both = both * 3 if fixed else both.mul_(3)  # writes
    return waves + both[:, :4]


def lost_write(x, fixed):
    x[:, 0].zero_() if fixed else x[:, [0]].zero_()  # writes
    return x


def through_data(x, fixed):
    gate = x.sigmoid()  # saves
    (gate.data.clone() if fixed else gate.data).round_().sum()  # writes
    return gate


def checkpointed(x, fixed):
    def block(x):
        gate = x.sigmoid()  # saves
        return (gate * 2 if fixed else gate.mul_(2)).sin()  # writes

    return checkpoint(block, x, use_reentrant=False)


LOUD, SILENT = [residual, two_faults, offset_view], [lost_write, through_data, checkpointed]
TOOLS = {
    "plain PyTorch": {},
    "`detect_anomaly`": {"context": anomalies},
    "`allow_mutation_on_saved_tensors`": {"context": mutation_allowed},
    "`torch.profiler`": {"context": profiled},
    "`InplaceGuard(fix=True)`": {"guard": True},
}


class Program(nn.Module):
    def __init__(self, function, fixed):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function, self.fixed = nn.Linear(4, 4), function, fixed

    def forward(self, x):
        return self.function(self.layer(x), self.fixed)


def observe(function, fixed=False, context=None, guard=False):
    """The lines of this file that the tool named, and the trained weights if training finished."""
    net, guard, text = Program(function, fixed), guard and InplaceGuard(fix=True), ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit(Task(net, context), torch.linspace(-1, 1, 8).view(2, 4), 2, guard)
        except RuntimeError as error:
            net, text = None, "".join(traceback.format_exception(error))
    text += "".join(str(each.message) for each in caught) + (str(guard.report) if guard else "")
    return {int(line) for line in re.findall(r'alternatives\.py(?:", line |:)(\d+)', text)}, net and net.layer.weight


def marked(function, mark):
    lines, first = inspect.getsourcelines(function)
    return {number for number, line in enumerate(lines, first) if line.endswith(f"# {mark}\n")}


def comparison_table():
    rows = []
    for tool, options in TOOLS.items():
        named, right, wrong = {}, 0, 0
        for function in LOUD + SILENT:
            named[function], weights = observe(function, **options)
            equal = weights is not None and torch.allclose(weights, observe(function, fixed=True)[1], rtol=0, atol=1e-7)
            right += equal
            wrong += function in LOUD and weights is not None and not equal
        some = lambda programs, mark: sum(bool(named[each] & marked(each, mark)) for each in programs)  # noqa: B023, E731
        whole = sum(named[each] >= marked(each, "writes") | marked(each, "saves") for each in LOUD)
        counts = [some(LOUD, "writes"), some(LOUD, "saves"), whole, some(SILENT, "writes")]
        rows.append([tool, *(f"{count} of 3" for count in counts), f"{right} of 6", wrong])
    header = ["", "names a write", "names a save", "names all lines", "silent faults named", "repairs rightly"]
    print_table(
        "Three programs that raise, and three that do not", [*header, "errors turned into wrong training"], rows
    )
