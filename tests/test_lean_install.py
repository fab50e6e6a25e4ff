"""Without Lightning or TensorBoard, as after `pip install --no-deps`, all that needs neither still works."""

import sys
from pathlib import Path

import pytest
from processes import run

from lightning_inplace import Report

pytestmark = pytest.mark.slow

WITHOUT = "import sys\nsys.modules.update(dict.fromkeys({!r}))  # as if they were not installed\n"
LOOP = """
import torch
def train():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(12):
        hidden = model(torch.randn(2, 4)).tanh()
        hidden += 1
        hidden.sum().backward()
        optimizer.step()
"""
FIT = """
import torch, {0} as L
from lightning_inplace import InplaceGuard
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
    def training_step(self, batch, index):
        return self.layer(batch).tanh().add_(1).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
batches = torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=2)
L.Trainer(max_epochs=1, callbacks=[InplaceGuard(fix=True, dirpath="out")]).fit(Model(), batches)
"""


@pytest.mark.parametrize(
    ("command", "call"),
    [
        (["-m", "lightning_inplace", "--fix", "--dirpath", "out"], "train()"),
        ([], "from lightning_inplace import track\nwith track(fix=True, steps=10, dirpath='out'):\n    train()"),
    ],
)
def test_a_loop_is_repaired_and_says_what_was_skipped(command, call):
    absent = ["tensorboard", "lightning", "pytorch_lightning", "werkzeug", "tqdm"]
    Path("train.py").write_text(WITHOUT.format(absent) + LOOP + call)
    assert run(sys.executable, *command, "train.py").count("TensorBoard is not installed") == 1
    report = Report.load("out")
    assert report.status == "repaired" and "hidden = hidden + 1" in Path("out/fix.diff").read_text()
    assert any("no events" in note for note in report.notes)


@pytest.mark.parametrize(("used", "absent"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning")])
def test_either_lightning_package_is_enough(used, absent):
    Path("train.py").write_text(WITHOUT.format([absent]) + FIT.format(used))
    run(sys.executable, "train.py")
    assert Report.load("out").status == "repaired"
