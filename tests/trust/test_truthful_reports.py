"""A report claims only what was checked: no gap, open fault or crash reads as "no fault" or "safe"."""

import copy
import re
import warnings
from contextlib import nullcontext

import pytest
import torch
from support import Net, assert_located, assert_same, fit, marked
from torch import nn
from torch.nn import functional as F

from lightning_inplace import InplaceError, InplaceGuard, InplaceWarning, Report, track
from lightning_inplace.dashboard import view
from lightning_inplace.gaps import InternalError
from lightning_inplace.profiling.batch_profile import BatchProfile
from lightning_inplace.repair.repairer import Repairer
from lightning_inplace.tracking.inplace_uses import InplaceUses
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.lost_writes import LostWrites
from lightning_inplace.tracking.naming import Names

ALL_CLEAR = re.compile(r"\bno (?:in-place )?fault|\bno conflicts")
REASSURANCE = re.compile(r"\bno (?:in-place )?fault|\bno conflicts|\bsafe\b")


def healthy(self, x, y):
    return self.loss(self.first(x).relu_(), y)


def doubled(self, x, y):
    hidden = self.first(x).tanh()
    return self.loss(hidden.mul_(2) if self.is_faulty else hidden.mul(2), y)


def flag_on_a_chunk(self, x, y):
    left, right = self.first(x).chunk(2, 1)
    return self.loss(torch.cat([F.relu(left, inplace=self.is_faulty), right], 1), y)


def slip(*args, **kwargs):
    raise ZeroDivisionError("injected")


@pytest.fixture
def slips_are_logged(monkeypatch):
    """As for a user. The rest of the suite has them raised."""
    monkeypatch.delenv("LIGHTNING_INPLACE_RAISE_INTERNAL")


def assert_claims_nothing(report, terminal):
    assert not REASSURANCE.search(terminal), terminal
    assert not REASSURANCE.search(str(report)), str(report)
    assert not any(entry.safe for entry in report.audit)
    assert "gap" in str(report).splitlines()[0]
    assert all(gap in str(report) for gap in report.unchecked)


def test_a_run_with_no_gap_does_reassure(capsys):
    fit(lambda: Net(healthy), guard := InplaceGuard())
    assert "no in-place fault" in capsys.readouterr().err
    assert set(REASSURANCE.findall(str(guard.report))) == {"no conflicts", "safe"}


own_parts = pytest.mark.parametrize(
    ("part", "method"),
    [
        (InplaceUses, "saved"),
        (InplaceUses, "wrote"),
        (LostWrites, "wrote"),
        (BatchProfile, "entering"),
        (Ledger, "add_save"),
        (Ledger, "add_write"),
        (Names, "info"),
    ],
)


@own_parts
def test_a_slip_of_ours_is_a_gap_and_the_run_is_unchanged(part, method, slips_are_logged, monkeypatch, capsys, caplog):
    monkeypatch.setattr(part, method, slip)
    assert_same(fit(lambda: Net(healthy), guard := InplaceGuard(dirpath="out")), fit(lambda: Net(healthy)))
    assert any("ZeroDivisionError: injected" in gap for gap in guard.report.unchecked)
    assert "lightning-inplace could not" in caplog.text
    terminal = capsys.readouterr().err
    assert "not everything was checked" in terminal
    assert_claims_nothing(guard.report, terminal)
    assert Report.load("out").unchecked == guard.report.unchecked


@own_parts
def test_a_slip_of_ours_lets_no_fault_through(part, method, slips_are_logged, monkeypatch):
    monkeypatch.setattr(part, method, slip)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(lambda: Net(doubled, is_faulty=True), guard := InplaceGuard())
    assert guard.report.status == "failed"


@own_parts
def test_the_switch_turns_a_slip_into_a_failure(part, method, monkeypatch):
    monkeypatch.setattr(part, method, slip)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with pytest.raises(InternalError) as caught, track(model):
        model(torch.ones(2, 4)).sum().backward()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("step", "target"),
    [
        (doubled, "is_patchable"),
        (doubled, "_changed_before_backup"),
        (flag_on_a_chunk, "turn_into_slice"),
        (flag_on_a_chunk, "Repairer.check_operation"),
    ],
)
def test_a_safety_check_that_slips_refuses_the_repair(step, target, slips_are_logged, monkeypatch, capsys):
    corrected = fit(lambda: Net(step, is_faulty=False))
    assert_same(fit(lambda: Net(step, is_faulty=True), InplaceGuard(fix=True)), corrected)
    capsys.readouterr()
    monkeypatch.setattr(f"{Repairer.__module__}.{target}", slip)
    model, guard = Net(step, is_faulty=True), InplaceGuard(fix=True)
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError):
        fit(lambda: model, guard)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    report = guard.report
    assert (report.status, report.patches, report.diff) == ("failed", [], "")
    assert not any(conflict.repaired for conflict in report.conflicts)
    assert any("injected" in gap for gap in report.unchecked)
    terminal = capsys.readouterr().err
    assert "training goes on" not in terminal
    assert not ALL_CLEAR.search(terminal + str(report))
    assert not any(entry.safe for entry in report.audit)


