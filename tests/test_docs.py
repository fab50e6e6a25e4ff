"""The docs' tables say what torch and this package do."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lightning_inplace.report import Action, Kind

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
ROWS = re.findall(r"^\| (neither|its input|its output|both) \| (.+) \|$", (DOCS / "understanding.md").read_text(), re.M)
KEEPS = {code: kept for kept, cell in ROWS for code in re.findall("`(.+?)`", cell)}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def breaks_backward(expression, overwritten):
    x, w = (torch.rand(4, 4, requires_grad=True) + 0.5 for _ in range(2))
    tensors = {"x": x, "output": eval(expression, {"torch": torch, "F": F, "x": x, "w": w})}
    loss = tensors["output"].sum()
    tensors[overwritten].detach().add_(1)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    return False


def test_what_common_operations_keep():
    assert len(KEEPS) > 30
    words = {(False, False): "neither", (True, False): "its input", (False, True): "its output", (True, True): "both"}
    assert {code: words[breaks_backward(code, "x"), breaks_backward(code, "output")] for code in KEEPS} == KEEPS


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize(("values", "page"), [(Kind, "reference.md"), (Action, "repair.md")])
def test_every_value_is_documented(values, page):
    assert {value for value in values if f"| `{value}` |" not in (DOCS / page).read_text()} == set()
