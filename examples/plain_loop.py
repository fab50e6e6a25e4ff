"""A plain PyTorch loop under `track`, with no Lightning. A residual is added with `+=` to what a ReLU has kept."""

import argparse

import torch
from torch import nn

from lightning_inplace import track


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.linear(x))
        out += x
        return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="repair the fault and train on")
    fix = parser.parse_args().fix
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), Residual(64), Residual(64), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    with track(model, fix=fix, steps=10, dirpath="inplace") as tracker:
        for inputs in torch.randn(20, 32, 8):
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(tracker.report)
