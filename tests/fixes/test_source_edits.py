"""`fix.diff` is applied with real git, and the edited file must train like corrected code, with no guard."""

import copy
import importlib.util
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from support import assert_same, batches, fit
from torch import nn

from lightning_inplace import InplaceGuard, copy_saved_tensors

TEMPLATE = """\
import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
{top}

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
{init}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, batch_idx):
{step}
        return F.mse_loss(self.last(h), y)
"""
ADD_TO_TANH = "h = self.first(x).tanh()\nh += x"
ADD_OUT_OF_PLACE = "h = self.first(x).tanh() + x"


def source(step, init="", top="", unpack="x, y = batch\n"):
    init, step = (textwrap.indent(part, " " * 8) for part in (init, unpack + step))
    return TEMPLATE.format(top=top, init=init, step=step)


class Project:
    def __init__(self, root):
        self.root, self.diff = root, root / "out" / "fix.diff"
        self.file = root / "model.py"

    def load(self, content=None, file=None):
        file = file or self.file
        if content is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        spec = importlib.util.spec_from_file_location("users_model", file)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Model

    def repair(self, build, steps=10, **options):
        guard = InplaceGuard(fix=True, steps=steps, dirpath=self.diff.parent)
        fit(build, guard, **options)
        assert guard.report.patches
        guard.report.notes = [note for note in guard.report.notes if not note.startswith("This torch")]
        return guard.report

    def apply(self):
        subprocess.run(["git", "apply", self.diff], cwd=self.root, check=True, capture_output=True)

    def expect_like(self, build, corrected, data=batches, **options):
        reference = fit(self.load(corrected, self.root / "corrected.py"), data=data(), **options)
        assert_same(fit(build, data=data(), **options), reference, tolerance=1e-6)

    def expect_fix(self, faulty, corrected, added, data=batches, **options):
        report = self.repair(self.load(faulty), data=data(), **options)
        lines = [line[1:].strip() for line in report.diff.splitlines() if line.startswith("+") and line[1] != "+"]
        assert lines == added, report.notes
        self.apply()
        self.expect_like(self.load(), corrected, data, **options)

    def expect_lines_work(self, build, corrected, reason):
        """There is no diff, and the lines of Python in the note repair the model instead."""
        report = self.repair(build)
        (note,) = report.notes
        assert reason in note and not report.diff and not self.diff.exists()

        def patched():
            model = build()
            exec(textwrap.dedent(note.partition("before training:\n")[2]), {"model": model})
            return model

        self.expect_like(patched, corrected)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    return Project(tmp_path)


