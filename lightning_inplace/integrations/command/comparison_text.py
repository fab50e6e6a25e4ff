"""What `lightning-inplace compare` prints. Its length does not grow with the model."""

from collections import defaultdict
from collections.abc import Callable

from lightning_inplace.output.comparison import Change, Comparison, Fate, LayerChange, Total
from lightning_inplace.output.findings import Finding
from lightning_inplace.output.tables import ROOT_LABEL, left_out, shortened_name
from lightning_inplace.text import fold_names, location, printable, site_heading, size

_MOST_FINDINGS = 12
_MOST_LAYERS = 12
_WIDEST_NAME = 40


def comparison_text(comparison: Comparison) -> str:
    findings = [line for pair in comparison.findings[:_MOST_FINDINGS] for line in _finding_lines(*pair)]
    findings += left_out(comparison.findings, _MOST_FINDINGS, "more finding")
    sections = {
        "Warnings": [printable(warning) for warning in comparison.warnings],
        "Faults": findings or ["none found in either run"],
        "Whole step": _total_lines(comparison.totals),
        "Layers of another class": _class_lines(comparison.layers),
        "Layers (per batch, children included; the largest change first)": _layer_lines(comparison.layers),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _finding_lines(fate: Fate, finding: Finding) -> list[str]:
    conflict = finding.first
    if conflict.carrier and conflict.story:
        where = location(conflict.story[0].frame)
    else:
        where = site_heading(conflict.write, finding.write_modules)
    return [f"{fate}: {printable(finding.headline)}", f"  {where}"]


def _total_lines(totals: list[Total]) -> list[str]:
    rows = [
        ["  " * total.is_part + total.title, *_cells(total.change, _time if total.is_time else size, not total.is_part)]
        for total in totals
    ]
    return _align([["", "before", "after", "change"], *rows]) if rows else []


def _class_lines(layers: list[LayerChange]) -> list[str]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for layer in layers:
        if layer.class_before:
            names[f"{layer.class_before} -> {layer.module_class}"].append(layer.name or ROOT_LABEL)
    lines = [printable(f"{fold_names(each)}: {change}") for change, each in names.items()]
    return lines[:_MOST_LAYERS] + left_out(lines, _MOST_LAYERS, "more change")


def _layer_lines(layers: list[LayerChange]) -> list[str]:
    rows = [["layer", "kept before", "after", "change", "forward ms", "backward ms"]]
    for layer in layers[:_MOST_LAYERS]:
        name = shortened_name(printable(layer.name or ROOT_LABEL), _WIDEST_NAME)
        before, after, change = _cells(layer.saved_bytes, size)
        times = [" -> ".join(_cells(each, "{:,.2f}".format)[:2]) for each in (layer.forward_ms, layer.backward_ms)]
        rows.append([name, before, after, f"only {layer.only_in}" if layer.only_in else change, *times])
    return _align(rows) + left_out(layers, _MOST_LAYERS, "more layer") if layers else []


def _cells(change: Change, show: Callable[[float], str], with_share: bool = True) -> list[str]:
    figures = ["-" if value is None else show(value) for value in (change.before, change.after)]
    if not change.difference:
        return [*figures, "" if change.difference is None else "same"]
    share = f" ({_percent(change.difference / change.before)})" if change.before and with_share else ""
    return [*figures, f"{'+' if change.difference > 0 else ''}{show(change.difference)}{share}"]


def _percent(share: float) -> str:
    return f"{share:+.0%}" if abs(share) > 0.005 else "<1%"


def _time(milliseconds: float) -> str:
    return f"{milliseconds:,.2f} ms"


def _align(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
