"""The Lightning callback. Saved LightningCLI configs name its path."""
