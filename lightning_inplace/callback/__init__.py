"""Released import paths. Saved LightningCLI configs and pickled guards name them."""
