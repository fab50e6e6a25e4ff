"""The exception and the warning that users see."""

from collections.abc import Iterable
from typing import Any

from lightning_inplace.report import Conflict

STANDARD_SENTENCE = "one of the variables needed for gradient computation has been modified by an inplace operation"


class InplaceError(RuntimeError):
    """An in-place write broke the step. `conflicts` names the lines, and `torch_message` is PyTorch's own text."""

    def __init__(self, message: str, conflicts: Iterable[Conflict] = (), torch_message: str = "") -> None:
        super().__init__(message)
        self.conflicts = list(conflicts)
        self.torch_message = torch_message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)


class InplaceWarning(UserWarning):
    """An in-place fault that PyTorch lets through."""
