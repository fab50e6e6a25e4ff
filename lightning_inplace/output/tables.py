"""The report's sections as lines of plain text, for `print(report)` and TensorBoard's Text tab."""

from collections.abc import Sequence

from lightning_inplace.output.repeats import AuditGroup, fold_audit, fold_patches
from lightning_inplace.report import TRIVIAL_BYTES, Layer, Patch, Report, Status
from lightning_inplace.text import location, plural, printable, site_heading, size

ROOT_LABEL = "(root)"
_WIDEST_NAME = 48
_LEAST_SHARE = 0.02
_LEAST_MS = 0.01


def outcome(report: Report) -> str:
    """How the run stands, in one phrase."""
    gaps = f", with {plural(len(report.unchecked), 'gap')} in what was checked" if report.unchecked else ""
    ignored = sum(conflict.ignored for conflict in report.conflicts)
    return _findings(report) + (f", and {plural(ignored, 'silent fault')} ignored" if ignored else "") + gaps


def _findings(report: Report) -> str:
    conflicts = [conflict for conflict in report.conflicts if not conflict.ignored]
    repaired = sum(conflict.repaired or report.status == Status.REPAIRED for conflict in conflicts)
    still_open = len(conflicts) - repaired
    repairs = f"repaired {plural(repaired, 'conflict')} with {plural(len(report.patches), 'patch')}"
    if not repaired:
        repairs = f"{plural(len(report.patches), 'earlier patch')} in force"
    if report.status == Status.FAILED and report.memory and report.memory.ran_out and not report.conflicts:
        return "ran out of memory"
    if report.status == Status.FAILED:
        cause = (
            plural(still_open, "conflict") if still_open else report.error.partition(":")[0] or "an undiagnosed error"
        )
        return f"failed with {cause}" + (f", and {repairs}" if repaired else "")
    if report.status == Status.WARNED:
        through = f"{plural(still_open, 'conflict')} that PyTorch lets through"
        return f"{through} {'is' if still_open == 1 else 'are'} still open; {repairs}" if report.patches else through
    if report.status == Status.REPAIRED:
        return repairs
    if report.conflicts:
        return plural(len(conflicts), "conflict") if conflicts else "nothing new found"
    if not report.tracked_batches:
        return "nothing tracked yet"
    return "nothing found" if report.unchecked else "no conflicts found"


def heaviest(layers: list[Layer], most: int) -> list[Layer]:
    """Ranks by share of the time plus share of the memory. Own figures count, or containers would fill the list."""
    total_ms = sum(layer.own_forward_ms + layer.own_backward_ms for layer in layers) or 1
    total_bytes = sum(layer.own_saved_bytes for layer in layers) or 1

    def weight(layer: Layer) -> float:
        return (layer.own_forward_ms + layer.own_backward_ms) / total_ms + layer.own_saved_bytes / total_bytes

    return sorted(layers, key=weight, reverse=True)[:most]


def layer_table(report: Report, most: int) -> list[str]:
    """The heaviest layers in the model's order, each with its children included."""
    shown = {layer.name for layer in heaviest(report.layers, most)}
    rows = [["layer", "class", "calls", "forward ms", "backward ms", "kept", "worst batch", "output", "parameters"]]
    for layer in report.layers:
        if layer.name in shown:
            times = _times(layer.forward_ms, layer.backward_ms)
            sizes = _sizes(layer.saved_bytes, layer.worst_saved_bytes, layer.output_bytes, layer.parameter_bytes)
            rows.append([*_names(layer), f"{layer.calls:,}", *times, *sizes])
    return _align(rows) + left_out(report.layers, most, "lighter layer")


def heaviest_table(report: Report, most: int) -> list[str]:
    return _align(heaviest_rows(report, most))


def heaviest_rows(report: Report, most: int) -> list[list[str]]:
    """A header, the heaviest layers first, each with its children left out, and the total."""
    rows = [["layer", "class", "forward ms", "backward ms", "kept", "worst batch"]]
    for layer in heaviest(report.layers, most):
        sizes = _sizes(layer.own_saved_bytes, layer.own_worst_saved_bytes)
        rows.append([*_names(layer), *_times(layer.own_forward_ms, layer.own_backward_ms), *sizes])
    if total := report.whole_step:
        sizes = _sizes(total.saved_bytes, total.worst_saved_bytes)
        rows.append(["whole step", "", *_times(total.forward_ms, total.backward_ms), *sizes])
    return rows


