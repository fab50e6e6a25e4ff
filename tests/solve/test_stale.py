"""Each edit for stale weights or graphs must train as hand-corrected code does, or be offered only as a choice."""

import runpy

import pytest
from following import written
from solving import assert_trains_like, solve, source_after
from stale_programs import (
    ACTOR_CRITIC,
    CACHED_WITH_DECAY,
    GAN,
    GRADIENT_PENALTY,
    LAST_OUTPUT,
    MODEL,
    NEVER_CLEARED,
    PENALTY,
    QUEUE,
    RECURRENT,
    STATE_IN_A_MODULE,
    UNDETACHED_FAKES,
    UNROLLED,
    UPDATE,
)
from support import needs_indexing

slow = pytest.mark.slow
NEW_VERDICT = ("-verdict.mean()", "-judge(forged).mean()")
# Each forward pass of this judge changes its state and draws a mask.
RESTLESS_JUDGE = "nn.utils.spectral_norm(nn.Linear(3, 5)), nn.Dropout(0.3), nn.Tanh()"
CLIPPING = "    for_judge.step()\n    for weight in judge.parameters():\n        weight.data.clamp_(-0.2, 0.2)\n"

ONE_SCORE_FOR_BOTH = """
coder, critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), nn.Linear(2, 1)
for_coder, for_critic = torch.optim.Adam(coder.parameters(), 0.1), torch.optim.Adam(critic.parameters(), 0.1)
seen = []

def descend(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()
    seen.append(loss.item())

for rows in torch.randn(4, 8, 3):
    code = coder(rows)
    score = critic(code)
    descend(for_coder, (score - 1).square().mean(), retain_graph=True)
    descend(for_critic, score.square().mean())
"""

AVERAGED_TOO_SOON = """
for _ in range(3):
    loss = model(torch.randn(5, 3)).square().mean()
    with torch.no_grad():
        model[2].weight.mul_(0.9)"""

TWO_HEADS = """
inputs = torch.randn(5, 3)
for _ in range(3):
    optimizer.zero_grad()
    both = model(inputs)
    both[:, 0].square().mean().backward()
    loss = both[:, 1].abs().mean()
    loss.backward()
    optimizer.step()
    seen.append(loss.item())
"""

PROXIMAL = """
start = model[2].weight.square()
for _ in range(3):
    loss = model(torch.randn(5, 3)).square().mean() + (model[2].weight.square() - start).square().sum()"""

NEVER_ZEROED = """
loss = 0
for _ in range(3):
    for inputs in torch.randn(2, 5, 3):
        loss = loss + model(inputs).square().mean()"""

REPLAY = """
import collections
actor, critic = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(2, 1)
for_critic = torch.optim.SGD(critic.parameters(), 0.1)
memory, seen = collections.deque(maxlen=4), []
for _ in range(6):
    action = actor(torch.randn(3))
    memory.append((action, torch.randn(1)))
    actions, rewards = map(torch.stack, zip(*memory))
    loss = (critic(actions) - rewards).square().mean()
    for_critic.zero_grad()
    loss.backward()
    for_critic.step()
    seen.append(loss.item())
"""

BY_HAND = """
model, seen = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), []
inputs = torch.randn(5, 3)
hidden = model[0](inputs)
for _ in range(4):
    loss = model[1](hidden.tanh()).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
    seen.append(loss.item())
"""

UNDER_LIGHTNING = """
import lightning as L

class Reader(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRU(2, 2), None

    def training_step(self, rows):
        guesses, self.state = self.cell(rows, self.state)
        seen.append(guesses.sum().item())
        return (guesses - rows).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

from lightning_inplace import InplaceGuard
model, seen = Reader(), []
trainer = L.Trainer(max_epochs=1, accelerator="cpu", callbacks=[InplaceGuard()], logger=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(15, 2), batch_size=3))
"""

TRAINED_LATER = """
coder, head = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 1)
optimizer, rows, seen = torch.optim.SGD(head.parameters(), 0.1), torch.randn(5, 3), []
for epoch in range(2):
    if epoch:
        optimizer.add_param_group({"params": coder.parameters()})
    codes = coder(rows)
    for _ in range(8):
        loss = head(codes).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
"""

WIDTH_FROM_THE_CONSTRUCTOR = """
class Bump(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_width = nn.Parameter(torch.zeros(3))
        self.width = self.log_width.exp()

    def forward(self, inputs):
        return inputs / self.width

model = Bump()
optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
for _ in range(3):
    loss = model(torch.randn(5, 3)).square().mean()"""