def rename(monkeypatch, owner, name, users):
    """As a later torch might: the attribute gets another name, and the functions that use it follow."""
    monkeypatch.setattr(owner, f"{name}_v2", getattr(owner, name), raising=False)
    monkeypatch.delattr(owner, name)
    for user in users:
        names = tuple(f"{name}_v2" if each == name else each for each in user.__code__.co_names)
        monkeypatch.setattr(user, "__code__", user.__code__.replace(co_names=names))


@pytest.mark.parametrize(
    ("owner", "name", "users"),
    [
        (torch.autograd, "_engine_run_backward", [torch.autograd.backward, torch.autograd.grad]),
        (nn.Module, "_call_impl", [nn.Module._wrapped_call_impl]),
    ],
    ids=["backward", "module calls"],
)
def test_a_missing_torch_name_is_a_gap(owner, name, users, slips_are_logged, monkeypatch, capsys):
    plain = fit(lambda: Net(healthy))
    rename(monkeypatch, owner, name, users)
    assert_same(fit(lambda: Net(healthy), guard := InplaceGuard()), plain)
    assert any(name in gap for gap in guard.report.unchecked)
    assert_claims_nothing(guard.report, capsys.readouterr().err)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(lambda: Net(doubled, is_faulty=True), InplaceGuard())


def dies(self, x, y):
    if self.index == 2:
        raise OSError("the disk is gone")
    return doubled(self, x, y)


def in_a_loop(model, **options):
    optimizer = model.configure_optimizers()
    with track(model, **options):
        for index in range(4):
            optimizer.zero_grad()
            model.training_step((torch.ones(2, 4), torch.ones(2, 4)), index).backward()
            optimizer.step()


def under_lightning(model, **options):
    fit(lambda: model, InplaceGuard(**options))


@pytest.mark.parametrize("train", [under_lightning, in_a_loop])
@pytest.mark.parametrize("steps", [10, 1], ids=["in the tracked steps", "after them"])
@pytest.mark.parametrize("is_faulty", [False, True], ids=["healthy", "repaired"])
def test_a_run_that_died_of_something_else_has_failed(train, steps, is_faulty):
    with pytest.raises(OSError, match=r"^the disk is gone$"):
        train(Net(dies, is_faulty=is_faulty), steps=steps, fix=True, dirpath="out")
    report = Report.load("out")
    assert (report.status, report.error) == ("failed", "OSError: the disk is gone")
    assert [conflict.repaired for conflict in report.conflicts] == [True] * is_faulty
    assert "failed with OSError" in str(report).splitlines()[0]
    assert not ALL_CLEAR.search(str(report))


@pytest.mark.parametrize("fix", [False, True])
def test_a_forward_pass_with_no_backward_is_not_called_safe(fix, capsys):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))
    with track(model, fix=fix, dirpath="out") as tracker:
        loss = model(torch.ones(2, 4)).sum()
    assert [entry.checked for entry in tracker.report.audit] == [False]
    assert_claims_nothing(tracker.report, capsys.readouterr().err)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_patched_line_is_not_called_safe_after_a_resume(capsys):
    fit(lambda: Net(doubled, is_faulty=True), InplaceGuard(fix=True)).trainer.save_checkpoint("saved.ckpt")
    capsys.readouterr()
    resumed = {"ckpt_path": "saved.ckpt", "max_epochs": 2}
    run = fit(lambda: Net(doubled, is_faulty=True), guard := InplaceGuard(fix=True), **resumed)
    assert_same(run, fit(lambda: Net(doubled, is_faulty=False), **resumed))
    assert (guard.report.status, [entry.safe for entry in guard.report.audit]) == ("repaired", [False])
    assert not ALL_CLEAR.search(str(guard.report) + capsys.readouterr().err)


def two_faults(self, x, y):
    hidden = self.first(x).tanh()
    hidden *= 2  # repaired
    hidden[hidden > 1].fill_(1)  # open
    return self.loss(hidden, y)


def test_one_fault_repaired_and_one_open(capsys):
    with pytest.warns(InplaceWarning, match="lost"):
        fit(lambda: Net(two_faults), InplaceGuard(fix=True, dirpath="out"))
    report = Report.load("out")
    assert report.status == "warned"
    assert len(report.conflicts) == 2
    for mark, is_repaired in (("repaired", True), ("open", False)):
        lines = {conflict.write.line for conflict in report.conflicts if conflict.repaired is is_repaired}
        assert lines == marked(two_faults, mark)
    assert "1 conflict repaired and 1 conflict still open" in capsys.readouterr().err
    headline = str(report).splitlines()[0]
    assert "still open" in headline and "repaired 1 conflict" in headline
    shown = view.report_view(report)
    assert (shown["tone"], [finding["repaired"] for finding in shown["findings"]]) == ("warning", [False, True])


