"""The report as HTML, for a notebook. It sets few colours, so that it reads in a light theme and a dark one."""

from html import escape

from lightning_inplace.output import summary, tables
from lightning_inplace.output.comparison import is_unfinished
from lightning_inplace.output.message import describe
from lightning_inplace.report import Report, Status
from lightning_inplace.text import printable

_MOST_LAYERS = 12
_COLOURS: dict[str, str] = {Status.FAILED: "#d93025", Status.WARNED: "#e8a000"}
_GOOD = "#1e8e3e"
_UNSURE = "#888"


def report_html(report: Report) -> str:
    is_sure = report.tracked_batches and not (report.unchecked or is_unfinished(report))
    colour = _COLOURS.get(report.status, _GOOD if is_sure else _UNSURE)
    parts = [
        f'<p style="border-left: 4px solid {colour}; padding-left: 8px"><b>{_text(summary.headline(report))}</b></p>'
    ]
    for section in summary.sections(report):
        if section.topic is summary.Topic.FINDINGS:
            body = _block(describe(report.conflicts, with_states=True).split("\n"))
        elif section.topic is summary.Topic.LAYERS:
            body = _table(tables.heaviest_rows(report, _MOST_LAYERS))
        else:
            body = _block(section.lines)
        parts.append(_section(section.title, body, is_open=section.topic is not summary.Topic.AUDIT))
    if report.diff:
        parts.append(_section("fix.diff", _block(report.diff.expandtabs(4).splitlines()), is_open=True))
    # The classes keep MathJax from reading a `$` in the user's code as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _section(title: str, body: str, is_open: bool) -> str:
    return f"<details{' open' if is_open else ''}><summary><b>{_text(title)}</b></summary>{body}</details>"


def _block(lines: list[str]) -> str:
    text = "\n".join(map(_text, lines))
    return f'<pre style="margin: 4px 0 8px 16px; white-space: pre; overflow-x: auto">{text}</pre>'


def _table(rows: list[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        sides = ["left", "left", *["right"] * (len(cells) - 2)]
        styled = zip(cells, sides, strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align: {side}">{_text(cell)}</{tag}>' for cell, side in styled)
            + "</tr>"
        )

    body = "".join(row(cells, "td") for cells in rows[1:])
    return f'<table style="margin: 4px 0 8px 16px"><thead>{row(rows[0], "th")}</thead><tbody>{body}</tbody></table>'


def _text(text: str) -> str:
    return escape(printable(text))
