"""Lightning comes in two packages, and either is enough."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")
_RANK_ZERO = "lightning_utilities.core.rank_zero"


def _import_installed() -> list[Any]:
    """Whichever is imported last takes over the logger of their messages, so the user's own is put back."""
    users_logger = getattr(sys.modules.get(_RANK_ZERO), "log", None)
    has_chosen = any(sys.modules.get(name) for name in _PACKAGES)
    installed = [import_module(name) for name in _PACKAGES if find_spec(name.partition(".")[0])]
    if not installed:
        raise ModuleNotFoundError("InplaceGuard needs lightning or pytorch-lightning. `track` needs neither.")
    if has_chosen:
        vars(sys.modules[_RANK_ZERO])["log"] = users_logger
    return installed[::-1]


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    _installed = _import_installed()
    LightningModule, Trainer = _installed[0].LightningModule, _installed[0].Trainer

    class Callback(*(package.Callback for package in _installed)):
        """A callback for the Trainer of each package that is installed."""


__all__ = ["Callback", "LightningModule", "Trainer"]
