"""A LightningCLI project. Only config.yaml mentions the guard. It needs `pip install "jsonargparse[signatures]"`.

python train.py fit --config config.yaml
python train.py fit --config config.yaml --trainer.callbacks.fix=true
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class GatedRegressor(L.LightningModule):
    def __init__(self, width: int = 32):
        super().__init__()
        self.value = nn.Linear(8, width)
        self.gate = nn.Linear(8, width)
        self.readout = nn.Linear(width, 1)

    def training_step(self, batch):
        inputs, targets = batch
        hidden = self.gate(inputs).sigmoid()
        hidden *= self.value(inputs)
        loss = nn.functional.mse_loss(self.readout(hidden), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def train_dataloader(self):
        inputs = torch.randn(320, 8)
        return DataLoader(TensorDataset(inputs, inputs.sum(dim=1, keepdim=True)), batch_size=16)


if __name__ == "__main__":
    LightningCLI(GatedRegressor)
