"""A Hydra project. Only config.yaml mentions the guard. It needs `pip install hydra-core`.

python train.py
python train.py guard.fix=true
"""

import hydra
import lightning as L
import torch
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(L.LightningModule):
    def __init__(self, code_size, noise):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, code_size), nn.Tanh())
        self.decoder = nn.Linear(code_size, 16)
        self.noise = noise

    def training_step(self, signals):
        code = self.encoder(signals)
        code.add_(torch.randn_like(code), alpha=self.noise)
        loss = nn.functional.mse_loss(self.decoder(code), signals)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def train(config):
    L.seed_everything(config.seed)
    waves = torch.sin(torch.linspace(0, 6, 16) + 6 * torch.rand(320, 1))
    trainer = L.Trainer(**config.trainer, callbacks=[instantiate(config.guard)])
    trainer.fit(Autoencoder(**config.model), DataLoader(waves, batch_size=16))


if __name__ == "__main__":
    train()
