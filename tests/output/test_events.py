"""The events, as TensorBoard's own reader sees them."""

import html
import re
import subprocess
import sys
import zlib
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from support import Net, fit
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from lightning_inplace import InplaceGuard, InplaceWarning, track
from lightning_inplace.output.events import EventLog
from lightning_inplace.output.folders import claim_folder
from lightning_inplace.output.publisher import Publisher
from lightning_inplace.report import AuditEntry, Conflict, Frame, Layer, Patch, Report, SavedTensor, Site

TEXT_TAGS = {f"inplace/{name}" for name in ("diagnosis", "fix", "layers", "notes", "site_audit")}


def full_report(name="drop", source="x = self.drop(x)"):
    write = Site("model.py", 11, name, "dropout_", [Frame("model.py", 11, "forward", source, 4, len(source))])
    tensor = SavedTensor("float32", [2, 3], "its output", 0, 1)
    return Report(
        status="repaired",
        conflicts=[Conflict("inplace_flag", write, Site("model.py", 10, "act"), advice="turn it off", tensor=tensor)],
        patches=[Patch(write, "switch_flag", 2048)],
        layers=[Layer(name, calls=1, forward_ms=1.5, saved_bytes=3072)],
        audit=[AuditEntry(write, False, reason="ReLU keeps its output")],
        diff=f"--- a/model.py\n+++ b/model.py\n@@ -11 +11 @@\n-{source}\n+fixed\n",
        notes=[f"a note on {name}"],
    )


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def series(events, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]


def text(events, section):
    return series(events, f"inplace/{section}")[-1][1].decode()


def latest_report(events):
    return Report.from_json(zlib.decompress(series(events, "inplace/report")[-1][1]))


def test_a_report_is_on_disk_when_write_report_returns(tmp_path):
    EventLog(str(tmp_path)).write_report(full_report(), 7)
    events = read(tmp_path)
    assert latest_report(events) == full_report()
    assert set(events.PluginTagToContent("text")) == TEXT_TAGS
    assert all(tag.startswith("inplace/") for tag in events.Tags()["tensors"])
    assert "x = self.drop(x)" in text(events, "diagnosis")
    assert "turn it off" in text(events, "diagnosis")
    assert "keeps 2.0 KiB more" in text(events, "fix")
    assert "+fixed" in text(events, "fix")
    assert re.search(r"drop +1 +1\.500 +0\.000 +3\.0 KiB", text(events, "layers"))
    assert "ReLU keeps its output" in text(events, "site_audit")


def test_the_latest_report_wins_and_equal_text_is_not_repeated(tmp_path):
    log, report = EventLog(str(tmp_path)), full_report()
    log.write_report(report, 0)
    report.status, report.notes = "failed", []
    log.write_report(report, 0)
    events = read(tmp_path)
    assert latest_report(events) == report
    assert "failed" in text(events, "diagnosis")
    assert "None." in text(events, "notes")
    assert len(series(events, "inplace/site_audit")) == 1


def test_each_finding_says_how_it_stands_even_in_brief(tmp_path):
    def lost(line, **state):
        return Conflict("lost_write", Site("model.py", line), None, **state)

    conflicts = [lost(1, repaired=True), lost(2), lost(3, ignored=True), lost(4), lost(5, repaired=True)]
    EventLog(str(tmp_path)).write_report(Report(conflicts), 0)
    states = re.findall(r"(?s)\[(\w+)\].*?model\.py:(\d)", text(read(tmp_path), "diagnosis"))
    assert states == [("open", "2"), ("open", "4"), ("repaired", "1"), ("ignored", "3"), ("repaired", "5")]


def faulty(self, x, y):
    hidden = self.first(x).tanh()
    hidden += 1
    return self.loss(hidden, y)


def losing(self, x, y):
    y[x > 0].zero_()
    return healthy(self, x, y)


def healthy(self, x, y):
    return self.loss(self.first(x), y)


