"""A repaired write never changes the user's data, and state that is meant to last lasts. Or the repair is refused."""

from contextlib import nullcontext

import numpy
import pytest
import torch
from allocations import allocations_of
from support import Net, assert_same, fit
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

from lightning_inplace import InplaceError, InplaceGuard, track

pytestmark = pytest.mark.also_on_device_thread

WINDOWS = {
    "tracked": {"steps": None},
    "one tracked step": {"steps": 1},
    "watched": {"steps": 0},
    "trapped": {"steps": 0, "watch": False},
}
in_each_window = pytest.mark.parametrize("options", WINDOWS.values(), ids=WINDOWS)


def rows():
    return torch.randn(12, 4, generator=torch.Generator().manual_seed(1))


def loss_of(model, x, fixed):
    prediction = model(x)
    x = x.clone() if fixed else x
    x += 1
    return (prediction - x).square().mean()


def update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# Each loop trains for three epochs, and returns all that it has to leave as the corrected code would.
def slices(model, optimizer, fixed):
    data, means = rows(), []
    for _ in range(3):
        for start in range(0, 12, 4):
            x = data[start : start + 4]
            prediction = model(x)
            x = x.clone() if fixed else x
            x += 1
            update((prediction - x).square().mean(), optimizer)
            means.append(x.mean())  # still in the same iteration, so it sees the write
    return data.clone(), means


def slices_passed_to_a_helper(model, optimizer, fixed):
    data = rows()
    for step in range(9):
        update(loss_of(model, data[step % 3 * 4 :][:4], fixed), optimizer)
    return data.clone()


def items_of_a_list(model, optimizer, fixed):
    data = [{"x": x.clone()} for x in rows().split(4)]
    for _ in range(3):
        for batch in data:
            update(loss_of(model, batch["x"], fixed), optimizer)
    return [batch["x"].clone() for batch in data]


def elements_by_index(model, optimizer, fixed):
    data = [x.clone() for x in rows().split(4)]
    for step in range(9):
        x = data[step % 3]
        update(loss_of(model, x, fixed), optimizer)
    return [x.clone() for x in data]


def from_an_iterator(model, optimizer, fixed):
    data = [x.clone() for x in rows().split(4)]
    batches, step = iter(data * 3), 0
    while step < 9:
        x = next(batches)
        update(loss_of(model, x, fixed), optimizer)
        step += 1
    return [x.clone() for x in data]


def a_numpy_array(model, optimizer, fixed):
    data = rows().numpy().copy()
    for _ in range(3):
        for start in range(0, 12, 4):
            update(
                loss_of(model, (torch.from_numpy if start else torch.as_tensor)(data[start : start + 4]), fixed),
                optimizer,
            )
    return torch.tensor(data)


def a_view_of_the_labels(model, optimizer, fixed):
    labels = torch.arange(12).view(3, 4) % 3
    for _ in range(3):
        for y in labels:
            loss = nn.functional.cross_entropy(model(torch.ones(4, 4)), y)
            y = y.clone() if fixed else y
            first_half = y[:2]
            first_half += 1
            update(loss + nn.functional.cross_entropy(model(torch.eye(4)), y), optimizer)
    return labels.clone()


def one_line_that_is_harmless_at_first(model, optimizer, fixed):
    data = rows()
    for _ in range(3):
        for x in data.split(4):
            loss = 0
            for _ in range(3):
                x = x.clone() if fixed else x
                x *= 0.5
                loss = loss + model(x).square().mean()
            update(loss, optimizer)
    return data.clone()


def a_change_of_shape(model, optimizer, fixed):
    data = [x.clone() for x in rows().split(4)]
    for _ in range(3):
        for x in data:
            loss = (model.bias * x).sum()
            x = x.unsqueeze(0) if fixed else x.unsqueeze_(0)
            update(loss + x.dim() * model(x).mean(), optimizer)
    return [x.clone() for x in data]


def an_activation_written_into_the_batch(model, optimizer, fixed):
    data = [x.clone() for x in rows().split(4)]
    for _ in range(3):
        for x in data:
            prediction = model(x)
            x = x.clone() if fixed else x
            x += prediction
            update(x.square().mean(), optimizer)
    return [x.clone() for x in data], [x.requires_grad for x in data]


def two_updates_on_one_batch(model, optimizer, fixed):
    data = rows()
    for _ in range(3):
        for x in data.split(4):
            prediction = model(x)
            x = x.clone() if fixed else x
            x += 1
            update((prediction - x).square().mean(), optimizer)
            for _ in range(2):
                update(model(x).square().mean(), optimizer)
    return data.clone()


def a_closure_that_runs_several_times(model, optimizer, fixed):
    data, optimizer = rows(), torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for x in data.split(4):

        def closure(x=x):
            optimizer.zero_grad()
            loss = loss_of(model, x, fixed)
            loss.backward()
            return loss

        optimizer.step(closure)
    return data.clone()


