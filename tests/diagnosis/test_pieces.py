"""Repairs and diffs for writes to pieces, and for other writes that are hard to edit, against corrected code."""

import subprocess

import pytest
import torch
from following import corrected, failure, followed, outcome, run, written
from processes import apply_diff

from lightning_inplace import track

TRAINING = """
{definitions}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(2, 1)

    def forward(self, x, step):
        {forward}

model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
seen = []
for step in range(3):
    loss = model(torch.randn(5, 3), step).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    seen.append(loss.detach())
"""
CUTS = {
    "chunk": "query, key = self.first(x).chunk(2, 1)",
    "split": "query, key = torch.split(self.first(x), [2, 2], 1)",
    "unbind": "query, key = self.first(x).view(5, 2, 2).unbind(1)",
}
# Each write, and what an author would put in its place.
WRITES = {
    "operator": ("query *= 0.5", "query = query * 0.5"),
    "method": ("query.tanh_()", "query = query.tanh()"),
    "item": ("query[:, 0] = 1", "query = torch.cat([torch.ones(5, 1), query[:, 1:]], 1)"),
}


def training(*forward, definitions=""):
    return TRAINING.format(definitions=definitions, forward="\n        ".join(forward))


def with_pieces(cut, write):
    return training(CUTS[cut], WRITES[write][0], "return self.last(query * key)")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def repaired_and_edited(source, correction):
    """Both the repair and the applied diff must train as corrected code does. Returns the lines that the diff adds."""
    path, expected = written(source), outcome(corrected(source, correction))
    with pytest.raises(RuntimeError, match="inplace"):
        run(path)
    subprocess.run(["git", "init", "-q"], check=True)
    with track(fix=True, profile=False, dirpath="out") as tracker:
        repaired = outcome(path)
    assert tracker.report.status == "repaired"
    assert_same(repaired, expected)
    assert tracker.report.diff, tracker.report.notes
    added = apply_diff("out/fix.diff")
    assert_same(outcome(path), expected)
    return added


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("cut", CUTS)
def test_a_write_to_a_piece_is_repaired_and_gets_a_diff(cut, write):
    assert len(repaired_and_edited(with_pieces(cut, write), WRITES[write])) == 1


@pytest.mark.parametrize(("cut", "write"), list(zip(CUTS, WRITES, strict=True)))
def test_the_message_shows_the_line_that_made_the_piece(cut, write):
    message = str(failure(written(with_pieces(cut, write))))
    assert CUTS[cut] in message
    assert WRITES[write][0] in message


BY_INDEX = "both[:, :2], both[:, 2:]"


@pytest.mark.parametrize(
    ("cut", "slices"),
    [
        ("both.chunk(2, 1)", "both.tensor_split(2, 1)"),
        ("both.split(2, dim=1)", "both.tensor_split([2], dim=1)"),
        ("torch.split(both, (2, 2), 1)", "torch.tensor_split(both, [2], 1)"),
    ],
)
@pytest.mark.parametrize("write", ["query *= 0.5", "nn.functional.relu(query, inplace=True)"])
def test_pieces_become_slices_if_the_whole_is_read_afterwards(cut, slices, write):
    source = training("both = self.first(x)", f"query, key = {cut}", write, "return both")
    assert repaired_and_edited(source, (cut, BY_INDEX)) == [f"query, key = {slices}"]


def test_a_reader_of_the_whole_that_has_not_run_still_sees_the_write():
    forward = ["both = self.first(x)", "query, key = both.chunk(2, 1)", "query *= 0.5"]
    source = training(*forward, "return query if self.training else both")
    assert repaired_and_edited(source, ("both.chunk(2, 1)", BY_INDEX)) == ["query, key = both.tensor_split(2, 1)"]


def test_writes_to_two_pieces_are_both_edited():
    source = training(CUTS["chunk"], "query *= 0.5; key += 1", "return self.last(query * key)")
    edit = "query = query * 0.5; key = key + 1"
    assert repaired_and_edited(source, ("query *= 0.5; key += 1", edit)) == [edit]


