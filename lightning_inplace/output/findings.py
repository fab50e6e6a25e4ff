"""Folds the conflicts that differ only in their modules' names, as in a stack of equal layers."""

from dataclasses import dataclass

from lightning_inplace.report import Conflict, Kind, Site
from lightning_inplace.text import fold_names


@dataclass
class Finding:
    """The conflicts that have one cause. `first` stands for them all."""

    conflicts: list[Conflict]

    @property
    def first(self) -> Conflict:
        return self.conflicts[0]

    @property
    def state(self) -> str:
        return "repaired" if self.first.repaired else "ignored" if self.first.ignored else "open"

    @property
    def write_label(self) -> str:
        """The word before the line that wrote."""
        if not self.first.write_seen:
            return "unseen"
        return "freed" if self.first.kind == Kind.FREED_GRAPH else "written"

    @property
    def leading(self) -> list[Conflict]:
        """Those of its conflicts whose write came first."""
        return [conflict for conflict in self.conflicts if conflict.follows == self.first.follows]

    @property
    def other_writes(self) -> list[Site]:
        """One site for each further line that writes, or that calls the layer which does."""
        lines = {(conflict.write.file, conflict.write.line): conflict.write for conflict in reversed(self.conflicts)}
        del lines[self.first.write.file, self.first.write.line]
        return sorted(lines.values(), key=lambda site: (site.file, site.line))

    @property
    def count(self) -> int:
        return sum(conflict.count for conflict in self.leading)

    @property
    def overwritten_bytes(self) -> int:
        return sum(conflict.overwritten_bytes for conflict in self.leading)

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for conflict in self.conflicts for rank in conflict.ranks})

    @property
    def write_modules(self) -> str:
        return fold_names(conflict.write.module for conflict in self.leading)

    @property
    def save_modules(self) -> str:
        return fold_names(conflict.save.module for conflict in self.conflicts if conflict.save)

    @property
    def headline(self) -> str:
        if carrier := self.first.carrier:
            return f"`{carrier}` leads backward {_STALE_PARTS.get(self.first.kind, _STALE_WEIGHTS)}"
        return _HEADLINES.get(self.first.kind, "a tensor that backward needs was overwritten")


_STALE_WEIGHTS = "into weights that have changed since its forward pass"
_STALE_PARTS: dict[str, str] = {
    Kind.KEPT_GRAPH: "into the graph of an earlier step",
    Kind.FREED_GRAPH: "into a graph that an earlier backward pass has freed",
}
_HEADLINES: dict[str, str] = {
    Kind.FREED_GRAPH: "backward ran into a graph that an earlier backward pass has freed",
    Kind.LOST_WRITE: "an in-place write was lost",
    Kind.LEAF: "an in-place write hit a leaf tensor that requires grad",
    Kind.PROTECTED_VIEW: "an in-place write hit a view that autograd protects",
    Kind.BACKWARD_HOOK: "an in-place write hit a tensor that a backward hook watches",
    Kind.OVERLAP: "an in-place write hit overlapping memory",
}


def fold(conflicts: list[Conflict]) -> list[Finding]:
    """One finding for each cause. Open ones come first, and certain ones before the possible."""
    groups: dict[tuple[object, ...], list[Conflict]] = {}
    by_saver: dict[tuple[object, ...], list[Conflict]] = {}
    for conflict in sorted(conflicts, key=lambda conflict: (conflict.follows, conflict.possible)):
        saver = conflict.repaired, conflict.ignored, conflict.silent, _origin_of(conflict.save)
        if conflict.carrier:
            groups.setdefault((conflict.carrier, conflict.when, conflict.ignored), []).append(conflict)
        elif conflict.follows and saver in by_saver:
            by_saver[saver].append(conflict)
        else:
            group = groups.setdefault((conflict.kind, saver, _origin_of(conflict.write)), [])
            group.append(conflict)
            by_saver.setdefault(saver, group)
    return sorted(
        map(Finding, groups.values()), key=lambda finding: (not finding.first.is_open, finding.first.possible)
    )


def _origin_of(site: Site | None) -> tuple[object, ...] | None:
    """A stock layer is one place to the user, however many lines call the network that it is in."""
    if site is not None and site.built is not None:
        return site.built.file, site.built.line, site.built.start, site.op
    return line_of(site)


def line_of(site: Site | None) -> tuple[object, ...] | None:
    """Equal for the sites that one excerpt can show."""
    return (site.file, site.line, site.op, site.module_class) if site else None
