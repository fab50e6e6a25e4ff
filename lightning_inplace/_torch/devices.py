"""What differs on an accelerator: streams, graph capture and the device's own random generator."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def is_capturing() -> bool:
    """True while a CUDA graph is being captured, when waiting for the device is illegal."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class StreamOrdered:
    """A tensor that we made on one CUDA stream, and may read on another.

    It is made on the stream of the write that follows it, but backward reads on the stream of the operation that saved.
    """

    __slots__ = ("_done", "_stream", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda and not is_capturing() else None
        self._done = self._stream.record_event() if self._stream is not None else None

    def read(self) -> Tensor:
        """The tensor, safe to use on the current stream. The host does not wait."""
        if self._done is not None and (stream := torch.cuda.current_stream(self.tensor.device)) != self._stream:
            stream.wait_event(self._done)
            if self.tensor.layout is torch.strided:
                self.tensor.record_stream(stream)  # or the allocator could reuse its memory too early
        return self.tensor


def note_use_on_this_stream(tensor: Tensor) -> None:
    """Call it before letting go of a tensor early, or the allocator could reuse it while a side stream still writes."""
    if tensor.is_cuda and tensor.layout is torch.strided and not is_capturing():
        stream = torch.cuda.current_stream(tensor.device)
        if stream != torch.cuda.default_stream(tensor.device):
            tensor.record_stream(stream)


def keep_torch_generators(device: torch.device) -> list[Callable[[], object]]:
    """Functions that put torch's generators for the CPU and for this device back as they are now."""
    restorers: list[Callable[[], object]] = [partial(torch.set_rng_state, torch.get_rng_state())]
    if device.type not in ("cpu", "meta"):
        backend = getattr(torch, device.type)
        restorers.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return restorers
