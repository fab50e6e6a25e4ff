"""A question-answering model shifts its labels with `+=`. They need no gradient, so why does backward fail?

The loss keeps its labels, and start and end are views of one tensor, so a write to either counts against both.
The line also changes the data set itself, again in every epoch. Under --fix the write is undone after each step.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_inplace import InplaceGuard

QUESTION_LENGTH, PASSAGE_LENGTH = 4, 12
OPENING_QUOTE, CLOSING_QUOTE = 0, 1


class SpanReader(L.LightningModule):
    def __init__(self, words=50, width=32):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.reader = nn.GRU(width, width, batch_first=True)
        self.boundaries = nn.Linear(width, 2)

    def training_step(self, batch):
        tokens, spans = batch
        states, _ = self.reader(self.embed(tokens))
        logits = self.boundaries(states)
        loss = 0
        for side in range(2):  # start, then end
            position = spans[side]
            position += QUESTION_LENGTH  # spans count from the passage, which follows the question
            loss = loss + nn.functional.cross_entropy(logits[:, :, side], position)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def quoted_answers(batches=10, size=16):
    """Batches that are made once and kept in memory. The answer is the part of the passage between quotes."""
    made = []
    for _ in range(batches):
        tokens = torch.randint(2, 50, (size, QUESTION_LENGTH + PASSAGE_LENGTH))
        starts = torch.randint(PASSAGE_LENGTH - 3, (size,))
        ends = starts + torch.randint(1, 4, (size,))
        tokens[range(size), QUESTION_LENGTH + starts] = OPENING_QUOTE
        tokens[range(size), QUESTION_LENGTH + ends] = CLOSING_QUOTE
        made.append((tokens, torch.stack([starts, ends])))
    return DataLoader(made, batch_size=None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="patch the fault and train on")
    guard = InplaceGuard(fix=parser.parse_args().fix)
    L.seed_everything(0)
    L.Trainer(max_epochs=3, log_every_n_steps=5, callbacks=[guard]).fit(SpanReader(), quoted_answers())
