"""Colours the plain text of a message for a terminal, and fits it to the window. A pipe gets it as it is."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from types import TracebackType
from typing import Any, TextIO

from lightning_inplace.errors import InplaceError, InplaceWarning
from lightning_inplace.origins import module_name
from lightning_inplace.output.message import MARGIN, WIDTH, columns, wrapped
from lightning_inplace.report import Conflict

_NARROWEST = 40
_SOURCE_INDENT = 6
_LABEL = re.compile(r"  (?=[a-z][a-z \d]{7} \S)[a-z]+(?: at| \d)? +")
_CARETS = re.compile(r"( +)(\^+)(?: (.*))?")
_BOLD = "1"
_RED = "1;31"
_GREEN = "1;32"
_YELLOW = "1;33"
_BLUE = "1;34"
_CYAN = "1;36"
# As in rustc's errors: red for the line at fault, blue for those that explain it, and green for the way out.
_STYLES = {
    **dict.fromkeys(["written", "unseen", "freed", "changed", "failed", "also at", "refused"], _RED),
    **dict.fromkeys(["saved", "computed", "used", "made"], _BLUE),
    **dict.fromkeys(["fix", "or", "patched", "diff", "solve", "checked", "apply", "edited"], _GREEN),
}
_DIFF_STYLES = {"---": _BOLD, "+++": _BOLD, "-": "31", "+": "32", "@": "36"}
_TITLE = re.compile(r"(\S*Inplace(Error|Warning)|lightning-inplace)(:.*)")
_HEADING = re.compile(r"\d+\. |In-place report:")


def styled(text: str, stream: TextIO) -> str:
    lines = text.split("\n")
    is_window = stream.isatty()
    if is_window and (width := _width_of(stream)) < WIDTH:
        lines = _fitted(lines, max(width, _NARROWEST))
    # Windows' old console prints the codes as text.
    knows_colour = os.environ.get("TERM") != "dumb" and (os.name != "nt" or "WT_SESSION" in os.environ)
    if os.environ.get("NO_COLOR") or not (_is_colour_forced() or (is_window and knows_colour)):
        return "\n".join(lines)
    style = _BOLD
    for number, (line, is_in_diff) in enumerate(zip(lines, _diff_marks(lines), strict=True)):
        if is_in_diff:
            lines[number] = _painted(line, _DIFF_STYLES.get(line[:3]) or _DIFF_STYLES.get(line[0], "0"))
        elif not any(lines[:number]) and (title := _TITLE.fullmatch(line)):
            colour = {"Error": _RED, "Warning": _YELLOW}.get(title[2], _BOLD)
            lines[number] = _painted(title[1], colour) + _painted(title[3], _BOLD)
        elif label := _LABEL.match(line):
            style = _STYLES.get(label[0].strip(), _CYAN)
            lines[number] = _painted(label[0], style) + line[label.end() :]
        elif _CARETS.fullmatch(line):
            lines[number] = _painted(line, style)
        elif _HEADING.match(line):
            lines[number] = _painted(line, _BOLD)
    return "\n".join(lines)


def _diff_marks(lines: list[str]) -> list[bool]:
    """Which lines are a diff's. One lasts until the next empty line."""
    marks = accumulate(lines, lambda is_in, line: line.startswith("--- a/") or (is_in and bool(line)), initial=False)
    return list(marks)[1:]


def _painted(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m"


def _width_of(stream: TextIO) -> int:
    """`shutil.get_terminal_size` asks stdout, which may be a pipe while this stream is a window."""
    with suppress(KeyError, ValueError):
        return int(os.environ["COLUMNS"]) or WIDTH
    with suppress(OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or WIDTH
    return WIDTH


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
    for line, following, is_in_diff in zip(lines, [*lines[1:], ""], _diff_marks(lines), strict=True):
        if _CARETS.fullmatch(line):
            continue
        if carets := _CARETS.fullmatch(following):
            fitted += _cropped(line, len(carets[1]), len(carets[2]), carets[3] or "", width)
        elif (
            is_in_diff or line.startswith(("  diff ", "  apply ", "  solve ")) or re.search(r"\S {2,}\S+ {2,}\S", line)
        ):
            fitted.append(line)  # a diff, a command that is to be copied, or a row of a table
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
    indent = " " * _SOURCE_INDENT
    if columns(source) > width and start + length > width - 3 and start > _SOURCE_INDENT + 3:
        excess = min(start + length - (width - 3), start - _SOURCE_INDENT - 3)
        dropped = _first_columns(source, _SOURCE_INDENT + 3 + excess).rstrip(" ")
        start -= columns(dropped) - _SOURCE_INDENT - 3
        source = f"{indent}...{source[len(dropped) :]}"
    if columns(source) > width:
        source = _first_columns(source, width - 3) + "..."
    carets = " " * start + "^" * max(min(length, width - start), 1)
    if len(carets) + len(remark) < width:
        return [source, f"{carets} {remark}".rstrip()]
    return [source, carets, *(_hanging(indent + remark, width) if remark else [])]


def _first_columns(text: str, count: int) -> str:
    return text[: sum(total <= count for total in accumulate(map(columns, text)))]
