"""Programs on which the obvious edit ends the error and trains the wrong thing."""

import torch
from following import corrected, failure, followed, outcome, run, written

from lightning_inplace import track

U_NET = """
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(8, 1)

    def forward(self, x):
        skips = []
        h = self.down(x).tanh()
        skips.append(h)
        h += 1
        h = self.middle(h)
        return self.up(torch.cat([h, skips.pop()], 1))

model = UNet()
loss = model(torch.randn(5, 3)).square().mean()
loss.backward()
seen = [loss.item()]
"""


def test_a_write_that_a_skip_list_must_see_stays_in_place():
    path = written(U_NET)
    error = failure(path)
    expected = corrected(U_NET, ("skips.append(h)\n        h += 1", "h = h + 1\n        skips.append(h)"))
    torch.testing.assert_close(outcome(followed(path, error)), outcome(expected), rtol=0, atol=0)
    assert "h = h + 1" not in error.conflicts[0].advice


PIECES = """
layer = nn.Linear(3, 4)
def forward(inputs):
    left, right = layer(inputs).chunk(2, 1)
    kept = dict(left=left)
    left[:, 0] = 0
    return (kept["left"] * right).sum()
loss = forward(torch.randn(2, 3))
loss.backward()
"""


def test_a_piece_that_a_container_holds_becomes_a_slice():
    source = PIECES
    by_slices = "whole = layer(inputs); left, right = whole[:, :2], whole[:, 2:].clone()"
    expected = run(corrected(source, ("left, right = layer(inputs).chunk(2, 1)", by_slices)))
    assert "tensor_split(2, 1)" in failure(written(source)).conflicts[0].advice
    with track(fix=True) as tracker:
        repaired = run(written(source))
    torch.testing.assert_close(repaired["loss"], expected["loss"])
    torch.testing.assert_close(repaired["layer"].weight.grad, expected["layer"].weight.grad)
    assert "left, right = layer(inputs).tensor_split(2, 1)" in tracker.report.diff
