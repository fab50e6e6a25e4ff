"""The `lightning-inplace` command."""
