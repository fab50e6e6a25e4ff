"""Finds which of the user's variables and attributes keep which memory alive. It allocates nothing on a device."""

import ast
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_inplace._torch.graph import CAN_CHECK_SAVES, node_number, packed_values_of
from lightning_inplace._torch.tensors import node_of, raw_storage, tensors_in
from lightning_inplace.diagnosis.live_names import Holder, holders_among
from lightning_inplace.origins import is_ours, is_users
from lightning_inplace.source.statements import Statement, statement_at
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.reach import nodes_behind

_DEEPEST_NESTING = 4
_NO_SOURCE = Statement("", ast.Pass(), (0, 0, 0, 0), ())


@dataclass
class Keeper:
    """What one name keeps alive, by the id of each storage. With no `holder`, the name is in a framework's code."""

    holder: Holder | None
    tensors: list[Tensor]
    own: dict[int, Tensor] = field(default_factory=dict)
    in_graphs: dict[int, Tensor] = field(default_factory=dict)  # the activations behind its tensors


def keepers_in(
    frames: list[FrameType], ledger: Ledger, names: Names, more: Iterable[dict[str, Any]] = ()
) -> list[Keeper]:
    """Memory that several names reach counts once, for the one with most tensors.

    `frames` are innermost first, and `more` has further variables to search.
    """
    roots = {name or "self": root for name, root in names.roots().items()}
    keepers = [Keeper(holder, _tensors_of(holder.value)) for holder in _holders(frames, [roots, *more])]
    keepers.sort(key=lambda keeper: -len(keeper.tensors))
    others = (frame for frame in frames if not (is_users(frame.f_code.co_filename) or is_ours(frame.f_code)))
    keepers.append(Keeper(None, _tensors_of([list(variables_of(frame).values()) for frame in others])))
    recorded = _recorded_saves(ledger)
    visited = set[Any]()
    counted = set[int]()

    def uncounted(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
        found = {key: tensor for tensor in tensors if (key := id(raw_storage(tensor))) not in counted}
        counted.update(found)
        return found

    for keeper in keepers:
        for node in nodes_behind(filter(None, map(node_of, keeper.tensors)), visited):
            # An older torch would have to unpack the saves, which runs the user's hooks.
            plain = tensors_in(packed_values_of(node), depth=2) if CAN_CHECK_SAVES else []
            keeper.in_graphs |= uncounted([*plain, *recorded.get(node_number(node), ())])
        keeper.own = uncounted(keeper.tensors)
    return [keeper for keeper in keepers if keeper.own or keeper.in_graphs]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a function keeps the copy that `f_locals` makes, and with it the tensors of this step."""
    shown = frame.f_locals
    variables = dict(shown)
    if frame.f_code.co_flags & CO_OPTIMIZED and type(shown) is dict and frame.f_trace is None:
        shown.clear()
    return variables


def _holders(frames: list[FrameType], more: list[dict[str, Any]]) -> Iterator[Holder]:
    for frame in frames:
        if is_users(frame.f_code.co_filename):
            statement = statement_at((frame.f_code, frame.f_lasti)) or _NO_SOURCE
            variables = frame.f_globals | variables_of(frame)
            yield from holders_among(variables, statement)
    for variables in more:
        yield from holders_among(variables, _NO_SOURCE)


def _tensors_of(value: object) -> list[Tensor]:
    tensors = tensors_in(list(value) if type(value) is deque else value, _DEEPEST_NESTING)
    return [tensor for tensor in tensors if not is_lazy(tensor)]


def _recorded_saves(ledger: Ledger) -> dict[int, list[Tensor]]:
    """By the number of each node that the saving operation made."""
    found = defaultdict(list)
    for save in ledger.saves.newest_first():
        place = save.place
        if (tensor := save.held()) is not None and isinstance(place.end_node, int):
            for number in range(place.first_node, place.end_node):
                found[number].append(tensor)
    return found
