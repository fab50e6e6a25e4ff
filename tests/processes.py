"""Runs scripts in other processes. A time limit only turns a hang into a failure."""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

TIME_LIMIT = 300
_SLOW_IMPORTS = ["torch", "torch._dynamo", "libcst", "fsspec", "tensorboard.summary.writer.event_file_writer"]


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


def forked_command(*arguments):
    """`lightning-inplace ARGUMENTS`, in a process that has already imported torch. Returns its status and stderr."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    process = context.Process(target=_command, args=(arguments, dict(os.environ)))
    process.start()
    process.join(TIME_LIMIT)
    process.kill()
    return process.exitcode, Path("stderr.txt").read_text()


def _command(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    with open("stderr.txt", "w") as log:
        os.dup2(log.fileno(), 2)
    sys.modules["torch"].set_num_threads(1)
    sys.argv = ["lightning-inplace", *arguments]
    runpy.run_module("lightning_inplace", run_name="__main__")


def apply_diff(path):
    """Applies it with git, and returns the lines that it adds."""
    subprocess.run(["git", "apply", path], check=True)
    lines = Path(path).read_text().splitlines()
    return [line[1:].strip() for line in lines if line.startswith("+") and not line.startswith("+++")]