def a_numpy_array_that_is_shuffled(model, optimizer, fixed):
    data, means = rows().numpy().copy(), []
    for epoch in range(3):
        numpy.random.default_rng(epoch).shuffle(data)
        for start in range(0, 12, 4):
            x = torch.from_numpy(data[start : start + 4])
            prediction = model(x)
            x = x.clone() if fixed else x
            x += 1
            update((prediction - x).square().mean(), optimizer)
            means.append(x.mean())
    return torch.tensor(data), means


def a_step_that_hands_its_batch_to_the_next(model, optimizer, fixed):
    def first_step(x):
        prediction = model(x)
        x = x.clone() if fixed else x
        x += 1
        update((prediction - x).square().mean(), optimizer)
        return x

    data = [x.clone() for x in rows().split(4)]
    for _ in range(3):
        for x in data:
            update(model(first_step(x)).square().mean(), optimizer)
    return [x.clone() for x in data]


def several_writes_and_updates_for_each_batch(model, optimizer, fixed):
    data = [x.clone() for x in rows().split(4)]
    for _ in range(3):
        for x in data:
            for _ in range(2):
                prediction = model(x)
                x = x.clone() if fixed else x
                x += 1
                update((prediction - x).square().mean(), optimizer)
    return [x.clone() for x in data]


def one_backward_for_two_batches(model, optimizer, fixed):
    data, loss = [x.clone() for x in rows().split(3)], 0
    for _ in range(3):
        for index, x in enumerate(data):
            loss = loss + loss_of(model, x, fixed)
            if index % 2:
                update(loss, optimizer)
                loss = 0
    return [x.clone() for x in data]


def state_that_a_helper_stores_results_in(model, optimizer, fixed):
    def enqueue(queue, features, row):
        queue[row] = features.detach().mean(0)

    queue = torch.ones(3, 4)
    for step in range(6):
        features = model(torch.eye(4))
        loss = (features @ (queue.clone() if fixed else queue).t()).square().mean()
        enqueue(queue, features, step % 3)
        update(loss, optimizer)
    return queue


def a_loader_that_copies(model, optimizer, fixed):
    data = rows()
    for _ in range(3):
        for (x,) in DataLoader(TensorDataset(data), batch_size=4):
            update(loss_of(model, x, fixed), optimizer)
    return data.clone()


def a_buffer_that_numpy_refills(model, optimizer, fixed):
    observation = numpy.zeros((4, 4), dtype="float32")
    for step in range(6):
        update(loss_of(model, torch.from_numpy(observation), fixed), optimizer)
        observation[:] = (step + 1) * 0.25
    return torch.tensor(observation)


def state_in_a_variable(model, optimizer, fixed):
    state = torch.ones(4, 4)
    for _ in range(6):
        prediction = model(state.clone() if fixed else state)
        state *= 0.5
        update((prediction - state).square().mean(), optimizer)
    return state


class Memory:
    def __init__(self):
        self.bank = torch.ones(3, 4)

    def loss(self, model, step, fixed):
        features = model(torch.eye(4))
        loss = (features @ (self.bank.clone() if fixed else self.bank).t()).square().mean()
        self.bank[step % 3] = features.detach().mean(0)
        return loss


def state_in_an_attribute(model, optimizer, fixed):
    memory = Memory()
    for step in range(6):
        update(memory.loss(model, step, fixed), optimizer)
    return memory.bank


def a_write_that_is_no_fault(model, optimizer, fixed):
    data = [(x.clone(), torch.zeros(4, 4)) for x in rows().split(4)]
    for _ in range(3):
        for x, visits in data:
            visits += 1
            update(loss_of(model, x, fixed), optimizer)
    return [(x.clone(), visits) for x, visits in data]


def train(loop, **options):
    """With no options, it is the corrected code in plain PyTorch."""
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with track(model, fix=True, **options) if options else nullcontext() as tracker:
        result = loop(model, optimizer, fixed=not options)
    assert tracker is None or tracker.report.status == "repaired"
    return result, model.state_dict()


@in_each_window
@pytest.mark.parametrize(
    "loop",
    [
        slices,
        slices_passed_to_a_helper,
        items_of_a_list,
        elements_by_index,
        from_an_iterator,
        a_numpy_array,
        a_view_of_the_labels,
        one_line_that_is_harmless_at_first,
        a_change_of_shape,
        an_activation_written_into_the_batch,
        two_updates_on_one_batch,
        a_closure_that_runs_several_times,
        a_numpy_array_that_is_shuffled,
        a_step_that_hands_its_batch_to_the_next,
        several_writes_and_updates_for_each_batch,
        one_backward_for_two_batches,
        state_that_a_helper_stores_results_in,
        a_loader_that_copies,
        a_buffer_that_numpy_refills,
        state_in_a_variable,
        state_in_an_attribute,
        a_write_that_is_no_fault,
    ],
)
def test_a_plain_loop_ends_like_the_corrected_code(loop, options):
    torch.testing.assert_close(train(loop, **options), train(loop), rtol=0, atol=0)


def a_table_on_the_module(model, optimizer, fixed):
    model.table = rows().view(3, 4, 4)
    for step in range(6):
        update(loss_of(model, model.table[step % 3], fixed), optimizer)


