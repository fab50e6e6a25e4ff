"""Notices memory that rises with each tracked step, and says what keeps it."""

import ast
import gc
import sys
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise
from traceback import walk_stack
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from lightning_inplace._torch.tensors import has_history, storage_bytes
from lightning_inplace.diagnosis.live_names import Holder, users_objects
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.origins import is_users
from lightning_inplace.profiling.keepers import keepers_in
from lightning_inplace.report import Growth, Site
from lightning_inplace.source.statements import key_of, loads_in, targets_of
from lightning_inplace.source.syntax import frame_at, syntax_of
from lightning_inplace.text import location
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.positions import span_of
from lightning_inplace.tracking.records import Owner, Storage

_LEAST_BYTES_PER_STEP = 16 << 10
_MOST_SAMPLES = 12
_LEAST_RISES = 3
_JOINS = ("cat", "concat", "concatenate", "vstack", "hstack")  # what these make can grow, and still be one tensor
_UNLESS = "unless a later backward pass needs it"


@dataclass
class _Sample:
    """What is alive at the end of a step, by the site that made it. None is a module that ran with grad off."""

    serial: int
    nbytes: Counter[object] = field(default_factory=Counter)
    # The number of tensors, since one that is replaced by a larger one, as batches get longer, does not pile up.
    amounts: Counter[object] = field(default_factory=Counter)


class GrowthWatch:
    """Compares what each site has left alive from step to step. `growth` is the verdict on the latest steps."""

    def __init__(self, ledger: Ledger, names: Names) -> None:
        self._ledger = ledger
        self._names = names
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._explained: dict[object, Growth | None] = {}  # by the site that grows fastest, since the search is slow
        self.growth: Growth | None = None

    def step_ended(self) -> None:
        sample = _Sample(self._ledger.serial)
        makers: dict[object, Place | None] = {}
        for storage, nbytes in self._ledger.living():
            if _is_made_by_a_step(storage):
                key = _site_key(storage)
                makers[key] = storage.maker
                sample.nbytes[key] += nbytes
                sample.amounts[key] += nbytes if _is_joined(storage) else 1
        self._samples.append(sample)
        rates = {key: rate for key in makers if (rate := self._rate_of(key)) > 0}
        self.growth = None
        if sum(rates.values()) >= _LEAST_BYTES_PER_STEP:
            fastest = max(rates, key=rates.__getitem__)
            if fastest not in self._explained:
                self._explained[fastest] = self._explain(makers[fastest], set(rates))
            self.growth = self._explained[fastest]
            if self.growth is not None:
                self.growth.bytes_per_step = sum(rates.values())

    def _rate_of(self, key: object) -> int:
        """Zero unless the site's tensors have piled up again and again, have not been let go, and still do."""
        samples = self._samples
        changes = [after.amounts[key] - before.amounts[key] for before, after in pairwise(samples)]
        rises = [index + 1 for index, change in enumerate(changes) if change > 0]
        # The last step of a loop may end with fewer of the loop's own variables alive.
        if len(rises) < max(min(_LEAST_RISES, len(changes)), 2) or min(changes[:-1]) < 0 or changes[-1] < -1:
            return 0
        if len(changes) - rises[-1] > max(later - earlier for earlier, later in pairwise(rises)):
            return 0
        return (samples[rises[-1]].nbytes[key] - samples[rises[0]].nbytes[key]) // (rises[-1] - rises[0])

    def _explain(self, maker: Place | None, growing: set[object]) -> Growth | None:
        """None for a buffer of plain tensors that has a bound, as a replay memory has."""
        site = Sites(self._names).of(maker) if maker else None
        frames = [frame for frame, _ in walk_stack(sys._getframe().f_back)]
        found = self._holder_of(growing, frames, []) or self._holder_of(growing, frames, users_objects())
        if found is None:
            return Growth(0, site, advice="What keeps it was not found. Store `.item()` or `.detach()` of a result.")
        holder, keeps_graphs = found
        if isinstance(holder.value, deque) and holder.value.maxlen and not keeps_graphs:
            return None
        files = [frame.file for frame in reversed(site.stack)] if site else []
        store = _store_into(holder, [*files, *(frame.f_code.co_filename for frame in frames)])
        if store and store.name.startswith("self.") and not isinstance(holder.owner, Module) and _has_twins(holder):
            store = None  # as in a meter, that line serves other objects too
        name = store.name if store else holder.spelling
        return Growth(0, site or (store.site if store else None), name, _advice(name, store, keeps_graphs))

    def _holder_of(
        self, growing: set[object], frames: list[FrameType], more: list[dict[str, Any]]
    ) -> tuple[Holder, bool] | None:
        """The name that keeps most of it, and whether through graphs. The latest step's tensors prove nothing."""
        ledger = self._ledger
        before = self._samples[-2].serial

        def is_kept(tensor: Tensor) -> bool:
            storage = ledger.find(tensor)
            if storage is None or not _is_made_by_a_step(storage) or _site_key(storage) not in growing:
                return False
            return storage.born <= before or _is_joined(storage)

        sizes = [
            (sum(map(storage_bytes, filter(is_kept, (keeper.own | keeper.in_graphs).values()))), keeper)
            for keeper in keepers_in(frames, ledger, self._names, more)
            if keeper.holder is not None
        ]
        nbytes, keeper = max(sizes, key=lambda entry: entry[0], default=(0, None))
        return (keeper.holder, any(map(has_history, keeper.tensors))) if keeper and keeper.holder and nbytes else None


