"""Runs `solve` on a program, and trains what it proposes under plain PyTorch."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from following import corrected, outcome, written
from processes import forked_python

from lightning_inplace import Report

HEADER = "import torch\nfrom torch import nn\n"


@dataclass
class Solved:
    status: int
    text: str
    diffs: list[Path]

    @property
    def report(self):
        return Report.load("out")

    @property
    def names(self):
        return [each.name for each in self.diffs]


def solve(source, *options, arguments=()):
    Path("train.py").write_text(HEADER + source)
    return solve_command(*options, "train.py", *arguments)


def solve_command(*arguments):
    result = forked_python("-m", "lightning_inplace", "solve", "--dirpath", "out", *arguments)
    text = " ".join((result.stderr + result.stdout).split())
    assert "could not" not in text, text
    return Solved(result.returncode, text, sorted(Path("out").glob("*.diff")))


def source_after(diff):
    subprocess.run(["git", "apply", diff], check=True)
    source = Path("train.py").read_text()
    subprocess.run(["git", "apply", "--reverse", diff], check=True)
    return source.removeprefix(HEADER)


def assert_trains_like(diff, source, *replacements):
    """Gradients that no step uses are left out, since an edit may rightly spare them."""

    def trained(path):
        found = outcome(path)
        return found["seen"], {name: [pair[0] for pair in weights] for name, weights in found["networks"].items()}

    torch.testing.assert_close(trained(written(source_after(diff))), trained(corrected(source, *replacements)))
