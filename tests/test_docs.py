"""The docs' tables say what torch and this package do."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lightning_inplace.report import Action, Kind

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
KEEPS = re.findall(r"^\| `(.+)` \| (yes|no) \| (yes|no) \|$", (DOCS / "understanding.md").read_text(), re.MULTILINE)


def breaks_backward(expression, overwritten):
    x, w = (torch.rand(4, 4, requires_grad=True) + 0.5 for _ in range(2))
    tensors = {"x": x, "output": eval(expression, {"torch": torch, "F": F, "x": x, "w": w})}
    loss = tensors["output"].sum()
    tensors[overwritten].detach().add_(1)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return "yes"
    return "no"


def test_what_common_operations_keep():
    assert len(KEEPS) > 30
    assert [(code, breaks_backward(code, "x"), breaks_backward(code, "output")) for code, _, _ in KEEPS] == KEEPS


@pytest.mark.parametrize(("values", "page"), [(Kind, "reference.md"), (Action, "repair.md")])
def test_every_value_is_documented(values, page):
    assert {value for value in values if f"| `{value}` |" not in (DOCS / page).read_text()} == set()
