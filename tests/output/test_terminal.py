"""What a real terminal shows, beside a pipe."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import Net, fit

from lightning_inplace import InplaceError, InplaceGuard

SCRIPT = """\
import torch
from lightning_inplace import track

with track():
    rounded = torch.nn.Linear(4, 4)(torch.randn(2, 4)).exp()
    rounded.data.round_()
    rounded.sum().backward()
    hidden = torch.nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
    a_long_name_that_pushes_the_write_to_the_right = {"[red]one[/red]": 1, "two": 2}, hidden.mul_(2), "and then more"
    hidden.sum().backward()
"""
ESCAPE = re.compile(r"\x1b\[[0-9;]*m")


def shown(in_terminal=True, **variables):
    Path("train.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    reader, writer = pty.openpty() if in_terminal else os.pipe()
    environment |= {"TERM": "xterm", "COLUMNS": "200", **variables}
    with subprocess.Popen([sys.executable, "train.py"], stderr=writer, env=environment):
        os.close(writer)
        output = b""
        with suppress(OSError):  # how a terminal says that the program has ended
            while chunk := os.read(reader, 4096):
                output += chunk
    os.close(reader)
    return output.decode().replace("\r\n", "\n")


def message_of(output):
    return ESCAPE.sub("", output).rpartition("InplaceError")[2]


@pytest.mark.slow
def test_a_terminal_gets_the_same_text_in_colour():
    coloured, piped = shown(), shown(in_terminal=False)
    assert re.search(r"\x1b\[1;31m +written", coloured) and re.search(r"\x1b\[1;33mInplaceWarning", coloured)
    assert "\x1b" not in piped and "[red]one[/red]" in piped
    assert message_of(coloured) == message_of(piped)
    assert [output.count("rounded.data.round_()") for output in (coloured, piped)] == [1, 1]
    assert re.findall(r'File ".*/(.*)"', piped) == ["train.py"]


@pytest.mark.slow
def test_a_narrow_window_with_no_colour():
    output = shown(COLUMNS="60", NO_COLOR="1")
    assert "\x1b" not in output
    lines = output[output.rindex("InplaceError") :].splitlines()
    assert [line for line in lines if len(line) > 60 and "`" not in line] == []
    source = next(line for line in lines if "hidden.mul_(2)" in line)
    carets = re.search(r"\^+", lines[lines.index(source) + 1])
    assert source[carets.start() : carets.end()] == "hidden.mul_(2)"


@pytest.mark.slow
def test_the_command_shows_another_error_with_the_frames_that_python_shows():
    Path("train.py").write_text("import torch\ntorch.nn.Linear(4, 4)(torch.ones(3))\n")
    plain, tracked = (
        subprocess.run([sys.executable, *command, "train.py"], capture_output=True, text=True).stderr
        for command in ([], ["-m", "lightning_inplace"])
    )
    frames = re.compile(r"File .*, line .*")
    assert len(frames.findall(plain)) >= 3 and frames.findall(tracked) == frames.findall(plain)


def test_the_text_stays_plain_and_lightnings_frames_go(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(InplaceError) as raised:
        fit(lambda: Net(lambda self, x, y: self.loss(self.first(x).tanh().add_(1), y)), InplaceGuard())
    assert "\x1b" not in str(raised.value)
    assert len(raised.traceback) <= 5
