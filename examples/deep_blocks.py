"""A script with no fault, whose activations take most of its memory.

Run `lightning-inplace deep_blocks.py`, and then `lightning-inplace show inplace` to see its peak and what would lower
it. It needs about 2 GiB. On Linux, `ulimit -d 1100000` makes it run out.
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand, self.act, self.shrink = nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)

    def forward(self, x):
        return x + self.shrink(self.act(self.expand(x)))


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(8))
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


torch.manual_seed(0)
model = Regressor()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    inputs = torch.randn(32768, 64)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
