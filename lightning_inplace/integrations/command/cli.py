"""The `lightning-inplace` command. To run a script, it imports no torch: that is left to the script."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from lightning_inplace import environment
from lightning_inplace.integrations.command import launcher
from lightning_inplace.integrations.command.script import TrackedScript
from lightning_inplace.options import DEFAULT_STEPS, Options, absolute_folder, parse_every, parse_steps, patterns_of

_USAGE = """%(prog)s [options] SCRIPT [ARGS ...]
       %(prog)s [options] -m MODULE [ARGS ...]
       %(prog)s solve [--apply] (SCRIPT | -m MODULE) [ARGS ...]
       %(prog)s show RUN
       %(prog)s compare BEFORE AFTER"""

_DESCRIPTION = """\
Runs a training script as Python would, and names the lines behind PyTorch's
"modified by an inplace operation" error. The script needs no edit, and may use
plain PyTorch, Lightning, Fabric, Accelerate or Hugging Face's Trainer.

solve finds the edit that ends the error, and checks it by running it. show
prints a stored report, and compare prints what changed between two. A folder
means its newest run. If the working directory has a script of one of these
names, the script is run instead."""

_EPILOG = """\
Options go before SCRIPT. What follows it is passed to the script, and the exit
status is the script's own, unless --strict finds a silent fault.

examples:
  lightning-inplace solve train.py --lr 0.01
  lightning-inplace train.py --lr 0.01
  lightning-inplace --fix --steps 50 -m project.train
  lightning-inplace --strict --ignore vendored train.py
  torchrun --nproc-per-node 2 -m lightning_inplace train.py
  lightning-inplace compare lightning_logs/version_0 lightning_logs/version_1"""

_SOLVE = """\
Finds the edit that ends a script's in-place errors. It runs the script several
times, each with one edit held in memory, and compares the gradients with those
of the code as written. The runs change none of your files.

It writes fix.diff and exits with 0 if one edit is sure. If only you can say what
is meant, it writes up to three choice_N.diff and exits with 1."""

_ONE_PROCESS = (
    "solve runs the script by itself, in one process. Leave the launcher out: `lightning-inplace solve train.py`. If "
    "the script needs a process group, put `RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500` "
    "before that"
)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in ("show", "compare") and not _is_script(arguments[0]):
        from lightning_inplace.integrations.command import stored_runs

        stored_runs.main(arguments)
        return
    if arguments and arguments[0] == "solve" and not _is_script("solve"):
        raise SystemExit(_solve(arguments[1:]))
    parser = _parser()
    given = parser.parse_args(arguments)
    command = _command_in(given, parser)
    try:
        script = TrackedScript(_export(given))
    except ValueError as error:
        parser.error(str(error))
    with launcher.hidden_from_tracebacks(), script:
        (launcher.run_module if given.is_module else launcher.run_script)(command[0], command[1:])


def _command_in(given: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    command: list[str] = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("name the module to run" if given.is_module else "name the script to run")
    if not given.is_module and not os.path.exists(command[0]):
        parser.error(f"cannot find the script {command[0]!r}. To run a module, put -m before its name")
    return command


def _solve(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lightning-inplace solve",
        usage="%(prog)s [--apply] [--dirpath DIR] [--timeout SECONDS] (SCRIPT | -m MODULE) [ARGS ...]",
        description=_SOLVE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("--apply", action="store_true", help="edit the files, if git holds their present text")
    parser.add_argument(
        "--dirpath", metavar="DIR", help="folder or URL for the diffs and the report (default: inplace/)"
    )
    parser.add_argument("--timeout", type=_seconds, default=600.0, metavar="SECONDS", help="for one run (default: 600)")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    launchers = {"torchrun", "accelerate", "deepspeed", "torch.distributed.run", "torch.distributed.launch"}
    if "TORCHELASTIC_RUN_ID" in os.environ or (launchers & {*given.command[:1]} and not _is_script(given.command[0])):
        parser.error(_ONE_PROCESS)
    if given.command and re.fullmatch(r"python[\d.]*", given.command[0]) and not _is_script(given.command[0]):
        return _solve([each for each in arguments if each is not given.command[0]])
    target, *rest = _command_in(given, parser)
    try:
        dirpath = _folder_of(given)
    except ValueError as error:
        parser.error(str(error))
    try:
        from lightning_inplace.solve.command import solve
        from lightning_inplace.solve.sandbox.process import Script

        return solve(Script(target, tuple(rest), given.is_module), dirpath, given.timeout, given.apply)
    except KeyboardInterrupt:
        print("\nlightning-inplace: interrupted", file=sys.stderr)
        return 130


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


def _is_script(path: str) -> bool:
    """Python runs a file, or a folder that has a main module."""
    if os.path.isdir(path):
        return any(os.path.isfile(os.path.join(path, name)) for name in ("__main__.py", "__main__.pyc"))
    return os.path.exists(path)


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
        type=_checked_steps,
        metavar="N",
        help=f"track the first N training steps, or 'all', in full (default: {DEFAULT_STEPS})",
    )
    parser.add_argument(
        "--every", type=_checked_every, metavar="N", help="also track one step in each N, to find later silent faults"
    )
    parser.add_argument(
        "--watch",
        action=argparse.BooleanOptionalAction,
        help="keep a light record after the tracked steps, to diagnose a later error (default: on, except under a "
        "Lightning Trainer, which runs the step again)",
    )
    parser.add_argument(
        "--dirpath",
        metavar="DIR",
        help="folder or URL for report.json, fix.diff and the TensorBoard events (default: inplace/ in the Trainer's "
        "log folder, or else in the working directory)",
    )
    parser.add_argument(
        "--fix",
        action="store_true",
        help="repair the fault, train on, and write fix.diff for git apply",
    )
    parser.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        help="make a silent fault an error, so that the exit status is not 0",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a package, file, file:line or module whose silent faults are known; may be given several times",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _checked_steps(text: str) -> str:
    try:
        parse_steps(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}. For every step, say 'all'") from None
    return text


def _checked_every(text: str) -> str:
    try:
        parse_every(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _folder_of(given: argparse.Namespace) -> str | None:
    return Options(dirpath=given.dirpath or os.environ.get(environment.DIRPATH) or None).folder


def _export(given: argparse.Namespace) -> Options:
    """Sets the variables that give a guard to every Trainer, in this process and in those that it starts."""
    os.environ[environment.SWITCH] = "fix" if given.fix else "1"
    variables = {environment.STEPS: given.steps, environment.EVERY: given.every, environment.WATCH: given.watch}
    ignore = patterns_of([os.environ.get(environment.IGNORE, ""), *given.ignore])
    variables |= {environment.STRICT: given.strict, environment.IGNORE: ",".join(ignore) or None}
    os.environ.update({name: str(value) for name, value in variables.items() if value is not None})
    if dirpath := _folder_of(given):
        os.environ[environment.DIRPATH] = absolute_folder(dirpath)
    chosen = environment.options() or {}
    chosen.setdefault("watch", True)
    return Options(**chosen)
