"""A GAN that learns a ring of points. One score of the fakes feeds both losses, and the discriminator steps first.

lightning-inplace solve examples/gan.py
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def ring(count):
    angles = 2 * torch.pi * torch.rand(count)
    return 2 * torch.stack([angles.cos(), angles.sin()], dim=1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    generator, discriminator = network(4, 2), network(2, 1)
    g_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.99))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), 2e-3, betas=(0.5, 0.99))
    for step in range(steps):
        fakes = generator(torch.randn(128, 4))
        fake_scores = discriminator(fakes)
        d_loss = softplus(-discriminator(ring(128))).mean() + softplus(fake_scores).mean()
        d_optimizer.zero_grad()
        d_loss.backward(retain_graph=True)
        d_optimizer.step()

        g_loss = softplus(-fake_scores).mean()
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
        if step % 100 == 99:
            print(f"step {step + 1}: the fakes lie {fakes.norm(dim=1).mean():.2f} from the centre, and the ring at 2")


if __name__ == "__main__":
    main()
