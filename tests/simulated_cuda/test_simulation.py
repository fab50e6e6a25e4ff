"""The simulated devices do what the other tests rely on. A real GPU must pass the tests marked `cuda` too."""

import gc
import sys
import threading

import pytest
import torch
from torch import nn


@pytest.mark.cuda
def test_gradients_equal_the_cpus():
    def gradients(device):
        torch.manual_seed(0)
        layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.LayerNorm(6), nn.Linear(6, 2)]
        model = nn.Sequential(*layers).to(device, torch.float64)
        model(torch.randn(3, 2, 8).to(device, torch.float64)).square().sum().backward()
        return [each.grad.cpu() for each in model.parameters()]

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"))


@pytest.mark.cuda
def test_a_write_to_a_view_reaches_its_base_and_moves_its_version_once():
    base = torch.zeros(2, 2, device="cuda")
    base.T[0].add_(1)
    assert base.tolist() == [[1, 0], [1, 0]]
    assert base._version == 1


@pytest.mark.cuda(devices=2)
def test_each_device_counts_its_own_rounded_blocks():
    def allocated():
        return [torch.cuda.memory_allocated(index) for index in range(2)]

    gc.collect()
    first, second = allocated()
    torch.cuda.reset_peak_memory_stats(1)
    tensor = torch.ones(129, device="cuda:1")
    assert allocated() == [first, second + 1024]
    del tensor
    assert allocated() == [first, second]
    assert torch.cuda.max_memory_allocated(1) == second + 1024


@pytest.mark.cuda
def test_the_allocator_runs_out_and_recovers(limit_cuda_memory):
    def allocate():
        return torch.empty(48 << 20, dtype=torch.uint8, device="cuda")

    limit_cuda_memory(64 << 20)
    tensor = allocate()
    with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
        allocate()
    del tensor
    assert allocate().is_cuda


@pytest.mark.cuda(devices=2)
def test_each_device_draws_from_its_own_generator():
    torch.manual_seed(0)
    host_state = torch.get_rng_state()
    first = nn.functional.dropout(torch.ones(64, device="cuda:0")).tolist()
    assert nn.functional.dropout(torch.ones(64, device="cuda:0")).tolist() != first
    assert nn.functional.dropout(torch.ones(64, device="cuda:1")).tolist() == first
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.cuda
@pytest.mark.parametrize("read", ["item", "cpu", "nonzero"])
def test_a_wait_for_the_device_can_be_made_an_error(read):
    tensor = torch.ones(1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        doubled = tensor * 2
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            getattr(doubled, read)()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.also_on_device_thread
def test_only_a_simulation_moves_backward_to_a_thread_with_no_frame_beneath_it(pytestconfig):
    seen = []
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(lambda gradient: seen.append((threading.get_ident(), sys._getframe().f_back)))
    (3 * leaf).sum().backward()
    ((thread, beneath),) = seen
    is_simulated = pytestconfig.getoption("simulate_cuda")
    assert (thread != threading.get_ident(), beneath is None) == (is_simulated, is_simulated)
    assert leaf.grad.tolist() == [3, 3]
