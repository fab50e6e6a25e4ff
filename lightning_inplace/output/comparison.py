"""What changed between two runs, as plain data for the `compare` command and the In-place tab."""

from dataclasses import dataclass
from pathlib import PureWindowsPath

from lightning_inplace._python import StrEnum
from lightning_inplace.output.findings import Finding, fold
from lightning_inplace.output.tables import outcome
from lightning_inplace.report import Conflict, Layer, Report, Site, Status
from lightning_inplace.text import plural

NO_END = "no end recorded"
NO_END_REMARK = "No end was recorded: the run was killed, or has not ended yet."
# What lasts comes first, so that a stack of them has a level base.
PARTS = {
    "parameter_bytes": "parameters",
    "optimizer_bytes": "optimizer state",
    "gradient_bytes": "gradients",
    "activation_bytes": "activations",
    "other_bytes": "other",
}
TIME_PARTS = {
    "data_ms": "data",
    "forward_ms": "forward",
    "backward_ms": "backward",
    "optimizer_ms": "optimizer",
    "other_ms": "other",
}
# The median of fewer batches than this still holds the first, which pays for warming up.
_FEWEST_WARM_BATCHES = 3


class Fate(StrEnum):
    """What became of a finding, in the order shown."""

    NEW = "new"
    OPEN_AGAIN = "open again"
    STILL_OPEN = "still open"
    NOT_SEEN = "not seen"  # absent from a run that may not have reached it
    IGNORED = "ignored"
    NEW_REPAIRED = "new, repaired"
    REPAIRED = "repaired"
    STILL_REPAIRED = "still repaired"
    GONE = "gone"


@dataclass
class Change:
    """One figure in both runs, or None where it was not measured. `difference` is None if it would mislead."""

    before: float | None
    after: float | None
    difference: float | None


@dataclass
class Total:
    """A figure of the whole step. One that `is_part` is a share of the last that is not."""

    title: str
    change: Change
    is_time: bool = False
    is_part: bool = False


@dataclass
class LayerChange:
    """One module in both runs, children included. `only_in` is "before" or "after" if the other run lacks it.

    `class_before` is given if the name stood for another class then.
    """

    name: str
    module_class: str
    only_in: str
    saved_bytes: Change
    worst_saved_bytes: Change
    forward_ms: Change
    backward_ms: Change
    class_before: str = ""


@dataclass
class Comparison:
    """`layers` of a new class come first, and then by how much their own memory changed, and then their own time.

    Unless the runs have `like_inputs`, a figure that has fallen is no saving.
    """

    warnings: list[str]
    findings: list[tuple[Fate, Finding]]
    totals: list[Total]
    layers: list[LayerChange]
    like_inputs: bool = True


@dataclass
class _Fair:
    """Which figures both runs measured well enough for a difference to mean something."""

    times: bool
    kept: bool
    peak: bool  # the worst batch goes with it: a run that was cut short may not have met its own


def compare(before: Report, after: Report) -> Comparison:
    fair = _Fair(
        times=not (cold_times(before) or cold_times(after)),
        kept=not (_forward_is_partial(before) or _forward_is_partial(after)),
        peak=not (_is_cut_short(before) or _is_cut_short(after)),
    )
    inputs = _input_warnings(before.input_shape, after.input_shape)
    return Comparison(
        [*inputs, *_warnings(before, after)],
        _findings(before, after),
        _totals(before, after, fair),
        _layers(before, after, fair),
        like_inputs=not inputs,
    )


def standing(report: Report) -> str:
    """The outcome, and whether it is final."""
    if not is_unfinished(report):
        return outcome(report)
    has_results = report.tracked_batches or report.conflicts or report.patches
    return f"{NO_END}: {outcome(report) if has_results else 'no step was reported'}"


def is_unfinished(report: Report) -> bool:
    """The run was killed, or has not ended yet. The report cannot tell which."""
    return report.has_ended is False and report.status != Status.FAILED


