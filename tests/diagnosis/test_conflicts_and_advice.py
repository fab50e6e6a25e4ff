"""Each kind of fault is located, classified and explained."""

import pickle

import pytest
import torch
from support import Net, assert_located, batches, fit, marked
from torch import nn
from torch.nn import functional as F

from lightning_inplace import InplaceError, InplaceGuard, track
from lightning_inplace.errors import STANDARD_SENTENCE


def flag(self, x, y):
    hidden = self.first(x).relu()  # saves
    hidden = self.drop(hidden)  # writes
    return self.loss(hidden, y)


def functional_flag(self, x, y):
    hidden = self.first(x).tanh()  # saves
    return self.loss(F.leaky_relu(hidden, inplace=True), y)  # writes


def flag_with_reader(self, x, y):
    hidden = self.first(x).tanh()  # saves
    branch = self.drop(hidden)  # writes
    return self.loss(branch + hidden, y)


def augmented(self, x, y):
    hidden = self.first(x).sigmoid()  # saves
    hidden -= x + 1  # writes
    return self.loss(hidden, y)


def underscore(self, x, y):
    hidden = self.first(x).exp()  # saves
    hidden.clamp_(max=1)  # writes
    return self.loss(hidden, y)


def detached(self, x, y):
    hidden = self.first(x).exp()  # saves
    hidden.detach().clamp_(max=1)  # writes
    return self.loss(hidden, y)


def slices(self, x, y):
    hidden = self.first(x).softmax(1)  # saves
    hidden[:, 0] += 1  # writes
    hidden[0] = 0  # writes
    return self.loss(hidden, y)


def out_argument(self, x, y):
    scratch = x + 1
    hidden = self.first(scratch)  # saves
    torch.mul(x, 2, out=scratch)  # writes
    return self.loss(hidden, y)


def sibling(self, x, y):
    both = torch.cat([x, x])
    hidden = self.first(both[:6])  # saves
    both[6:].mul_(2)  # writes
    return self.loss(hidden, y)


def shape_only(self, x, y):
    hidden = self.first(x).tanh()  # saves
    hidden.unsqueeze_(0)  # writes
    return self.loss(hidden[0], y)


def batch_tensor(self, x, y):
    hidden = self.first(x)  # saves
    x /= 2  # writes
    return self.loss(hidden, y)


def buffer(self, x, y):
    hidden = self.first(x) * self.scale  # saves
    self.scale.mul_(0.9)  # writes
    return self.loss(hidden, y)


def parameter(self, x, y):
    loss = self.last(self.first(x)).sum()  # saves
    with torch.no_grad():
        self.last.weight.clamp_(-0.1, 0.1)  # writes
    return loss


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value * value

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


square = Square.apply


def custom_function(self, x, y):
    hidden = self.first(x)
    squared = square(hidden)  # saves
    hidden += 1  # writes
    return self.loss(squared + hidden, y)


def inside_copy_slices(self, x, y):
    hidden, gate = self.first(x), y + 1
    hidden[:, :2].mul_(gate[:, :2])  # saves
    late = hidden.exp()  # saves
    gate += 1  # writes
    late += 1  # writes
    return self.loss(late, y)


def saves_what_it_writes(self, x, y):
    hidden = self.first(x)
    hidden.mul_(hidden)  # saves writes
    return self.loss(hidden, y)


def leaf(self, x, y):
    self.first.bias += 1  # writes


def multi_output_view(self, x, y):
    left, _ = self.first(x).chunk(2, 1)
    left *= 2  # writes


def view_used_after_write(self, x, y):
    hidden = self.first(x)
    left, _ = hidden.chunk(2, 1)
    hidden *= 2  # writes
    return left.sum()


def overlapping(self, x, y):
    self.first(x[0]).expand(6, 4).add_(y)  # writes


def backward_hook(self, x, y):
    self.first.register_full_backward_hook(lambda *_: None)
    self.first(x).add_(1)  # writes


def build(step):
    return lambda: Net(step, drop=nn.Dropout(0.5, inplace=True), scale=torch.ones(4))


FAULTS = [
    (flag, "inplace_flag", True, "before the ReLU"),
    (functional_flag, "inplace_flag", True, "F.leaky_relu(hidden, inplace=False)"),
    (flag_with_reader, "inplace_flag", True, "becomes `hidden = self.first(x).tanh().clone()"),
    (augmented, "augmented_assignment", True, "hidden = hidden - (x + 1)"),
    (underscore, "underscore_method", True, "becomes `hidden = hidden.clamp(max=1)"),
    (detached, "underscore_method", True, "becomes `hidden = self.first(x).exp().clone()"),
    (slices, "augmented_assignment", True, "becomes `hidden = self.first(x).softmax(1).clone()"),
    (out_argument, "out_argument", True, "becomes `hidden = self.first(scratch.clone())"),
    (sibling, "sibling_view", True, "values are intact"),
    (shape_only, "shape_only", True, "becomes `hidden = hidden.unsqueeze(0)"),
    (batch_tensor, "batch", True, "data set"),
    (buffer, "buffer", True, "`scale`"),
    (parameter, "parameter", False, "`last.weight`"),
    (custom_function, "augmented_assignment", True, "other code may hold the tensor"),
    (inside_copy_slices, "augmented_assignment", True, ".mul_(gate[:, :2].clone())"),
    (saves_what_it_writes, "underscore_method", True, "becomes `hidden = hidden.mul(hidden)"),
    (leaf, "leaf", False, "clone"),
    (multi_output_view, "protected_view", True, "chunk"),
    (view_used_after_write, "protected_view", False, "chunk"),
    (overlapping, "overlap", False, "expand"),
    (backward_hook, "backward_hook", False, "register_hook"),
]


