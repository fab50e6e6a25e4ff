"""A lane detector passes messages down its feature map, row by row. How is that written without an error?

Assigning to a row overwrites the map that the ReLU has kept, and --fix patches that. The cure that people try is
`add_`, which --add shows. The error goes away, but indexing with a list makes a copy, so the messages are lost and
their layer never learns. That gets a warning, and no patch: only the author knows what was meant.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_inplace import InplaceGuard


class LaneDetector(L.LightningModule):
    def __init__(self, use_add=False):
        super().__init__()
        self.use_add = use_add
        self.encoder = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU())
        self.downward = nn.Conv2d(8, 8, (1, 5), padding=(0, 2))
        self.segment = nn.Conv2d(8, 1, 1)

    def forward(self, images):
        features = self.encoder(images)
        for row in range(1, features.shape[2]):
            message = self.downward(features[:, :, [row - 1]]).relu()
            if self.use_add:
                features[:, :, [row]].add_(message)
            else:
                features[:, :, [row]] = features[:, :, [row]] + message
        return self.segment(features)

    def training_step(self, batch):
        images, lanes = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(images), lanes)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def worn_lanes(count=320):
    """One upright lane in each image, with half of its paint worn off."""
    lanes = nn.functional.one_hot(torch.randint(16, (count, 1, 1)), 16).expand(-1, -1, 8, -1).float()
    images = lanes * (torch.rand_like(lanes) < 0.5) + 0.1 * torch.randn_like(lanes)
    return DataLoader(TensorDataset(images, lanes), batch_size=16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="patch the fault and train on")
    parser.add_argument("--add", action="store_true", help="pass messages with add_, which loses them")
    args = parser.parse_args()
    L.seed_everything(0)
    trainer = L.Trainer(max_epochs=1, log_every_n_steps=5, callbacks=[InplaceGuard(fix=args.fix)])
    trainer.fit(LaneDetector(use_add=args.add), worn_lanes())
