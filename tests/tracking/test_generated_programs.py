"""Random programs of views, writes and savers, judged by plain PyTorch and by finite differences."""

import lightning as L
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import fit

from lightning_inplace import InplaceError, InplaceGuard, track
from lightning_inplace.errors import STANDARD_SENTENCE

# Every value is 2 x 2, so that any two go together. All are smooth, so that finite differences are a fair judge.
STATEMENTS = [
    "{new} = {a}.t()",
    "{new} = {a}.view_as({a})",
    "{new} = torch.cat([{a}, {b}])[1:3]",
    "{new} = wide[:2]",
    "{new} = wide[2:]",
    "{new} = {a}.clone()",
    "{new} = {a} + {b}",
    "{new} = {a}.tanh()",
    "{new} = {a}.softmax(0)",
    "{new} = {a}.sin()",
    "{new} = {a} * {b}",
    "{new} = {a} @ {b}",
    "{new} = Cube.apply({a})",
    "{a} += {b}.cos()",
    "{a} *= 0.5",
    "{a}.mul_({b}.cos())",
    "{a}.sigmoid_()",
    "{a}[0] = {b}[1].sin()",
    "{a}[:, 1].mul_({b}[0] + 1)",
    "{a}.t_()",
    "{a} = act({a})",
    "{new} = act({a})",
]
NAMES = ["v0", "v1"]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value**3

    @staticmethod
    def backward(ctx, upstream):
        return 3 * ctx.saved_tensors[0] ** 2 * upstream


@st.composite
def programs(draw):
    names, lines = list(NAMES), ["wide = torch.cat([weight, weight * 2])", "v0, v1 = weight * 1, weight.exp()"]
    for statement in draw(st.lists(st.sampled_from(STATEMENTS), min_size=2, max_size=8)):
        a, b = draw(st.sampled_from(names[::-1])), draw(st.sampled_from(names))
        lines.append(statement.format(a=a, b=b, new=f"v{len(names)}"))
        names += [f"v{len(names)}"] * ("{new}" in statement)
    used = draw(st.lists(st.sampled_from(names[::-1]), min_size=1, max_size=3))
    lines.append(f"return ({' + '.join(used)})[0].sum()")
    return "def program(weight, act):\n" + "".join(f"    {line}\n" for line in lines)


class Program(L.LightningModule):
    def __init__(self, source):
        super().__init__()
        scope = {"torch": torch, "Cube": Cube}
        exec(compile(source, "<generated>", "exec"), scope)
        self.program, self.act, self.gradients = scope["program"], torch.nn.SiLU(inplace=True), []
        self.weight = torch.nn.Parameter(torch.tensor([[0.3, -0.5], [0.2, -0.1]], dtype=torch.float64))

    def forward(self):
        return self.program(self.weight, self.act)

    def training_step(self, batch, batch_idx):
        return self()

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(self.weight.grad.clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def plain_error(model):
    try:
        model().backward()
    except RuntimeError as error:
        assert STANDARD_SENTENCE in str(error)
        return error


@torch.no_grad()
def finite_differences(model):
    nudges = 1e-6 * torch.eye(4, dtype=torch.float64).view(4, 2, 2)
    at = lambda weight: model.program(weight, model.act)  # noqa: E731
    return torch.stack([(at(model.weight + nudge) - at(model.weight - nudge)) / 2e-6 for nudge in nudges]).view(2, 2)


seeded = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


@settings(max_examples=400, **seeded)
@given(programs())
def test_a_conflict_is_reported_exactly_when_pytorch_raises(source):
    plain, tracked = Program(source), Program(source)
    if plain_error(plain):
        with pytest.raises(InplaceError), track(tracked) as tracker:
            tracked().backward()
        assert all(each.write_seen and each.save for each in tracker.report.conflicts)
        assert not all(each.possible for each in tracker.report.conflicts)
    else:
        with track(tracked) as tracker:
            tracked().backward()
        assert not tracker.report.conflicts
        assert torch.equal(tracked.weight.grad, plain.weight.grad)


def pairs_named(source, **options):
    """The second call is the one that may fail, so that the watch has met every line before."""
    model = Program(source)
    try:
        with track(model, **options):
            model()
            model().backward()
    except InplaceError as error:
        sites = ((each.write, each.save, each.possible) for each in error.conflicts)
        return {(write.line, write.module, save.line, save.module, possible) for write, save, possible in sites}
    return model.weight.grad.tolist()


@settings(max_examples=600, **seeded)
@given(programs())
def test_the_watch_names_the_same_pairs_as_full_tracking(source):
    watched, plain = pairs_named(source, steps=0), Program(source)
    assert watched == pairs_named(source, steps=None)
    assert isinstance(watched, set) if plain_error(plain) else watched == plain.weight.grad.tolist()


@settings(max_examples=150, **seeded)
@given(programs(), st.integers(0, 1))
def test_repaired_gradients_equal_finite_differences(source, steps):
    guard = InplaceGuard(fix=True, steps=steps)
    model = fit(lambda: Program(source), guard, data=[0, 1]).model
    assert bool(guard.report.patches) == bool(plain_error(Program(source)))
    torch.testing.assert_close(model.gradients, [finite_differences(Program(source))] * 2, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("steps", "watch"), [(None, True), (1, True), (0, True), (0, False)])
@settings(max_examples=150, **seeded)
@given(programs())
def test_gradients_repaired_by_track_equal_finite_differences(steps, watch, source):
    model, gradients = Program(source), []
    optimizer = model.configure_optimizers()
    with track(model, fix=True, steps=steps, watch=watch) as tracker:
        for _ in range(3):
            optimizer.zero_grad()
            model().backward()
            gradients.append(model.weight.grad)
            optimizer.step()
    plain = Program(source)
    if plain_error(plain):
        assert tracker.report.status == "repaired"
    else:
        assert (tracker.report.status, tracker.report.patches) == ("ok", [])
        torch.testing.assert_close(gradients, [plain.weight.grad] * 3, rtol=0, atol=0)
    torch.testing.assert_close(gradients, [finite_differences(Program(source))] * 3, rtol=1e-5, atol=1e-6)
