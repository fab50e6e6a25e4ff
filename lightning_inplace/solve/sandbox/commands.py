"""Decides on the commands that a script starts, since another program does not see the overlay.

Plain `mkdir`, `rm`, `cp`, `mv` and `touch` are done in the overlay. What only reads runs. The rest ends the trial.
"""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from lightning_inplace.origins import installed_package
from lightning_inplace.solve.sandbox import devices, outcome
from lightning_inplace.solve.sandbox.outcome import Stopped, stop
from lightning_inplace.solve.sandbox.overlay import Overlay
from lightning_inplace.solve.sandbox.wrapping import Function, caller, module_of, wrap

_READS_ONLY = re.compile(
    r"(true|false|echo|printf|cat|ls|pwd|head|tail|grep|cut|tr|wc|df|du|free|ps|sleep|which|whoami|id|clear|stty|tput"
    r"|uname|nproc|lscpu|lspci|getconf|ulimit|export|fc-list|nvidia-smi|rocm-smi|gpustat)( .*)?"
    r"|hostname( -\w+)?|date( \+.*)?|ldconfig -p|\S+ (--version|-V|-dumpversion)|(pip3?|conda) (freeze|list|show)( .*)?"
    r"|git (-C \S+ |--no-pager )*(rev-parse|rev-list|describe|status|diff|diff-index|log|show|ls-files|cat-file|version"
    r"|name-rev|config --get|remote get-url)(?!.*--output)( .*)?|git branch( --show-current)?",
    re.DOTALL,
)
_COMPILERS = re.compile(r"(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc)(-\d+)? .*", re.DOTALL)
# These start compilers and probes, which write only to caches and temporary files.
_TOOLCHAINS = ("torch", "triton", "setuptools", "ctypes", "platform", "uuid")
_HARMLESS_REDIRECTION = re.compile(r"[\d&]?>>?\s*/dev/null(?!\S)|\d?>&\d(?!\S)")
_FILE_COMMANDS = {"mkdir": "pv", "rm": "rRfv", "cp": "rRfapv", "mv": "fv", "touch": ""}  # with the flags understood


def supervise(overlay: Overlay, is_confined: bool) -> None:
    parameters = signature(subprocess.Popen.__init__)

    def popen(original: Function, /, *args: Any, **kwargs: Any) -> None:
        given = parameters.bind(*args, **kwargs).arguments
        command = given["args"]
        words = [*map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command)]
        line = words[0] if given.get("shell") else shlex.join(words)
        if (stand_in := _decide(line, given.get("cwd") or ".", is_confined)) is not None:
            given.update(args=stand_in, executable=None)
        if given.get("cwd"):
            given["cwd"] = overlay.locate(given["cwd"]).current
        if given.get("env") is not None:
            given["env"] = {**given["env"], "TMPDIR": outcome.current.temporary}
        for name in ("start_new_session", "process_group"):  # it has to end with the trial
            given.pop(name, None)
        original(**given)

    def execute(original: Function, path: Any, words: Any, /, *args: Any, **kwargs: Any) -> Any:
        if stand_in := _decide(shlex.join(map(os.fsdecode, [path, *words[1:]])), ".", is_confined):
            return original(shutil.which(stand_in), [stand_in], *args, **kwargs)
        return original(path, words, *args, **kwargs)

    wrap("subprocess:Popen.__init__", popen)
    wrap("os:system", lambda original, command: original(_decide(os.fsdecode(command), ".", is_confined) or command))
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        wrap(f"os:{name}", execute)


def _decide(line: str, folder: Any, is_confined: bool) -> str | None:
    """None if the command may run. If it was carried out here, a command that has the same exit status."""
    frame = caller("subprocess", "os")
    if module_of(frame).endswith("launchers.subprocess_script"):
        devices.refuse("has Lightning start several processes")
    if module_of(frame).partition(".")[0] in _TOOLCHAINS:
        return None
    commands = _parse(line)
    if commands and all(_is_harmless(words, is_confined) for words in commands):
        return None
    if commands and not re.search(r"[|$]", line) and all(map(_is_file_command, commands)):
        succeeded = True
        for words in commands:
            if succeeded or "&&" not in line:
                succeeded = _succeeds(partial(_carry_out, words, partial(os.path.join, folder)))
        return "true" if succeeded else "false"
    if is_confined and installed_package(frame.f_code.co_filename):  # a library's helper, held by the kernel
        return None
    stop(
        Stopped(
            f"The script runs `{line}` ({frame.f_code.co_filename}:{frame.f_lineno}), and a trial cannot keep that "
            "command from changing your files. Skip it while you run `solve`."
        )
    )


def _parse(line: str) -> list[list[str]]:
    """The words of each command in a pipeline or list. Empty if the line uses more of the shell than that."""
    lexer = shlex.shlex(_HARMLESS_REDIRECTION.sub("", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        words = [] if re.search(r"`|\$\(|\n", line.strip()) else list(lexer)
    except ValueError:
        return []
    commands: list[list[str]] = [[]]
    for word in words:
        if word in ("|", "||", "&&", ";"):
            commands.append([])
        elif word and not word.strip(lexer.punctuation_chars):
            return []
        else:
            commands[-1].append(word)
    return [*filter(None, commands)]


def _is_harmless(words: list[str], is_confined: bool) -> bool:
    line = " ".join([os.path.basename(words[0]), *words[1:]])
    return bool(_READS_ONLY.fullmatch(line) or (is_confined and _COMPILERS.fullmatch(line)))


def _is_file_command(words: list[str]) -> bool:
    known = _FILE_COMMANDS.get(os.path.basename(words[0]))
    return known is not None and all(set(word[1:]) <= set(known) for word in words if word.startswith("-"))


def _succeeds(action: Function) -> bool:
    try:
        action()
    except OSError as error:
        print(error, file=sys.stderr)
        return False
    return True


def _carry_out(words: list[str], in_folder: Function) -> None:
    name = os.path.basename(words[0])
    flags = "".join(word for word in words if word.startswith("-")).lower()
    patterns = [in_folder(os.path.expanduser(word)) for word in words[1:] if not word.startswith("-")]
    paths = [path for pattern in patterns for path in sorted(glob.glob(pattern)) or [pattern]]
    target = paths.pop() if name in ("cp", "mv") and paths else ""
    for path in paths:
        destination = os.path.join(target, os.path.basename(path.rstrip("/"))) if os.path.isdir(target) else target
        is_tree = os.path.isdir(path) and not os.path.islink(path) and ("r" in flags or "a" in flags)
        if name == "mkdir":
            Path(path).mkdir(parents="p" in flags, exist_ok="p" in flags)
        elif name == "touch":
            Path(path).touch()
        elif name == "rm":
            shutil.rmtree(path) if is_tree else Path(path).unlink(missing_ok="f" in flags)
        elif name == "cp":
            shutil.copytree(path, destination, dirs_exist_ok=True) if is_tree else shutil.copy(path, destination)
        else:
            os.replace(path, destination)
