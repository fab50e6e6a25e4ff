"""A YOLO-style detector with `inplace=True` all over. Do the ReLUs have to lose it?

No. The dropout in the head is at fault, and the ReLUs stay in place under --fix.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_inplace import InplaceGuard


def stage(channels_in, channels_out):
    return nn.Sequential(nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2))


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(stage(1, 8), stage(8, 16), nn.Flatten())
        self.head = nn.Sequential(
            nn.Linear(16 * 4 * 4, 64),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2, inplace=True),
            nn.Linear(64, 4),
        )

    def training_step(self, batch):
        images, boxes = batch
        predicted = self.head(self.backbone(images)).sigmoid()
        loss = nn.functional.mse_loss(predicted, boxes)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def bright_squares(count=320):
    """Noisy images with one square each, and its box as top, left, bottom and right."""
    images, corners = 0.1 * torch.randn(count, 1, 16, 16), torch.randint(12, (count, 2))
    for image, (top, left) in zip(images, corners, strict=True):
        image[0, top : top + 4, left : left + 4] = 1
    return DataLoader(TensorDataset(images, torch.cat([corners, corners + 4], dim=1) / 16), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="patch the fault and train on")
    guard = InplaceGuard(fix=parser.parse_args().fix)
    L.seed_everything(0)
    L.Trainer(max_epochs=1, log_every_n_steps=5, callbacks=[guard]).fit(Detector(), bright_squares())
