"""The `lightning-inplace` command. Nothing here imports torch: that is left to the script."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from lightning_inplace import environment, launcher
from lightning_inplace.script_watch import DEFAULT_STEPS, ScriptWatch

_USAGE = """%(prog)s [options] SCRIPT [ARGS ...]
       %(prog)s [options] -m MODULE [ARGS ...]"""

_DESCRIPTION = """\
Runs a training script as Python would, and names the lines behind PyTorch's
"modified by an inplace operation" error. The script needs no edit, and may use
Lightning, Fabric or plain PyTorch."""

_EPILOG = """\
Options go before SCRIPT. What follows it is passed to the script, and the exit
status is the script's own.

examples:
  lightning-inplace train.py --lr 0.01
  lightning-inplace --fix --steps 50 -m project.train
  torchrun --nproc-per-node 2 -m lightning_inplace train.py"""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_args(arguments)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("name the module to run" if given.is_module else "name the script to run")
    if not given.is_module and not os.path.exists(command[0]):
        parser.error(f"cannot find the script {command[0]!r}. To run a module, put -m before its name")
    try:
        watch = ScriptWatch(**_export(given), rank=_rank())
    except ValueError as error:
        parser.error(str(error))
    with launcher.hidden_from_tracebacks(), watch:
        (launcher.run_module if given.is_module else launcher.run_script)(command[0], command[1:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-inplace",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "--steps",
        type=_whole_number,
        metavar="N",
        help=f"track the first N optimizer steps, then run at full speed (default: {DEFAULT_STEPS})",
    )
    parser.add_argument(
        "--dirpath",
        metavar="DIR",
        help="folder or URL for report.json and the TensorBoard events (default: inplace/ in the Trainer's log "
        "folder, or else in the working directory)",
    )
    parser.add_argument(
        "--fix",
        action="store_true",
        help="patch the culprit, retry the step and train on. Only a Lightning Trainer's steps can be retried",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _export(given: argparse.Namespace) -> dict[str, Any]:
    """Sets the variables that give a guard to every Trainer, in this process and in those that it starts."""
    os.environ[environment.SWITCH] = "fix" if given.fix else "1"
    if given.steps is not None:
        os.environ[environment.STEPS] = str(given.steps)
    if dirpath := given.dirpath or os.environ.get(environment.DIRPATH):
        if os.path.isfile(dirpath):
            raise ValueError(f"dirpath must name a folder, and {dirpath!r} is a file")
        # Absolute, because a script may change directory, as Hydra can.
        os.environ[environment.DIRPATH] = dirpath if "://" in dirpath else os.path.abspath(os.path.expanduser(dirpath))
    options = environment.options()
    assert options is not None
    return options


def _rank() -> int | None:
    """This process's place in a job that torchrun has started."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None
