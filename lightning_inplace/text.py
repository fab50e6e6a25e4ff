"""Small pieces of wording that the message, the summary and TensorBoard share."""

import os
import re
import sys
from collections.abc import Iterable
from itertools import pairwise

from lightning_inplace.origins import installed_path
from lightning_inplace.report import Frame, Site

_MOST_NAMES = 4
_MOST_NUMBERS = 8


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "ss")) else "s")


def printable(text: str) -> str:
    """Escapes control characters, so that a name or a source line cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cell_name(file: str) -> str:
    """`In[3]` for a notebook's cell, and else nothing."""
    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    cell = shell and shell.compile.format_code_name(file)
    return str(cell[1]) if cell else ""


def short_path(file: str) -> str:
    """The path from the working directory, or from where its package is installed, if there is one."""
    if cell := cell_name(file):
        return cell
    return str(installed_path(file) or file.removeprefix(os.getcwd() + os.sep))


def location(where: Site | Frame) -> str:
    """`model.py:29`."""
    return printable(f"{short_path(where.file)}:{where.line}")


def site_heading(site: Site, modules: str) -> str:
    """`model.py:29  layers.{0,1}.act (ReLU)`. `modules` names every module that the site stands for."""
    has_both = modules and site.module_class and modules != site.module_class
    owner = f"{modules} ({site.module_class})" if has_both else modules or site.module_class
    return f"{location(site)}  {printable(owner)}".rstrip()


def family_of(name: str) -> str:
    """The same for modules that differ only in their numbers, such as the blocks of a stack."""
    return re.sub(r"\d+", "#", name)


def fold_names(names: Iterable[str]) -> str:
    """`layers.0.act` and `layers.1.act` become `layers.{0,1}.act`. A folded name covers only the names given."""
    families: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for name in dict.fromkeys(names):
        parts = tuple(name.split("."))
        families.setdefault(tuple("#" if _is_index(part) else part for part in parts), []).append(parts)
    folded = [".".join(parts) for family in families.values() for parts in _fold_family(family)]
    more = f" and {len(folded) - _MOST_NAMES} more" if len(folded) > _MOST_NAMES else ""
    return ", ".join(folded[:_MOST_NAMES]) + more


def _is_index(part: str) -> bool:
    return re.fullmatch(r"0|[1-9][0-9]*", part) is not None


def _fold_family(family: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """First parts fold together only if the same names follow each of them."""
    if not family[0]:
        return [()]
    rests: dict[str, list[tuple[str, ...]]] = {}
    for first, *rest in family:
        rests.setdefault(first, []).append(tuple(rest))
    alike: dict[frozenset[tuple[str, ...]], list[str]] = {}
    for first, following in rests.items():
        alike.setdefault(frozenset(following), []).append(first)
    return [(_fold_part(firsts), *rest) for firsts in alike.values() for rest in _fold_family(rests[firsts[0]])]


def _fold_part(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    numbers = sorted(map(int, parts))
    if len(numbers) <= _MOST_NAMES:
        return "{" + ",".join(map(str, numbers)) + "}"
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if steps == {1}:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    if len(steps) == 1:
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    shown = ",".join(map(str, numbers[:_MOST_NUMBERS]))
    return "{" + shown + (f" and {len(numbers) - _MOST_NUMBERS} more" if len(numbers) > _MOST_NUMBERS else "") + "}"
