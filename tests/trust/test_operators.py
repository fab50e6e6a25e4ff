"""PyTorch's own operator samples: healthy, with the inputs overwritten, and with the outputs overwritten."""

import itertools
import os
import random
import subprocess
import sys
import warnings

import pytest
import torch
from support import marked
from torch.utils import _pytree as pytree

from lightning_inplace import InplaceError, track
from lightning_inplace.errors import STANDARD_SENTENCE

IS_EXHAUSTIVE = bool(os.environ.get("ALL_OPERATOR_SAMPLES"))
PARTS = 8 if IS_EXHAUSTIVE else 1
# Their saves share a version counter with their sparse inputs, and no storage.
ALWAYS_RUN = ("sparse.", "to_sparse")


def program(operator, sample, overwritten):
    """The gradients of a weighted sum of the operator's outputs. The writes come after everything has been computed."""
    torch.manual_seed(0)
    values, layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    leaves = [each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in values]
    inputs = [each.clone() if torch.is_tensor(each) else each for each in leaves]
    first, args, kwargs = pytree.tree_unflatten(inputs, layout)
    result = operator(first, *args, **kwargs)  # saves
    outputs = [each for each in pytree.tree_leaves(result) if torch.is_tensor(each)]
    dense = [each.clone().to_dense() for each in outputs if each.requires_grad]
    loss = sum((each * torch.rand(each.shape)).sum().real for each in dense)
    for tensor in {"inputs": inputs, "outputs": outputs, "nothing": []}[overwritten]:
        if torch.is_tensor(tensor):
            with torch.no_grad():
                tensor.zero_()  # writes
    wanted = [each for each in leaves if torch.is_tensor(each) and each.requires_grad]
    return [each if each is None else each.to_dense() for each in torch.autograd.grad(loss, wanted, allow_unused=True)]


def outcome(*arguments):
    try:
        return program(*arguments)
    except Exception as error:
        return error


def assert_identical(gradients, expected):
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0, equal_nan=True)


def check(operator, sample):
    """Returns how many of the three programs worked, and how many failed with the in-place error."""
    healthy, worked, failed = outcome(operator, sample, "nothing"), 0, 0
    if isinstance(healthy, Exception):
        return worked, failed
    for overwritten in ("nothing", "inputs", "outputs"):
        plain = outcome(operator, sample, overwritten)
        if not isinstance(plain, Exception):
            with track(fix=True, profile=False) as tracker:
                assert_identical(program(operator, sample, overwritten), plain)
            assert all(each.silent for each in tracker.report.conflicts)
            worked += 1
        elif STANDARD_SENTENCE in str(plain):
            with pytest.raises(InplaceError) as caught, track():
                program(operator, sample, overwritten)
            for conflict in caught.value.conflicts:
                lines = [{frame.line for frame in site.stack} for site in (conflict.save, conflict.write)]
                assert lines[0] & marked(program, "saves") and lines[1] & marked(program, "writes"), str(caught.value)
            with track(fix=True, profile=False):
                repaired = program(operator, sample, overwritten)
            # A copy may lie in memory otherwise than the original, and a kernel may then add in another order.
            torch.testing.assert_close(repaired, healthy, equal_nan=True)
            failed += 1
    return worked, failed


def check_all(part):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    operators = [each for each in op_db if each.supports_autograd and torch.float64 in each.backward_dtypes]
    if not IS_EXHAUSTIVE:
        always = [each for each in operators if each.name.startswith(ALWAYS_RUN)]
        operators = always + random.Random(0).sample(operators, 120)
    worked = failed = 0
    for operator in operators[part::PARTS]:
        torch.manual_seed(0)
        samples = operator.sample_inputs("cpu", torch.float64, requires_grad=True)
        for index, sample in enumerate(itertools.islice(samples, None if IS_EXHAUSTIVE else 3)):
            try:
                counts = check(operator.op, sample)
            except (AssertionError, RuntimeError, pytest.fail.Exception) as error:
                print(f"MISS {operator.full_name}, sample {index}: {' '.join(str(error).split())[:300]}")
                break
            worked, failed = worked + counts[0], failed + counts[1]
    print(f"{worked} worked, {failed} failed")


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_working_programs_stay_bit_equal_and_failing_ones_are_located_and_repaired(part):
    """In a process of its own, since importing PyTorch's test helpers changes its global settings."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__, str(part)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    *misses, totals = done.stdout.splitlines()
    assert misses == []
    worked, _, failed, _ = totals.split()
    assert int(worked) > 100 and int(failed) > 100


if __name__ == "__main__":
    check_all(int(sys.argv[1]))