@dataclass
class _Store:
    """The statement that adds `value` to the holder, which it calls `name`."""

    site: Site
    name: str
    value: ast.expr | None


def _is_made_by_a_step(storage: Storage) -> bool:
    is_state = storage.owner in (Owner.PARAMETER, Owner.BUFFER) or bool(storage.maker and storage.maker.in_optimizer)
    return storage.born > 0 and not is_state


def _has_twins(holder: Holder) -> bool:
    return sum(type(each) is type(holder.owner) for each in gc.get_referrers(type(holder.owner))) > 1


def _site_key(storage: Storage) -> object:
    return storage.maker and storage.maker.key


def _is_joined(storage: Storage) -> bool:
    return storage.maker is not None and storage.maker.op in _JOINS


def _store_into(holder: Holder, files: list[str]) -> _Store | None:
    """None unless the source shows exactly one. A variable is looked for in its own function first."""
    code = getattr(getattr(type(holder.owner), "__init__", None), "__code__", None)
    files = list(dict.fromkeys(filter(is_users, [*([code.co_filename] if code else []), *files])))
    scopes: list[tuple[str, ast.AST]] = [(file, syntax_of(file)) for file in files]
    if holder.owner is None and holder.statement.around:
        scopes.insert(0, (holder.statement.file, holder.statement.scope))
    for file, scope in scopes:
        if stores := [store for node in ast.walk(scope) if (store := _as_store(file, node, holder.key))]:
            return stores[0] if len(stores) == 1 else None
    return None


def _as_store(file: str, node: ast.AST, key: str) -> _Store | None:
    target = next((each for each in targets_of(node) if key_of(each) == key), None)
    value: ast.expr | None
    match node:
        case _ if target is None:
            return None
        case ast.AugAssign(value=value) | ast.Expr(ast.Call(args=[*_, value])):
            pass
        case ast.Assign([ast.Subscript()], value):
            pass
        case ast.Assign(value=whole) if key in map(key_of, loads_in(whole)):
            value = whole.right if isinstance(whole, ast.BinOp) and key_of(whole.left) == key else None
        case _:
            return None
    while isinstance(target, ast.Subscript):
        target = target.value
    return _Store(Site(file, node.lineno, stack=[frame_at(file, span_of(node))]), ast.unparse(target), value)


def _advice(name: str, store: _Store | None, keeps_graphs: bool) -> str:
    line = f" at {location(store.site)}" if store else ""
    if not keeps_graphs:
        less = f"store less{line}: `.item()` of one number, or `.clone()` of a slice, which holds its whole tensor"
        return f"`{name}` keeps tensors from each step. That is fine if it has a bound or is emptied. If not, {less}."
    edit = "`.detach()` of each tensor, or `.item()` of one number"
    if store and isinstance(store.value, (ast.Name, ast.Attribute)):
        value = ast.unparse(store.value)
        edit = f"`{value}.detach()`, or `{value}.item()` for one number"
    where = f"At {location(store.site)}, store" if store else "Store"
    return f"`{name}` keeps each step's graph. {where} {edit}, {_UNLESS}."
