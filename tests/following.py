"""Runs small programs from files, and makes the edits that the advice spells out, to the letter."""

import itertools
import re
import runpy
from pathlib import Path

import pytest
import torch

from lightning_inplace import InplaceError, track

_HEADER = "import torch\nfrom torch import nn\n"
_EDIT = re.compile(r"(?:(before|after) )?\S+\.py:(\d+)(?: becomes|, add) (`[^`]+`(?:, `[^`]+`)*)")
_numbers = itertools.count()


def written(source):
    """Each program gets a file of its own, since source lines are cached by file name."""
    path = Path(f"program_{next(_numbers)}.py").resolve()
    path.write_text(_HEADER + source)
    return path


def run(path):
    """The program's variables when it ends."""
    torch.manual_seed(0)
    return runpy.run_path(str(path))


def failure(path, **options):
    with pytest.raises(InplaceError) as caught, track(profile=False, **options):
        run(path)
    return caught.value


def edits_in(*advice):
    """(where, line number, new lines) for each edit. `where` is "before", "after", or "" for a replacement."""
    found = (match.groups("") for text in advice for match in _EDIT.finditer(text))
    return list(dict.fromkeys((where, int(number), tuple(code[1:-1].split("`, `"))) for where, number, code in found))


def edited(path, edits):
    assert edits, "the advice spells out no edit"
    lines = []
    for number, old in enumerate(path.read_text().splitlines(), 1):
        new = {"before": [], "": [], "after": []}
        for where, _, code in (edit for edit in edits if edit[1] == number):
            new[where] += code
        assert len(new[""]) <= 1, f"the advice gives two forms of one line: {new['']}"
        indent = old[: len(old) - len(old.lstrip())]
        lines += [indent + line for line in [*new["before"], *(new[""] or [old.lstrip()]), *new["after"]]]
    return written("\n".join(lines).removeprefix(_HEADER) + "\n")


def followed(path, error):
    return edited(path, edits_in(*(conflict.advice for conflict in error.conflicts)))


def outcome(path):
    """What the program put in its list `seen`, and the weights and last gradients of each of its networks."""
    variables = run(path)
    networks = {
        name: [(weight.detach(), weight.grad) for weight in value.parameters()]
        for name, value in variables.items()
        if isinstance(value, torch.nn.Module)
    }
    assert variables["seen"]
    assert any(gradient is not None for weights in networks.values() for _, gradient in weights)
    return {"seen": variables["seen"], "networks": networks}


def corrected(source, *replacements):
    """The program with each (old, new) pair replaced by hand."""
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return written(source)
