"""A chatbot adds a dimension to its encoder's output with `unsqueeze_`. No value changes, so why does backward fail?

A change of shape counts as a write, and the Tanh has kept that tensor.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_inplace import InplaceGuard


class Chatbot(L.LightningModule):
    def __init__(self, words=30, width=32):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.encoder = nn.GRU(width, width)
        self.bridge = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.decoder = nn.GRU(width, width)
        self.to_words = nn.Linear(width, words)

    def training_step(self, batch):
        prompt, reply = (sentences.T for sentences in batch)
        states, _ = self.encoder(self.embed(prompt))
        context = self.bridge(states[-1])
        context.unsqueeze_(0)  # the decoder wants (layers, batch, width)
        decoded, _ = self.decoder(self.embed(reply[:-1]), context)
        loss = nn.functional.cross_entropy(self.to_words(decoded).flatten(0, 1), reply[1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def echoes(count=320):
    """Each reply is its prompt backwards."""
    prompts = torch.randint(30, (count, 5))
    return DataLoader(TensorDataset(prompts, prompts.flip(1)), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="patch the fault and train on")
    guard = InplaceGuard(fix=parser.parse_args().fix)
    L.seed_everything(0)
    L.Trainer(max_epochs=1, log_every_n_steps=5, callbacks=[guard]).fit(Chatbot(), echoes())
