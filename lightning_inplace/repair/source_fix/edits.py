"""An edit to the user's source, as plain data."""

from dataclasses import dataclass
from enum import Enum, auto

from lightning_inplace.diagnosis.source import Span


class NoEdit(Exception):
    """Why no edit is sure to be right."""


class Change(Enum):
    """Several changes to one node are made in this order."""

    SET_FALSE = auto()
    DROP_UNDERSCORE = auto()  # x.mul_(y) -> x.mul(y)
    CLONE = auto()
    CLONE_UNLESS_NONE = auto()
    EXPAND = auto()  # x += y -> x = x + y
    BIND = auto()  # an expression statement gets `text = ` in front
    INSERT_BEFORE = auto()
    INSERT_AFTER = auto()


@dataclass(frozen=True)
class Edit:
    file: str
    span: Span
    change: Change
    text: str = ""
