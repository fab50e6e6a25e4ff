"""What decides whether a write could be done on a copy, or out of place, with the same result."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_inplace._torch.state import any_autocast_is_on
from lightning_inplace._torch.tensors import has_history, is_dense


class WriteTraits(NamedTuple):
    """They can differ between two executions of one line, so an edit must hold for each that is known."""

    copy_keeps_graph: bool = False  # a copy of the target would carry the same gradient
    keeps_dtype: bool = False  # the out-of-place form would give the target's dtype
    is_plain: bool = False  # besides, the target is contiguous and autocast is off


def traits_of(target: Tensor, arguments: Iterable[object]) -> WriteTraits:
    copy_keeps_graph = not target.requires_grad or (torch.is_grad_enabled() and has_history(target))
    keeps_dtype = is_dense(target)
    for each in arguments:
        if each is not target and isinstance(each, (float, complex, Tensor)):
            keeps_dtype = keeps_dtype and _keeps_dtype(target, each)
    is_plain = keeps_dtype and target.is_contiguous() and not any_autocast_is_on()
    return WriteTraits(copy_keeps_graph, keeps_dtype, is_plain)


def _keeps_dtype(target: Tensor, operand: Any) -> bool:
    if type(operand) is Tensor and operand.dtype is target.dtype:
        return True
    try:
        return torch.result_type(target, operand) == target.dtype
    except RuntimeError:  # some dtypes, such as float8, are never promoted
        return False
