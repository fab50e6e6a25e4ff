"""`strict` turns a silent fault into an error, and `ignore` lets a known one pass, in every front end."""

import importlib
import sys
import warnings
from pathlib import Path

import pytest
import torch
from processes import forked_command, torchrun
from support import Net, assert_same, fit
from torch import nn

from lightning_inplace import InplaceError, InplaceGuard, InplaceWarning, Report, track

VENDORED = """\
from torch import nn

class Quantizer(nn.Module):
    def forward(self, x):
        y = x.tanh()
        y.data.round_()
        return y
"""
SCRIPT = """\
import torch
from third_party.vendored.quantize import Quantizer
from lightning_inplace import track

model = torch.nn.Sequential(torch.nn.Linear(4, 4), Quantizer())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
"""
LOOPS = {
    "plain": "step()",
    "catching": "try:\n    step()\nexcept RuntimeError:\n    pass",
    "with its own tracker": "with track(model):\n    step()",
    "catching its tracker's error": "try:\n    with track(model):\n        step()\nexcept RuntimeError:\n    pass",
}


@pytest.fixture(autouse=True)
def quantizer(isolated, tmp_path, monkeypatch):
    Path("third_party/vendored").mkdir(parents=True)
    Path("third_party/vendored/quantize.py").write_text(VENDORED)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("third_party.vendored.quantize").Quantizer
    for name in [name for name in sys.modules if name.startswith("third_party")]:
        del sys.modules[name]


@pytest.fixture
def model(quantizer):
    return nn.ModuleDict({"encoder": nn.Sequential(nn.Linear(4, 4), quantizer())})


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model["encoder"](torch.randn(2, 4)).sum().backward()
        optimizer.step()


def quantized(self, x, y):
    return self.loss(self.quantizer(self.first(x)), y)


def test_a_strict_loop_stops_before_the_wrong_gradient_is_applied(model):
    before = model["encoder"][0].weight.clone()
    with pytest.raises(InplaceError, match=r"quantize\.py:6") as raised, track(model, strict=True, dirpath="out"):
        train(model)
    assert torch.equal(model["encoder"][0].weight, before)
    assert [conflict.write.line for conflict in raised.value.conflicts] == [6]
    report = Report.load("out")
    assert (report.status, report.has_ended, len(report.conflicts)) == ("failed", True, 1)


def test_the_pattern_that_the_error_offers_lets_it_pass(model):
    with pytest.raises(InplaceError) as raised, track(model, strict=True):
        train(model)
    pattern = str(raised.value).partition('`ignore="')[2].partition('"')[0]
    with track(model, strict=True, ignore=pattern) as tracker:
        train(model)
    assert [conflict.ignored for conflict in tracker.report.conflicts] == [True]


def test_a_lost_write_with_no_backward_fails_as_the_block_ends():
    with pytest.raises(InplaceError, match="write was lost"), track(strict=True, dirpath="out"):
        x = nn.Linear(4, 4)(torch.randn(2, 4))
        x[x > -9].zero_()
    assert (Report.load("out").status, Report.load("out").has_ended) == ("failed", True)


def test_a_strict_fit_fails_and_a_healthy_one_is_unchanged(quantizer):
    guard = InplaceGuard(strict=True)
    with pytest.raises(InplaceError, match=r"quantize\.py:6"):
        fit(lambda: Net(quantized, quantizer=quantizer()), guard)
    assert guard.report.status == "failed"

    def healthy():
        return Net(quantized, quantizer=nn.Tanh())

    assert_same(fit(healthy, guard), fit(healthy))
    assert guard.report.status == "ok"


def test_a_silent_fault_that_is_repaired_is_no_error():
    with track(strict=True, fix=True) as tracker:
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
            hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
        hidden.add_(1).sum().backward()
    assert [(each.silent, each.repaired) for each in tracker.report.conflicts] == [(True, True)]


@pytest.mark.parametrize(
    "pattern",
    [
        *("vendored", "third_party.vendored", "third_party/vendored/", "./third_party", "*/vendored/*", "vend*"),
        *("quantize", "quantize.py", "third_party/vendored/quantize.py:6", Path("third_party"), "other, vendored"),
        *("encoder", "encoder.1", "encoder.*", "Quantizer", ["other", "vendored"]),
    ],
)
def test_an_ignored_fault_stays_in_the_report(model, pattern):
    with warnings.catch_warnings():
        warnings.simplefilter("error", InplaceWarning)
        with track(model, strict=True, ignore=pattern, dirpath="out"):
            train(model)
    report = Report.load("out")
    assert (report.status, [each.ignored for each in report.conflicts]) == ("ok", [True])
    assert "1 silent fault ignored" in str(report).splitlines()[0]


