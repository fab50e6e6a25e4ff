"""A head on Hugging Face's BERT scales the pooled output in place. The tensor was saved inside the library.

The model is built from a small config, so nothing is downloaded. It needs `pip install transformers`.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertModel

from lightning_inplace import InplaceGuard


class SentenceClassifier(L.LightningModule):
    def __init__(self, temperature=0.5):
        super().__init__()
        config = BertConfig(
            vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
        )
        self.bert = BertModel(config)
        self.classify = nn.Linear(config.hidden_size, 2)
        self.temperature = temperature

    def training_step(self, batch):
        tokens, labels = batch
        pooled = self.bert(tokens).pooler_output
        pooled /= self.temperature
        loss = nn.functional.cross_entropy(self.classify(pooled), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def sentences(count=320):
    """The first word decides the label."""
    tokens = torch.randint(1, 100, (count, 12))
    return DataLoader(TensorDataset(tokens, tokens[:, 0] % 2), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="patch the fault and train on")
    guard = InplaceGuard(fix=parser.parse_args().fix)
    L.seed_everything(0)
    L.Trainer(max_epochs=1, log_every_n_steps=5, callbacks=[guard]).fit(SentenceClassifier(), sentences())
