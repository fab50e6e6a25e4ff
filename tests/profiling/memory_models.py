"""Small models whose peaks lie in different places, and a loop to train them."""

from collections import OrderedDict

import torch
from allocations import peak_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_inplace import track


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.up, self.act, self.down = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        hidden = self.down(self.act(self.up(self.norm(self.mix(x).permute(0, 2, 3, 1)))))
        return x + (self.scale * hidden).permute(0, 3, 1, 2)


def mlp():
    return nn.Sequential(*(Block(32) for _ in range(6))), (2048, 32), torch.optim.SGD


def convnext():
    stem = nn.Conv2d(3, 16, 2, stride=2)
    return nn.Sequential(stem, *(ConvNeXtBlock(16) for _ in range(4))), (8, 3, 32, 32), torch.optim.AdamW


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 4), (8, 64, 32), torch.optim.AdamW


def wide():
    return nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 256)), (4, 1024), torch.optim.AdamW


def leaky():
    layers = (each for _ in range(5) for each in (nn.Linear(64, 64), nn.LeakyReLU()))
    return nn.Sequential(*layers, nn.Linear(64, 1)), (4096, 64), torch.optim.SGD


def normalised():
    layers = (each for _ in range(4) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ELU()))
    return nn.Sequential(*layers), (16, 8, 32, 32), torch.optim.Adam


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (each for _ in range(2) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)))
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x)


def residual():
    named = OrderedDict((name, ResidualBlock()) for name in ("low", "middle", "high", "top"))
    return nn.Sequential(named), (16, 8, 32, 32), torch.optim.SGD


def train(model, shape, make_optimizer, steps=3):
    optimizer = make_optimizer(model.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(shape)).square().mean().backward()
        optimizer.step()


def report_of(build, **options):
    model, *rest = build()
    with track(model, **options) as tracker:
        train(model, *rest)
    return tracker.report


def true_peak(build, saving=None):
    """By torch.profiler, in an untracked run that has the saving applied."""

    def work():
        model, *rest = build()
        for module in map(model.get_submodule, saving.modules if saving else ()):
            if saving.action == "inplace":
                module.inplace = True
            else:
                module.forward = checkpointed(module.forward)
        train(model, *rest)

    return peak_of(work)


def checkpointed(forward):
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)
