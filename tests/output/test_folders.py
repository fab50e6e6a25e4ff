"""Files that are not ours stay as they are, and a mounted bucket gets all of ours."""

import builtins
import errno
import os
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_inplace import Report
from lightning_inplace.output.folders import claim_folder
from lightning_inplace.output.notices import apply_command
from lightning_inplace.output.publisher import Publisher

DIFF = "--- a/café.py\n"


def start():
    return Publisher(claim_folder("out", beside=""))


def publish(publisher, script, diff=DIFF):
    return Path(publisher.publish(Report(script=script, diff=diff), diff.encode("latin-1"), 0))


@pytest.mark.parametrize("diff", [DIFF, ""])
@pytest.mark.parametrize("is_there_before", [True, False])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("report.json", b'{"accuracy": 0.93, "format_version": 1}'),
        ("report.json", b""),
        ("fix.diff", b"--- a/mine.py\n"),
        (".run-0", b"mine"),
        ("events.out.tfevents.1700000000.host.123.0.20240101", b"mine"),
    ],
)
def test_the_users_file_survives_two_runs(name, content, is_there_before, diff):
    users = Path("out", name)
    users.parent.mkdir()
    if not is_there_before:
        publish(first := start(), "unfinished", diff)
    users.write_bytes(content)
    publish(start() if is_there_before else first, "first", diff)
    folder = publish(start(), "second", diff)
    assert users.read_bytes() == content
    assert Report.load(folder).script == "second"
    reports = [path for path in Path("out").rglob("report.json") if path != users]
    assert sorted(Report.load(path).script for path in reports) == ["first", "second"]
    diffs = {path for path in Path("out").rglob("fix.diff") if path != users}
    assert diffs == {path.with_name("fix.diff") for path in reports if diff}


def test_an_earlier_runs_diff_moves_with_its_report_unless_it_was_edited():
    publish(start(), "first")
    assert publish(start(), "second") == Path("out").absolute()
    assert Path("out/earlier_1/fix.diff").read_bytes() == DIFF.encode("latin-1")
    Path("out/fix.diff").write_text("edited")
    assert publish(start(), "third") == Path("out/inplace").absolute()
    assert Path("out/fix.diff").read_text() == "edited"


def test_a_mount_that_refuses_to_rename_and_to_append(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def open_but_never_append(path, mode="r", *args, stock=open, **options):
        if "a" in mode and os.path.exists(path):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return stock(path, mode, *args, **options)

    with monkeypatch.context() as mount:
        mount.setattr(os, "replace", refuse)
        mount.setattr(os, "rename", refuse)
        mount.setattr(builtins, "open", open_but_never_append)
        for script in ("first", "second"):
            publisher = start()
            for step in range(3):
                publisher.publish(Report(script=script, tracked_batches=step), b"", step)
    assert "could not" not in caplog.text
    assert not list(Path().rglob("*.part"))
    for folder, script in [("out/earlier_1", "first"), ("out", "second")]:
        assert Report.load(folder) == Report(script=script, tracked_batches=2)
        assert [event.step for event in EventAccumulator(folder).Reload().Tensors("inplace/report")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("platform", "root", "diff", "command"),
    [
        ("win32", r"C:\my code", r"D:\logs\fix.diff", 'git -C "C:/my code" apply D:/logs/fix.diff'),
        ("linux", "/my code", "/logs/fix.diff", "git -C '/my code' apply /logs/fix.diff"),
    ],
)
def test_the_apply_command_suits_the_shell(platform, root, diff, command, monkeypatch):
    with monkeypatch.context() as system:
        system.setattr(sys, "platform", platform)
        given = apply_command(root, diff)
    assert given == command
