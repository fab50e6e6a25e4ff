"""Jobs for two gloo ranks on loopback. `python ranks_job.py JOB STRATEGY` starts both."""

import atexit
import gc
import multiprocessing
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from support import QUIET, Net
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_inplace import InplaceGuard, InplaceWarning, track


def leave_group():
    """Ends gloo's threads. One that frees a tensor while Python shuts down would abort the process."""
    gc.collect()  # an old DDP wrapper would keep the group, and so its threads
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def doubled(hidden, is_faulty):
    hidden = hidden.sigmoid()
    return (hidden.mul_(2) if is_faulty else hidden.mul(2)).sin()


class Model(Net):
    """`fault` names the kind, which occurs on `ranks` from batch `start` on. `backend` compiles the faulty code."""

    def __init__(self, fault, ranks=(0, 1), start=1, manual=False, gather=False, fixed=False, backend=None):
        flagged = fault in ("flag", "refused") and not fixed
        super().__init__(None, norm=nn.BatchNorm1d(4, affine=False), drop=nn.Dropout(0.3, inplace=flagged))
        self.fault, self.ranks, self.start, self.gather, self.fixed = fault, ranks, start, gather, fixed
        self.automatic_optimization, self.backend = not manual, backend
        if fault == "unused":
            self.spare = nn.Linear(4, 4)

    def configure_model(self):
        if getattr(self, "device_mesh", None) is not None and not hasattr(self.first, "unshard"):
            self.first = nn.Sequential(self.first, nn.Linear(4, 4))
            for module in (self.first[0], self.first[1], self.first, self.last):
                fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def teardown(self, stage):
        # A spawned rank never comes to the end of this file.
        if multiprocessing.parent_process():
            atexit.register(leave_group)

    def shift(self, hidden):
        hidden = hidden.sigmoid()
        if self.global_rank not in self.ranks or self.index < self.start:
            return hidden
        if self.fault == "crash":
            raise ValueError("the user's own")
        if self.fault in ("flag", "refused"):
            return self.drop(hidden.chunk(1)[0] if self.fault == "refused" else hidden.exp())
        if self.fault == "leaf":
            return hidden * self.last.bias.mul_(2)
        if self.fault == "out":
            noise = torch.rand(4)
            return hidden * noise + torch.neg(noise, out=noise)
        if self.fixed:
            return hidden + 1
        hidden += 1
        return hidden

    def training_step(self, batch, batch_idx):
        (x, y), self.index = batch, batch_idx
        hidden = self.norm(self.first(x)) + torch.randn(4)
        if self.fault == "recomputed":
            hidden = checkpoint(self.shift, hidden, use_reentrant=True)
        elif self.fault == "compiled":
            hidden = self.shift(torch.compile(torch.sin, backend="aot_eager")(hidden))
        elif self.fault == "inside":
            is_faulty = self.global_rank in self.ranks and self.index >= self.start and not self.fixed
            hidden = torch.compile(doubled, backend=self.backend)(hidden, is_faulty)
        elif self.fault == "unused" and batch_idx % 2 == 0:  # only the batch before the faulty one uses this layer
            hidden = self.spare(hidden)
        else:
            hidden = self.shift(hidden)
        if self.gather:
            hidden = hidden + self.all_gather(hidden).mean(0)
        loss = self.loss(hidden, y)
        # A rank that fails in its forward pass never reaches this collective.
        self.log("loss", loss, sync_dist=self.fault not in ("refused", "inside"))
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


class OtherStrategy(DDPStrategy):
    def configure_ddp(self):
        pass


STRATEGIES = {
    "fsdp2": lambda: L.pytorch.strategies.ModelParallelStrategy(2, 1),
    "other": OtherStrategy,
    "static": lambda: DDPStrategy(static_graph=True),
}


def train(strategy, model_options, *callbacks, saves_to=None, **options):
    L.seed_everything(0)
    torch.compiler.reset()
    model = Model(**model_options)
    strategy = STRATEGIES[strategy]() if strategy in STRATEGIES else strategy
    data = DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 4)), batch_size=6)
    trainer = L.Trainer(strategy=strategy, devices=2, callbacks=list(callbacks), **QUIET | options)
    trainer.fit(model, data)
    if saves_to:
        trainer.save_checkpoint(saves_to)
    state = {
        name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in model.state_dict().items()
    }
    return state, dict(trainer.callback_metrics), torch.get_rng_state(), trainer.global_step


REPAIRS = {
    "all ranks": ({"fault": "add", "start": 0}, {}),
    "rank 1": ({"fault": "add", "ranks": (1,), "gather": True}, {}),
    "rank 0, accumulating": ({"fault": "add", "ranks": (0,)}, {"accumulate_grad_batches": 2}),
    "flag": ({"fault": "flag", "ranks": (1,)}, {}),
    "manual": ({"fault": "add", "ranks": (1,), "manual": True}, {}),
    "recomputed": ({"fault": "recomputed", "ranks": (1,)}, {}),
    "refused": ({"fault": "refused"}, {}),
    "compiled": ({"fault": "compiled", "ranks": (1,)}, {}),
    "late, all ranks": ({"fault": "add", "start": 2}, {}),
    "late, rank 0, gathering": ({"fault": "add", "ranks": (0,), "start": 2, "gather": True}, {}),
    "late, rank 1, manual": ({"fault": "flag", "ranks": (1,), "start": 2, "manual": True}, {}),
    "late, rank 1, last step": ({"fault": "add", "ranks": (1,), "start": 3}, {}),
}


