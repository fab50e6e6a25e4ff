"""Two simulated CUDA devices for a CPU build of torch. `pytest --simulate-cuda` runs the tests on them.

Simulated:
- Tensors are plain ones whose device is "cuda". CPU kernels compute them, at once.
- Backward runs on the autograd engine's own threads, one for each device.
- The allocator counts, rounds up to 512 bytes, keeps a peak, and runs out.
- Each device has its own generator.
- `torch.cuda.set_sync_debug_mode("error")` refuses what would make the host wait.

Not simulated: side streams, graphs, pinned memory, sparse tensors, cuDNN, NCCL, the profiler's CUDA activity, and the
workspaces and rounding errors of CUDA's kernels. An event reads the host's clock.

This module does not import torch, because the devices must be there before torch first looks for them.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
BUILD_FOLDER = Path(__file__).parents[2] / "build" / "simulated_cuda"
TORCH_RELEASE = "2.13."  # `device.cpp` implements interfaces that change from one release to the next


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """What the simulation needs and this machine lacks, or None."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "g++ on Linux"
    if not importlib.metadata.version("torch").startswith(TORCH_RELEASE):
        return f"torch {TORCH_RELEASE}*"
    if (_torch_folder() / "lib" / "libc10_cuda.so").exists():
        return "a CPU build of torch"
    return None


def _built_library():
    """Compiles once for each source and each install of torch."""
    torch_folder = _torch_folder()
    identity = SOURCE.read_bytes() + bytes(torch_folder) + importlib.metadata.version("torch").encode()
    library = BUILD_FOLDER / f"{hashlib.sha256(identity).hexdigest()[:16]}.so"
    if not library.exists():
        BUILD_FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # another run may be building or loading it too
        compiling = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch_folder / "include"]
        linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


def install():
    """Gives this process the devices, for good."""
    if "torch" in sys.modules:
        raise RuntimeError("the simulated devices must be installed before torch is imported")
    native = ctypes.CDLL(str(_built_library()))
    from simulated_cuda import bindings

    bindings.install(native)