@pytest.mark.parametrize("call", ["nn.functional.relu(query, inplace=True)", "self.act(query)"])
def test_a_flagged_call_on_a_piece_that_nothing_else_reads_is_switched(call):
    source = training(CUTS["chunk"], f"return self.last({call} * key)")
    if call.startswith("self"):
        source = source.replace("__init__()\n", "__init__()\n        self.act = nn.ReLU(inplace=True)\n")
    (line,) = repaired_and_edited(source, ("inplace=True", "inplace=False"))
    assert "inplace=False" in line


def test_pieces_that_cannot_surely_be_written_as_slices_get_no_diff():
    source = training("both = self.first(x)", "a, b, c, d = both.chunk(4, 1)", "a *= 0.5", "return both")
    with track(fix=True, profile=False) as tracker:
        run(written(source))
    assert (tracker.report.status, tracker.report.diff) == ("repaired", "")
    assert "`narrow`" in tracker.report.conflicts[0].advice


LIBRARY = """
import torch

class Squash(torch.nn.Module):
    def forward(self, values):
        return values.tanh()
"""


def test_only_the_users_file_is_edited_when_the_saver_is_in_an_installed_package(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "squasher.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    source = training(
        "hidden = self.squash(self.first(x))",
        "hidden += 1",
        "return self.last(hidden[:, :2])",
        definitions="import squasher",
    ).replace("model = Model()", "model = Model()\nmodel.squash = squasher.Squash()")
    assert len(repaired_and_edited(source, ("hidden += 1", "hidden = hidden + 1"))) == 1
    assert (folder / "squasher.py").read_text() == LIBRARY


DOUBLE_IN_PLACE = """
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.mark_dirty(value)
        return value.mul_(2)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2
"""


def test_a_write_by_a_function_that_marks_its_input_dirty_gets_a_diff():
    source = training(
        "hidden = self.first(x).tanh()",
        "hidden = Double.apply(hidden)",
        "return self.last(hidden[:, :2])",
        definitions=DOUBLE_IN_PLACE,
    )
    assert len(repaired_and_edited(source, ("Double.apply(hidden)", "hidden * 2"))) == 1


def test_a_write_after_a_function_that_marks_its_input_dirty_gets_a_diff():
    source = training(
        "hidden = Double.apply(self.first(x))",
        "gate = hidden.sin()",
        "hidden += 1",
        "return self.last((hidden * gate)[:, :2])",
        definitions=DOUBLE_IN_PLACE,
    )
    assert len(repaired_and_edited(source, ("hidden += 1", "hidden = hidden + 1"))) == 1


BRANCHES = training(
    "hidden = self.first(x).tanh()",
    "if step < 2:",
    "    offset = torch.ones(4)",
    "else:",
    "    offset = torch.ones(4, dtype=torch.float64)",
    "hidden += offset",
    "return self.last(hidden[:, :2])",
)
KEEPING_THE_DTYPE = ("hidden += offset", "hidden = (hidden + offset).float()")


def test_the_diff_keeps_the_dtype_when_the_operands_differs_between_branches():
    assert len(repaired_and_edited(BRANCHES, KEEPING_THE_DTYPE)) == 1


def test_the_advice_keeps_the_dtype_on_a_branch_that_has_yet_to_run():
    path = written(BRANCHES)
    assert_same(outcome(followed(path, failure(path))), outcome(corrected(BRANCHES, KEEPING_THE_DTYPE)))


@pytest.mark.parametrize("write", ["query *= 0.5", "query = query.mul_(0.5).tanh_()", "query[:, 0] = 1"])
def test_the_error_for_a_piece_spells_out_the_edit_of_the_diff(write):
    source = training(CUTS["chunk"], write, "return self.last(query * key)")
    advice = failure(written(source)).conflicts[0].advice
    (line,) = repaired_and_edited(source, (write, f"query = query.clone(); {write}"))
    assert f"`{line}`" in advice
