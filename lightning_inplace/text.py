"""Small pieces of wording that the message, the summary and TensorBoard share."""

import os
import re
from collections.abc import Iterable

from lightning_inplace.report import Frame, Site

_MOST_NAMES = 4


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a source line cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def short_path(file: str) -> str:
    """The path from the working directory, or from site-packages, where there is one."""
    _, installed, inside = file.rpartition(f"site-packages{os.sep}")
    return inside if installed else file.removeprefix(os.getcwd() + os.sep)


def location(where: Site | Frame) -> str:
    """`model.py:29`."""
    return printable(f"{short_path(where.file)}:{where.line}")


def site_heading(site: Site, modules: str) -> str:
    """`model.py:29  layers.{0,1}.act (ReLU)`. `modules` names every module that the site stands for."""
    has_both = modules and site.module_class and modules != site.module_class
    owner = f"{modules} ({site.module_class})" if has_both else modules or site.module_class
    return f"{location(site)}  {printable(owner)}".rstrip()


def fold_names(names: Iterable[str]) -> str:
    """`layers.0.act` and `layers.1.act` become `layers.{0,1}.act`."""
    families: dict[tuple[str, ...], list[list[str]]] = {}
    for name in dict.fromkeys(names):
        parts = name.split(".")
        families.setdefault(tuple("#" if _is_index(part) else part for part in parts), []).append(parts)
    folded = [".".join(_fold_part(column) for column in zip(*family, strict=True)) for family in families.values()]
    more = f" and {len(folded) - _MOST_NAMES} more" if len(folded) > _MOST_NAMES else ""
    return ", ".join(folded[:_MOST_NAMES]) + more


def _is_index(part: str) -> bool:
    return re.fullmatch(r"0|[1-9][0-9]*", part) is not None


def _fold_part(column: tuple[str, ...]) -> str:
    if len(set(column)) == 1:
        return column[0]
    numbers = sorted({int(part) for part in column})
    if len(numbers) <= _MOST_NAMES:
        return "{" + ",".join(map(str, numbers)) + "}"
    if numbers[-1] - numbers[0] + 1 == len(numbers):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
