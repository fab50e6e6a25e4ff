"""Names the lines behind PyTorch's in-place autograd error, finds the edit, and can repair the run.

PYTEST_DONT_REWRITE: this word keeps pytest from warning that the package of a plugin was imported before it started.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_inplace.callback.guard import InplaceGuard
    from lightning_inplace.errors import InplaceError, InplaceWarning
    from lightning_inplace.integrations.plain import track
    from lightning_inplace.repair.outside import copy_saved_tensors
    from lightning_inplace.report import Report

__all__ = ["InplaceError", "InplaceGuard", "InplaceWarning", "Report", "copy_saved_tensors", "track"]

# Loaded on first use: TensorBoard and every Trainer import this package through entry points.
_HOMES = {
    "InplaceError": "errors",
    "InplaceGuard": "callback.guard",
    "InplaceWarning": "errors",
    "Report": "report",
    "copy_saved_tensors": "repair.outside",
    "track": "integrations.plain",
}


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext lightning_inplace` calls."""
    shell.register_magics(import_module(f"{__name__}.integrations.ipython").InplaceMagics)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