def test_under_a_logger_the_diagnosis_is_first_and_a_rerun_keeps_no_old_diff():
    fit(lambda: Net(faulty), InplaceGuard(fix=True), logger=TensorBoardLogger("logs", "", "same"))
    events = read("logs/same")
    assert set(events.PluginTagToContent("text")) == TEXT_TAGS
    assert min(TEXT_TAGS) == "inplace/diagnosis"
    assert series(events, "inplace/patches")[-1][1] == 1
    assert "+    hidden = hidden + 1" in text(events, "fix")

    fit(lambda: Net(healthy), InplaceGuard(), logger=TensorBoardLogger("logs", "", "same"))
    events = read("logs/same")
    assert "None." in text(events, "fix")
    assert "hidden" not in text(events, "diagnosis")


@pytest.mark.parametrize("dirpath", [None, "out", "logs/same"])
def test_a_second_fit_with_the_same_logger_does_not_hide_the_first_ones_fault(dirpath):
    logger = TensorBoardLogger("logs", "", "same")
    with pytest.warns(InplaceWarning):
        fit(lambda: Net(losing), InplaceGuard(dirpath=dirpath), logger=logger)
    fit(lambda: Net(healthy), InplaceGuard(dirpath=dirpath), logger=logger)
    events = read("logs/same")
    assert latest_report(events).status == "warned"
    assert "[open] an in-place write was lost" in text(events, "diagnosis")
    assert series(events, "inplace/open_conflicts")[-1][1] == 1
    (file,) = Path("logs/same/inplace").rglob("*tfevents*")
    second = latest_report(read(file.parent))
    assert (second.status, second.has_ended) == ("ok", True)
    assert any(note.startswith("An earlier fit with this logger left 1 conflict open") for note in second.notes)


@pytest.mark.parametrize("hostile", ["<img src=x>", "**bold** [a](b) | c", "\n```\n# title\n````\n<hr>", "\udc80"])
def test_markup_stays_text(tmp_path, hostile):
    log, report = EventLog(str(tmp_path)), full_report(name=hostile, source=hostile)
    log.write_layers(report.layers, 0)
    log.write_report(report, 0)
    events = read(tmp_path)
    for tag in TEXT_TAGS:
        rendered = markdown_to_safe_html(series(events, tag)[-1][1])
        assert re.findall(r"<(\w+)", rendered) == ["pre", "code"]
        assert hostile.encode(errors="backslashreplace").decode().split("\n")[-1] in html.unescape(rendered)


def test_each_batch_is_a_point_on_each_chart(tmp_path):
    log = EventLog(str(tmp_path))
    for step in range(3):
        log.write_layers([Layer("", forward_ms=step + 0.5), Layer("fc", saved_bytes=64, allocated_bytes=step)], step)
    log.close()
    events = read(tmp_path)
    assert series(events, "inplace/forward_ms/(root)") == [(0, 0.5), (1, 1.5), (2, 2.5)]
    assert series(events, "inplace/saved_bytes/fc") == [(0, 64), (1, 64), (2, 64)]
    assert series(events, "inplace/allocated_bytes/fc") == [(0, 0), (1, 1), (2, 2)]
    assert "inplace/allocated_bytes/(root)" not in events.PluginTagToContent("scalars")


def test_the_peak_is_charted_for_the_steps_that_measured_it(tmp_path):
    publisher = Publisher(claim_folder(str(tmp_path), beside=""))
    publisher.chart([], 0, peak_bytes=1024)
    publisher.chart([Layer("fc", saved_bytes=8)], 1)
    publisher.chart([Layer("fc", saved_bytes=8)], 2, peak_bytes=4096)
    publisher.publish(Report(), b"", 2)
    events = read(tmp_path)
    assert series(events, "inplace/peak_bytes") == [(0, 1024), (2, 4096)]
    assert series(events, "inplace/saved_bytes/fc") == [(1, 8), (2, 8)]


