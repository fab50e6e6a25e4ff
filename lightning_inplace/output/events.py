"""Writes a run's report and figures as TensorBoard events."""

import base64
import re
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from time import time
from typing import Protocol

from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from lightning_inplace.output import tables
from lightning_inplace.output.event_file import EventFile
from lightning_inplace.output.message import diagnosis_text
from lightning_inplace.output.solutions import solution_text
from lightning_inplace.output.tags import ANNOUNCEMENT_TAG, PLUGIN_NAME, REPORT_TAG, Announcement
from lightning_inplace.report import Layer, Report, StepTime
from lightning_inplace.text import printable

_MOST_CHARTED_LAYERS = 16
_MOST_CHARTED_MODELS = 3
_CHARTED_FIGURES = ("forward_ms", "backward_ms", "saved_bytes", "output_bytes", "allocated_bytes")
_MOST_TEXT_ITEMS = 200
# A diff may end in a blank line of context, which is lost from the end of a page or a selection.
_AFTER_DIFF = "End of the diff. Copy this line too, or take the exact bytes from fix.diff or the In-place tab."
# The Text tab turns tabs into spaces, and drops carriage returns.
_AFTER_ALTERED_DIFF = "This page changes the diff's white space. For git, take it from fix.diff or the In-place tab."


class FileWriter(Protocol):
    """The part of `torch.utils.tensorboard.FileWriter` that is used."""

    def add_summary(self, summary: Summary, global_step: int, walltime: float) -> None: ...

    def flush(self) -> None: ...


class EventLog:
    """Writes to the file writer that `sink` returns, or else to a file of its own in `logdir`.

    TensorBoard may follow only the last event file in a folder, so a folder that has a writer must not get a second.
    """

    def __init__(
        self,
        logdir: str | Callable[[], str],
        sink: Callable[[], FileWriter] | None = None,
        announcement: Announcement | None = None,
    ) -> None:
        self._announcement = announcement or Announcement()
        self._writer: Callable[[], FileWriter]
        self._own_file: EventFile | None = None
        if sink is None:
            own_file = EventFile(logdir)
            self._own_file = own_file
            self._writer = lambda: own_file
        else:
            self._writer = sink
        self._charts: dict[str, list[tuple[str, str]]] = {}
        self._texts: dict[str, str] = {}
        self._announced = False

    def write_report(self, report: Report, step: int, diff: bytes = b"", folder: str = "") -> None:
        """Writes and flushes the report for the In-place tab, and the sections that changed for the Text tab."""
        # An empty section is written too, since an earlier run in this folder may have filled it.
        texts = {tag: _fenced(text or "None.") for tag, text in _sections(report).items()}
        summary = Summary()
        _add_bytes(summary, REPORT_TAG, PLUGIN_NAME, zlib.compress(report.to_json().encode()))
        changed = Summary()
        for tag, text in texts.items():
            if text != self._texts.get(tag):
                _add_bytes(changed, tag, "text", text.encode(errors="backslashreplace"))
        is_plain = diff == report.diff.encode(errors="surrogateescape")
        diff_base64 = "" if is_plain else base64.b64encode(diff).decode()
        self._announcement = replace(self._announcement, diff_base64=diff_base64, folder=folder)
        writer = self._writer()
        now = time()
        self._announce(writer, step, now)
        # A record at step 0 evicts all that its tag had, so the Text tab shows only the present.
        writer.add_summary(changed, 0, now)
        writer.add_summary(summary, step, now)
        writer.flush()
        self._texts = texts

    def choose_layers(self, layers: list[Layer]) -> None:
        """The heaviest of these are charted from now on, unless that is settled already."""
        if layers and not self._charts:
            self._charts = _choose_charts(layers)

    def write_layers(
        self, layers: list[Layer], step: int, peak_bytes: int | None = None, step_time: StepTime | None = None
    ) -> None:
        """Charts one step's peak and time, and the chosen layers' figures in its last batch."""
        if not layers and peak_bytes is None and step_time is None:
            return
        self.choose_layers(layers)
        summary = Summary()
        add = summary.value.add
        if peak_bytes is not None:
            add(tag="inplace/peak_bytes", simple_value=peak_bytes)
        for part, value in (asdict(step_time) | {"total_ms": step_time.total_ms}).items() if step_time else ():
            add(tag=f"inplace/step_time/{part}", simple_value=value)
        for layer in layers:
            for figure, tag in self._charts.get(layer.name, ()):
                if (value := getattr(layer, figure)) is not None:
                    add(tag=tag, simple_value=value)
        writer = self._writer()
        now = time()
        if not self._announced:
            self._announce(writer, step, now)
        writer.add_summary(summary, step, now)

    def close(self) -> None:
        """Leaves a sink alone: its owner flushes it, and asking for it now could open a new file."""
        if self._own_file:
            self._own_file.flush()

    def _announce(self, writer: FileWriter, step: int, now: float) -> None:
        summary = Summary()
        _add_bytes(summary, ANNOUNCEMENT_TAG, PLUGIN_NAME, self._announcement.to_bytes())
        writer.add_summary(summary, step, now)
        self._announced = True


def _choose_charts(layers: list[Layer]) -> dict[str, list[tuple[str, str]]]:
    """Each charted layer's figures and their tags. The root and the whole models are always among them."""
    models = [layer for layer in layers if layer.name == layer.module_class != ""][:_MOST_CHARTED_MODELS]
    others = [layer for layer in layers if layer.name and layer not in models]
    children = [*models, *tables.heaviest(others, _MOST_CHARTED_LAYERS - 1 - len(models))]
    return {
        name: [(figure, f"inplace/{figure}/{printable(name or tables.ROOT_LABEL)}") for figure in _CHARTED_FIGURES]
        for name in ["", *(layer.name for layer in children)]
    }


def _sections(report: Report) -> dict[str, str]:
    """The Text tab sorts by tag, and the diagnosis is to come first. No tag may be a scalar's too."""
    patches = tables.patch_lines(report.patches, _MOST_TEXT_ITEMS)
    solutions = [solution_text(each, with_diff=not report.diff) for each in report.solutions]
    after_diff = _AFTER_ALTERED_DIFF if re.search("[\t\r]", report.diff) else _AFTER_DIFF
    return {
        "inplace/diagnosis": diagnosis_text(report),
        "inplace/fix": _paragraphs("\n".join(patches), *solutions, report.diff and report.diff + after_diff),
        "inplace/layers": "\n".join(tables.layer_table(report, _MOST_TEXT_ITEMS) if report.layers else []),
        "inplace/notes": _paragraphs(report.error, *report.unchecked, *report.notes),
        "inplace/site_audit": "\n".join(tables.audit_lines(report, _MOST_TEXT_ITEMS)),
    }


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _fenced(text: str) -> str:
    """The Text tab renders Markdown, and nothing inside can close a fence that is longer than any of its own."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def _add_bytes(summary: Summary, tag: str, plugin_name: str, content: bytes) -> None:
    summary.value.add(
        tag=tag,
        metadata={"plugin_data": {"plugin_name": plugin_name}, "data_class": DATA_CLASS_TENSOR},
        tensor={"dtype": DT_STRING, "string_val": [content]},
    )
