"""Programs for `solve` to mend. Some are completed by `MODEL` and `UPDATE` of stale_programs.py."""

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

STEM = """\
stem = nn.Linear(3, 3)
optimizers[0].add_param_group({"params": stem.parameters()})
for rows in torch.randn(4, 5, 3):
    hidden = stem(rows)"""

MUTUAL = """
peer = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
model, seen = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), []
for_model, for_peer = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, peer))
for rows in torch.randn(4, 5, 3):
    ours, theirs = model(rows), peer(rows)
    our_loss = (ours - theirs).square().mean()
    their_loss = (theirs - ours).abs().mean()
    for_model.zero_grad()
    our_loss.backward()
    for_model.step()
    for_peer.zero_grad()
    their_loss.backward()
    for_peer.step()
    seen.append(their_loss.item())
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
VALIDATION = "    with torch.no_grad():\n        seen.append(model.smoothed().sum().item())\n"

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
