"""A point-cloud transformer with nine in-place dropouts. Which of them break backward?

Only those after a ReLU, which keeps its output. The other six are safe, and stay in place under --fix.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_inplace import InplaceGuard


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, num_heads=4, batch_first=True)
        self.attention_dropout = nn.Dropout(0.1, inplace=True)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * width)
        self.relu = nn.ReLU()
        self.hidden_dropout = nn.Dropout(0.1, inplace=True)
        self.project = nn.Linear(2 * width, width)
        self.output_dropout = nn.Dropout(0.1, inplace=True)

    def forward(self, x):
        query = self.attention_norm(x)
        attended, _ = self.attention(query, query, query, need_weights=False)
        x = x + self.attention_dropout(attended)
        hidden = self.relu(self.expand(self.mlp_norm(x)))
        hidden = self.hidden_dropout(hidden)
        return x + self.output_dropout(self.project(hidden))


class ShapeClassifier(L.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Linear(3, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.classify = nn.Linear(width, 3)

    def training_step(self, batch):
        clouds, labels = batch
        logits = self.classify(self.blocks(self.embed(clouds)).mean(dim=1))
        loss = nn.functional.cross_entropy(logits, labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def stretched_clouds(count=960):
    """Clouds of 24 points, each labelled with the axis along which it is stretched."""
    labels = torch.randint(3, (count,))
    stretch = 1 + 2 * nn.functional.one_hot(labels, 3)
    return DataLoader(TensorDataset(torch.randn(count, 24, 3) * stretch[:, None], labels), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="patch the fault and train on")
    guard = InplaceGuard(fix=parser.parse_args().fix)
    L.seed_everything(0)
    L.Trainer(max_epochs=1, log_every_n_steps=5, callbacks=[guard]).fit(ShapeClassifier(), stretched_clouds())
