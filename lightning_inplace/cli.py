"""The command's entry point under its released path, which installed scripts import."""

from lightning_inplace.integrations.command.cli import main

__all__ = ["main"]
