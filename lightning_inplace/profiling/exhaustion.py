"""Takes stock of a device that has run out of memory in a batch that was not being measured."""

from traceback import walk_stack, walk_tb
from types import FrameType

import torch
from torch.nn import Module

from lightning_inplace._torch.allocators import allocator_of
from lightning_inplace._torch.graph import roots_of_failed_pass
from lightning_inplace._torch.tensors import has_history
from lightning_inplace.origins import is_optimizer
from lightning_inplace.profiling.holdings import Holdings
from lightning_inplace.profiling.keepers import keepers_in, variables_of
from lightning_inplace.profiling.savings import LEAST_SHARE_OF_PEAK
from lightning_inplace.report import Held, Memory
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.own_copies import own_bytes

_MOST_HOLDERS = 5


def held_now(error: BaseException, device: torch.device, ledger: Ledger, names: Names) -> Memory:
    """The error's traceback still holds the variables of the functions that it has left."""
    raised_in = [frame for frame, _ in walk_tb(error.__traceback__)][::-1]
    frames = raised_in + [frame for each in raised_in[-1:] if each.f_back for frame, _ in walk_stack(each.f_back)]
    holdings = Holdings(ledger, names)
    holdings.device = device
    weights = holdings.sizes(holdings.weights())
    gradients = holdings.gradients()
    state = holdings.state_of(holdings.optimizers())
    buffers = holdings.buffers()
    known = weights | gradients | state | buffers
    memory = Memory(_phase(error, raised_in), device=str(device), ran_out=True)
    memory.parameter_bytes = sum(weights.values())
    memory.gradient_bytes = sum(gradients.values())
    memory.optimizer_bytes = sum(state.values())
    found = sum(known.values())
    for keeper in keepers_in(frames, ledger, names):
        own = {key: size for key, size in holdings.sizes(keeper.own.values()).items() if key not in known}
        saved = sum(size for key, size in holdings.sizes(keeper.in_graphs.values()).items() if key not in known)
        memory.activation_bytes += saved + sum(own.get(key, 0) for key, each in keeper.own.items() if has_history(each))
        found += saved + sum(own.values())
        memory.holders.append(Held(keeper.holder.spelling if keeper.holder else "", saved + sum(own.values()), saved))
    total = allocator_of(device).allocated()
    memory.peak_bytes = found if total is None else max(total - own_bytes(device), found)
    memory.other_bytes = memory.peak_bytes - memory.total_bytes
    largest = sorted(memory.holders, key=lambda held: -held.nbytes)[:_MOST_HOLDERS]
    memory.holders = [held for held in largest if held.nbytes > LEAST_SHARE_OF_PEAK * memory.peak_bytes]
    modules = {id(module): name for name, module in names.modules().items()}
    for owner in (variables_of(frame).get("self") for frame in raised_in if memory.phase == "forward"):
        if issubclass(type(owner), Module) and id(owner) in modules:
            memory.module = modules[id(owner)]
            memory.module_class = type(owner).__name__
            break
    return memory


def _phase(error: BaseException, frames: list[FrameType]) -> str:
    """An optimizer also calls its closure, which is a forward pass."""
    if roots_of_failed_pass(error.__traceback__) is not None:
        return "backward"
    for code in (frame.f_code for frame in frames):
        if code.co_name.endswith("closure"):
            break
        if is_optimizer(code.co_filename):
            return "optimizer"
    return "forward"
