"""The four models. Each can have one `+=` at fault, so that the cost of a repair can be measured."""

import torch
from torch import nn


class Gate(nn.Module):
    faulty = False

    def forward(self, x):
        gate = x.sigmoid()
        if not self.faulty:
            return gate + x
        gate += x
        return gate


def mlp():
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(True), nn.Linear(64, 64), Gate(), nn.Linear(64, 10))
    return net, torch.randn(32, 32)


class UnrolledGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_input, self.from_state = nn.Linear(32, 192), nn.Linear(64, 192)
        self.gate, self.head = Gate(), nn.Linear(64, 10)

    def forward(self, sequence):
        state = sequence.new_zeros(len(sequence), 64)
        for item in sequence.unbind(1):
            (reset, update, new), old = self.from_input(item).chunk(3, 1), self.from_state(state).chunk(3, 1)
            reset, update = (reset + old[0]).sigmoid(), (update + old[1]).sigmoid()
            state = torch.lerp((new + reset * old[2]).tanh(), state, update)
        return self.head(self.gate(state))


def gru():
    return UnrolledGru(), torch.randn(16, 50, 32)


class Residual(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.first = nn.Sequential(nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width))
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width))
        self.skip = nn.Conv2d(before, width, 1, stride) if stride > 1 else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += self.skip(x)
        return self.relu(out)


def resnet():
    """ResNet-20."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [Residual(before, width) for before, width in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True)]
    head = [Gate(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, *blocks, *head), torch.randn(32, 3, 32, 32)


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    net = nn.Sequential(nn.Embedding(1000, 256), *layers, Gate(), nn.Flatten(), nn.Linear(64 * 256, 10))
    return net, torch.randint(1000, (8, 64))


# With the steps in one turn.
MODELS = {"tiny MLP": (mlp, 40), "GRU loop": (gru, 4), "ResNet": (resnet, 1), "transformer": (transformer, 1)}