def the_same_tensor_in_every_step(model, optimizer, fixed):
    features = rows()
    for _ in range(6):
        update(loss_of(model, features, fixed), optimizer)


def a_running_average_of_each_sample(model, optimizer, fixed):
    averages = rows()
    for step in range(6):
        average = averages[step % 3 * 4 :][:4]
        prediction = model(average)
        average.lerp_(prediction.detach(), 0.5)
        update((prediction - average).square().mean(), optimizer)


def a_row_of_statistics(model, optimizer, fixed):
    statistics = torch.ones(2, 4)
    for _ in range(6):
        scale = statistics[1]
        prediction = model.bias / scale
        with torch.no_grad():
            scale += prediction.abs()
        update((prediction * scale).sum(), optimizer)


def one_numpy_array(model, optimizer, fixed):
    array = rows().numpy().copy()
    for _ in range(6):
        update(loss_of(model, torch.from_numpy(array), fixed), optimizer)


class Agent:
    def loss(self, model, x):
        self.inputs = x
        prediction = model(self.inputs)
        self.inputs += 1
        return prediction.sum()


def an_attribute_that_points_at_the_data(model, optimizer, fixed):
    agent, data = Agent(), rows()
    for step in range(6):
        update(agent.loss(model, data[step % 3 * 4 :][:4]), optimizer)


def a_count_of_each_sample(model, optimizer, fixed):
    counts = torch.ones(3, 4)
    for step in range(6):
        count = counts[step % 3]
        loss = (model.bias / count).sum()
        count += 1
        update(loss, optimizer)


@in_each_window
@pytest.mark.parametrize(
    "loop",
    [
        a_table_on_the_module,
        the_same_tensor_in_every_step,
        a_running_average_of_each_sample,
        a_row_of_statistics,
        one_numpy_array,
        an_attribute_that_points_at_the_data,
        a_count_of_each_sample,
    ],
)
def test_what_may_be_data_or_state_is_refused_before_a_second_update(loop, options):
    updates = []
    handle = register_optimizer_step_post_hook(lambda *_: updates.append(None))
    with handle, pytest.raises(InplaceError, match=r"not\s+repaired:[^`]*If\s+this\s+is\s+data,\s+write\s+to\s+a"):
        train(loop, **options)
    assert len(updates) == 1


def test_a_new_tracker_for_each_step_protects_the_data_too():
    model, data = nn.Linear(4, 4), rows()
    for x in data.split(4):
        with track(model, fix=True):
            loss_of(model, x, fixed=False).backward()
    assert torch.equal(data, rows())


@in_each_window
def test_a_new_batch_that_the_loop_keeps_has_the_written_values(options):
    def loop(model, optimizer, fixed):
        kept = []
        for (x,) in DataLoader(TensorDataset(rows()), batch_size=2):
            prediction = model(x)
            x = x.clone() if fixed else x
            x += 1
            update((prediction - x).square().mean(), optimizer)
            kept.append(x)
        return kept

    torch.testing.assert_close(train(loop, **options), train(loop), rtol=0, atol=0)


def rescaling(self, batch):
    x = torch.as_tensor(batch["x"]).view(-1, 4)
    hidden = self.first(x[:6])
    batch["visits"].add_(1)
    x = x.mul(2) if self.fixed else x.mul_(2)
    return self.loss(hidden, x[:6])


class Untouched(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


class Raw:
    """A batch that the DataLoader does not convert, so that an array reaches the step as it is."""

    def __init__(self, x):
        self.x, self.visits = x, torch.zeros(1)

    def __getitem__(self, name):
        return getattr(self, name)


def arrays(count):
    return list(numpy.random.default_rng(0).standard_normal((3, count, 4), dtype="float32"))


def under_lightning(fixed, data, *callbacks, **options):
    return fit(lambda: Untouched(rescaling, fixed=fixed), *callbacks, data=data, **options)


@pytest.mark.parametrize("convert", [numpy.asarray, torch.from_numpy], ids=["numpy", "tensor"])
@pytest.mark.parametrize("steps", [0, 1, 10])
def test_under_lightning_only_the_write_that_is_no_fault_stays(convert, steps):
    data, guard = [Raw(convert(x)) for x in arrays(6)], InplaceGuard(fix=True, steps=steps)
    run = under_lightning(False, data, guard, max_epochs=2)
    assert all(numpy.array_equal(batch.x, x) for batch, x in zip(data, arrays(6), strict=True))
    assert [batch.visits.item() for batch in data] == [2, 2, 2]
    assert_same(run, under_lightning(True, [Raw(convert(x)) for x in arrays(6)], max_epochs=2))
    assert guard.report.status == "repaired"


@pytest.mark.parametrize("steps", [1, 10])
def test_that_costs_one_copy_of_what_is_written(steps):
    data = [Raw(torch.from_numpy(x)) for x in arrays(5_000_000)]
    sizes = allocations_of(lambda: under_lightning(False, data, InplaceGuard(fix=True, steps=steps)))
    assert len([size for size in sizes if size >= data[0].x.nbytes]) == len(data)
