"""What the plain error says where it has no proved edit."""

import pytest
from following import failure, written

BLOCK = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.watched, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.watched(self.other(x).clone())
        {write}
        return y
"""
HOOKED = """
def note_gradient(module, inputs, outputs):
    pass
model = Block()
model.other.register_full_backward_hook(lambda *arguments: None)
model.watched.register_full_backward_hook(note_gradient)
model(torch.randn(2, 4)).sum().backward()
"""


@pytest.mark.parametrize("write", ["y += x", "y = nn.functional.relu(y, inplace=True)"])
def test_the_hook_and_its_module_are_named_and_no_repair_is_promised(write):
    error = failure(written(BLOCK.format(write=write) + HOOKED))
    advice = error.conflicts[0].advice
    assert "`note_gradient`" in advice and "Block.watched" in advice
    assert "Block.other" not in advice
    assert "patch it" not in str(error)


def test_an_installed_package_is_not_to_be_edited(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "hooked_blocks.py").write_text(BLOCK.format(write="y += x"))
    monkeypatch.syspath_prepend(folder)
    advice = failure(written("from hooked_blocks import Block" + HOOKED)).conflicts[0].advice
    assert "installed package" in advice and "Block.watched" in advice
    assert "clone" not in advice


@pytest.mark.parametrize("count", [1, 3])
def test_copy_saved_tensors_is_spelt_out_only_if_one_call_covers_all(count):
    source = f"""
model = nn.Sequential(nn.Linear(4, 4), *(nn.Tanh() for _ in range({count})))
for layer in model[1:]:
    layer.register_forward_hook(lambda module, inputs, output: output.mul_(2))
model(torch.randn(2, 4)).sum().backward()
"""
    assert ("copy_saved_tensors(" in str(failure(written(source)))) == (count == 1)
