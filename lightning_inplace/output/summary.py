"""What `print(report)` shows. Its length does not grow with the model."""

from dataclasses import dataclass
from enum import Enum, auto

from lightning_inplace.output import tables
from lightning_inplace.output.comparison import TIME_PARTS, standing
from lightning_inplace.output.findings import Finding, fold
from lightning_inplace.output.memory_text import memory_lines, saving_lines
from lightning_inplace.output.message import WIDTH, wrapped
from lightning_inplace.report import TRIVIAL_BYTES, Report, Solution, StepTime
from lightning_inplace.text import location, plural, printable, site_heading, size

_MOST_ITEMS = 5
_MOST_ATTEMPTS = 12
_MOST_LAYERS = 8
_MOST_SAVINGS = 3
_MOST_AUDIT_ITEMS = 8


class Topic(Enum):
    """The sections that a notebook draws in a way of its own."""

    FINDINGS = auto()
    LAYERS = auto()
    AUDIT = auto()


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[str]
    topic: Topic | None = None


def summarize(report: Report) -> str:
    blocks = ["\n  ".join([section.title, *section.lines]) for section in sections(report)]
    return "\n\n".join([headline(report), *blocks])


def headline(report: Report) -> str:
    tracked = f" ({plural(report.tracked_batches, 'batch')} tracked)" if report.tracked_batches else ""
    return f"In-place report: {standing(report)}{tracked}"


def sections(report: Report) -> list[Section]:
    """The sections that have any lines."""
    findings = fold(report.conflicts)
    found = [line for finding in findings[:_MOST_ITEMS] for line in finding_lines(finding)]
    note_lines = [printable(line) for note in report.notes[:_MOST_ITEMS] for line in note.split("\n")]
    attempts = [] if report.solutions else report.attempts
    tried = [printable(f"{each.edit}: {each.result}") for each in attempts[:_MOST_ATTEMPTS]]
    audit = tables.audit_lines(report, _MOST_AUDIT_ITEMS, only_what_matters=True)
    layers_title = f"Heaviest layers (of {len(report.layers):,}; per batch, children left out)"
    every_section = [
        Section("Error", [printable(line) for line in report.error.splitlines()[:1]]),
        Section("Findings", found + tables.left_out(findings, _MOST_ITEMS, "more finding"), Topic.FINDINGS),
        Section("Edits that solve has run", [line for each in report.solutions for line in _solution_lines(each)]),
        Section("Edits that it has tried", tried),
        Section("Patches", tables.patch_lines(report.patches, _MOST_ITEMS)),
        Section("A step's time", _time_lines(report.step_time) if report.step_time else []),
        Section("Memory", memory_lines(report.memory) if report.memory else []),
        Section("What would lower the peak (each by itself)", _saving_lines(report)),
        Section(layers_title, _layer_lines(report), Topic.LAYERS),
        Section(f"In-place audit ({_audit_share(report)})", audit, Topic.AUDIT),
        Section("Not checked", [printable(gap) for gap in report.unchecked]),
        Section("Notes", note_lines + tables.left_out(report.notes, _MOST_ITEMS, "more note")),
    ]
    return [section for section in every_section if section.lines]


def _audit_share(report: Report) -> str:
    if not any(entry.checked for entry in report.audit):
        return f"{plural(len(report.audit), 'site')}, none of them checked"
    checked = sum(entry.checked for entry in report.audit)
    share = f"{sum(entry.safe for entry in report.audit):,} of {checked:,} safe in the steps seen"
    return share if checked == len(report.audit) else f"{share}; {len(report.audit) - checked:,} more not checked"


def finding_lines(finding: Finding) -> list[str]:
    conflict = finding.first
    remarks = [
        "" if conflict.is_open else finding.state,
        conflict.when,
        plural(finding.count, "time") if finding.count > 1 else "",
        "possible" if conflict.possible else "",
        "PyTorch lets it through" if conflict.silent else "",
        f"ranks: {', '.join(map(str, finding.ranks))}" if finding.ranks else "",
    ]
    remark = "; ".join(filter(None, remarks))
    lines = [printable(finding.headline + (f" ({remark})" if remark else ""))]
    if conflict.carrier:
        story = [f"  {line.label:<8} {location(line.frame)}" for line in conflict.story]
        return [*lines, *story, "  fix      " + printable(conflict.advice.split("\n")[0])]
    if conflict.save:
        lines.append(f"  saved    {site_heading(conflict.save, finding.save_modules)}")
    unseen = "" if conflict.write_seen else "the nearest known line is "
    lines.append(f"  {finding.write_label:<8} {unseen}{site_heading(conflict.write, finding.write_modules)}")
    if conflict.advice:
        lines.append("  fix      " + printable(conflict.advice.split("\n")[0]))
    return lines


def _solution_lines(solution: Solution) -> list[str]:
    evidence = (f"  {line}" for line in wrapped(printable(solution.evidence), WIDTH - 4))
    return [printable(f"{solution.name}: {'; '.join(solution.edits)}"), *evidence]


def _time_lines(time: StepTime) -> list[str]:
    parts = {title: getattr(time, part) for part, title in TIME_PARTS.items()}
    shares = (f"{title} {value:,.2f} ({value / (time.total_ms or 1):.0%})" for title, value in parts.items())
    return wrapped(f"{time.total_ms:,.2f} ms: {', '.join(shares)}", WIDTH - 2)


def _saving_lines(report: Report) -> list[str]:
    memory = report.memory
    is_worth_it = memory is not None and (memory.ran_out or memory.peak_bytes >= TRIVIAL_BYTES)
    return saving_lines(memory, report.savings[:_MOST_SAVINGS]) if memory and is_worth_it else []


def _layer_lines(report: Report) -> list[str]:
    if not report.layers:
        return []
    peak = report.peak_allocated_bytes
    return tables.heaviest_table(report, _MOST_LAYERS) + ([] if peak is None else [f"allocator peak: {size(peak)}"])
