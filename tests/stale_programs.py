"""Programs whose loss runs back into stale weights or an old graph. Each notes its losses in `seen`."""

ACTOR_CRITIC = """
policy = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
baseline = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
for_policy, for_baseline = torch.optim.SGD(policy.parameters(), 0.1), torch.optim.SGD(baseline.parameters(), 0.1)
seen = []
for _ in range(3):
    states, returns = torch.randn(8, 5), torch.randn(8, 1)
    surprise = returns - baseline(states)
    value_loss = surprise.square().mean()
    policy_loss = -(policy(states).log_softmax(1)[:, :1] * surprise).mean()
    for_baseline.zero_grad()
    value_loss.backward(retain_graph=True)
    for_baseline.step()
    for_policy.zero_grad()
    policy_loss.backward()
    for_policy.step()
    seen += [value_loss.item(), policy_loss.item()]
"""

GAN = """
painter = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 3))
judge = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
for_painter, for_judge = torch.optim.SGD(painter.parameters(), 0.1), torch.optim.SGD(judge.parameters(), 0.1)
seen = []
for _ in range(3):
    real, forged = torch.randn(8, 3), painter(torch.randn(8, 2))
    verdict = judge(forged)
    judge_loss = verdict.mean() - judge(real).mean()
    for_judge.zero_grad()
    judge_loss.backward(retain_graph=True)
    for_judge.step()
    painter_loss = -verdict.mean()
    for_painter.zero_grad()
    painter_loss.backward()
    for_painter.step()
    seen += [judge_loss.item(), painter_loss.item()]
"""

# `{memory}` is where the state is kept from batch to batch.
RECURRENT = """
class Box:
    pass

box, store = Box(), dict()
cell, head = nn.GRUCell(3, 5), nn.Linear(5, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1)
seen = []
{memory} = torch.zeros(4, 5)
for _ in range(3):
    inputs = torch.randn(4, 3)
    {memory} = cell(inputs, {memory})
    loss = head({memory}).square().mean()
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

UNROLLED = """
cell, head = nn.RNNCell(3, 5), nn.Linear(5, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1)
seen = []
memory = torch.zeros(4, 5)
for _ in range(3):
    sequence = torch.randn(6, 4, 3)
    for inputs in sequence:
        memory = cell(inputs, memory)
    loss = head(memory).square().mean()
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

STATE_IN_A_MODULE = """
class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)
        self.trace = torch.zeros(4, 3)

    def forward(self, inputs):
        self.trace = self.mix(inputs + self.trace).tanh()
        return self.trace

model = Smoother()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
seen = []
for _ in range(3):
    loss = model(torch.randn(4, 3)).square().mean()
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

PENALTY = """
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
seen = []
shrinkage = model.weight.square().sum()
for _ in range(3):
    loss = model(torch.randn(5, 4)).square().mean() + 0.3 * shrinkage
    optimizer.zero_grad()
    loss.backward({flag})
    optimizer.step()
    seen.append(loss.item())
"""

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
