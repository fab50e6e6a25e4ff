"""Says of each in-place site whether it was safe, why, and what it spares."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from os.path import basename

from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.report import AuditEntry, Conflict, Kind, Patch
from lightning_inplace.text import location
from lightning_inplace.tracking.records import InplaceUse


def audit_of(
    uses: Iterable[InplaceUse],
    conflicts: list[Conflict],
    patches: list[Patch],
    sites: Sites,
    is_reliable: bool,
    checks_values: bool,
    gains_of: Callable[[list[object]], tuple[int | None, float | None]],
) -> list[AuditEntry]:
    """Unless the records are reliable, no site is called safe. `gains_of` takes the keys of places."""
    culprits = {(each.write.file, each.write.line, each.write.module): each for each in reversed(conflicts)}
    patched = {(basename(each.site.file), each.site.line, each.site.module) for each in patches}
    entries: dict[object, AuditEntry] = {}
    keys: defaultdict[object, list[object]] = defaultdict(list)
    for use in uses:
        site = sites.of(use.write.place)
        entry = AuditEntry(site, safe=False, kept=use.kept)
        # Out of place, the old value of an unsafe write would be kept, since backward needs it.
        if conflict := culprits.get((site.file, site.line, site.module)):
            entry.reason = _unsafe(conflict)
            entry.kept = conflict.save is not None
        elif (basename(site.file), site.line, site.module) in patched:
            entry.reason = "it works only because of a patch"
            entry.kept = True
        elif not is_reliable:
            entry.reason = "tracking had a gap"
            entry.checked = False
        elif use.was_saved and not use.was_tested:
            entry.reason = "it overwrites a saved tensor, and no whole backward pass followed"
            entry.checked = False
        elif use.is_uncounted and not checks_values:
            entry.reason = "it moves no version, and silent faults were not looked for"
            entry.checked = False
        else:
            entry.reason = _safe(use)
            entry.safe = True
        entry.kept &= use.spared_bytes > 0
        key = site.file, site.line, site.module, site.op
        entries.setdefault(key, entry).spared_bytes += use.spared_bytes
        keys[key].append(use.write.place.key)
    on_lines: defaultdict[object, list[object]] = defaultdict(list)
    for each, entry in entries.items():
        on_lines[entry.line] += keys[each]
    for each, entry in entries.items():
        entry.peak_bytes_saved, entry.ms_saved = gains_of(keys[each])
        entry.line_peak_bytes_saved = gains_of(on_lines[entry.line])[0]
    return list(entries.values())


def _unsafe(conflict: Conflict) -> str:
    if conflict.tensor is None:
        return "it writes to a copy that is thrown away" if conflict.kind == Kind.LOST_WRITE else "PyTorch refuses it"
    if conflict.save is None:
        return f"{conflict.tensor.needed_by} keeps {conflict.tensor.role} for backward"
    saver = conflict.save.module_class if conflict.save.module else conflict.save.op
    return f"{saver} at {location(conflict.save)} keeps {conflict.tensor.role} for backward"


def _safe(use: InplaceUse) -> str:
    if use.was_saved:
        reason = "the tensor was saved, but backward did not read it afterwards"
    else:
        reason = f"{use.producer} does not keep its output" if use.producer else "nothing had saved the tensor"
    return reason + (", but this operation copies its input for backward" if use.copies_input else "")
