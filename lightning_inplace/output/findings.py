"""Folds the conflicts that differ only in their modules' names, as in a stack of equal layers."""

from dataclasses import dataclass

from lightning_inplace.report import Conflict, Kind, Site
from lightning_inplace.text import fold_names


@dataclass
class Finding:
    """Conflicts of one kind between the same two lines. `first` stands for them all."""

    conflicts: list[Conflict]

    @property
    def first(self) -> Conflict:
        return self.conflicts[0]

    @property
    def count(self) -> int:
        return sum(conflict.count for conflict in self.conflicts)

    @property
    def overwritten_bytes(self) -> int:
        return sum(conflict.overwritten_bytes for conflict in self.conflicts)

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for conflict in self.conflicts for rank in conflict.ranks})

    @property
    def write_modules(self) -> str:
        return fold_names(conflict.write.module for conflict in self.conflicts)

    @property
    def save_modules(self) -> str:
        return fold_names(conflict.save.module for conflict in self.conflicts if conflict.save)

    @property
    def headline(self) -> str:
        return _HEADLINES.get(self.first.kind, "a tensor that backward needs was overwritten")


_HEADLINES: dict[str, str] = {
    Kind.LOST_WRITE: "an in-place write was lost",
    Kind.LEAF: "an in-place write hit a leaf tensor that requires grad",
    Kind.PROTECTED_VIEW: "an in-place write hit a view that autograd protects",
    Kind.BACKWARD_HOOK: "an in-place write hit a tensor that a backward hook watches",
    Kind.OVERLAP: "an in-place write hit overlapping memory",
}


def fold(conflicts: list[Conflict]) -> list[Finding]:
    """Open faults come before repaired ones, and certain ones before those that are only possible."""
    groups: dict[tuple[object, ...], list[Conflict]] = {}
    for conflict in conflicts:
        state = conflict.repaired, conflict.possible, conflict.silent
        key = (conflict.kind, state, line_of(conflict.write), line_of(conflict.save))
        groups.setdefault(key, []).append(conflict)
    return sorted(map(Finding, groups.values()), key=lambda finding: (finding.first.repaired, finding.first.possible))


def line_of(site: Site | None) -> tuple[object, ...] | None:
    """Equal for the sites that one excerpt can show."""
    return (site.file, site.line, site.op, site.module_class) if site else None