def keeps_the_signs(x, own):
    hidden = own(x.relu())
    hidden.data.mul_(3)
    return hidden.sum()


def needs_only_the_shape(x, own):
    hidden = x + 1
    loss = F.avg_pool2d(own(hidden)[None], 2).square().sum()
    hidden.data.fill_(7)
    return loss


def writes_the_same_values(x, own):
    hidden = own(x.sigmoid())
    hidden.data.clamp_(0, 1)
    return hidden.sum()


@pytest.mark.parametrize("program", [keeps_the_signs, needs_only_the_shape, writes_the_same_values])
def test_a_right_gradient_is_not_said_to_be_wrong(program):
    x = torch.linspace(-1, 1, 16).reshape(4, 4).requires_grad_()
    (expected,) = torch.autograd.grad(program(x, torch.clone), x)
    with warnings.catch_warnings(record=True) as seen, track() as tracker:
        warnings.simplefilter("always")
        (gradient,) = torch.autograd.grad(program(x, lambda tensor: tensor), x)
    assert torch.equal(gradient, expected)
    said = " ".join(" ".join([str(tracker.report), *(str(each.message) for each in seen)]).split())
    assert not re.search(r"gradients? (is|are|will be) wrong", said), said


def eval_then_train(norm_for_eval, context):
    torch.manual_seed(0)
    norm, x = nn.BatchNorm1d(4), torch.randn(6, 4, requires_grad=True)
    with context:
        frozen = norm_for_eval(norm).eval()(x)  # saves
        live = norm.train()(10 * x.detach())  # writes
        (frozen.square().sum() + live.sum()).backward()
    return x.grad


def test_statistics_that_an_eval_call_saved_and_a_train_call_changed():
    same = lambda norm: norm  # noqa: E731
    right, wrong = eval_then_train(copy.deepcopy, nullcontext()), eval_then_train(same, nullcontext())
    assert not torch.allclose(right, wrong)
    tracker = track()
    with pytest.warns(InplaceWarning, match=r"eval\s+mode"):
        assert torch.equal(eval_then_train(same, tracker), wrong)
    assert tracker.report.status == "warned"
    assert_located(tracker.report.conflicts, eval_then_train)
    tracker = track()
    assert torch.equal(eval_then_train(copy.deepcopy, tracker), right)
    assert tracker.report.status == "ok"


def test_two_train_calls_of_one_batch_norm_are_no_fault():
    norm = nn.BatchNorm1d(4)
    with track(norm) as tracker:
        (norm(torch.randn(6, 4)).square().sum() + norm(10 * torch.randn(6, 4)).square().sum()).backward()
    assert (tracker.report.status, tracker.report.conflicts) == ("ok", [])


def zeroes_a_saved_gradient(layer, owner):
    layer(torch.ones(2, 4)).sum().backward()
    alignment = (layer.bias * layer.bias.grad).sum()  # saves
    owner.zero_grad(set_to_none=False)  # writes
    alignment.backward()


@pytest.mark.parametrize("foreach", [None, False, True], ids=["the model's", "the optimizer's", "foreach"])
def test_filling_gradients_with_zeros_is_named_as_the_write(foreach):
    layer = nn.Linear(4, 4)
    owner = layer if foreach is None else torch.optim.SGD(layer.parameters(), lr=0.1, foreach=foreach)
    with pytest.raises(InplaceError) as caught, track(layer):
        zeroes_a_saved_gradient(layer, owner)
    assert_located(caught.value.conflicts, zeroes_a_saved_gradient)
    assert all(conflict.write_seen for conflict in caught.value.conflicts)


def test_a_saved_input_that_is_detached_in_place_fails_as_it_does_untracked():
    def step():
        hidden = torch.ones(3, requires_grad=True) * 2
        loss = hidden.sin().sum()
        hidden.detach_()
        loss.backward()

    with pytest.raises(RuntimeError, match="detached in-place"):
        step()
    with pytest.raises(RuntimeError, match="detached in-place"), track():
        step()


@pytest.mark.parametrize("loss_is_older", [False, True])
def test_a_graph_from_before_the_block_is_not_called_checked(loss_is_older):
    hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
    loss = hidden.sum()
    with track() as tracker:
        hidden.data.round_()
        (loss if loss_is_older else hidden.sum()).backward()
    assert ["from outside the tracked code" in gap for gap in tracker.report.unchecked] == [True]


def test_code_between_two_blocks_is_not_called_checked():
    with track() as tracker:
        hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
    hidden.data.round_()
    with tracker:
        hidden.sum().backward()
    assert ["from outside the tracked code" in gap for gap in tracker.report.unchecked] == [True]


def test_an_older_graph_that_backward_never_reaches_is_no_gap():
    model, inputs = nn.Linear(4, 4), torch.randn(2, 4)
    expected = model(inputs).tanh()
    with track(model) as tracker:
        hidden = model(inputs).tanh()
        assert torch.equal(hidden, expected)
        hidden.sum().backward()
    assert tracker.report.unchecked == []