def failure(step, **options):
    guard = InplaceGuard(**options)
    with pytest.raises(InplaceError) as caught:
        fit(build(step), guard)
    assert caught.value.conflicts == guard.report.conflicts
    return caught.value


@pytest.mark.parametrize("steps", [10, 0], ids=["tracked", "replayed"])
@pytest.mark.parametrize(("step", "kind", "patchable", "advice"), FAULTS, ids=[each[0].__name__ for each in FAULTS])
def test_names_the_lines_and_gives_fitting_advice(step, kind, patchable, advice, steps):
    with pytest.raises(RuntimeError) as plain:
        fit(build(step))
    error = failure(step, steps=steps)
    assert_located(error.conflicts, step)
    first = error.conflicts[0]
    assert (first.kind, first.patchable, first.silent, first.possible) == (kind, patchable, False, False)
    assert advice in first.advice
    assert str(plain.value)[:40] in str(error)


def through_a_view(self, x, y):
    hidden = self.first(x).tanh()
    row = hidden[0]
    row += 1
    return self.loss(hidden, y)


def under_no_grad(self, x, y):
    hidden = self.first(x).tanh()
    with torch.no_grad():
        hidden += 1
    return self.loss(hidden, y)


def list_item(self, x, y):
    levels = [self.first(x).tanh(), x]
    levels[0] += levels[1]
    return self.loss(levels[0], y)


def saved_by_the_same_statement(self, x, y):
    hidden = self.first(x)
    hidden[:] = self.first(hidden)
    return self.loss(hidden, y)


def method_on_a_slice(self, x, y):
    hidden = self.first(x).tanh()
    hidden[:, :2].mul_(2)
    return self.loss(hidden, y)


def no_out_of_place_form(self, x, y):
    scores = self.first(x).exp()
    scores.fill_diagonal_(0)
    return self.loss(scores, y)


def argument_of_a_helper(self, x, y):
    def shift(values):
        values += 1

    hidden = self.first(x).tanh()
    shift(hidden)
    return self.loss(hidden, y)


