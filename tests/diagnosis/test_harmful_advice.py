"""Programs on which the obvious edit ends the error and trains the wrong thing."""

import pytest
import torch
from following import corrected, edits_in, failure, followed, outcome, run, written
from support import needs_indexing

from lightning_inplace import track

UNDETACHED_FAKES = """
painter, judge = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)), nn.Linear(3, 1)
for_painter, for_judge = torch.optim.SGD(painter.parameters(), 0.1), torch.optim.SGD(judge.parameters(), 0.1)
seen = []
for _ in range(3):
    for_painter.zero_grad()
    forged = painter(torch.randn(8, 2))
    for _ in range({judge_steps}):
        for_judge.zero_grad()
        judge_loss = judge(forged).mean() - judge(torch.randn(8, 3)).mean()
        judge_loss.backward()
        for_judge.step()
    painter_loss = -judge(forged).mean()
    painter_loss.backward()
    for_painter.step()
    seen.append(painter_loss.item())
"""

MODEL = """
model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
seen = []
"""
UPDATE = """
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    seen.append(loss.item())
"""

LAST_OUTPUT = """
last = torch.zeros(5, 2)
for _ in range(3):
    now = model(torch.randn(5, 3))
    loss = nn.functional.mse_loss(now, last)
    last = now"""

CACHED_WITH_DECAY = """
inputs = torch.randn(6, 3)
guesses = model(inputs)
for row in range(3):
    decay = sum(weight.square().sum() for weight in model.parameters())
    loss = guesses[row].square().mean() + 0.01 * decay"""

QUEUE = """
queue = torch.randn(4, 2)
for _ in range(3):
    codes = model(torch.randn(2, 3))
    queue = torch.cat([codes, queue])[:4]
    loss = (codes @ queue.T).logsumexp(1).mean()"""

NEVER_CLEARED = """
chances = []
for _ in range(3):
    for _ in range(2):
        chances.append(model(torch.randn(3)).log_softmax(0)[0])
    loss = -torch.stack(chances).sum()"""

GRADIENT_PENALTY = """
for _ in range(3):
    inputs = torch.randn(5, 3, requires_grad=True)
    scores = model(inputs)
    (slope,) = torch.autograd.grad(scores.sum(), inputs)
    loss = scores.mean() + slope.square().mean()"""


def assert_leads_to(source, *replacements):
    path = written(source)
    expected = outcome(corrected(source, *replacements))
    torch.testing.assert_close(outcome(followed(path, failure(path))), expected, rtol=0, atol=0)


@pytest.mark.parametrize("judge_steps", [1, 2])
def test_the_detach_goes_into_the_discriminators_loss(judge_steps):
    source = UNDETACHED_FAKES.format(judge_steps=judge_steps)
    assert_leads_to(source, ("judge_loss = judge(forged)", "judge_loss = judge(forged.detach())"))


@pytest.mark.parametrize(
    ("loop", "old", "new"),
    [
        (LAST_OUTPUT, "last = now", "last = now.detach()"),
        (CACHED_WITH_DECAY, "guesses[row]", "model(inputs)[row]"),
        pytest.param(QUEUE, "[codes, queue]", "[codes, queue.detach()]", marks=needs_indexing),
    ],
    ids=["a name that now holds a fresh tensor", "weight decay is no other use", "a transposed queue"],
)
def test_the_fresh_part_of_the_loss_still_trains(loop, old, new):
    assert_leads_to(MODEL + loop + UPDATE, (old, new))


@pytest.mark.parametrize(
    ("loop", "words"),
    [pytest.param(NEVER_CLEARED, "empty it", marks=needs_indexing), (GRADIENT_PENALTY, "create_graph=True")],
)
def test_no_edit_is_spelled_out_where_a_detach_would_be_wrong(loop, words):
    advice = failure(written(MODEL + loop + UPDATE)).conflicts[0].advice
    assert words in advice
    assert not edits_in(advice)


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
    assert not edits_in(failure(written(source)).conflicts[0].advice)
    with track(fix=True) as tracker:
        repaired = run(written(source))
    torch.testing.assert_close(repaired["loss"], expected["loss"])
    torch.testing.assert_close(repaired["layer"].weight.grad, expected["layer"].weight.grad)
    assert "left, right = layer(inputs).tensor_split(2, 1)" in tracker.report.diff


def test_a_line_that_would_draw_other_data_says_so():
    loop = "guesses = model(torch.randn(6, 3))\nfor row in range(3):\n    loss = guesses[row].square().mean()"
    assert "draws new data" in failure(written(MODEL + loop + UPDATE)).conflicts[0].advice