def test_the_charted_layers_are_picked_once_the_run_is_warm(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_inplace.output.publisher._CHART_SECONDS", 0)
    publisher = Publisher(claim_folder(str(tmp_path), beside=""))
    for step, sign in enumerate([-1, -1, 1], 1):
        layers = [Layer(f"Net.{i}", own_forward_ms=100 + sign * i) for i in range(50)]
        publisher.chart([Layer(""), Layer("Net", module_class="Net"), *layers], step)
    publisher.publish(Report(), b"", 3)
    charted = {tag.rpartition("/")[2] for tag in read(tmp_path).PluginTagToContent("scalars")}
    assert charted == {"(root)", "Net", *(f"Net.{i}" for i in range(36, 50))}


def test_a_runs_charts_count_steps_from_one(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with track(dirpath=tmp_path):
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    for tag in ("step_time/data_ms", "step_time/total_ms", "forward_ms/(root)", "forward_ms/Linear"):
        assert [step for step, _ in series(read(tmp_path), f"inplace/{tag}")] == [1, 2]


def test_a_large_model_charts_only_its_heaviest_layers(tmp_path):
    log = EventLog(str(tmp_path))
    log.write_layers([], 0)
    for step, weight in enumerate([lambda i: i, lambda i: 1000 - i]):
        layers = [Layer(""), *(Layer(str(i), own_forward_ms=weight(i)) for i in range(1000))]
        log.write_layers(layers, step)
    log.write_report(Report(layers=layers), 1)
    events = read(tmp_path)
    charted = {tag.rpartition("/")[2] for tag in events.PluginTagToContent("scalars")}
    assert charted == {"(root)", *map(str, range(985, 1000))}
    assert "... and 801 lighter layers" in text(events, "layers")
    assert len(latest_report(events).layers) == 1001


def test_a_live_tensorboard_follows_both_the_logger_and_a_late_report(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    log = EventLog(logger.log_dir, lambda: logger.experiment._get_file_writer())
    log.write_report(Report(), 0)
    live = read(logger.log_dir)

    logger.log_metrics({"loss": 2.0}, 4999)
    log.write_report(full_report(), 5000)
    assert series(live.Reload(), "loss") == [(4999, 2.0)]
    assert latest_report(live) == full_report()

    logger.finalize("success")
    log.close()
    assert len(list(Path(logger.log_dir).glob("*tfevents*"))) == 1


def test_the_sink_may_be_closed_and_reopened(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    log = EventLog(logger.log_dir, lambda: logger.experiment._get_file_writer())
    log.write_report(Report(), 0)
    logger.finalize("success")
    next(Path(logger.log_dir).glob("*tfevents*")).unlink()  # within a second, a file numbered 10 would be read before 9
    log.write_report(full_report(), 1)
    assert latest_report(read(logger.log_dir)) == full_report()
    logger.finalize("success")


def test_a_folder_used_again_keeps_each_runs_events_apart_and_leaves_the_users(tmp_path):
    users = tmp_path / "events.out.tfevents.1700000000.host.123.0"
    users.write_bytes(b"the user's")
    for script in ("first.py", "second.py", "third.py"):
        Publisher(claim_folder(str(tmp_path), beside="")).publish(Report(script=script), b"", 0)
    assert users.read_bytes() == b"the user's"
    users.unlink()
    for folder, script in [("earlier_1", "first.py"), ("earlier_2", "second.py"), ("", "third.py")]:
        events = read(tmp_path / folder)
        assert (len(series(events, "inplace/report")), latest_report(events).script) == (1, script)


def test_an_fsspec_url_works(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    log = EventLog(url)
    log.write_report(Report(), 0)
    log.write_report(full_report(), 1)
    fsspec.filesystem("memory").get(f"{url}/*", f"{tmp_path}/")
    events = read(tmp_path)
    assert [step for step, _ in series(events, "inplace/report")] == [0, 1]
    assert latest_report(events) == full_report()


def test_a_failed_write_raises_and_a_later_one_is_complete(tmp_path):
    folder = tmp_path / "run"
    folder.write_text("a file is in the way")
    log = EventLog(str(folder))
    with pytest.raises(OSError):
        log.write_report(full_report(), 0)
    folder.unlink()
    log.write_report(full_report(), 1)
    assert set(read(folder).PluginTagToContent("text")) == TEXT_TAGS


@pytest.mark.slow
def test_events_need_no_torch():
    program = "import sys, lightning_inplace.output.events; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
