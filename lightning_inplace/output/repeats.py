"""Folds the patches and audit entries that differ only in their modules' names."""

from dataclasses import dataclass

from lightning_inplace.output.findings import line_of
from lightning_inplace.report import AuditEntry, Patch
from lightning_inplace.text import fold_names


@dataclass
class PatchGroup:
    """Patches of one action on one line. `first` stands for them all."""

    first: Patch
    count: int
    modules: str
    extra_bytes: int


@dataclass
class AuditGroup:
    """Audit entries with one verdict on one line. `first` stands for them all."""

    first: AuditEntry
    count: int
    modules: str
    spared_bytes: int
    peak_bytes_saved: int | None
    ms_saved: float | None


def fold_patches(patches: list[Patch]) -> list[PatchGroup]:
    groups: dict[tuple[object, ...], list[Patch]] = {}
    for patch in patches:
        groups.setdefault((line_of(patch.site), patch.action), []).append(patch)
    return [
        PatchGroup(
            first=group[0],
            count=len(group),
            modules=fold_names(patch.site.module for patch in group),
            extra_bytes=sum(patch.extra_bytes for patch in group),
        )
        for group in groups.values()
    ]


def fold_audit(audit: list[AuditEntry]) -> list[AuditGroup]:
    """The unsafe come first, then those that move the peak most, so that a list cut short keeps what matters."""
    groups: dict[tuple[object, ...], list[AuditEntry]] = {}
    for entry in audit:
        groups.setdefault(entry.line, []).append(entry)
    folded = [
        AuditGroup(
            first=group[0],
            count=len(group),
            modules=fold_names(dict.fromkeys(entry.site.module for entry in group)),
            spared_bytes=sum(entry.spared_bytes for entry in group),
            peak_bytes_saved=group[0].line_peak_bytes_saved,
            ms_saved=None if group[0].ms_saved is None else sum(entry.ms_saved or 0 for entry in group),
        )
        for group in groups.values()
    ]

    def rank(group: AuditGroup) -> tuple[object, ...]:
        return group.first.safe, not group.first.checked, -abs(group.peak_bytes_saved or 0), -group.spared_bytes

    return sorted(folded, key=rank)
