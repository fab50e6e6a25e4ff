"""Reports and `%%inplace` in a real IPython shell."""

import sys
from html.parser import HTMLParser

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from torch import nn
from traitlets.config import Config

from lightning_inplace import InplaceError, track

FORWARD = "hidden = model(torch.randn(2, 4)).tanh()\nhidden += 1\n"
BACKWARD = "hidden.sum().backward()\n"


@pytest.fixture
def cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run(code):
        with capture_output() as shown:
            result = shell.run_cell(code, store_history=True)
        return result, shown

    run.names = shell.user_ns
    run("%load_ext lightning_inplace\nimport torch\nmodel = torch.nn.Linear(4, 4)")[0].raise_error()
    yield run
    InteractiveShell.clear_instance()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_report_shows_as_a_summary_and_a_table_with_names_as_text(cell):
    model = nn.ModuleDict({"<img src=x>": nn.Linear(4, 4)})
    with track(model, fix=True) as tracker:
        model["<img src=x>"](torch.randn(2, 4)).tanh().add_(1).sum().backward()
    shown = InteractiveShell.instance().display_formatter.format(tracker.report)[0]
    assert shown["text/plain"] == str(tracker.report)
    page = Page(shown["text/html"])
    assert "table" in page.tags and "img" not in page.tags
    assert 'model["<img src=x>"]' in page.text and "repaired 1 conflict" in page.text


def test_an_error_names_the_lines_as_the_cell_shows_them(cell):
    error = cell(f"%%inplace model\n{FORWARD}{BACKWARD}")[0].error_in_exec
    assert isinstance(error, InplaceError)
    assert "saved    In[2]:2" in str(error) and "written  In[2]:3" in str(error) and "hidden += 1" in str(error)
    assert cell.names["inplace_report"].status == "failed"


def test_a_repaired_cell_keeps_its_variables_and_its_value(cell):
    result, shown = cell(f"%%inplace --fix\ntorch.manual_seed(0)\n{FORWARD}{BACKWARD}hidden.shape")
    assert result.result == (2, 4)
    assert "repaired 1 conflict" in shown.outputs[0].data["text/html"]
    model, gradient = cell.names["model"], cell.names["model"].weight.grad
    model.zero_grad()
    torch.manual_seed(0)
    (model(torch.randn(2, 4)).tanh() + 1).sum().backward()
    assert torch.equal(model.weight.grad, gradient)


def test_a_repaired_cell_shows_its_fault_once(cell):
    shown = cell(f"%%inplace --fix\n{FORWARD}{BACKWARD}")[1]
    printed = shown.stdout + shown.stderr
    assert "repaired the write at In[2]:3" in printed
    assert (printed + Page(shown.outputs[0].data["text/html"]).text).count("was overwritten") == 1


@pytest.mark.parametrize("magic", ["", "%%inplace\n"])
def test_a_backward_in_a_later_cell_is_diagnosed(cell, magic):
    cell(f"%%inplace\n{FORWARD}")[0].raise_error()
    assert "No backward pass ran" in cell.names["inplace_report"].unchecked[0]
    error = cell(magic + BACKWARD)[0].error_in_exec
    assert "saved    In[2]:2" in str(error) and "written  In[2]:3" in str(error)


def test_a_write_in_an_untracked_cell_still_raises(cell):
    cell("%%inplace\nhidden = model(torch.randn(2, 4)).tanh()")[0].raise_error()
    error = cell(f"hidden += 1\n{BACKWARD}")[0].error_in_exec
    assert "modified by an inplace operation" in str(error) and "was not seen" in str(error)


@pytest.mark.parametrize(("line", "named"), [("modle", "modle"), ("torch", "Module"), ("--steps many", "--steps")])
def test_a_bad_argument_is_named(cell, line, named):
    result, _ = cell(f"%%inplace {line}\nran = True")
    assert named in str(result.error_in_exec) and "ran" not in cell.names


def test_each_cell_has_its_own_steps_and_verdict(cell):
    loop = """%%inplace --steps 1  # a comment
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    hidden = model(torch.randn(2, 4)).tanh()
    {}
    hidden.sum().backward()
    optimizer.step()
kept = model(torch.randn(2, 4)).exp()
kept;"""
    for line, status in (("pass", "ok"), ("hidden.data.round_()", "warned"), ("pass", "ok")):
        assert cell(loop.format(line))[0].result is None
        assert cell.names["inplace_report"].status == status


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 records no columns for a cell")
def test_a_cells_own_lines_get_their_edit(cell):
    error = cell(f"%%inplace\n{FORWARD}{BACKWARD}")[0].error_in_exec
    assert "`hidden = hidden + 1`" in str(error)
