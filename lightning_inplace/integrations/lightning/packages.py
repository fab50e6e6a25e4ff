"""The classes of Lightning, from whichever of its two packages the user has imported.

We import neither, since that adds warning filters and log handlers.
"""

import sys
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lightning_inplace.integrations.import_hook import after_import

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    LightningModule = Any
    Trainer = LightningModule

    class _Base:
        """Python cannot add bases to a class whose only base is `object`."""

    class Callback(_Base):
        """A callback for the Trainer of each package, from the moment that the package is imported."""

    def _inherit_from(package: str) -> None:
        Callback.__bases__ += (sys.modules[package].Callback,)

    _installed = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
    if not _installed:
        raise ModuleNotFoundError("InplaceGuard needs lightning or pytorch-lightning. `track` needs neither.")
    for _name in _installed:
        after_import([_name], partial(_inherit_from, _name))


__all__ = ["Callback", "LightningModule", "Trainer"]