def patch_lines(patches: list[Patch], most: int) -> list[str]:
    groups = fold_patches(patches)
    lines = []
    for group in groups[:most]:
        patch = group.first
        cost = f"keeps {size(group.extra_bytes)} more" if group.extra_bytes > 0 else "keeps no more memory"
        lines += [site_heading(patch.site, group.modules), f"  {printable(patch.description or patch.action)} ({cost})"]
    return lines + left_out(groups, most, "more line")


def audit_lines(report: Report, most: int, only_what_matters: bool = False) -> list[str]:
    every = fold_audit(report.audit)
    groups = [group for group in every if not only_what_matters or _matters(group, report)]
    lines = []
    for group in groups[:most]:
        entry = group.first
        built = group.first.site.built
        state = "safe" if entry.safe else "UNSAFE" if entry.checked else "?"
        lines.append(
            f"{state:6}  {site_heading(entry.site, group.modules)}" + (f", set at {location(built)}" if built else "")
        )
        lines.append(f"{'':6}  " + printable("; ".join(filter(None, [entry.reason, in_place_effect(group)]))))
    lines += left_out(groups, most, "more line")
    if others := sum(group.count for group in every) - sum(group.count for group in groups):
        subject = "The others are" if groups else "All are"
        lines.append(f"{subject} safe, and none moves the peak or the time by much ({plural(others, 'site')}).")
    return lines


def in_place_effect(group: AuditGroup) -> str:
    """Against the same sites out of place."""
    saved = group.peak_bytes_saved
    ms = group.ms_saved
    if saved is None:
        return f"it spares an allocation of {size(group.spared_bytes)}" if group.spared_bytes else ""
    peak = (
        f"{'lowers' if saved > 0 else 'raises'} the peak by {size(abs(saved))}" if saved else "leaves the peak as it is"
    )
    time = f", and {'saves' if ms > 0 else 'costs'} about {abs(ms):,.2f} ms" if ms and abs(ms) >= _LEAST_MS else ""
    return f"in place, it {peak}{time}"


def _matters(group: AuditGroup, report: Report) -> bool:
    """With no peak to compare with, every site might."""
    memory = report.memory
    step = report.whole_step
    if not group.first.safe or memory is None or step is None:
        return True
    moves_peak = (
        memory.peak_bytes >= TRIVIAL_BYTES and abs(group.peak_bytes_saved or 0) >= _LEAST_SHARE * memory.peak_bytes
    )
    return moves_peak or abs(group.ms_saved or 0) >= max(
        _LEAST_SHARE * (step.forward_ms + step.backward_ms), 10 * _LEAST_MS
    )


def left_out(items: Sequence[object], most: int, noun: str) -> list[str]:
    return [f"... and {plural(len(items) - most, noun)}"] if len(items) > most else []


def _names(layer: Layer) -> list[str]:
    names = printable(layer.name or ROOT_LABEL), printable(layer.module_class)
    return [shortened_name(name, _WIDEST_NAME) for name in names]


def shortened_name(name: str, width: int) -> str:
    """Keeps the end of a long path, which is the part that tells it from its neighbours."""
    return name if len(name) <= width else "..." + name[3 - width :]


def _sizes(*counts: int | None) -> list[str]:
    return ["" if count is None else size(count) for count in counts]


def _times(*milliseconds: float) -> list[str]:
    return [f"{each:,.3f}" for each in milliseconds]


def _align(rows: list[list[str]]) -> list[str]:
    """The name and the class go to the left, and the figures to the right. A column that an old report lacks goes."""
    filled = [index for index in range(len(rows[0])) if index < 2 or any(row[index] for row in rows[1:])]
    rows = [[row[index] for index in filled] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * 2 + [str.rjust] * (len(widths) - 2)
    return ["  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows]
