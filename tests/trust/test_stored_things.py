"""Patches that come from a checkpoint, and files in a folder that is shared or on an object store."""

import io
import linecache
import posixpath
import runpy
from pathlib import Path
from typing import ClassVar

import fsspec
import lightning as L
import pytest
import torch
from support import Net, assert_same, fit, needs_eager_retry
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lightning_inplace import InplaceGuard, Report

RESUMED = {"ckpt_path": "saved.ckpt", "max_epochs": 2}


def doubled(self, x, y):
    hidden = self.first(x).tanh()
    hidden *= 2
    return self.loss(hidden, y)


def corrected(self, x, y):
    return self.loss(self.first(x).tanh() * 2, y)


def activation_with(line):
    """Rewrites the source file, as its author would, and returns the function in it."""
    path = Path("activation.py").absolute()
    path.write_text(f"def activation(x):\n    x = x.tanh()\n    {line}\n    return x\n")
    linecache.checkcache()
    return runpy.run_path(str(path))["activation"]


def activated(self, x, y):
    return self.loss(self.activation(self.first(x)), y)


@pytest.mark.parametrize(
    "is_compiled", [False, pytest.param(True, marks=[pytest.mark.slow, needs_eager_retry])], ids=["eager", "compiled"]
)
def test_a_checkpoints_patch_lapses_once_the_source_is_fixed(is_compiled):
    def train(line, *callbacks, **options):
        calls, function = [], activation_with(line)

        def backend(graph, inputs):
            return lambda *args: calls.append(line) or graph(*args)

        torch.compiler.reset()
        function = torch.compile(function, backend=backend) if is_compiled else function
        return fit(lambda: Net(activated, activation=function), *callbacks, **options), len(calls)

    train("x += 1", InplaceGuard(fix=True))[0].trainer.save_checkpoint("saved.ckpt")
    plain, plain_calls = train("x = x + 1", **RESUMED)
    assert plain_calls == (4 if is_compiled else 0)

    unfixed, _ = train("x += 1", guard := InplaceGuard(fix=True, steps=0), **RESUMED)
    assert_same(unfixed, plain)
    assert guard.report.status == "repaired"

    fixed, calls = train("x = x + 1", guard := InplaceGuard(fix=True), **RESUMED)
    assert_same(fixed, plain)
    assert (calls, guard.report.status, guard.report.patches) == (plain_calls, "ok", [])
    fixed.trainer.save_checkpoint("later.ckpt")
    assert "lightning_inplace" not in torch.load("later.ckpt")


def test_an_action_from_a_later_release_costs_a_log_line(caplog):
    fit(lambda: Net(doubled), InplaceGuard(fix=True)).trainer.save_checkpoint("saved.ckpt")
    stored = torch.load("saved.ckpt")
    rules = stored["lightning_inplace"]["rules"]
    rules.insert(0, {"action": "not_invented_yet", "its_own_field": 1})
    torch.save(stored, "saved.ckpt")
    run = fit(lambda: Net(doubled), guard := InplaceGuard(fix=True), **RESUMED)
    assert_same(run, fit(lambda: Net(corrected), **RESUMED))
    (record,) = [each for each in caplog.records if each.name == "lightning_inplace"]
    assert "not_invented_yet" in record.getMessage()
    assert [patch.action for patch in guard.report.patches] == ["copy_saved"]


def scratched(self, x, y):
    noise = torch.rand(4)
    hidden = self.first(x) * noise
    return self.loss(hidden + torch.neg(noise, out=None if self.fixed else noise), y)


def offloaded(self, x, y):
    with torch.autograd.graph.save_on_cpu():  # it switches PyTorch's check off
        hidden = self.first(x).tanh()
        return self.loss(hidden * 2 if self.fixed else hidden.mul_(2), y)


@pytest.mark.parametrize("steps", [10, 0])
@pytest.mark.parametrize("step", [scratched, offloaded])
def test_a_resumed_run_repairs_what_only_a_tracked_step_could_find(step, steps):
    fit(lambda: Net(step, fixed=False), InplaceGuard(fix=True)).trainer.save_checkpoint("saved.ckpt")
    run = fit(lambda: Net(step, fixed=False), guard := InplaceGuard(fix=True, steps=steps), **RESUMED)
    assert_same(run, fit(lambda: Net(step, fixed=True), **RESUMED))
    assert guard.report.status == "repaired"


def test_a_patch_whose_line_does_not_run_goes_on_into_later_checkpoints():
    fit(lambda: Net(doubled), InplaceGuard(fix=True)).trainer.save_checkpoint("saved.ckpt")
    fit(lambda: Net(corrected), guard := InplaceGuard(fix=True), **RESUMED).trainer.save_checkpoint("later.ckpt")
    assert (guard.report.status, guard.report.patches) == ("ok", [])
    assert torch.load("later.ckpt")["lightning_inplace"] == torch.load("saved.ckpt")["lightning_inplace"]


def test_a_stored_switch_of_a_flag_changes_no_flag():
    def step(self, x, y):
        hidden = self.first(x)
        self.relu(hidden)
        return self.loss(hidden, y)

    def build():
        return Net(step, relu=torch.nn.ReLU(inplace=True))

    fit(build).trainer.save_checkpoint("saved.ckpt")
    write = {"module": "relu", "op": "relu", "filename": "gone.py", "line": 1}
    site = {"file": "gone.py", "line": 1, "frames": [{"file": "gone.py", "line": 1}]}
    rules = [{"action": "switch_flag", "write": write, "site": site, "slot": None, "extra_bytes": 0}]
    torch.save(torch.load("saved.ckpt") | {"lightning_inplace": {"format_version": 1, "rules": rules}}, "saved.ckpt")
    run = fit(build, InplaceGuard(fix=True), **RESUMED)
    assert_same(run, fit(build, **RESUMED))
    assert run.model.relu.inplace