def cold_times(report: Report) -> str:
    """What the run's times come from, if that is too little to trust."""
    measured = report.tracked_batches - (report.status == Status.FAILED)
    if measured >= _FEWEST_WARM_BATCHES or not (report.layers or report.whole_step):
        return ""
    return "one cold batch" if measured <= 1 else f"{plural(measured, 'batch')}, one of them cold"


def _input_warnings(before: list[int], after: list[int]) -> list[str]:
    if not (before and after) or before == after:
        return []
    what = f"The batch size went from {before[0]:,} to {after[0]:,}"
    if before[1:] != after[1:]:
        what = f"The input's shape, with its batch size, went from {before} to {after}"
    return [f"{what}. Memory and time are per batch, so they change with it."]


def _warnings(before: Report, after: Report) -> list[str]:
    warnings = []
    for side, report in (("before", before), ("after", after)):
        if source := cold_times(report):
            warnings.append(f"The times {side} come from {source}, which pays for warming up. They are not compared.")
        if _forward_is_partial(report):
            warnings.append(f"The run {side} ended in its first forward pass. What it kept is not compared.")
        if report.memory is None:
            warnings.append(f"The peak was not measured in the run {side}.")
        elif report.memory.ran_out:
            warnings.append(f"The run {side} ran out of memory, so it needed more than the peak shown.")
        elif _is_cut_short(report):
            warnings.append(f"The run {side} failed in its first batch, so its peak is not that of a whole step.")
        elif report.tracked_batches == 1 and not report.memory.optimizer_bytes:
            warnings.append(f"The peak {side} is from the first batch alone, before an optimizer has made any state.")
    if before.memory and after.memory and before.memory.device != after.memory.device:
        warnings.append(f"The runs used different devices: {before.memory.device} and {after.memory.device}.")
    if before.model and after.model and before.model != after.model:
        warnings.append(f"The runs trained different models: {before.model} and {after.model}.")
    return warnings


def _is_cut_short(report: Report) -> bool:
    ran_out = report.memory is not None and report.memory.ran_out
    return ran_out or (report.status == Status.FAILED and report.tracked_batches <= 1)


def _forward_is_partial(report: Report) -> bool:
    """The layers' figures are those of a single batch, which never came to backward."""
    if report.status != Status.FAILED or report.tracked_batches > 1 or not (report.layers or report.whole_step):
        return False
    stopped_backward = any(each.save and not each.silent for each in report.conflicts)
    left_forward = report.memory is not None and report.memory.phase in ("backward", "optimizer")
    return not (stopped_backward or left_forward or (report.whole_step and report.whole_step.backward_ms))


def _findings(before: Report, after: Report) -> list[tuple[Fate, Finding]]:
    unmatched = [(finding, _causes(finding)) for finding in fold(before.conflicts)]
    fates = []
    for finding in fold(after.conflicts):
        causes = _causes(finding)
        twins = [pair for pair in unmatched if pair[1] & causes]
        twin = max(twins, key=lambda pair: pair[0].write_modules == finding.write_modules, default=None)
        if twin:
            unmatched.remove(twin)
        fates.append((_fate(twin[0].first if twin else None, finding.first), finding))
    may_have_missed = after.status == Status.FAILED or after.unchecked or is_unfinished(after)
    absent = Fate.NOT_SEEN if may_have_missed or not after.tracked_batches else Fate.GONE
    fates += [(absent, finding) for finding, _ in unmatched]
    return sorted(fates, key=lambda pair: list(Fate).index(pair[0]))


def _fate(before: Conflict | None, after: Conflict) -> Fate:
    if after.ignored and not after.repaired:
        return Fate.IGNORED
    if before is None:
        return Fate.NEW_REPAIRED if after.repaired else Fate.NEW
    if after.repaired:
        return Fate.STILL_REPAIRED if before.repaired else Fate.REPAIRED
    return Fate.STILL_OPEN if before.is_open else Fate.OPEN_AGAIN


