"""A test that passes under `pytest`, although the padding is never zeroed. It fails under `pytest --inplace`."""

import torch
from torch import nn


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden[tokens == 0].zero_()
        return hidden.sum(dim=1)


def test_the_embedding_gets_a_gradient():
    pooler = Pooler()
    pooler(torch.tensor([[3, 5, 0, 0]])).sum().backward()
    assert pooler.embed.weight.grad.any()
