"""An actor-critic in a plain loop. The actor's loss runs back into the critic, whose weights have already stepped.

No copy can mend that, so even `fix=True` patches nothing. `lightning-inplace solve` finds the edit.
"""

import torch
from torch import nn
from torch.distributions import Categorical

from lightning_inplace import track

DOORS = 4


def network(outputs):
    return nn.Sequential(nn.Linear(DOORS, 32), nn.Tanh(), nn.Linear(32, outputs))


def train():
    """Each episode is one choice of a door. The door with the strongest hint pays 1, and the others nothing."""
    actor, critic = network(DOORS), network(1)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=0.02)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.02)
    mean_rewards = []
    for hints in torch.randn(60, 128, DOORS):
        policy = Categorical(logits=actor(hints))
        door = policy.sample()
        reward = (door == hints.argmax(dim=1)).float()
        advantage = reward - critic(hints).squeeze(1)
        actor_loss = -(policy.log_prob(door) * advantage).mean()

        critic_optimizer.zero_grad()
        advantage.square().mean().backward(retain_graph=True)
        critic_optimizer.step()

        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()
        mean_rewards.append(reward.mean().item())
    return mean_rewards


if __name__ == "__main__":
    torch.manual_seed(0)
    with track(fix=True, steps=10, dirpath="inplace"):
        rewards = train()
    print(f"The mean reward rose from {rewards[0]:.2f} to {rewards[-1]:.2f} in {len(rewards)} steps.")
