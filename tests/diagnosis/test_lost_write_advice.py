"""A lost write's advice spells out an edit only where that edit does what the statement was meant to do."""

import re
from pathlib import Path
from runpy import run_path

import pytest
import torch
from support import needs_indexing

from lightning_inplace import InplaceWarning, track

pytestmark = needs_indexing

SCRIPT = """
import torch
class Holder:
    computed = property(lambda self: leaf.exp())
holder, rows, mask = Holder(), [0, 2], torch.tensor([True, False, True])
leaf, two = torch.ones(3, requires_grad=True), torch.full((2,), 2.0)
hidden, saved, holder.kept = leaf * 3, (leaf * 3).relu(), torch.full((3,), 3.0)
{}
(hidden + saved).sum().backward()
"""


def run(statement):
    Path(file := f"step_{len(list(Path().glob('*.py')))}.py").write_text(SCRIPT.format(statement))
    with track() as tracker:
        names = run_path(str(Path(file).resolve()))
    return names, tracker.report.conflicts


def advice_on(statement):
    with pytest.warns(InplaceWarning, match="was lost"):
        _, (conflict,) = run(statement)
    return conflict.advice


@pytest.mark.parametrize(
    ("statement", "edit", "values"),
    [
        ("hidden[mask == 1].zero_()", "hidden[mask == 1] = 0", [0, 3, 0]),
        ("hidden[rows].fill_(float('-inf'))", "hidden[rows] = float('-inf')", [-torch.inf, 3, -torch.inf]),
        ("hidden[rows].copy_(two)", "hidden[rows] = two", [2, 3, 2]),
        ("hidden[mask].mul_(two[:1] + 1)", "hidden[mask] *= two[:1] + 1", [9, 3, 9]),
        ("hidden[rows].add_(two, alpha=2)", "hidden[rows] = hidden[rows].add_(two, alpha=2)", [7, 3, 7]),
        ("hidden[1:][[0]].clamp_(max=1)", "hidden[1:][[0]] = hidden[1:][[0]].clamp_(max=1)", [3, 1, 3]),
        ("holder.kept[mask].div_(2)", "holder.kept[mask] /= 2", [1.5, 3, 1.5]),
        ("leaf.data[mask].zero_()", "leaf.data[mask] = 0", [0, 1, 0]),
    ],
)
def test_the_edit_reaches_the_original(statement, edit, values):
    assert advice_on(statement).startswith(f"write `{edit}` instead.\n")
    names, conflicts = run(edit)
    assert (eval(edit.partition("[")[0], names).tolist(), conflicts) == (values, [])


def test_an_original_that_backward_needs_is_cloned_first():
    edit, clone = re.findall("`(.*?)`", advice_on("saved[mask].zero_()"))
    names, conflicts = run(f"{clone}\n{edit}")
    assert (names["saved"].tolist(), names["leaf"].grad.tolist(), conflicts) == ([0, 3, 0], [3, 6, 3], [])


def test_a_leaf_is_written_under_no_grad():
    edit, block = re.findall("`(.*?)`", advice_on("leaf[mask].zero_()"))
    names, conflicts = run(f"{block} {edit}")
    assert (names["leaf"].tolist(), conflicts) == ([0, 1, 0], [])


@pytest.mark.parametrize(
    "statement",
    [
        "holder.computed[mask].zero_()",
        "hidden.double()[mask].zero_()",
        "hidden[mask][[0]].zero_()",
        "hidden[mask][0] = 0",
        "hidden[mask].view(-1).zero_()",
        "hidden[rows].copy_(two.double())",
        "hidden[rows].copy_(hidden[:2])",
        "hidden[torch.randperm(3)[:2]].clamp_(max=1)",
        "hidden[(first := [0])].copy_(two[first])",
    ],
)
def test_no_edit_where_an_assignment_would_be_lost_too_or_mean_something_else(statement):
    assert "`" not in advice_on(statement)