@pytest.mark.parametrize("pattern", ["vendor", "quantize.py:5", "encoder.0", "encoder.py", "tmp", "py", "./vendored"])
def test_a_pattern_must_match_whole_parts_inside_the_project(model, pattern, tmp_path):
    with pytest.raises(InplaceError), track(model, strict=True, ignore=[pattern, tmp_path.name]):
        train(model)


def test_ignore_never_hides_an_error_or_another_fault(model):
    with pytest.raises(InplaceError), track(model, ignore="*"):
        model["encoder"][0](torch.randn(2, 4)).tanh().add_(1).sum().backward()
    with pytest.raises(InplaceError) as raised, track(model, strict=True, ignore="vendored"):
        hidden = model["encoder"](torch.randn(2, 4)).exp()
        hidden.data.add_(1)
        hidden.sum().backward()
    assert [each.write.file for each in raised.value.conflicts] == [__file__]


def test_the_environment_gates_a_guard_of_the_scripts_own(quantizer, monkeypatch):
    monkeypatch.setenv("LIGHTNING_INPLACE_STRICT", "yes")
    with pytest.raises(InplaceError):
        fit(lambda: Net(quantized, quantizer=quantizer()), InplaceGuard())
    monkeypatch.setenv("LIGHTNING_INPLACE_IGNORE", "other,vendored")
    fit(lambda: Net(quantized, quantizer=quantizer()), guard := InplaceGuard())
    assert [each.ignored for each in guard.report.conflicts] == [True]


def test_a_filter_by_module_silences_that_module_alone(model):
    with warnings.catch_warnings(record=True) as caught, track(model):
        warnings.filterwarnings("ignore", category=InplaceWarning, module=r"third_party\.vendored")
        hidden = model["encoder"](torch.randn(2, 4)).exp()
        hidden.data.add_(1)
        hidden.sum().backward()
    assert [each.filename for each in caught if each.category is InplaceWarning] == [__file__]


@pytest.mark.parametrize("make", [track, InplaceGuard])
@pytest.mark.parametrize(
    "options", [{"strict": 1}, {"ignore": 3}, {"ignore": [nn.ReLU()]}, {"strict": True, "check_silent": False}]
)
def test_a_bad_option_is_named(make, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make(**options)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_strict_command_exits_with_an_error(loop):
    Path("train.py").write_text(SCRIPT + LOOPS[loop])
    status, printed = forked_command("--strict", "train.py")
    assert (status, printed.count("quantize.py:6  ")) == (1, 1), printed
    assert Report.load("inplace").status == "failed"
    status, printed = forked_command("--strict", "--ignore", "vendored", "--dirpath", "known", "train.py")
    assert status == 0 and "1 conflict ignored" in printed, printed


@pytest.mark.slow
def test_a_silent_fault_on_one_rank_fails_the_job():
    loop = """
torch.distributed.init_process_group("gloo")
if torch.distributed.get_rank() == 0:
    model[1] = torch.nn.Tanh()
model = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(5):
    step()
"""
    Path("train.py").write_text(SCRIPT + loop)
    assert "quantize.py:6" in torchrun("-m", "lightning_inplace", "--strict", "train.py", succeeds=False)
    assert Report.load("inplace").status == "failed"


@pytest.mark.parametrize("pattern", ["blocks.{0,1,2}", "blocks.{0..2}", "other,blocks.{0,1,...,2}"])
def test_a_folded_name_covers_its_modules_and_no_other(quantizer, pattern):
    blocks, head = nn.Sequential(*(quantizer() for _ in range(3))), nn.Sequential(nn.Linear(4, 4), quantizer())
    model = nn.ModuleDict({"blocks": blocks, "head": head})
    with track(model, strict=True, ignore=pattern) as tracker:
        blocks(torch.randn(2, 4, requires_grad=True)).sum().backward()
    assert tracker.report.conflicts and tracker.report.status == "ok"
    with pytest.raises(InplaceError), track(model, strict=True, ignore=pattern):
        head(torch.randn(2, 4)).sum().backward()


@pytest.mark.parametrize("pattern", ["vendored.quantize.Quantizer", "third_party/**/*.py", "vendored/**/quantize.py"])
def test_other_ordinary_spellings_match(quantizer, pattern):
    model = nn.Sequential(nn.Linear(4, 4), quantizer())
    with track(model, strict=True, ignore=pattern) as tracker:
        model(torch.randn(2, 4)).sum().backward()
    assert [each.ignored for each in tracker.report.conflicts] == [True]


def test_a_strict_block_answers_for_a_tracker_inside_it(quantizer):
    outer, inner = track(strict=True), track()
    with pytest.raises(InplaceError, match=r"quantize\.py:6"), outer, pytest.warns(InplaceWarning), inner:
        quantizer()(torch.randn(2, 4, requires_grad=True)).sum().backward()
    assert inner.report.status == "warned"


def test_strict_with_no_tracked_step_is_refused():
    with pytest.raises(ValueError, match="strict needs steps"):
        track(strict=True, steps=0)
