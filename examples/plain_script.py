"""A plain PyTorch script that knows nothing of this package. It fails under `python`.

Run `lightning-inplace plain_script.py` for the diagnosis, and `lightning-inplace --fix plain_script.py` to train.
"""

import torch
from torch import nn


class GatedRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value, self.head = nn.Linear(8, 64), nn.Linear(8, 64), nn.Linear(64, 1)

    def forward(self, x):
        hidden = torch.sigmoid(self.gate(x))
        hidden *= self.value(x)
        return self.head(hidden)


torch.manual_seed(0)
model = GatedRegressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
losses = []
for inputs in torch.randn(40, 32, 8):
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps.")
