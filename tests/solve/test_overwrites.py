"""`solve` on overwritten tensors and refused writes. Each diff must train as corrected code does in plain PyTorch."""

import sys
import textwrap
from pathlib import Path

import pytest
import torch
from following import corrected, outcome, written
from solving import assert_trains_like, solve, source_after
from support import needs_indexing

PROGRAM = """
{top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
{init}

    def forward(self, x):
{forward}

model = Net()
{set_up}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.randn(3, 6, 4)
seen = []
for epoch in range(2):
    for x in data:
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
{update}
        seen.append(loss.detach())
"""
SQUASH = "def squash(x):\n    return x.tanh()\n"
slow = pytest.mark.slow


def program(forward="return self.last(self.first(x))", init="", top=SQUASH, set_up="", update="optimizer.step()"):
    forward, init, update = (textwrap.indent(part, " " * 8) for part in (forward, init, update))
    return PROGRAM.format(top=top, init=init, forward=forward, set_up=set_up, update=update)


def case(name, old, new, *marks, **parts):
    return pytest.param(program(**parts), old, new, id=name, marks=marks)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        case(
            "an argument",
            "h += y",
            "h = h + y",
            forward="return self.last(shift(self.first(x).tanh(), x))",
            top="def shift(h, y):\n    h += y\n    return h",
        ),
        case(
            "a list's item",
            "levels[i] += levels[i + 1]",
            "levels[i] = levels[i] + levels[i + 1]",
            forward="levels = [squash(self.first(x * i)) for i in range(3)]\n"
            "for i in (1, 0):\n    levels[i] += levels[i + 1]\nreturn self.last(levels[0])",
        ),
        case(
            "an attribute",
            "self.h *= x - 1",
            "self.h = self.h * (x - 1)",
            slow,
            forward="self.h = squash(self.first(x))\nself.h *= x - 1\nreturn self.last(self.h)",
        ),
        case(
            "a chain",
            "w.mul_(0.5)",
            "w = w.mul(0.5)",
            slow,
            forward="w = squash(self.first(x))\nw.mul_(0.5).tanh_()\nreturn self.last(w)",
        ),
        case(
            "a slice assignment",
            "h[:, 0] = 1",
            "h = h.clone()\n        h[:, 0] = 1",
            slow,
            forward="h = squash(self.first(x))\nh[:, 0] = 1\nreturn self.last(h)",
        ),
        case(
            "a piece from a helper",
            "q *= 0.5",
            "q = q * 0.5",
            forward="q, k = halves(self.first(x))\nq *= 0.5\nreturn q * k",
            top="def halves(x):\n    return x.chunk(2, 1)",
        ),
        case(
            "a flag from a variable",
            "inplace=inplace",
            "inplace=False",
            forward="return self.body(x)",
            init="self.body = nn.Sequential(block(nn.ELU), block(nn.ReLU))",
            top="def block(act, inplace=True):\n"
            "    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), act(inplace=inplace))",
        ),
        case(
            "a wider operand",
            "h += x.double()",
            "h = (h + x.double()).to(h.dtype)",
            slow,
            forward="h = squash(self.first(x))\nh += x.double()\nreturn self.last(h)",
        ),
        case("data", "x *= 2", "x = x * 2", slow, forward="h = self.first(x)\nx *= 2\nreturn h + self.last(x)"),
        case(
            "a helper that only writes",
            "self.first(x).tanh()",
            "self.first(x).tanh().clone()",
            slow,
            forward="h = self.first(x).tanh()\nshift(h)\nreturn self.last(h)",
            top="def shift(h):\n    h += 1",
        ),
        case(
            "a reader that does not run",
            "x.tanh()",
            "x.tanh().clone()",
            forward="h = squash(self.first(x))\nskips = [h]\nh += 1\nreturn self.last(h) if self.training else skips",
        ),
        case(
            "an alias on a branch that does not run",
            "x.tanh()",
            "x.tanh().clone()",
            slow,
            forward="h, kept = squash(self.first(x)), x\nif not self.training:\n    kept = h\nh += 1\nreturn h * kept",
        ),
        case(
            "a caller that does not run",
            "self.first(x).tanh()",
            "self.first(x).tanh().clone()",
            slow,
            forward="return self.last(shift(self.first(x).tanh()))",
            top="def shift(h):\n    h += 1\n    return h\n\ndef predict(h):\n    shift(h)\n    return h",
        ),
        case(
            "a reader that only logs",
            "self.first(x).tanh()",
            "self.first(x).tanh().clone()",
            forward="h = self.first(x).tanh()\ny = double(h)\nseen.append(h.detach().sum())\nreturn self.last(y)",
            top="def double(h):\n    h *= 2\n    return h",
        ),
        case(
            "rows of a whole",
            "in h:",
            "in (h[i] for i in range(len(h))):",
            slow,
            needs_indexing,
            forward="h = self.first(x)\nfor row in h:\n    row *= 2\nreturn self.last(h)",
        ),
        case(
            "a leaf that a hook made",
            "h += self.last(x)",
            "h = h + self.last(x)",
            forward="h = self.first(x)\nh += self.last(x)\nreturn h",
            set_up="model.first.requires_grad_(False).register_forward_hook(lambda *a: a[2].requires_grad_())",
        ),
        case(
            "a leaf that takes results",
            ", requires_grad=True",
            "",
            slow,
            forward="out = torch.zeros(6, 4, requires_grad=True)\nout[0] = self.first(x[0])\nreturn self.last(out)",
        ),
        case(
            "an expanded parameter",
            "token += x",
            "token = token + x",
            slow,
            forward="token = self.first.bias.expand(6, 4)\ntoken += x\nreturn self.last(token)",
        ),
        case(
            "out=",
            "torch.add(self.first(x), x, out=h)",
            "h = torch.add(self.first(x), x)",
            slow,
            forward="h = torch.empty(6, 4)\ntorch.add(self.first(x), x, out=h)\nreturn self.last(h)",
        ),
        case(
            "a step by hand",
            "for p in model.parameters():\n            p -=",
            "with torch.no_grad():\n            for p in model.parameters():\n                p -=",
            update="for p in model.parameters():\n    p -= 0.1 * p.grad",
        ),
        case(
            "an initialiser",
            "self.first.bias.fill_(1)",
            "with torch.no_grad():\n            self.first.bias.fill_(1)",
            slow,
            init="self.first.bias.fill_(1)",
        ),
    ],
)
def test_the_diff_is_the_authors_edit(source, old, new):
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert source_after(solved.diffs[0]) == source.replace(old, new)
    assert_trains_like(solved.diffs[0], source, (old, new))


