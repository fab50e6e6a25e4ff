"""An edit to the user's source, as plain data."""

from dataclasses import dataclass
from enum import Enum, auto

from lightning_inplace.origins import installed_package, is_users
from lightning_inplace.source.program import Node, Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.tracking.positions import Span, span_of

# The text of an `EXPAND` edit whose result is cast back, as the in-place form would have done.
KEEP_DTYPE = "keep the dtype"


class Change(Enum):
    """Several changes to one node are made in this order."""

    SET_FALSE = auto()
    DROP_UNDERSCORE = auto()  # x.mul_(y) -> x.mul(y)
    SLICE = auto()  # x.split(2) -> x.tensor_split(2)
    CLONE = auto()
    REPLACE = auto()
    EXPAND = auto()  # x += y -> x = x + y
    BIND = auto()  # an expression statement gets `text = ` in front
    INSERT_BEFORE = auto()


@dataclass(frozen=True)
class Edit:
    """One change to the node with this span."""

    file: str
    span: Span
    change: Change
    text: str = ""


def edit_of(program: Program, node: Node, change: Change, text: str = "") -> Edit:
    path = program.file_of(node).path
    if not is_users(path):
        raise Unprovable(f"the code is in the installed package {installed_package(path) or path}")
    return Edit(path, span_of(node), change, text)
