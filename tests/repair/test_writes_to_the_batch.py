"""A repaired write to the batch leaves the data set alone under Lightning. Other loops get a warning."""

import warnings

import numpy
import pytest
import torch
from allocations import allocations_of
from support import Net, assert_same, fit
from torch import nn

from lightning_inplace import InplaceGuard, InplaceWarning, track


def rescaling(self, batch):
    x = torch.as_tensor(batch["x"]).view(-1, 4)
    hidden = self.first(x[:6])
    x = x.mul(2) if self.fixed else x.mul_(2)
    return self.loss(hidden, x[:6])


class Untouched(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


def arrays(rows):
    return list(numpy.random.default_rng(0).standard_normal((3, rows, 4), dtype="float32"))


def train(fixed, data, *callbacks, **options):
    return fit(lambda: Untouched(rescaling, fixed=fixed), *callbacks, data=[Raw(x) for x in data], **options)


class Raw:
    """A batch that the DataLoader does not convert, so that an array reaches the step as it is."""

    def __init__(self, x):
        self.x = x

    def __getitem__(self, name):
        return getattr(self, name)


LARGE = 5_000_000  # rows, which makes 80 MB
as_both_types = pytest.mark.parametrize("convert", [numpy.asarray, torch.from_numpy], ids=["numpy", "tensor"])


@as_both_types
@pytest.mark.parametrize("rows", [6, LARGE])
def test_the_data_set_stays_unchanged_under_lightning(convert, rows):
    data, guard = arrays(rows), InplaceGuard(fix=True, steps=1)
    run = train(False, map(convert, data), guard, max_epochs=2)
    original = arrays(rows)
    assert all(map(numpy.array_equal, data, original))
    assert_same(run, train(True, map(convert, original), max_epochs=2))
    assert guard.report.status == "repaired"


@pytest.mark.parametrize("steps", [1, 10])
def test_that_costs_one_copy_of_the_batch(steps):
    data = [torch.from_numpy(x) for x in arrays(LARGE)]
    sizes = allocations_of(lambda: train(False, data, InplaceGuard(fix=True, steps=steps)))
    assert len([size for size in sizes if size >= data[0].nbytes]) == len(data)


class Scaler(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("buffer", torch.ones(4))
        self.attribute = torch.ones(4)


def warnings_in_a_plain_loop(pick):
    model, table = Scaler(), torch.ones(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught, track(model, fix=True) as tracker:
        warnings.simplefilter("always")
        for step in range(3):
            x = pick(model, table[step])
            loss = model(x).sum()
            x *= 2
            loss.backward()
            optimizer.step()
    assert tracker.report.status == "repaired"
    return [str(each.message) for each in caught if each.category is InplaceWarning]


def test_a_plain_loop_is_warned_once_of_a_write_to_its_data_set():
    (text,) = warnings_in_a_plain_loop(lambda model, row: row)
    assert "test_writes_to_the_batch.py:" in text
    assert "data set" in text


@pytest.mark.parametrize(
    "pick",
    [
        lambda model, row: model.buffer,
        lambda model, row: model.attribute,
        lambda model, row: row.clone(),
        lambda model, row: torch.randn(4),
    ],
    ids=["buffer", "attribute", "copied batch", "fresh batch"],
)
def test_there_is_no_warning_for_the_models_own_state_or_a_fresh_batch(pick):
    assert warnings_in_a_plain_loop(pick) == []
