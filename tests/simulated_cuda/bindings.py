"""What `torch.cuda` expects of a CUDA build. It is supplied at the lowest level, so that torch's own Python runs."""

import ctypes
import time
from types import SimpleNamespace

import torch
import torch._dynamo  # it would look for a compiler for the devices, so it is imported before they appear

DEVICE_COUNT = 2
PROPERTIES = SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=16 << 30, multi_processor_count=1)


class Event:
    """Work is done as soon as it is asked for, so the device's time is the host's."""

    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing
        self._seconds = None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def query(self):
        return True

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return 1000 * (end._seconds - self._seconds)


class DefaultStream:
    """A device's one stream."""

    def __init__(self, index):
        self.device = torch.device("cuda", index)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


def install(native):
    native.allocated_bytes.restype = ctypes.c_int64
    native.peak_bytes.restype = ctypes.c_int64
    native.is_waiting_forbidden.restype = ctypes.c_bool
    streams = [DefaultStream(index) for index in range(DEVICE_COUNT)]
    generators = tuple(torch.Generator() for _ in range(DEVICE_COUNT))

    def nothing(*args):
        pass

    def exchange_device(index):
        if index < 0:  # torch's way to say "stay on this device"
            return -1
        previous = native.get_device()
        native.set_device(index)
        return previous

    def stream_of(device=None):
        return streams[torch.cuda._get_device_index(device, optional=True)]

    def synchronize():
        if native.is_waiting_forbidden():
            raise RuntimeError("called a synchronizing CUDA operation")

    def memory_statistics(index):
        # No freed block is cached, so what is reserved is what is allocated.
        figures = {"current": native.allocated_bytes(index), "peak": native.peak_bytes(index)}
        return {"allocated_bytes": {"all": figures}, "reserved_bytes": {"all": dict(figures)}}

    def set_memory_fraction(fraction, index):
        native.set_limit(index, ctypes.c_int64(round(fraction * PROPERTIES.total_memory)))

    for index, generator in enumerate(generators):
        native.set_generator(index, ctypes.c_void_p(generator._cdata))
        set_memory_fraction(1.0, index)

    vars(torch._C).update(
        _cuda_getDeviceCount=lambda: DEVICE_COUNT,
        _cuda_getDevice=native.get_device,
        _cuda_setDevice=native.set_device,
        _cuda_synchronize=synchronize,
        _cuda_set_sync_debug_mode=lambda mode: native.forbid_waiting(mode == 2),
        _cuda_memoryStats=memory_statistics,
        _cuda_resetPeakMemoryStats=native.reset_peak,
        _cuda_setMemoryFraction=set_memory_fraction,
        _cuda_emptyCache=nothing,
        _cuda_clearCublasWorkspaces=nothing,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cached_device_count=DEVICE_COUNT,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),
        _get_device_properties=lambda index: PROPERTIES,
        default_generators=generators,
        current_stream=stream_of,
        default_stream=stream_of,
        Event=Event,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    # An optimizer asks `torch.accelerator` for the current stream, only to learn that it is not being captured.
    torch.optim.Optimizer._accelerator_graph_capture_health_check = nothing