IN_METHODS = """
class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.painter, self.judge = nn.Sequential(nn.Linear(2, 3), nn.Tanh()), nn.Linear(3, 1)

    def judge_backward(self):
        self.judge(self.fake).square().mean().backward()

    def painter_backward(self):
        (loss := (self.judge(self.fake) - 1).square().mean()).backward()
        seen.append(loss.item())

    def update(self):
        self.fake = self.painter(torch.randn(4, 2))
        for_judge.zero_grad()
        self.judge_backward()
        for_judge.step()
        for_painter.zero_grad()
        self.painter_backward()
        for_painter.step()

model, seen = Pair(), []
for_painter, for_judge = (torch.optim.SGD(each.parameters(), 0.1) for each in model.children())
for _ in range(3):
    model.update()
"""

PEERS = """
peers, seen = nn.ModuleList(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)) for _ in range(3)), []
optimizers = [torch.optim.Adam(peer.parameters(), 0.1) for peer in peers]
for rows in torch.randn(4, 5, 3):
    outputs = [peer(rows) for peer in peers]
    for i, optimizer in enumerate(optimizers):
        loss = outputs[i].square().mean()
        for j in range(3):
            if i != j:
                loss = loss + (outputs[i] - outputs[j]).square().mean()
        optimizer.zero_grad()
        loss.backward(FLAG)
        optimizer.step()
        seen.append(loss.item())
"""

MULTIPLIER = """
log_price = nn.Parameter(torch.zeros(()))
for_price = torch.optim.SGD([log_price], 0.1)
for rows in torch.randn(4, 5, 3):
    guesses = model(rows)
    excess = guesses.abs().mean() - 0.1
    price = log_price.exp()
    loss = guesses.square().mean() + price * excess
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    dual = -price * excess
    for_price.zero_grad()
    dual.backward()
    for_price.step()
    seen.append(dual.item())
"""

LAYER_BY_LAYER = """
blocks, seen = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)), []
optimizers = [torch.optim.SGD(block.parameters(), 0.1) for block in blocks]
for hidden in torch.randn(4, 5, 3):
    for block, optimizer in zip(blocks, optimizers):
        hidden = block(hidden)
        loss = hidden.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
"""

CACHED_WHEN_MISSING = """
class Table(nn.Embedding):
    def __init__(self):
        super().__init__(6, 3)
        self.cache = None

    def smoothed(self):
        if self.cache is None:
            self.cache = self.weight.tanh()
        return self.cache

model = Table()
optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
for row in range(4):
    loss = model.smoothed()[row:].square().mean()"""

USED_IN_AN_INNER_LOOP = """
inputs = torch.randn(5, 3)
guesses = model(inputs)
for _ in range(3):
    loss = 0
    for row in range(5):
        loss = loss + guesses[row].square().mean()"""

TWIN_RECORDERS = """
class Recorder:
    def __init__(self, layer):
        self.outputs = []
        layer.register_forward_hook(lambda module, inputs, output: self.outputs.append(output))

teacher = nn.Linear(3, 4).requires_grad_(False)
taught, learnt = Recorder(teacher), Recorder(model[0])
for rows in torch.randn(4, 5, 3):
    teacher(rows)
    loss = model(rows).square().mean()
    loss = loss + sum((ours - theirs).square().mean() for ours, theirs in zip(learnt.outputs, taught.outputs))"""

RUNNING_SCALE = """
scale = 1.0
for rows in torch.randn(4, 5, 3):
    error = model(rows).square().mean()
    scale = 0.9 * scale + 0.1 * error
    loss = error / scale"""

SHARED_TARGET = """
critics = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
first, second = (torch.optim.SGD(each.parameters(), 0.1) for each in critics)
lagging, seen = nn.Sequential(nn.Linear(3, 1), nn.Tanh()), []

def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    seen.append(loss.item())

for rows in torch.randn(4, 5, 3):
    goal = 1 + lagging(rows)
    descend(first, (critics[0](rows) - goal).square().mean())
    descend(second, (critics[1](rows) - goal).square().mean())
"""

CENTRES = """
centres = torch.zeros(2, 2)
for rows in torch.randn(4, 5, 3):
    codes = model(rows)
    loss = (codes - centres[0]).square().mean()
    centres[0] = (centres[0] + codes.mean(0)) / 2"""

