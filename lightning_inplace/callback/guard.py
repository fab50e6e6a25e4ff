"""The guard under the path that LightningCLI has written into users' configs."""

from lightning_inplace.integrations.lightning.guard import CHECKPOINT_KEY, EnvironmentGuard, InplaceGuard

__all__ = ["CHECKPOINT_KEY", "EnvironmentGuard", "InplaceGuard"]
