"""The table of faults against each front end. The reference is the corrected model in the same loop, with no tool."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path

import faults
import lightning as L
import pytest
import torch
from accelerate import Accelerator
from processes import forked_command
from support import assert_located, batches, fit, marked

from lightning_inplace import InplaceError, InplaceGuard, Report, track


class Wrapper(L.LightningModule):
    def __init__(self, fault, fixed):
        super().__init__()
        self.net, self.optimizer = faults.build(fault, fixed)

    def training_step(self, batch, batch_idx):
        return self.net(*batch)

    def configure_optimizers(self):
        return self.optimizer


# Each front end trains a model and returns its state. With no options, the tool is left out.
def guard(fault, fixed, accelerator="cpu", **options):
    callbacks = [InplaceGuard(dirpath="out", **options)] if options else []
    run = fit(lambda: Wrapper(fault, fixed), *callbacks, data=batches(faults.STEPS), accelerator=accelerator, devices=1)
    return faults.state_of(run.model)


def guard_on_cuda(fault, fixed, **options):
    return guard(fault, fixed, "cuda", **options), torch.cuda.get_rng_state()


def tracked(model, options):
    return track(model, dirpath="out", **options) if options else nullcontext()


def plain_loop(fault, fixed, **options):
    model, optimizer = faults.build(fault, fixed)
    with tracked(model, options):
        faults.train(model, optimizer)
    return faults.state_of(model)


def plain_loop_on_cuda(fault, fixed, **options):
    model, optimizer = faults.build(fault, fixed)
    with tracked(model.cuda(), options):
        faults.train(lambda x, y: model(x.cuda(), y.cuda()), optimizer)
    return faults.state_of(model), torch.cuda.get_rng_state()


def fabric(fault, fixed, **options):
    framework = L.Fabric(accelerator="cpu")
    model, optimizer = framework.setup(*faults.build(fault, fixed))
    with tracked(model, options):
        faults.train(model, optimizer, framework.backward)
    return faults.state_of(model)


def accelerate(fault, fixed, **options):
    framework = Accelerator(cpu=True)
    model, optimizer = framework.prepare(*faults.build(fault, fixed))
    with tracked(model, options):
        faults.train(model, optimizer, framework.backward)
    return faults.state_of(model)


class CommandFailed(Exception):
    pass


def command(fault, fixed, **options):
    if not options:
        return plain_loop(fault, fixed)
    flags = ["--steps", str(options["steps"]), "--dirpath", "out", *["--fix"] * options["fix"]]
    status, stderr = forked_command(*flags, faults.__file__, fault.__name__, "fixed" if fixed else "faulty")
    if status:
        assert status == 1 and "InplaceError: " in stderr, stderr
        raise CommandFailed(stderr)
    return torch.load("result.pt")


# These three share the plain loop's engine, so each gets two faults that are repaired and one that is not.
SAMPLES = {
    fabric: [faults.Residual, faults.CheckpointInput, faults.ClippedWeight],
    accelerate: [faults.DropoutFlag, faults.CustomFunction, faults.ClippedWeight],
    command: [faults.DropoutFlag, faults.RunningScale, faults.ClippedWeight],
}


def in_each_front_end(table):
    cases = [(front_end, fault) for front_end in (guard, plain_loop) for fault in table]
    cases += [(front_end, fault) for front_end, sample in SAMPLES.items() for fault in sample if fault in table]
    for front_end in (guard_on_cuda, plain_loop_on_cuda):
        cases += [pytest.param(front_end, fault, marks=pytest.mark.cuda) for fault in table]
    return pytest.mark.parametrize(("front_end", "fault"), cases)


@cache
def twin(front_end, fault):
    return front_end(fault, True)


def assert_names_the_fault(report, fault):
    assert_located(report.conflicts, fault)
    assert {conflict.kind for conflict in report.conflicts} == {fault.kind}
    sites = [site for conflict in report.conflicts for site in (conflict.write, conflict.save) if site]
    assert {site.file for site in sites} == {faults.__file__}
    assert not [frame.file for site in sites for frame in site.stack if is_framework(frame.file)]


def is_framework(file):
    return bool({"torch", "lightning", "accelerate", "lightning_inplace"} & set(Path(file).parts))


@in_each_front_end(faults.FAULTS)
def test_it_is_diagnosed(front_end, fault):
    with pytest.raises(RuntimeError, match=r"in-?place"):
        front_end(fault, False)
    with pytest.raises((InplaceError, CommandFailed)) as caught:
        front_end(fault, False, steps=2, fix=False)
    report = Report.load("out")
    assert_names_the_fault(report, fault)
    assert all(f"faults.py:{line}" in str(caught.value) for line in marked(fault, "writes") | marked(fault, "saves"))
    assert (report.status, report.patches) == ("failed", [])
    assert report.error.startswith("InplaceError")
    assert {(each.patchable, each.repaired) for each in report.conflicts} == {(fault in faults.REPAIRABLE, False)}


@in_each_front_end(faults.FAULTS)
def test_the_watch_alone_names_the_lines(front_end, fault):
    with pytest.raises((InplaceError, CommandFailed)) as caught:
        front_end(fault, False, steps=0, fix=False, watch=True)
    report = Report.load("out")
    assert_located(report.conflicts, fault)
    assert all(f"faults.py:{line}" in str(caught.value) for line in marked(fault, "writes") | marked(fault, "saves"))
    assert (report.status, report.tracked_batches) == ("failed", 0)


@in_each_front_end(faults.REPAIRABLE)
def test_it_is_repaired_in_the_tracked_steps_and_after_them(front_end, fault):
    torch.testing.assert_close(front_end(fault, False, steps=2, fix=True), twin(front_end, fault), rtol=0, atol=0)
    report = Report.load("out")
    assert_names_the_fault(report, fault)
    assert (report.status, report.tracked_batches, report.error) == ("repaired", 2, "")
    assert all(conflict.repaired for conflict in report.conflicts)
    assert list(Path("out").glob("events.out.tfevents.*"))


@in_each_front_end(faults.REPAIRABLE)
def test_it_is_repaired_with_no_tracked_step(front_end, fault):
    watch = fault is faults.ReusedScratch  # only the watch sees `out=`
    state = front_end(fault, False, steps=0, fix=True, watch=watch)
    torch.testing.assert_close(state, twin(front_end, fault), rtol=0, atol=0)
    report = Report.load("out")
    assert_located(report.conflicts, fault)
    assert (report.status, report.tracked_batches, report.error) == ("repaired", 0, "")


@in_each_front_end(faults.FOR_THE_AUTHOR)
def test_what_only_the_author_can_decide_is_not_repaired(front_end, fault):
    with pytest.raises((InplaceError, CommandFailed), match=r"not\s+repaired"):
        front_end(fault, False, steps=2, fix=True)
    report = Report.load("out")
    assert_names_the_fault(report, fault)
    assert (report.status, report.patches, report.diff) == ("failed", [], "")


@in_each_front_end(faults.FAULTS)
def test_the_corrected_model_is_left_alone(front_end, fault):
    torch.testing.assert_close(front_end(fault, True, steps=2, fix=True), twin(front_end, fault), rtol=0, atol=0)
    report = Report.load("out")
    assert (report.status, report.tracked_batches, report.conflicts, report.patches) == ("ok", 2, [], [])
    assert not Path("out/fix.diff").exists()