@pytest.mark.parametrize(
    ("step", "line"),
    [
        (through_a_view, "hidden = self.first(x).tanh().clone()"),
        (under_no_grad, "hidden = self.first(x).tanh().clone()"),
        (list_item, "levels = [self.first(x).tanh().clone(), x]"),
        (saved_by_the_same_statement, "hidden[:] = self.first(hidden.clone())"),
        (method_on_a_slice, "hidden = self.first(x).tanh().clone()"),
        (no_out_of_place_form, "scores = self.first(x).exp().clone()"),
        (argument_of_a_helper, "hidden = self.first(x).tanh().clone()"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_advice_avoids_an_edit_that_would_lose_the_write(step, line):
    (conflict,) = failure(step).conflicts
    assert conflict.advice.startswith("let backward keep a copy: ")
    assert f"test_conflicts_and_advice.py:{conflict.save.line} becomes `{line}`." in conflict.advice


def test_message_shows_both_lines_with_carets():
    (saves,), (writes,) = marked(flag, "saves"), marked(flag, "writes")
    lines = str(failure(flag)).splitlines()
    assert lines[0] == "a tensor that backward needs was overwritten (epoch 0, batch 0)"
    assert lines[2].endswith(f"test_conflicts_and_advice.py:{saves}  Net")
    assert lines[3:5] == [
        "      hidden = self.first(x).relu()  # saves",
        "               ^^^^^^^^^^^^^^^^^^^^ keeps its output, float32[6, 4], for backward",
    ]
    assert lines[5].endswith(f"test_conflicts_and_advice.py:{writes}  drop (Dropout)")
    assert lines[7] == "               ^^^^^^^^^^^^^^^^^ overwrites it: version 0 -> 1 (a version counts writes)"
    assert lines[-1].startswith(f"In PyTorch's words: {STANDARD_SENTENCE}")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, 4),
            nn.ReLU(inplace=True),
            nn.Dropout(0.1, inplace=True),  # built
        )

    def forward(self, x):
        return self.body(x)


def test_repeats_are_folded_and_sequential_members_show_where_they_were_built():
    with pytest.raises(InplaceError) as caught:
        fit(
            lambda: Net(lambda self, x, y: self.loss(self.stack(x), y), stack=nn.Sequential(Block(), Block(), Block())),
            InplaceGuard(),
        )
    text, conflicts = str(caught.value), caught.value.conflicts
    assert [each.write.module for each in conflicts] == [f"stack.{index}.body.2" for index in range(3)]
    assert {each.write.built.line for each in conflicts} == marked(Block, "built")
    assert "stack.{0,1,2}.body.2 (Dropout)" in text
    assert text.count("  written  ") == 1
    assert "3 other in-place uses were safe" in text


def test_only_what_backward_would_read_is_blamed():
    def step(self, x, y):
        logged = self.first(x).exp()
        logged += 1
        below = self.first(x).tanh()
        below += 1
        middle = below * 2
        above = middle.sigmoid()  # saves
        above *= 2  # writes
        return torch.autograd.grad(above.sum(), middle)[0].sum()

    assert_located(failure(step).conflicts, step)


def test_a_custom_function_that_was_not_reached_is_only_possible():
    def step(self, x, y):
        hidden = self.first(x)
        squared = square(hidden)
        hidden += 1
        return squared.exp().add_(1).sum()

    error = failure(step)
    assert {each.save.op: each.possible for each in error.conflicts} == {"Square.apply": True, "exp": False}
    assert "possible: " in str(error)


def test_an_unseen_write_is_not_guessed():
    def step(self, x, y):
        hidden = self.first(x).exp()  # saves writes
        torch.autograd.graph.increment_version(hidden)
        return hidden.sum()

    error = failure(step)
    assert_located(error.conflicts, step)
    assert (error.conflicts[0].kind, error.conflicts[0].write_seen) == ("unseen", False)
    assert "was not seen" in str(error)


class Manual(Net):
    def __init__(self, step):
        super().__init__(step)
        self.automatic_optimization, self.state = False, 0


def test_optimizer_step_between_two_backwards():
    def step(self, x, y):
        output = self.last(self.first(x))  # saves
        self.manual_backward(output.sum(), retain_graph=True)
        self.optimizers().step()  # writes
        self.manual_backward(output.mean())

    for steps in (10, 0):
        with pytest.raises(InplaceError, match="retain_graph=True") as caught:
            fit(lambda: Manual(step), InplaceGuard(fix=True, steps=steps))
        assert_located(caught.value.conflicts, step)
        assert [each.kind for each in caught.value.conflicts] == ["optimizer_step"]


def test_graph_kept_from_an_earlier_step_under_automatic_optimization():
    class Retaining(Net):
        state = 0

        def backward(self, loss):
            loss.backward(retain_graph=True)

    def step(self, x, y):
        self.state = self.last(self.first(x) + self.state)  # saves
        return self.state.sum()

    with pytest.raises(InplaceError, match=r"`self\.state` holds an old graph") as caught:
        fit(lambda: Retaining(step), InplaceGuard(fix=True))
    (conflict,) = caught.value.conflicts
    assert (conflict.kind, conflict.write_seen, conflict.when) == ("kept_graph", True, "epoch 0, batch 1")
    assert {conflict.save.line} == marked(step, "saves")


def test_tracking_cannot_hide_the_error():
    def forward():
        hidden = weight.exp()
        hidden += 1
        return hidden.sum()

    weight = torch.ones(3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        forward().backward()  # hooks alone do hide it
    weight.grad = None
    with track(nn.Identity()):
        inside, outliving = forward(), forward()
        with pytest.raises(InplaceError, match=STANDARD_SENTENCE):
            inside.backward()
    with pytest.raises(RuntimeError, match=STANDARD_SENTENCE):
        outliving.backward()
    assert weight.grad is None


def test_one_conflict_repeated_10_000_times_fits_on_a_screen():
    def step(self, x, y):
        total, state = 0, x[0].clone()
        for _ in range(10_000):
            total = total + self.first.bias * state  # saves
            state += 1  # writes
        return total.sum()

    error = failure(step)
    assert [each.count for each in error.conflicts] == [10_000]
    assert len(str(error).splitlines()) < 24
    assert "10,000 times" in str(error)


def test_error_survives_pickling():
    error = failure(flag)
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), restored.conflicts) == (InplaceError, str(error), error.conflicts)


def test_line_in_an_installed_package_also_shows_the_users_line(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "halver.py").write_text("def halve(values):\n    values /= 2\n    return values\n")
    monkeypatch.syspath_prepend(folder)
    from halver import halve

    def step(self, x, y):
        return halve(self.first(x).exp()).sum()  # calls

    error = failure(step)
    assert "written  halver.py:2" in str(error)
    assert f"test_conflicts_and_advice.py:{marked(step, 'calls').pop()}\n" in str(error).partition("called from")[2]


def test_control_characters_in_names_stay_text():
    model = nn.ModuleDict({"\x1b[2Jact": nn.ReLU(inplace=True)})
    with pytest.raises(InplaceError) as caught, track(model):
        model["\x1b[2Jact"](batches()[0][0].requires_grad_())
    assert "\x1b" not in str(caught.value)
    assert r"\x1b[2Jact" in str(caught.value)