def _causes(finding: Finding) -> set[tuple[object, ...]]:
    return {(each.kind, each.carrier, _code_at(each.write), _code_at(each.save)) for each in finding.conflicts}


def _code_at(site: Site | None) -> tuple[object, ...] | None:
    """An edit between the runs moves lines, and another machine has other folders, so a site is known by its text."""
    if site is None:
        return None
    text = site.frames[0].source.strip()
    return PureWindowsPath(site.file).name, text or site.line, site.op, site.module_class


def _totals(before: Report, after: Report, fair: _Fair) -> list[Total]:
    steps = before.whole_step, after.whole_step
    totals = [
        Total("peak memory", _change(before.memory, after.memory, "peak_bytes", fair.peak)),
        *(Total(PARTS[part], _change(before.memory, after.memory, part, fair.peak), is_part=True) for part in PARTS),
        Total("kept for backward", _change(*steps, "saved_bytes", fair.kept)),
        Total("kept in the worst batch", _change(*steps, "worst_saved_bytes", fair.peak)),
    ]
    if before.step_time and after.step_time:
        for part, title in ({"total_ms": "a step's time"} | TIME_PARTS).items():
            change = _change(before.step_time, after.step_time, part, fair.times)
            totals.append(Total(title, change, is_time=True, is_part=part in TIME_PARTS))
    else:
        for part in ("forward_ms", "backward_ms"):
            totals.append(Total(TIME_PARTS[part], _change(*steps, part, fair.times), is_time=True))
    return [total for total in totals if total.change.before is not None or total.change.after is not None]


def _layers(before: Report, after: Report, fair: _Fair) -> list[LayerChange]:
    old = _by_name(before.layers, after.layers)
    new = _by_name(after.layers, before.layers)

    def class_before(name: str) -> str:
        first, second = (layers.get(name, Layer(name)).module_class for layers in (old, new))
        return first if second and first != second else ""

    def weight(name: str) -> tuple[float, ...]:
        first = old.get(name, Layer(name))
        second = new.get(name, Layer(name))
        own_ms = second.own_forward_ms + second.own_backward_ms - first.own_forward_ms - first.own_backward_ms
        return (
            bool(class_before(name)),
            abs(second.own_saved_bytes - first.own_saved_bytes),
            abs(second.saved_bytes - first.saved_bytes),
            abs((second.worst_saved_bytes or 0) - (first.worst_saved_bytes or 0)),
            abs(own_ms) if fair.times else 0,
        )

    return [
        LayerChange(
            name,
            (new.get(name) or old[name]).module_class,
            ("after" if name not in old else "before" if name not in new else "") if fair.kept else "",
            _change(old.get(name), new.get(name), "saved_bytes", fair.kept),
            _change(old.get(name), new.get(name), "worst_saved_bytes", fair.peak),
            _change(old.get(name), new.get(name), "forward_ms", fair.times),
            _change(old.get(name), new.get(name), "backward_ms", fair.times),
            class_before(name),
        )
        for name in sorted(new | old, key=weight, reverse=True)
    ]


def _by_name(layers: list[Layer], others: list[Layer]) -> dict[str, Layer]:
    """The command puts the model's class before each name, and `track(model)` does not. The shorter names are used."""
    named = {layer.name: layer for layer in layers}
    root = next((layer.module_class for layer in others if not layer.name), None)
    if "" in named or root is None or root not in named:
        return named
    return {"" if name == root else name.removeprefix(f"{root}."): layer for name, layer in named.items()}


def _change(before: object, after: object, figure: str, is_fair: bool) -> Change:
    old = getattr(before, figure, None)
    new = getattr(after, figure, None)
    if figure.endswith("_ms") and isinstance(
        before or after, Layer
    ):  # a pass that never ran is stored as taking no time
        old = old or None
        new = new or None
    return Change(old, new, new - old if is_fair and old is not None and new is not None else None)
