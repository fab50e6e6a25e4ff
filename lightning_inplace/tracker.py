"""`track` and `Tracker` under their released path."""

from lightning_inplace.integrations.plain import Tracker, track

__all__ = ["Tracker", "track"]
