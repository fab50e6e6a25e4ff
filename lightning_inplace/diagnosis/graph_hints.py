"""What the graph alone tells of a stale save, when the line that saved it was not seen."""

from types import TracebackType
from typing import Any

from torch import Tensor

from lightning_inplace._torch.graph import roots_of_failed_pass
from lightning_inplace._torch.tensors import base_of, has_history, node_of, shape_of, version_of
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.text import location
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.post_mortem import StaleSave, stale_saves, writes_since
from lightning_inplace.tracking.reach import BackwardPass
from lightning_inplace.tracking.records import Owner

_MOST_HINTS = 3


def hints_from_traceback(traceback: TracebackType | None, message: str, ledger: Ledger, sites: Sites) -> list[str]:
    """For an error that came while nothing was intercepted. Its traceback still holds the graph."""
    found = roots_of_failed_pass(traceback)
    return [] if found is None else hints_on(stale_saves(BackwardPass(*found, False), message), ledger, sites)


def hints_on(stale: list[StaleSave], ledger: Ledger, sites: Sites) -> list[str]:
    """One sentence for each, the one that failed first."""
    in_order = sorted(stale, key=lambda each: each.has_failed)[::-1]
    hints = list(dict.fromkeys(_hint(each, ledger, sites) for each in in_order[: 10 * _MOST_HINTS]))
    more = ["the graph holds more overwritten tensors than these."] if len(hints) > _MOST_HINTS else []
    return [*hints[:_MOST_HINTS], *more]


def _hint(stale: StaleSave, ledger: Ledger, sites: Sites) -> str:
    slot = stale.slot
    tensor = stale.slot.tensor
    storage = ledger.storage_of(tensor)
    if storage.owner in (Owner.PARAMETER, Owner.BUFFER):
        label = storage.label(id(base_of(tensor)))
        role = f"the {storage.owner.value} {label}" if label else f"a {storage.owner.value}"
    else:
        role = "its output" if slot.is_result else "a tensor"
    form = f"{str(tensor.dtype).removeprefix('torch.')}{list(shape_of(tensor))}"
    hint = f"the graph shows that {_name_of(stale.node)} keeps {role}, {form}, for backward"
    hint += f", and that it has gone from version {slot.saved_version} to {version_of(tensor)}."
    if writes := writes_since(slot, storage, ledger.optimizer_writes()):
        return f"{hint} It was last written at {location(sites.of(writes[-1].place))}."
    return f"{hint} {_last_writer(tensor)}".strip()


def _last_writer(tensor: Tensor) -> str:
    """A write with grad on replaces the node of the tensor that it writes to."""
    base = base_of(tensor)
    node = node_of(base) if has_history(base) else None
    if node is None:
        return ""
    is_to_view = node.name().endswith("CopySlices")
    return "It was last written through a view or a slice." if is_to_view else f"Its node is now {_name_of(node)}."


def _name_of(node: Any) -> str:
    return str(node.name()).rpartition("::")[2]