ADAPTING = """\
fast = {weights}
run = lambda: torch.func.functional_call(self.first, {named}, x).tanh().square() @ {matrix}
grads = torch.autograd.grad(run().square().mean(), {values}, create_graph=True)
{update}
return self.last(run())"""
IN_A_LIST = {"named": "dict(zip(['weight', 'bias'], fast))", "matrix": "fast[0]", "values": "fast"}
IN_A_DICT = {"named": "fast", "matrix": "fast['weight']", "values": "list(fast.values())"}


@pytest.mark.parametrize(
    ("weights", "parts", "loop", "storing", "names"),
    [
        (
            "[each.clone() for each in self.first.parameters()]",
            IN_A_LIST,
            "for w, g in zip(fast, grads):\n    w -= 0.1 * g",
            "for i, (w, g) in enumerate(zip(fast, grads)):\n    fast[i] = w - 0.1 * g",
            ["fix.diff"],
        ),
        pytest.param(
            "{name: each.clone() for name, each in self.first.named_parameters()}",
            IN_A_DICT,
            "for i, (name, w) in enumerate(fast.items()):\n    w.sub_(grads[i], alpha=0.1)",
            "for i, (name, w) in enumerate(fast.items()):\n    fast[name] = w.sub(grads[i], alpha=0.1)",
            ["fix.diff"],
            marks=slow,
        ),
        pytest.param(
            "list(self.first.parameters())",
            IN_A_LIST,
            "for w, g in zip(fast, grads):\n    w -= 0.1 * g",
            "for i, (w, g) in enumerate(zip(fast, grads)):\n    fast[i] = w - 0.1 * g",
            ["choice_1.diff"],
            marks=slow,
        ),
    ],
    ids=["a list of copies", "a dict of copies", "the weights themselves"],
)
def test_a_loop_that_updates_each_item_stores_the_results(weights, parts, loop, storing, names):
    source, right = (program(ADAPTING.format(weights=weights, update=each, **parts)) for each in (loop, storing))
    solved = solve(source)
    assert solved.names == names, solved.text
    assert source_after(solved.diffs[0]) == right
    assert_trains_like(solved.diffs[0], source, (source, right))


