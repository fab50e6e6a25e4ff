"""A class that pickled guards name."""

from lightning_inplace.integrations.lightning.handover import Handover

__all__ = ["Handover"]