# These need one strategy each, and share a job.
SPECIAL_REPAIRS = {
    "inside eager, all ranks": ("ddp", {"fault": "inside", "backend": "eager"}, {}),
    "inside aot_eager, all ranks": ("ddp", {"fault": "inside", "backend": "aot_eager"}, {}),
    "inside aot_eager, rank 1": ("ddp", {"fault": "inside", "backend": "aot_eager", "ranks": (1,)}, {}),
    "inside eager, sharded": ("fsdp2", {"fault": "inside", "backend": "eager"}, {}),
    "unused parameters": (
        "ddp_find_unused_parameters_true",
        {"fault": "unused", "ranks": (1,)},
        {"accumulate_grad_batches": 2},
    ),
    "static graph": ("static", {"fault": "add", "start": 0}, {}),
    "static graph, late": ("static", {"fault": "add", "start": 2}, {}),
    "unknown strategy": ("other", {"fault": "add"}, {}),
}


def compare_with_twin(name, strategy, model, options):
    twin = train(strategy, model | {"fixed": True}, **options)
    healthy = train(strategy, model | {"fixed": True}, InplaceGuard(fix=True, steps=2), **options)
    torch.testing.assert_close(healthy, twin, rtol=0, atol=0)
    checkpoint = None if strategy == "fsdp2" else f"{name}.ckpt"
    repaired = train(strategy, model, InplaceGuard(fix=True, steps=2, dirpath=name), saves_to=checkpoint, **options)
    torch.testing.assert_close(repaired, twin, rtol=1e-6, atol=1e-6)
    print(f"rank {torch.distributed.get_rank()} equals its twin: {name}\n", end="", flush=True)


def repairs(strategy):
    for name, (model, options) in REPAIRS.items():
        compare_with_twin(name, strategy, model, options)


def special_repairs(_):
    for name, case in SPECIAL_REPAIRS.items():
        compare_with_twin(name, *case)


FAILURES = {
    "one": ({"fault": "add", "ranks": (1,)}, {}),
    "both": ({"fault": "add"}, {}),
    "stuck": ({"fault": "refused", "ranks": (1,), "gather": True}, {}),
    "crash": ({"fault": "crash", "ranks": (1,)}, {}),
    "late": ({"fault": "out", "ranks": (1,), "start": 2}, {"steps": 1, "fix": True}),
    "late-both": ({"fault": "add", "start": 2}, {"steps": 1}),
    "late-gather": ({"fault": "add", "ranks": (1,), "start": 2, "gather": True}, {"steps": 1}),
    "stuck-fix": ({"fault": "leaf", "ranks": (1,)}, {"fix": True}),
}


def spawned(strategy):
    guard = InplaceGuard(fix=True, steps=1)
    weights = train(strategy, {"fault": "add", "ranks": (1,)}, guard)[0]
    torch.testing.assert_close(weights, train(strategy, {"fault": "add", "ranks": (1,), "fixed": True})[0])
    print("parent:", guard.report.status, guard.report.conflicts[0].ranks, len(guard.report.patches))
    guard = InplaceGuard()
    try:
        train(strategy, {"fault": "add", "ranks": (1,)}, guard)
    except torch.multiprocessing.ProcessRaisedException as error:
        print("parent:", guard.report.status, guard.report.conflicts[0].ranks, "hidden += 1" in str(error))


def plain_loop(strategy):
    """Rank 1 alone has a late fault. Each rank in turn is slow, so that the other is ahead of it."""
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    rank = fabric.global_rank

    def weights(context, start, is_faulty, slow_rank=None):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with context(model):
            for step, x in enumerate(torch.randn(20, 3, 4) + rank):
                hidden = model(x).sigmoid()
                if rank == 1 and step >= start:
                    hidden = hidden.mul_(2) if is_faulty else hidden * 2
                optimizer.zero_grad()
                hidden.square().mean().backward()
                time.sleep(1.1 if rank == slow_rank and step in (start - 1, 19) else 0)
                optimizer.step()
        return model.state_dict()

    for start, slow_rank in [(5, 0), (19, 1)]:
        began = time.monotonic()
        tracker = partial(track, fix=True, steps=2, dirpath=f"from {start}")
        repaired = weights(tracker, start, True, slow_rank)
        assert time.monotonic() - began < 10, "a rank has waited in vain"
        torch.testing.assert_close(repaired, weights(nullcontext, start, False), rtol=0, atol=0)
    fabric.barrier()


def second_forward(strategy):
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()

    def outcome(context):
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        try:
            with context(model):
                anchor = model(torch.randn(6, 4))
                positive = model(torch.randn(6, 4))
                (anchor * positive).sum().backward()
        except RuntimeError as error:
            return error

    warnings.simplefilter("error", InplaceWarning)
    assert (outcome(track) is None) == (outcome(nullcontext) is None)
    # Recent releases of torch hide the broadcast from the version check. Older ones fail, as they do here.
    with mock.patch("torch.autograd._unsafe_preserve_version_counter", nullcontext):
        print(outcome(track), flush=True)
    fabric.barrier()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job, strategy = sys.argv[1:]
    if job in FAILURES:
        train(strategy, FAILURES[job][0], InplaceGuard(**FAILURES[job][1]))
    else:
        globals()[job](strategy)
        leave_group()