def test_a_caller_that_reads_the_list_still_sees_the_writes():
    source = program(
        "levels = [squash(self.first(x * i)) for i in (1, 2)]\nreturn self.last(doubled(levels) + levels[0])",
        top=f"{SQUASH}\ndef doubled(levels):\n    for level in levels:\n        level *= 2\n    return sum(levels)",
    )
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert "levels[i] = level * 2" in source_after(solved.diffs[0])
    assert_trains_like(solved.diffs[0], source, ("x.tanh()", "x.tanh() * 1"))


def test_a_write_that_the_caller_reads_is_offered_in_both_readings():
    source = program(
        "shared = self.first(x)\nfirst = head(self.last, shared)\nreturn first + head(self.last, shared)",
        top="def head(layer, tokens):\n    tokens += 1\n    return layer(tokens)",
    )
    solved = solve(source)
    assert (solved.status, solved.names) == (1, ["choice_1.diff", "choice_2.diff"])
    assert "train.py:17 reads `shared`" in solved.text
    assert_trains_like(solved.diffs[0], source, ("tokens += 1", "tokens = tokens + 1"))
    assert_trains_like(solved.diffs[1], source, ("layer(tokens)", "layer(tokens * 1)"))


TO_CORNERS = "def to_corners(boxes):\n    boxes[:, 2:] += boxes[:, :2].clone()\n    return boxes"


def test_a_caller_that_binds_its_variable_anew_in_an_inner_loop_is_no_reader():
    source = program(top="def doubled(h):\n    h *= 2\n    return h").replace(
        "loss = model(x).square()", "guess = model(x).sigmoid()\n        loss = doubled(guess).square()"
    )
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert source_after(solved.diffs[0]) == source.replace("h *= 2", "h = h * 2")


@needs_indexing
def test_a_helper_that_also_rewrites_the_labels_is_left_to_the_author():
    source = program(top=TO_CORNERS, set_up="labels = torch.rand(12, 6, 4)")
    source = source.replace("for x in data:", "for x, y in zip(data.repeat(4, 1, 1), labels):")
    source = source.replace("model(x).square()", "(to_corners(model(x).sigmoid()) - to_corners(y)).square()")
    solved = solve(source)
    assert (solved.status, solved.names) == (1, ["choice_1.diff", "choice_2.diff"]), solved.text
    assert "reads `labels`, which the write changes anew in each epoch" in solved.text
    assert_trains_like(solved.diffs[0], source, ("    boxes[:, 2:] +=", "    boxes = boxes * 1\n    boxes[:, 2:] +="))


@needs_indexing
def test_a_write_after_a_branch_is_mended_for_the_batches_that_skip_the_branch():
    masking = "for row in range(2):\n    if x[row, 0] > limit:\n        h[row, 2:] = 0\n"
    source = program(f"h = squash(self.first(x))\n{masking}h *= 2\nreturn self.last(h)", set_up="limit = -9")
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    mended = source_after(solved.diffs[0])
    assert "h = h.clone()\n        for row" in mended
    right = corrected(source, ("x.tanh()", "x.tanh() * 1"), ("limit = -9", "limit = 9"))
    torch.testing.assert_close(outcome(corrected(mended, ("limit = -9", "limit = 9")))["seen"], outcome(right)["seen"])