# The faulty step, the corrected step, and the lines that the diff adds.
STEPS = {
    "augmented": (ADD_TO_TANH, ADD_OUT_OF_PLACE, ["h = h + x"]),
    "precedence": (
        "h = self.first(x).tanh()\nh *= x - 1  # scale",
        "h = self.first(x).tanh() * (x - 1)",
        ["h = h * (x - 1)  # scale"],
    ),
    "method": (
        "h = self.first(x).exp()\nh.clamp_(max=1)",
        "h = self.first(x).exp().clamp(max=1)",
        ["h = h.clamp(max=1)"],
    ),
    "method on a temporary": (
        "h = (\n    self.first(x)\n    .exp()\n    .mul_(2)\n)",
        "h = self.first(x).exp() * 2",
        [".mul(2)"],
    ),
    "functional": (
        "h = self.first(x).tanh()\nh = F.leaky_relu(h, 0.1, True)",
        "h = F.leaky_relu(self.first(x).tanh(), 0.1)",
        ["h = F.leaky_relu(h, 0.1, False)"],
    ),
    "refused write": (
        "h = F.relu(self.first.weight, inplace=True)[0] * x",
        "h = F.relu(self.first.weight)[0] * x",
        ["h = F.relu(self.first.weight, inplace=False)[0] * x"],
    ),
    "an alias sees the write": (
        "h = self.first(x).tanh()\nkept = h[:, :1]\nh += x\nh = h * kept",
        "h = self.first(x).tanh() + x\nh = h * h[:, :1]",
        ["h = self.first(x).tanh().clone()"],
    ),
    "an alias on a branch that has not run yet": (
        "h, kept = self.first(x), x\nh = h.tanh()\nif batch_idx == 2:\n    kept = h\nh += x\nh = h * kept",
        "h = self.first(x).tanh() + x\nh = h * (h if batch_idx == 2 else x)",
        ["h = h.tanh().clone()"],
    ),
    "a closure sees the write": (
        "g = self.first(x).tanh()\nget = lambda: g\nearly = get()\ng += x\nh = early * 2",
        "h = (self.first(x).tanh() + x) * 2",
        ["g = self.first(x).tanh().clone()"],
    ),
    "out of place would cut the graph": (
        "h = self.first(x).tanh()\nwith torch.no_grad():\n    h += x",
        ADD_OUT_OF_PLACE,
        ["h = self.first(x).tanh().clone()"],
    ),
    "out of place would widen the dtype": (
        "h = self.first(x).tanh()\nh += x.double()",
        "h = (self.first(x).tanh() + x.double()).float()",
        ["h = self.first(x).tanh().clone()"],
    ),
    "a copy that is sometimes the input": (
        "g = self.first(x)\nh = g.to(torch.float32, copy=batch_idx == 0)\ns = h.sin()\nh += 1\nh = s + h + g",
        "g = self.first(x)\nh = g.sin() + g + 1 + g + (batch_idx > 0)",
        ["s = h.clone().sin()"],
    ),
    "operator result": (
        "h = 2 ** self.first(x)\nh[0] = 0",
        "h = (2 ** self.first(x)).index_fill(0, torch.tensor(0), 0)",
        ["h = (2 ** self.first(x)).clone()"],
    ),
    "several savers": (
        "g = self.first(x).tanh()\ns = torch.mul(g, other=g) + (g if batch_idx else g).sin()\ng[0] = 0\nh = g + s",
        "g = self.first(x).tanh()\nh = g.index_fill(0, torch.tensor(0), 0) + (g * g + g.sin())",
        [
            "g = self.first(x).tanh().clone()",
            "s = torch.mul(g.clone(), other=g.clone()) + (g if batch_idx else g).clone().sin()",
        ],
    ),
    "a saver on a branch that runs later": (
        "if batch_idx < 2:\n    h = self.first(x).tanh()\nelse:\n    h = self.last(x).tanh()\nh += x",
        "h = (self.first if batch_idx < 2 else self.last)(x).tanh() + x",
        ["h = self.first(x).tanh().clone()", "h = self.last(x).tanh().clone()"],
    ),
    "in-place saver": (
        "h = self.first(x)\nh = F.relu(h, inplace=True)\nh[0] = 1",
        "h = F.relu(self.first(x)).index_fill(0, torch.tensor(0), 1)",
        ["h = F.relu(h, inplace=True).clone()"],
    ),
    "saver with no result to clone": (
        "h = self.first(x)\nh.relu_()\n# first row\nh[0] = 1",
        "h = F.relu(self.first(x)).index_fill(0, torch.tensor(0), 1)",
        ["h = h.clone()"],
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_edit_in_the_step(project, name):
    faulty, corrected, added = STEPS[name]
    project.expect_fix(source(faulty), source(corrected), added)


@pytest.mark.parametrize("flag", ["0.1, True", "0.1, inplace=True", "0.1, inplace=not self.training or True"])
def test_constructor_flag(project, flag):
    init, step = "self.act = nn.Sequential(nn.ReLU(True), nn.Tanh(), nn.LeakyReLU({}))", "h = self.act(self.first(x))"
    fixed = init.format("0.1, inplace=False" if "=" in flag else "0.1, False")
    project.expect_fix(source(step, init.format(flag)), source(step, init.format("0.1")), [fixed])


SHARED_CONSTRUCTOR = "self.acts = nn.ModuleList(nn.ReLU(inplace=True) for _ in range(2))"
NEEDS_THE_WRITE = "h = self.first(x)\nself.acts[0](h)\nh = self.acts[1]((h - 0.2).tanh())"


def test_constructor_that_also_builds_a_needed_write_is_left_alone(project):
    faulty = source(NEEDS_THE_WRITE, SHARED_CONSTRUCTOR)
    corrected = source("h = (self.first(x).relu() - 0.2).tanh().relu()")
    project.expect_fix(faulty, corrected, ["h = self.acts[1]((h - 0.2).tanh().clone())"])


def test_flag_from_a_factory_is_switched_at_the_constructor(project):
    top, init = "def act():\n    return nn.ReLU(inplace=True)", "self.act = act()"
    faulty, corrected = source("h = self.act(self.first(x).tanh())", init, top), "h = self.first(x).tanh().relu()"
    project.expect_fix(faulty, source(corrected), ["return nn.ReLU(inplace=False)"])


def test_factory_that_also_builds_a_needed_write_is_left_alone(project):
    top, init = "def act():\n    return nn.ReLU(inplace=True)", "self.acts = nn.ModuleList([act(), act()])"
    corrected = source("h = (self.first(x).relu() - 0.2).tanh().relu()")
    project.expect_fix(source(NEEDS_THE_WRITE, init, top), corrected, ["h = self.acts[1]((h - 0.2).tanh().clone())"])


@pytest.mark.parametrize(
    "init",
    [
        "self.act = nn.ReLU(inplace=True)\nself.swap()",
        "self.act = given or nn.ReLU(inplace=True)",
        "self.act = nn.ReLU(inplace=True)\nsetattr(self, 'act', nn.ReLU(True))",
    ],
    ids=["replaced", "passed in", "setattr"],
)
def test_constructor_that_did_not_build_the_module_is_left_alone(project, init):
    top = "given = nn.ReLU(inplace=True)\n"
    if "swap" in init:
        top += "def swap(self):\n    self.act = given\n"
    faulty = source("h = self.act(self.first(x).tanh())", init.replace("self.swap()", "swap(self)"), top)
    corrected = source("h = self.first(x).tanh().relu()")
    project.expect_fix(faulty, corrected, ["h = self.act(self.first(x).tanh().clone())"])


def test_flag_with_a_caller_that_runs_in_a_later_step(project):
    top, init = "def act():\n    return nn.ReLU(inplace=True)", "self.act = act()"
    step = "h = self.act(self.first(x).tanh())\nif batch_idx == 2:\n    h = self.act(h.tanh())"
    corrected = "h = self.first(x).tanh().relu()\nif batch_idx == 2:\n    h = h.tanh().relu()"
    project.repair(project.load(source(step, init, top)))
    project.apply()
    project.expect_like(project.load(), source(corrected))


def test_operand_that_is_none_in_another_step(project):
    init, top = "self.cell = nn.RNNCell(4, 4)", "def start(x, index):\n    return x + 1 if index else None"
    step = "state = start(x, batch_idx)\nh = self.cell(x, state)"
    faulty = source(step + "\nif state is not None:\n    state *= 2", init, top)
    added = ["h = self.cell(x, None if state is None else state.clone())"]
    project.expect_fix(faulty, source(step, init, top), added)


def test_operand_that_is_a_number_in_another_step_gets_no_clone(project):
    step = "g = x + 1 if batch_idx else 1.0\nh = self.first(x) * g\nall = [g]\ng *= 2"
    report = project.repair(project.load(source(step)))
    assert not report.diff and "`g` may not be a tensor" in report.notes[0]


def test_save_in_a_hook_is_not_left_to_copy_saved_tensors(project):
    init = "self.first.register_forward_hook(lambda *a: a[2].tanh().add_(1))"
    report = project.repair(project.load(source("h = self.first(x)", init), project.root / "site-packages" / "m.py"))
    assert "# by hand" in report.notes[0] and "copy_saved_tensors" not in report.notes[0]


def test_checkpointed_method_of_a_submodule(project):
    top = (
        "from torch.utils.checkpoint import checkpoint\n"
        "class Block(nn.Module):\n"
        "    def inner(self, x):\n        h = x.tanh()\n        h *= 2\n        return h.sin()\n"
        "    def forward(self, x):\n        return checkpoint(self.inner, x, use_reentrant=False)\n"
    )
    faulty = source("h = self.block(self.first(x))", "self.block = Block()", top)
    project.expect_fix(faulty, source("h = (self.first(x).tanh() * 2).sin()"), ["h = h * 2"])


BLOCK = """
class Block(nn.Module):
    def forward(self, x):
        self.seen = {}
        return {}
"""


def test_write_to_what_a_custom_module_returns(project):
    faulty = source("h = self.block(self.first(x))\nh += x", "self.block = Block()", BLOCK.format("1", "x.tanh()"))
    project.expect_fix(faulty, source(ADD_OUT_OF_PLACE), ["h = h + x"])


def test_write_to_what_a_compiled_module_returns(project):
    init = "self.act = torch.compile(nn.Sequential(nn.Tanh()), backend='aot_eager')"
    project.expect_fix(source("h = self.act(self.first(x))\nh += x", init), source(ADD_OUT_OF_PLACE), ["h = h + x"])


def test_module_that_keeps_its_result_must_see_the_write(project):
    step = "h = self.block(self.first(x))\nh += x\nh = h * self.block.seen"
    faulty = source(step, "self.block = Block()", BLOCK.format("x.tanh()", "self.seen"))
    project.expect_fix(faulty, source(ADD_OUT_OF_PLACE + "\nh = h * h"), ["self.seen = x.tanh().clone()"])


def test_hook_that_keeps_the_result_rules_out_every_edit(project):
    init = "self.act, self.kept = nn.Tanh(), []\nself.act.register_forward_hook(lambda *a: self.kept.append(a[2]))"
    build = project.load(source("h = self.act(self.first(x))\nh += x\nh = h * self.kept.pop()", init))
    project.expect_lines_work(build, source(ADD_OUT_OF_PLACE + "\nh = h * h"), "no edit is sure")


def test_no_clone_before_a_later_operand_writes(project):
    report = project.repair(project.load(source("g = self.first(x)\nh = g * g.add_(1)\nall = [g]\ng += 1")))
    assert not report.diff and "# by hand: make model.py:" in report.notes[0]


def dict_batches():
    return [{"x": x, "y": y} for x, y in batches()]


@pytest.mark.parametrize(
    ("unpack", "data", "added"),
    [
        ("x, y = batch\n", batches, ["x = x.clone()"]),
        ("x, y = batch['x'], batch['y']\n", dict_batches, ["x, y = batch['x'].clone(), batch['y']"]),
        ("x, y = batch.values()\n", dict_batches, ["from copy import deepcopy", "batch = deepcopy(batch)"]),
    ],
)
def test_data_set_stays_unchanged(project, unpack, data, added):
    faulty = source("h = self.first(x)\nx *= 2\nh = h + x", unpack=unpack)
    corrected = source("h = self.first(x) + 2 * x", unpack=unpack)
    project.expect_fix(faulty, corrected, [*added, "h = self.first(x.clone())"], data, max_epochs=2)


def test_batch_items_on_one_storage_stay_aliased(project):
    added = ["from copy import deepcopy", "batch = deepcopy(batch)", "h = self.first(x.clone())"]
    faulty, corrected = source("h = self.first(x)\nx *= 2"), source("h, y = self.first(x), 2 * y")
    project.expect_fix(faulty, corrected, added, lambda: [(x, x[:]) for x, _ in batches()], max_epochs=2)


def test_late_patch_joins_the_diff_once_a_tracked_step_meets_it(project):
    late = "\nh = h.sigmoid()\nif batch_idx >= 1:\n    h {}"
    report = project.repair(project.load(source(ADD_TO_TANH + late.format("*= 2"))), steps=1)
    assert "h = h + x" in report.diff and "h = h * 2" in report.diff
    project.apply()
    project.expect_like(project.load(), source(ADD_OUT_OF_PLACE + late.format("= h * 2")))


def test_late_patch_with_no_edit_removes_the_diff(project):
    init = "self.late = nn.Sequential(nn.Tanh())\nself.late[0].register_forward_hook(lambda *a: a[2].mul_(2))"
    report = project.repair(project.load(source(ADD_TO_TANH + "\nif batch_idx == 2:\n    h = self.late(h)", init)))
    assert len(report.patches) == 2 and not report.diff and not project.diff.exists()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("    ", "\t").encode(),
    ],
    ids=["latin-1", "BOM", "CRLF", "no final newline", "tabs"],
)
def test_only_the_edit_changes_in_the_file(project, encode):
    step = "{}é = self.first({})  # café\nx  *=  2\nh = é + x"
    project.file = project.root / "my modèles" / "a b.py"
    report = project.repair(project.load(encode(source(step.format("", "x")))))
    project.apply()
    assert project.file.read_bytes() == encode(source(step.format("x = x.clone()\n", "x.clone()")))
    assert "# café" in report.diff


