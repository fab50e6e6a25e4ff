"""The peak of models that are built, moved, quantised or compiled while tracking is on, and CUDA's own traps."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.checkpoint import checkpoint

from lightning_inplace import track

MIB = 1 << 20
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


class Stack(nn.Module):
    def __init__(self, width=256, reentrant=None):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 64)) for _ in range(8)
        )
        self.reentrant = reentrant

    def forward(self, x):
        for block in self.blocks:
            options = {"use_reentrant": self.reentrant, "preserve_rng_state": False}
            x = block(x) if self.reentrant is None else checkpoint(block, x, **options)
        return x


def moved(device):
    return Stack().to(device)


def loaded(device):
    """As `from_pretrained` does it."""
    with torch.device("meta"):
        model = Stack()
    model.load_state_dict({name: torch.ones(each.shape) for name, each in model.state_dict().items()}, assign=True)
    return model.to(device)


def tried_out(device):
    model = Stack()
    with torch.no_grad():
        model(torch.ones(1, 64))
    return model.to(device)


def train(model, rows, make_optimizer=torch.optim.SGD, steps=2):
    optimizer = make_optimizer(model.parameters())
    x = torch.ones(rows, 64, device=next(model.parameters()).device, requires_grad=True)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()


def cuda_peak(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


@ON_EACH_DEVICE
@pytest.mark.parametrize("build", [moved, loaded, tried_out])
def test_building_the_model_is_no_part_of_the_first_step(build, device):
    def memory_of(model):
        gc.collect()
        with track(model) as tracker:
            train(model or build(device), rows=2, steps=1)
        return tracker.report.memory

    expected = memory_of(build(device))
    memory = memory_of(None)
    assert (memory.device, memory.parameter_bytes) == (expected.device, expected.parameter_bytes)
    assert memory.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.05)
    assert max(each.activation_bytes for each in memory.timeline) < 64 << 10


class Int8(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        options = {"dtype": torch.float32, "device": codes.device}
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), **options)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return return_and_correct_aliasing(function, args, kwargs or {}, Int8(function(args[0].codes)))
        return function(*(each.codes.float() if type(each) is Int8 else each for each in args), **(kwargs or {}))


@ON_EACH_DEVICE
def test_a_quantised_weight_counts_at_its_real_size(device):
    model = nn.Linear(64, 512, bias=False)
    model.weight = nn.Parameter(Int8(torch.zeros(512, 64, dtype=torch.int8, device=device)), requires_grad=False)
    with track(model) as tracker:
        model(torch.ones(2, 64, device=device, requires_grad=True)).sum().backward()
    assert tracker.report.memory.parameter_bytes == tracker.report.layers[0].parameter_bytes == 512 * 64


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize("home", ["cpu", "cuda:1"])
def test_the_device_that_ran_out_is_the_one_reported(home, limit_cuda_memory):
    model = nn.ModuleList([nn.Embedding(20_000, 64).to(home), Stack().to("cuda:0")])
    limit_cuda_memory(10 * MIB)
    with pytest.raises(torch.cuda.OutOfMemoryError), track(model) as tracker:
        model[1](model[0](torch.arange(1024, device=home)).to("cuda:0"))
    memory = tracker.report.memory
    assert (memory.device, memory.ran_out) == ("cuda:0", True)
    assert memory.activation_bytes > 8 * MIB
    assert memory.parameter_bytes == sum(each.nbytes for each in model[1].parameters())


@pytest.mark.cuda
def test_cublas_runs_out_with_an_error_of_its_own(capsys):
    model = Stack().cuda()
    with pytest.raises(RuntimeError, match="CUBLAS"), track(model) as tracker:
        kept = model(torch.ones(256, 64, device="cuda"))
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert tracker.report.memory.ran_out and tracker.report.memory.device == str(kept.device)
    assert "`kept` 4." in capsys.readouterr().err


@pytest.mark.cuda
def test_the_trial_of_cudnn_benchmark_is_not_the_peak(monkeypatch):
    def memory_of(trials):
        def try_algorithms(*_):
            if trials:
                torch.empty(trials.pop(), dtype=torch.uint8, device="cuda")

        def convolution(x, weight, bias, *settings):
            try_algorithms()
            return torch.convolution(x.cpu(), weight.cpu(), bias.cpu(), *settings).cuda()

        with torch.library._scoped_library("aten", "IMPL") as kernels:
            kernels.impl("convolution", convolution, "CUDA", allow_override=True)
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", bool(trials))
            model = nn.Sequential(nn.Conv2d(4, 32, 1), nn.GELU(), nn.Conv2d(32, 32, 1), nn.GELU()).cuda()
            with track(model) as tracker:
                cuda_peak(lambda: model(torch.ones(8, 4, 32, 32, device="cuda")).mean().backward())
        return tracker.report.memory

    usual = memory_of([])
    assert 0.7 * usual.peak_bytes < memory_of([90 * MIB, 80 * MIB]).peak_bytes <= usual.peak_bytes


@pytest.mark.cuda
def test_what_compiled_code_keeps_is_activations():
    model = Stack().cuda()
    with track(model) as tracker:
        train(torch.compile(model, backend="eager"), rows=1024)
    assert tracker.report.memory.activation_bytes == pytest.approx(18 * MIB, rel=0.1)


@pytest.mark.cuda
def test_an_allocator_without_statistics_costs_only_the_peak(monkeypatch):
    def refuse(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    model = Stack().cuda()
    with track(model) as tracker:
        train(model, rows=2)
    assert tracker.report.memory is None and tracker.report.layers
    assert "keeps no statistics" in str(tracker.report)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")),
        ("Adam", {"weight_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1}),
        ("Adam", {"foreach": False}),
    ],
    ids=str,
)
def test_an_optimizers_temporaries_count_though_they_set_no_record(name, options):
    def work():
        train(Stack(512).cuda(), 2, lambda weights: getattr(torch.optim, name)(weights, **{"foreach": True} | options))

    expected = cuda_peak(work)
    gc.collect()
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    with track() as tracker:
        work()
    assert tracker.report.memory.peak_bytes == pytest.approx(expected, rel=0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_inputs_are_activations_on_a_devices_thread(reentrant):
    def memory_on(device, context):
        with context as tracker:
            train(Stack(reentrant=reentrant).to(device), rows=1024)
        return tracker and tracker.report.memory

    expected = cuda_peak(lambda: memory_on("cuda", nullcontext()))
    found = []
    cuda_peak(lambda: found.append(memory_on("cuda", track())))
    assert found[0].peak_bytes == pytest.approx(expected, rel=0.05)
    assert found[0].activation_bytes == pytest.approx(memory_on("cpu", track()).activation_bytes, rel=0.35)