@slow
@needs_indexing
def test_a_clone_stays_in_a_loop_that_may_run_no_round():
    forward = "gate = squash(self.first(x)) if columns else None\nfor column in columns:\n    gate[:, column] = 0\n"
    source = program(f"{forward}return self.last(x if gate is None else gate)", set_up="columns = [1, 2]")
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    mended, right = (corrected(each, ("[1, 2]", "[]")) for each in (source_after(solved.diffs[0]), source))
    torch.testing.assert_close(outcome(mended)["seen"], outcome(right)["seen"])


@needs_indexing
def test_results_that_are_written_into_the_data_set_need_only_that_write_mended():
    loop = "for column in range(3):\n    x[:, column + 1] = self.first(x)[:, 0]\n"
    source = program(f"{loop}return self.last(x)").replace(
        "for x in data:", "for x in map(data.__getitem__, range(3)):"
    )
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert "detach" not in solved.report.solutions[0].edits[0]
    assert_trains_like(
        solved.diffs[0], source, ("for column in", "x = x * 1\n        for column in"), ("first(x)", "first(x * 1)")
    )


def test_a_write_to_a_parameter_in_forward_is_a_choice():
    source = program("total = self.first.bias\ntotal += x.mean(0)\nreturn self.last(total + x)")
    solved = solve(source)
    assert (solved.status, solved.names) == (1, ["choice_1.diff", "choice_2.diff"])
    assert_trains_like(solved.diffs[0], source, ("total += x.mean(0)", "total = total + x.mean(0)"))
    assert_trains_like(solved.diffs[1], source, ("total += x.mean(0)", "total.data += x.mean(0)"))


LIBRARY = """
from torch import nn

class Gate(nn.Linear):
    def forward(self, x):
        h = super().forward(x).sigmoid()
        h *= 2
        return h

def from_pretrained():
    return nn.Sequential(Gate(4, 4), Gate(4, 4), nn.Tanh(), nn.ELU(inplace=True))
"""


@pytest.mark.parametrize(
    "parts",
    [{"init": "self.first = gates.from_pretrained()"}, {"set_up": "model = gates.from_pretrained()"}],
    ids=["attribute", "variable"],
)
def test_an_installed_package_is_mended_from_the_users_file(parts, monkeypatch):
    folder = Path("site-packages").resolve()
    folder.mkdir()
    (folder / "gates.py").write_text(LIBRARY)
    right = LIBRARY.replace("h *= 2", "h = h * 2").replace("inplace=True", "")
    (folder / "right_gates.py").write_text(right)
    monkeypatch.syspath_prepend(folder)
    source = program(top=f"import sys\nsys.path.append({str(folder)!r})\nimport gates", **parts)
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert "module.inplace = False" in source_after(solved.diffs[0])
    expected = outcome(corrected(source, ("import gates", "import right_gates as gates")))
    torch.testing.assert_close(outcome(written(source_after(solved.diffs[0])))["seen"], expected["seen"])
    assert (folder / "gates.py").read_text() == LIBRARY
    for name in ("gates", "right_gates"):
        del sys.modules[name]


@slow
@pytest.mark.parametrize("batches", [2, 5])
def test_a_clone_under_lightning_also_keeps_the_data_set_unchanged(batches):
    source = """
import lightning as L

seen = []

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        x, y = batch
        h = self.layer(x)
        double(x)
        seen.append(x.sum())
        return (h + x - y).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def double(x):
    x *= 2

model = Model()
data = [(torch.randn(3, 4), torch.randn(3, 4)) for _ in range(5)]
trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None))
""".replace("range(5)", f"range({batches})")
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert_trains_like(solved.diffs[0], source, ("        double(x)", "        x = x * 2"))