@pytest.mark.parametrize("in_git", [True, False])
def test_printed_command_works_from_another_directory(project, tmp_path_factory, monkeypatch, capsys, in_git):
    project.file = (project.root if in_git else tmp_path_factory.mktemp("plain folder")) / "src" / "model.py"
    build = project.load(source(ADD_TO_TANH))
    monkeypatch.chdir(tmp_path_factory.mktemp("outputs"))
    report = project.repair(build)
    assert project.file.read_text() == source(ADD_TO_TANH)
    assert report.diff.startswith("--- a/src/model.py" if in_git else "--- a/model.py")
    (command,) = [line.split(None, 1)[1] for line in capsys.readouterr().err.splitlines() if " apply " in line]
    subprocess.run(command, shell=True, check=True)
    assert project.file.read_text() == source("h = self.first(x).tanh()\nh = h + x")


FROM_OUTSIDE = source(
    "h = self.act(self.first(x))\nh += x\nh = self.relu(h.tanh())", "self.act, self.relu = nn.Tanh(), nn.ReLU(True)"
)
FROM_OUTSIDE_CORRECTED = source(ADD_OUT_OF_PLACE + "\nh = h.tanh().relu()")


def test_installed_package(project):
    build = project.load(FROM_OUTSIDE, project.root / "site-packages" / "zoo" / "model.py")
    project.expect_lines_work(build, FROM_OUTSIDE_CORRECTED, "installed package zoo")


