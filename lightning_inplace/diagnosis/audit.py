"""Says of each in-place site whether it was safe, why, and what it spares."""

from collections.abc import Iterable

from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.output.message import place
from lightning_inplace.report import AuditEntry, Conflict, Kind
from lightning_inplace.tracking.records import InplaceUse


def audit_of(uses: Iterable[InplaceUse], conflicts: list[Conflict], sites: Sites) -> list[AuditEntry]:
    culprits = {(each.write.file, each.write.line, each.write.module): each for each in reversed(conflicts)}
    entries: dict[object, AuditEntry] = {}
    for use in uses:
        site = sites.of(use.write.place)
        conflict = culprits.get((site.file, site.line, site.module))
        # Out of place, the old value of an unsafe write would be kept: backward needs it.
        kept = use.spared_bytes > 0 and (conflict.save is not None if conflict else use.kept)
        entry = AuditEntry(site, conflict is None, 0, kept, _unsafe(conflict) if conflict else _safe(use))
        entries.setdefault((site.file, site.line, site.module, site.op), entry).spared_bytes += use.spared_bytes
    return list(entries.values())


def _unsafe(conflict: Conflict) -> str:
    if conflict.save is None or conflict.tensor is None:
        return "it writes to a copy that is thrown away" if conflict.kind == Kind.LOST_WRITE else "PyTorch refuses it"
    saver = conflict.save.module_class if conflict.save.module else conflict.save.op
    return f"{saver} at {place(conflict.save)} keeps {conflict.tensor.role} for backward"


def _safe(use: InplaceUse) -> str:
    if use.was_saved:
        reason = "the tensor was saved, but backward did not read it afterwards"
    else:
        reason = f"{use.producer} does not keep its output" if use.producer else "nothing had saved the tensor"
    return reason + (", but this operation copies its input for backward" if use.copies_input else "")
