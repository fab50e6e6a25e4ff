"""A model that needs a patch of every action. every-patch-format-1.json names its lines, so they must not move."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F


def gate(hidden, fixed):
    hidden = hidden.sigmoid()
    if fixed:
        return hidden * 2
    hidden *= 2
    return hidden


class EveryPatch(L.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.3, inplace=not fixed))
        self.gate = torch.compile(gate, backend="eager")

    def training_step(self, batch, batch_idx):
        x, y = batch
        hidden = self.body(x)
        x = x + 1 if self.fixed else x.add_(1)
        left, right = (hidden * x).chunk(2, 1)
        left = F.relu(left, inplace=not self.fixed)
        return F.mse_loss(self.gate(torch.cat([left, right], 1), self.fixed), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
