"""Applies a patch from outside the model's source, with no guard. Pickled modules name this file's functions."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Module, Parameter

from lightning_inplace._torch.copying import copy_of
from lightning_inplace._torch.tensors import base_of, version_of
from lightning_inplace.errors import version_message

ModuleT = TypeVar("ModuleT", bound=Module)


def copy_saved_tensors(module: ModuleT) -> ModuleT:
    """Makes `module.forward` save copies for backward, so that later in-place writes do no harm. Returns `module`.

    Parameters are not copied: changing one before backward still raises, since only the author can say which weights
    were meant. The module can be pickled and deep-copied, and its `state_dict` is unchanged.

    Example:
        >>> copy_saved_tensors(model.get_submodule("encoder.act"))
    """
    if not isinstance(module, Module):
        raise TypeError(f"copy_saved_tensors takes a torch.nn.Module, not {type(module).__name__}")
    if getattr(module.forward, "func", None) is not _run_with_copies:
        module.forward = update_wrapper(partial(_run_with_copies, module.forward), module.forward)
    return module


def _run_with_copies(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with saved_tensors_hooks(_pack, _unpack):
        return forward(*args, **kwargs)


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    if isinstance(tensor, Parameter):
        return tensor, version_of(tensor)
    kept = tensor.detach() if isinstance(base_of(tensor), Parameter) else copy_of(tensor)
    return kept, version_of(kept)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Saved-tensor hooks switch off PyTorch's version check, so it is made here."""
    tensor, version = packed
    if version_of(tensor) != version:
        raise RuntimeError(version_message(tensor.type(), tensor.shape, version_of(tensor), version))
    return tensor
