"""Colours the plain text of a message for a terminal, and fits it to the window. A pipe gets it as it is."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from types import TracebackType
from typing import Any, TextIO

from lightning_inplace.errors import InplaceError, InplaceWarning
from lightning_inplace.origins import module_name
from lightning_inplace.output.message import MARGIN, WIDTH, wrapped
from lightning_inplace.report import Conflict

_NARROWEST = 40
_SOURCE_INDENT = 6
_LABEL = re.compile(r"  (?=[a-z][a-z ]{7} \S)[a-z]+(?: at)? +")
_CARETS = re.compile(r"( +)(\^+)(?: (.*))?")
# As in rustc's errors: red for the line at fault, blue for those that explain it, and green for the way out.
_STYLES = {
    **dict.fromkeys(["written", "unseen", "freed", "changed", "failed", "also at"], "bold red"),
    **dict.fromkeys(["saved", "computed", "used", "made"], "bold blue"),
    **dict.fromkeys(["fix", "or", "patched", "diff"], "bold green"),
}
_HEADINGS = {
    r"\A(lightning-inplace:|\S*Inplace(Error|Warning):).*": "bold",
    r"\A\S*InplaceError": "bold red",
    r"\A\S*InplaceWarning": "bold yellow",
    r"(?m)^(\d+\. |In-place report:).*": "bold",
}


def styled(text: str, stream: TextIO) -> str:
    is_window = stream.isatty()
    if not (is_window or _is_colour_forced()):
        return text
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, force_jupyter=False)
    lines = text.split("\n")
    if is_window and console.width < WIDTH:
        lines = _fitted(lines, max(console.width, _NARROWEST))
    if console.no_color:
        return "\n".join(lines)
    rich_lines, style = [], "bold"
    for line in lines:
        rich_lines.append(rich_line := Text(line))
        if label := _LABEL.match(line):
            style = _STYLES.get(label[0].strip(), "bold cyan")
            rich_line.stylize(style, 0, label.end())
        elif _CARETS.fullmatch(line):
            rich_line.stylize(style)
    whole = Text("\n").join(rich_lines)
    for pattern, style in _HEADINGS.items():
        whole.highlight_regex(pattern, style)
    with console.capture() as capture:
        console.print(whole, soft_wrap=True, end="")
    return capture.get()


def warn(text: str, file: str, line: int, conflicts: Sequence[Conflict] = ()) -> None:
    """An ordinary warning from that line, but Python does not print the line again below it."""
    stock_format = warnings.formatwarning
    reaches_stderr = getattr(warnings.showwarning, "__module__", None) == warnings.catch_warnings.__module__

    def format_ours(message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
        if category is not InplaceWarning or not (reaches_stderr and sys.stderr.isatty()):
            return stock_format(message, category, filename, lineno, "" if category is InplaceWarning else line)
        return styled(f"InplaceWarning: {message}", sys.stderr) + "\n"

    warning = InplaceWarning(text)
    warning.conflicts = conflicts
    warnings.formatwarning = format_ours
    try:
        warnings.warn_explicit(warning, InplaceWarning, file, line, module_name(file))
    finally:
        warnings.formatwarning = stock_format


def style_if_uncaught() -> None:
    """For an InplaceError on its way up. A program that shows errors in its own way keeps that way."""
    if sys.excepthook is sys.__excepthook__ and (_is_colour_forced() or (sys.stderr and sys.stderr.isatty())):
        sys.excepthook = _show_uncaught


def _is_colour_forced() -> bool:
    return os.environ.get("FORCE_COLOR", "") not in ("", "0")


def _show_uncaught(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
    if not isinstance(error, InplaceError):
        sys.__excepthook__(kind, error, entry)
        return
    message = "".join(traceback.format_exception_only(kind, error))
    above = "".join(traceback.format_exception(kind, error, entry)).removesuffix(message)
    print(above + styled(message.removeprefix(f"{kind.__module__}."), sys.stderr), end="", file=sys.stderr)


def _fitted(lines: list[str], width: int) -> list[str]:
    fitted: list[str] = []
    lines = _unwrapped(lines)
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if _CARETS.fullmatch(line):
            continue
        if carets := _CARETS.fullmatch(following):
            fitted += _cropped(line, len(carets[1]), len(carets[2]), carets[3] or "", width)
        elif line.startswith("  diff ") or re.search(r"\S {2,}\S+ {2,}\S", line):
            fitted.append(line)  # a command that is to be copied, or a row of a table
        else:
            fitted += _hanging(line, width)
    return fitted


def _unwrapped(lines: list[str]) -> list[str]:
    """Joins the lines that were broken only because their next word had no room."""
    joined: list[str] = []
    for previous, line in zip(["", *lines], lines, strict=False):
        word = re.match(rf"{MARGIN}((?:`.*?`|[^\s^])+)", line)
        if word and len(previous) + 1 + len(word[1]) > WIDTH:
            joined[-1] += f" {line.strip()}"
        else:
            joined.append(line)
    return joined


def _hanging(line: str, width: int) -> list[str]:
    label = _LABEL.match(line)
    start = label.end() if label else len(line) - len(line.lstrip())
    first, *rest = wrapped(line[start:], max(width - start, 1)) or [""]
    return [line[:start] + first, *(" " * start + each for each in rest)]


def _cropped(source: str, start: int, length: int, remark: str, width: int) -> list[str]:
    """The part of a source line around its carets. If the terminal broke the line, they would point elsewhere."""
    from rich.cells import cell_len, set_cell_size

    indent = " " * _SOURCE_INDENT
    if cell_len(source) > width and start + length > width - 3 and start > _SOURCE_INDENT + 3:
        excess = min(start + length - (width - 3), start - _SOURCE_INDENT - 3)
        dropped = set_cell_size(source, _SOURCE_INDENT + 3 + excess).rstrip(" ")
        start -= cell_len(dropped) - _SOURCE_INDENT - 3
        source = f"{indent}...{source[len(dropped) :]}"
    if cell_len(source) > width:
        source = set_cell_size(source, width - 3) + "..."
    carets = " " * start + "^" * max(min(length, width - start), 1)
    if len(carets) + len(remark) < width:
        return [source, f"{carets} {remark}".rstrip()]
    return [source, carets, *(_hanging(indent + remark, width) if remark else [])]
