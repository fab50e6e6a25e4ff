"""Runs scripts in other processes. A time limit only turns a hang into a failure."""

import gc
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

TIME_LIMIT = 300
_SLOW_IMPORTS = ["torch", "torch._dynamo", "fsspec", "tensorboard.summary.writer.event_file_writer"]


def run(*command, succeeds=True):
    """Returns the output. No process that the command starts outlives it, and ranks meet on loopback."""
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("MASTER_PORT", None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=TIME_LIMIT)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun's workers have sessions of their own, so it must end them itself
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode == 0) == succeeds, output
    # When one rank fails, Lightning's handler for SIGTERM can raise in another, at any line, and so also in ours.
    assert "lightning-inplace could not" not in output or "_sigterm_notifier_fn" in output, output
    return output


def torchrun(*arguments, succeeds=True):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = ["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"]
    return run(sys.executable, "-m", "torch.distributed.run", *options, *arguments, succeeds=succeeds)


def forked_python(*arguments):
    """`python SCRIPT ...` or `python -m MODULE ...`, in a process that has already imported torch.

    It returns a `CompletedProcess`. Start-up and shutdown are not Python's own, so a test of those needs `run`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = context.Process(target=_python, args=(list(map(str, arguments)), dict(os.environ), outputs))
        process.start()
        process.join(TIME_LIMIT)
        process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))


def forked_command(*arguments):
    """`lightning-inplace ARGUMENTS`, in a process that has already imported torch. Returns its status and stderr."""
    result = forked_python("-m", "lightning_inplace", *arguments)
    return result.returncode, result.stderr


def _python(arguments, environment, outputs):
    gc.freeze()  # a collection would walk, and so copy, all that was imported before the fork
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.modules["torch"].set_num_threads(1)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = arguments
        script = Path(arguments[0]).resolve()
        sys.path.insert(0, str(script.parent))
        runpy.run_path(str(script), run_name="__main__")


def apply_diff(path):
    """Applies it with git, and returns the lines that it adds."""
    subprocess.run(["git", "apply", path], check=True)
    lines = Path(path).read_text().splitlines()
    return [line[1:].strip() for line in lines if line.startswith("+") and not line.startswith("+++")]
