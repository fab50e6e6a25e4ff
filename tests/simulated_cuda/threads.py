"""Moves the backward passes of CPU tensors onto a device's thread, so that a test need not be written for a GPU.

The engine runs a hook on the thread of the device that its gradient is on, and a pass that is begun there keeps its CPU
nodes there. So each pass is begun by a hook on a CUDA scalar. The engine itself carries modes and hooks over.
"""

from functools import partial

import torch


class EngineOnDeviceThread:
    """Takes the place of `torch.autograd.Variable._execution_engine`."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        run_pass = partial(self._engine.run_backward, *args, **kwargs)
        is_nested = torch._C._current_graph_task_id() != -1
        if is_nested or torch._C._are_functorch_transforms_active():
            return run_pass()
        results = []
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # the tracker must not see this
            seed = torch.empty((), device="cuda")
            scalar = torch.empty((), device="cuda", requires_grad=True)
            handle = scalar.register_hook(_hook_with_no_frame(run_pass, results))
        try:
            # As `autograd.grad` does it, since accumulating the gradient would be an operation for a mode to see.
            self._engine.run_backward((scalar,), (seed,), False, False, (scalar,), True, accumulate_grad=False)
        finally:
            handle.remove()
        return results.pop()


def _hook_with_no_frame(job, results):
    """Does `results.append(job())` with builtins alone, as a device's thread has no Python frame beneath a node."""
    calls = iter(job, object())
    return partial(next, map(results.append, calls))
