"""What every test gets, and where the tests for CUDA run. Torch is imported late, after any simulated device."""

import atexit
import gc
import os
import sys

import pytest
import simulated_cuda

IS_SIMULATED = pytest.StashKey[bool]()
EXIT_STATUS = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-cuda",
        action="store_true",
        help="run only the tests marked `cuda` or `also_on_device_thread`, on two simulated devices",
    )


def pytest_configure(config):
    config.stash[IS_SIMULATED] = config.getoption("simulate_cuda") and not simulated_cuda.obstacle()
    if config.stash[IS_SIMULATED]:
        simulated_cuda.install()


def pytest_collection_modifyitems(config, items):
    if config.getoption("simulate_cuda"):
        config.hook.pytest_deselected(items=[item for item in items if not is_for_devices(item)])
        items[:] = filter(is_for_devices, items)
    for item in items:
        if reason := reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def is_for_devices(item):
    marks = {mark.name for mark in item.iter_markers()}
    # A slow test does its work in another process, which has no devices.
    return "cuda" in marks or ("also_on_device_thread" in marks and "slow" not in marks)


def reason_to_skip(item):
    import torch

    is_simulated = item.config.stash[IS_SIMULATED]
    if item.config.getoption("simulate_cuda") and not is_simulated:
        return f"the simulated devices need {simulated_cuda.obstacle()}"
    for mark in item.iter_markers("cuda"):
        if "real" in mark.kwargs and (is_simulated or not torch.cuda.is_available()):
            return f"needs a real GPU, for {mark.kwargs['real']}"
        if torch.cuda.device_count() < mark.kwargs.get("devices", 1):
            return f"needs {'two GPUs' if 'devices' in mark.kwargs else 'a GPU'}, or --simulate-cuda"
    return None


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)
    freeze_heap()


def pytest_runtest_logfinish():
    freeze_heap()  # a test may have imported more


def freeze_heap():
    """Every full collection would otherwise walk all the objects of torch, Lightning and transformers."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish(session, exitstatus):
    session.config.stash[EXIT_STATUS] = int(exitstatus)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """The interpreter's shutdown is skipped after a simulation, since now and then a device's thread aborts it."""
    is_worker = hasattr(config, "workerinput")  # it has still to report, and its exit status is not read
    if config.stash.get(IS_SIMULATED, False) and EXIT_STATUS in config.stash and not is_worker:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(config.stash[EXIT_STATUS])


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder, with no guard asked for by the environment."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("LIGHTNING_INPLACE")]:
        monkeypatch.delenv(name)
    # The package logs its own failures and goes on, which would hide them from a test. Subprocesses inherit this.
    monkeypatch.setenv("LIGHTNING_INPLACE_RAISE_INTERNAL", "1")


@pytest.fixture(autouse=True)
def backward_on_a_device_thread(request, monkeypatch):
    """In a simulation, serves the mark `also_on_device_thread`."""
    if request.config.stash[IS_SIMULATED] and not request.node.get_closest_marker("cuda"):
        from simulated_cuda.threads import EngineOnDeviceThread
        from torch.autograd import Variable

        monkeypatch.setattr(Variable, "_execution_engine", EngineOnDeviceThread(Variable._execution_engine))
        # The test is written for a CPU. A Trainer would pick the device, and a profiler would try to time its kernels.
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


@pytest.fixture
def limit_cuda_memory():
    """`limit_cuda_memory(nbytes, device=0)` lets that device allocate only so much more, until the test ends."""
    import torch

    def limit(nbytes, device=0):
        gc.collect()  # an earlier test's garbage would make room later
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + nbytes) / total, device)

    yield limit
    for device in range(torch.cuda.device_count()):
        torch.cuda.set_per_process_memory_fraction(1.0, device)
