"""Moves every backward pass onto the autograd engine's own device threads, as a GPU does, with no GPU.

The engine runs a node on the thread of the device that its gradient is on. So each pass is started from inside one node
on a make-believe device. A pass begun on a device thread keeps its CPU nodes there, and the engine itself carries modes
and hooks over. The device type is "ve": torch does not count it as an accelerator, so nothing else changes.

Load it with `pytest -p device_threads`, or call `install()`. It needs g++.
"""

import ctypes
import itertools
import operator
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.utils import cpp_extension

DEVICE_COUNT = 2
# The engine starts as many threads as the device type with the most devices has.
REGISTRATION = f"""
#include <c10/core/impl/DeviceGuardImplInterface.h>
class MakeBelieve : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::VE> {{
  c10::DeviceIndex deviceCount() const noexcept override {{ return {DEVICE_COUNT}; }}
}};
static c10::impl::DeviceGuardImplRegistrar registration(c10::DeviceType::VE, new MakeBelieve());
"""


class Token(torch.Tensor):
    """A scalar with no data that claims to be on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def on(cls, index):
        return torch.Tensor._make_wrapper_subclass(cls, (), dtype=torch.float32, device=torch.device("ve", index))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls.on(0)


class ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, index):
        return Token.on(index)


class ThreadedEngine:
    """Stands in for the engine. With `splits_roots`, `backward([a, b])` runs on two threads at once, as on two GPUs."""

    def __init__(self, engine):
        self.engine, self.splits_roots = engine, False

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def run_backward(self, roots, gradients, *args, **kwargs):
        is_nested = torch._C._current_graph_task_id() != -1
        if is_nested or torch._C._are_functorch_transforms_active():
            return self.engine.run_backward(roots, gradients, *args, **kwargs)
        shares = zip(zip(roots), zip(gradients), strict=True) if self.splits_roots else [(roots, gradients)]
        results, tokens, seeds = [], [], []
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.enable_grad():
            for index, share in enumerate(shares):
                tokens.append(
                    token_that_runs(partial(self.engine.run_backward, *share, *args, **kwargs), index, results)
                )
                seeds.append(Token.on(index))
        try:
            self.engine.run_backward(
                tuple(tokens), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
            )
        finally:
            for token in tokens:
                vars(token.grad_fn).clear()
        return results[-1]


def token_that_runs(job, index, results):
    """A root on device `index`, whose node runs the job. It adds no Python frame, as a device thread has none."""
    native_apply = vars(torch._C._FunctionBase)["apply"].__get__(None, ToDevice)  # the tracker must not see this call
    token = native_apply(torch.zeros((), device="cpu", requires_grad=True), index)
    no_gradients = zip(map(results.append, map(operator.call, [job])), itertools.repeat(None))
    token.grad_fn.apply = partial(next, no_gradients)
    return token


def install():
    """Call it before the first backward pass, which is when the engine counts the devices."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "device.cpp"), Path(folder, "device.so")
        source.write_text(REGISTRATION)
        paths = [f"-I{cpp_extension.include_paths()[0]}", f"-L{cpp_extension.library_paths()[0]}"]
        subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, *paths, "-lc10", "-o", library], check=True)
        ctypes.CDLL(str(library))
    engine = torch.autograd.Variable._execution_engine = ThreadedEngine(torch.autograd.Variable._execution_engine)
    return engine


def pytest_configure(config):
    install()


def pytest_sessionfinish(session, exitstatus):
    session.config.status_to_exit_with = int(exitstatus)


def pytest_unconfigure(config):
    """The interpreter's shutdown is skipped, since now and then the device threads abort it."""
    sys.stdout.flush()
    os._exit(getattr(config, "status_to_exit_with", 1))