# With no source to prove that a flag is needless, the lines can only copy what a module saves.
SAVED_BY_MODULES = FROM_OUTSIDE.replace("h.tanh()", "self.act(h)")


def in_a_notebook(project, code):
    cell = {}
    exec(compile(code, str(project.root / "ipykernel_1" / "42.py"), "exec"), cell)
    return cell["Model"]


def test_notebook(project):
    project.expect_lines_work(in_a_notebook(project, SAVED_BY_MODULES), FROM_OUTSIDE_CORRECTED, "notebook")


def test_flag_that_no_source_proves_needless_is_left_to_the_author(project):
    report = project.repair(in_a_notebook(project, FROM_OUTSIDE))
    assert [patch.action for patch in report.patches] == ["copy_saved"] * 2
    assert "42.py:20 write to a clone" in report.notes[0] and "inplace = False" not in report.notes[0]


def test_file_changed_since_it_was_imported(project):
    build = project.load(SAVED_BY_MODULES)
    project.file.write_text(SAVED_BY_MODULES.replace("h += x", "h -= x"))
    project.expect_lines_work(build, FROM_OUTSIDE_CORRECTED, "no longer matches")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_saved_tensors_survives_copying(duplicate):
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    original = copy_saved_tensors(copy.deepcopy(plain))
    patched, x = duplicate(original), torch.randn(3, 4)
    patched(x).mul_(2).sum().backward()
    (plain(x) * 2).sum().backward()
    assert torch.equal(patched[0].weight.grad, plain[0].weight.grad)
    assert original[0].weight.grad is None
    assert patched.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("layer", [nn.Linear(4, 4), nn.LayerNorm(4)], ids=["saves a view", "saves the parameter"])
def test_copy_saved_tensors_still_stops_a_changed_parameter(layer):
    loss = copy_saved_tensors(layer)(torch.randn(3, 4, requires_grad=True)).sum()
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_copy_saved_tensors_rejects_a_name():
    with pytest.raises(TypeError, match="not str"):
        copy_saved_tensors("encoder")