class Upload(io.BytesIO):
    """The object appears when the file is closed."""

    def __init__(self, key):
        super().__init__()
        self.key = key

    def close(self):
        if not self.closed:
            ObjectStore.objects[self.key] = self.getvalue()
        super().close()


class ObjectStore(fsspec.AbstractFileSystem):
    """Whole objects under flat keys. A move is a copy and a delete, and a folder is only a prefix of some key."""

    protocol = "bucket"
    objects: ClassVar[dict[str, bytes]] = {}

    def ls(self, path, detail=True, **options):
        path, found = self._strip_protocol(path), {}
        for key, content in self.objects.items():
            if key == path or key.startswith(f"{path}/"):
                name = "/".join(key.split("/")[: path.count("/") + 2])
                found[name] = {"name": name, "type": "file" if name == key else "directory", "size": len(content)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def _open(self, path, mode="rb", **options):
        if mode == "wb":
            return Upload(path)
        if mode != "rb":
            raise NotImplementedError(f"an object cannot be opened with {mode!r}")
        if path not in self.objects:
            raise FileNotFoundError(path)
        return Download(self.objects[path])

    def cp_file(self, source, target, **options):
        self.pipe_file(target, self.cat_file(source))

    def _rm(self, path):
        if self.objects.pop(self._strip_protocol(path), None) is None:
            raise FileNotFoundError(path)


class Download(io.BytesIO):
    @property
    def size(self):
        return len(self.getvalue())


@pytest.fixture
def bucket():
    fsspec.register_implementation(ObjectStore.protocol, ObjectStore, clobber=True)
    yield "bucket://team/sweep"
    ObjectStore.objects.clear()


@pytest.fixture(params=["local", "object store"])
def dirpath(request, tmp_path):
    return str(tmp_path / "sweep") if request.param == "local" else request.getfixturevalue("bucket")


def files_in(url):
    filesystem, root = fsspec.url_to_fs(url)
    return {posixpath.relpath(path, root): filesystem.cat_file(path) for path in filesystem.find(root)}


def runs_in(url):
    """For each report, its status and the diff beside it."""
    files = files_in(url)
    reports = {name: Report.from_json(content) for name, content in files.items() if name.endswith("report.json")}
    return sorted(
        (report.status, files.get(name.replace("report.json", "fix.diff"), b"").decode())
        for name, report in reports.items()
    )


class StartsAnotherJob(L.Callback):
    def __init__(self, job, after_batch):
        self.job, self.after_batch = job, after_batch

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx == self.after_batch:
            self.job()


@pytest.mark.parametrize("steps", [1, 10], ids=["first has published", "first is tracking"])
@pytest.mark.parametrize("jobs", [(doubled, corrected), (corrected, doubled), (doubled, doubled)])
def test_two_overlapping_jobs_keep_all_their_files(dirpath, jobs, steps, caplog):
    first, second = (InplaceGuard(fix=True, steps=steps, dirpath=dirpath) for _ in jobs)
    overlap = StartsAnotherJob(lambda: fit(lambda: Net(jobs[1]), second), after_batch=1)
    fit(lambda: Net(jobs[0]), first, overlap)
    assert [bool(guard.report.diff) for guard in (first, second)] == [job is doubled for job in jobs]
    assert runs_in(dirpath) == sorted((guard.report.status, guard.report.diff) for guard in (first, second))
    assert "could not" not in caplog.text


def test_a_later_job_keeps_an_earlier_jobs_files(dirpath, caplog):
    fit(lambda: Net(doubled), first := InplaceGuard(fix=True, dirpath=dirpath))
    fit(lambda: Net(corrected), InplaceGuard(fix=True, dirpath=dirpath))
    assert runs_in(dirpath) == [("ok", ""), ("repaired", first.report.diff)]
    assert Report.load(dirpath).status == "ok"
    assert "could not" not in caplog.text


def events_in(url, folder):
    """The steps of each tag, as TensorBoard reads them from a copy of the files."""
    Path(folder).mkdir()
    for name, content in files_in(url).items():
        if "tfevents" in name:
            Path(folder, name).write_bytes(content)
    events = EventAccumulator(folder, size_guidance={"tensors": 0}).Reload()
    return {tag: sorted({event.step for event in events.Tensors(tag)}) for tag in events.Tags()["tensors"]}


def test_an_object_store_gets_the_report_the_diff_and_the_events(bucket, caplog):
    fit(lambda: Net(doubled), InplaceGuard(fix=True, dirpath="local"))
    fit(lambda: Net(doubled), guard := InplaceGuard(fix=True, dirpath=bucket))
    assert "could not" not in caplog.text
    assert Report.load(bucket) == guard.report
    assert b"-    hidden *= 2" in files_in(bucket)["fix.diff"]
    assert files_in(bucket)["fix.diff"] == Path("local/fix.diff").read_bytes()
    events = events_in(bucket, "downloaded")
    assert [1, 2, 3, 4] in events.values()
    assert events == events_in("local", "copied")