SURE = {
    "an advantage": (ACTOR_CRITIC, ("* surprise)", "* surprise.detach())")),
    "a verdict": (GAN, NEW_VERDICT),
    "a gradient penalty": (
        MODEL + GRADIENT_PENALTY + UPDATE,
        ("inputs)\n    loss", "inputs, create_graph=True)\n    loss"),
    ),
    "a second forward pass": (ONE_SCORE_FOR_BOTH, ("for_critic, score.", "for_critic, critic(code.detach()).")),
    "a verdict whose graph was freed": (
        GAN.replace("retain_graph=True", ""),
        ("verdict = judge(forged)", "verdict = judge(forged.detach())"),
        NEW_VERDICT,
    ),
    "a cycle through the painter, which has not stepped": (
        GAN.replace("-verdict.mean()", "-verdict.mean() + painter(forged[:, :2]).square().mean()"),
        NEW_VERDICT,
    ),
    "a restless judge": (GAN.replace("nn.Linear(3, 5), nn.Tanh()", RESTLESS_JUDGE), NEW_VERDICT),
    "a clipped judge": (GAN.replace("    for_judge.step()\n", CLIPPING), NEW_VERDICT),
    "a term whose weight is still zero": (
        GAN.replace("-verdict.mean()", "(_ > 20) * -verdict.mean() + forged.mean()").replace("range(3)", "range(25)"),
        NEW_VERDICT,
    ),
    "a penalty from before the loop": (
        PENALTY.format(flag=""),
        ("0.3 * shrinkage", "0.3 * model.weight.square().sum()"),
    ),
    "weight decay is no comparison": (MODEL + CACHED_WITH_DECAY + UPDATE, ("guesses[row]", "model(inputs)[row]")),
    "a write before backward": (
        MODEL + AVERAGED_TOO_SOON + UPDATE,
        ("    with torch.no_grad():\n        model[2].weight.mul_(0.9)\n", ""),
        ("loss.backward()", "loss.backward(); model[2].weight.data.mul_(0.9)"),
    ),
    "a replay buffer": (REPLAY, ("(action, ", "(action.detach(), ")),
    "a network that is trained later": (TRAINED_LATER, ("head(codes)", "head(coder(rows))")),
    "a value from the constructor": (WIDTH_FROM_THE_CONSTRUCTOR + UPDATE, ("/ self.width", "/ self.log_width.exp()")),
    "fakes in an attribute": (
        IN_METHODS,
        ("self.judge(self.fake).square()", "self.judge(self.fake.detach()).square()"),
    ),
    "peers": (PEERS.replace("FLAG", ""), ("outputs[j]", "outputs[j].detach()")),
    "peers that keep the graph": (PEERS.replace("FLAG", "retain_graph=True"), ("outputs[j]", "outputs[j].detach()")),
    "a Lagrange multiplier": (
        MODEL + MULTIPLIER,
        ("+ price * excess", "+ price.detach() * excess"),
        ("-price * excess", "-price * excess.detach()"),
    ),
    "layer by layer": (LAYER_BY_LAYER, ("block(hidden)", "block(hidden.detach())")),
    "a cache": (CACHED_WHEN_MISSING + UPDATE, ("self.cache is None", "True")),
    "no optimizer": (BY_HAND, ("hidden.tanh()", "model[0](inputs).tanh()")),
    "a result of grad that is only read": (
        MODEL + GRADIENT_PENALTY.replace("slope.square()", "slope.detach().square()") + UPDATE,
        ("inputs)\n    loss", "inputs, retain_graph=True)\n    loss"),
    ),
}
# The first replacement is the likeliest reading, which must be the first choice.
FOR_THE_AUTHOR = {
    "an unrolled state": (
        UNROLLED.format(flag=""),
        ("    for inputs in", "    memory = memory.detach()\n    for inputs in"),
    ),
    "a leak into the generator": (
        UNDETACHED_FAKES.format(judge_steps=1),
        ("judge_loss = judge(forged)", "judge_loss = judge(forged.detach())"),
    ),
    "two losses in one update": (
        MODEL + TWO_HEADS,
        ("square().mean().backward()", "square().mean().backward(retain_graph=True)"),
    ),
    "a judge that steps twice": (
        UNDETACHED_FAKES.format(judge_steps=2),
        ("judge_loss = judge(forged)", "judge_loss = judge(forged.detach())"),
    ),
    "a leak that a new verdict would keep": (
        GAN.replace("    for_painter.zero_grad()\n", "").replace(
            "    real, ", "    for_painter.zero_grad()\n    real, "
        ),
        ("painter_loss = -verdict.mean()", "for_painter.zero_grad(); painter_loss = -judge(forged).mean()"),
    ),
    "a term that trains nothing": (
        GAN.replace("= judge(forged)", "= judge(forged.detach())").replace(
            "-verdict.mean()", "forged.mean() - verdict.mean()"
        ),
        ("- verdict.mean()", "- judge(forged).mean()"),
    ),
    "a state in an object": (
        RECURRENT.format(memory="box.memory", flag=""),
        ("inputs, box.memory", "inputs, box.memory.detach()"),
    ),
    "a state in a dict": (
        RECURRENT.format(memory="store['h']", flag=""),
        ("inputs, store['h']", "inputs, store['h'].detach()"),
    ),
    "a state in a module": (
        STATE_IN_A_MODULE.format(flag="retain_graph=True"),
        ("+ self.trace", "+ self.trace.detach()"),
    ),
    "the last output": (MODEL + LAST_OUTPUT + UPDATE, ("last = now", "last = now.detach()")),
    "a queue": (MODEL + QUEUE + UPDATE, ("[codes, queue]", "[codes, queue.detach()]")),
    "a list": (MODEL + NEVER_CLEARED + UPDATE, ("optimizer.step()", "optimizer.step(); chances.clear()")),
    "the lists of two objects": (
        MODEL + TWIN_RECORDERS + UPDATE,
        ("optimizer.step()", "optimizer.step(); taught.outputs.clear(); learnt.outputs.clear()"),
    ),
    "a sum": (MODEL + NEVER_ZEROED + UPDATE, ("    for inputs in", "    loss = 0\n    for inputs in")),
    "old weights beside new": (MODEL + PROXIMAL + UPDATE, ("- start)", "- start.detach())")),
    "under Lightning": (
        UNDER_LIGHTNING,
        ("rows, self.state)", "rows, None if self.state is None else self.state.detach())"),
    ),
}


