"""What tracking could leave behind in torch or the interpreter, in a form that can be compared."""

import sys

import torch
import torch._dynamo.eval_frame
import torch.utils.checkpoint

from lightning_inplace._torch.hook_stack import top_hooks

OWNERS = [
    torch.Tensor,
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.autograd,
    torch.autograd.graph,
    torch.autograd.profiler.record_function,
    torch.autograd.Function,
    torch.autograd.function.FunctionCtx,
    torch.autograd.function._SingleLevelFunction,
    torch.distributed,
    torch.jit,
    torch.overrides,
    torch.utils.checkpoint,
    torch._dynamo.eval_frame,
]

# The first optimizer imports the compiler, which patches torch for good.
torch.optim.SGD([torch.zeros(1)])


def functions():
    """The functions of every class and module in which tracking replaces something."""
    return {
        (owner, name): value
        for owner in OWNERS
        for name, value in vars(owner).items()
        if isinstance(value, classmethod) or (callable(value) and not isinstance(value, type))
    }


def thread_state():
    return {
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "functions are dispatched": torch._C._is_torch_function_enabled(),
        "saved-tensor hooks": top_hooks(),
        "recursion limit": sys.getrecursionlimit(),
    }


def everything():
    return functions() | thread_state()