def cases(table, quick):
    return [pytest.param(name, marks=[needs_indexing, *[slow] * (index >= quick)]) for index, name in enumerate(table)]


@pytest.mark.parametrize("name", cases(SURE, quick=3))
def test_a_sure_edit_trains_as_corrected_code(name):
    source, *replacements = SURE[name]
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert_trains_like(solved.diffs[0], source, *replacements)


@pytest.mark.parametrize("name", cases(FOR_THE_AUTHOR, quick=2))
def test_only_choices_are_offered_where_intent_decides(name):
    source, *replacements = FOR_THE_AUTHOR[name]
    solved = solve(source)
    assert solved.status == 1, solved.text
    assert solved.names == [f"choice_{number}.diff" for number in (1, 2, 3)][: len(solved.names)] != [], solved.text
    assert_trains_like(solved.diffs[0], source, *replacements)
    assert all(each.evidence.count(". ") >= 1 for each in solved.report.solutions)


@slow
def test_a_forward_pass_is_not_repeated_in_a_loop_that_only_uses_it():
    source = MODEL + USED_IN_AN_INNER_LOOP + UPDATE
    solved = solve(source)
    assert "    guesses = model(inputs)\n    for row in" in source_after(solved.diffs[0]), solved.text
    assert_trains_like(solved.diffs[0], source, ("guesses[row]", "model(inputs)[row]"))


@slow
def test_a_target_from_untrained_networks_is_detached_for_every_loss():
    solved = solve(SHARED_TARGET)
    edit = "1 + lagging(rows)", "(1 + lagging(rows)).detach()"
    assert (solved.names, source_after(solved.diffs[0])) == (["fix.diff"], SHARED_TARGET.replace(*edit)), solved.text


@slow
@needs_indexing
def test_a_table_that_is_updated_after_its_use_keeps_no_graph():
    source = MODEL + CENTRES + UPDATE
    solved = solve(source)
    assert_trains_like(solved.diffs[0], source, ("codes.mean(0)", "codes.mean(0).detach()"))
    variables = runpy.run_path(str(written(source_after(solved.diffs[0]))))
    assert variables["centres"].grad_fn is None


@slow
def test_a_running_average_may_be_a_constant_in_its_own_batch_too():
    source = MODEL + RUNNING_SCALE + UPDATE
    solved = solve(source)
    assert solved.status == 1, solved.text
    assert_trains_like(solved.diffs[-1], source, ("0.1 * error", "0.1 * error.detach()"))


@slow
def test_only_a_needless_retain_graph_is_dropped():
    assert "retain_graph" not in source_after(solve(ACTOR_CRITIC).diffs[0])
    assert "retain_graph" in source_after(solve(GAN).diffs[0])  # both losses still go through the painter


@slow
def test_a_line_that_would_draw_other_data_is_never_a_sure_edit():
    loop = "guesses = model(torch.randn(6, 3))\nfor row in range(3):\n    loss = guesses[row].square().mean()"
    solved = solve(MODEL + loop + UPDATE)
    assert "fix.diff" not in solved.names
    assert "draws new random values" in solved.report.solutions[0].evidence
