"""The tab claims only what was checked: repaired and open faults, errors, and gaps in tracking."""

import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_inplace import InplaceWarning, Report, track
from lightning_inplace.dashboard.view import report_view
from lightning_inplace.output.events import EventLog
from lightning_inplace.report import AuditEntry, Conflict, Patch, Site

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)><b>bold</b>"
RELEASED = Path(__file__).parents[1] / "data" / "report-format-1.json"
SITE = Site("model.py", 1)
REPAIRED = {"conflicts": [Conflict("buffer", SITE, SITE, repaired=True)], "patches": [Patch(SITE, "copy_saved")]}


class Gate(nn.Linear):
    def forward(self, x, loses_a_write=False):
        gate = super().forward(x).sigmoid()
        gate *= 2
        if loses_a_write:
            gate[:, [0]].zero_()
        return gate


def write_real_runs(logdir):
    model, inputs = Gate(4, 4), torch.ones(2, 4)
    with track(model, fix=True, dirpath=logdir / "repaired"):
        model(inputs).sum().backward()
    with pytest.warns(InplaceWarning), track(model, fix=True, dirpath=logdir / "mixed"):
        model(inputs, loses_a_write=True).sum().backward()
    with track(model, dirpath=logdir / "forward-only"):
        model(inputs)
    with pytest.raises(ValueError), track(model, fix=True, dirpath=logdir / "crashed"):
        model(inputs).sum().backward()
        raise ValueError(f"{MARKUP}\nsecond line")
    write_a_late_failure(logdir)


def write_a_late_failure(logdir):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(RuntimeError, match="inplace"), track(model, steps=1, watch=False, dirpath=logdir / "late"):
        for step in range(4):
            gate = model(torch.ones(2, 4)).sigmoid()
            if step == 3:
                shutil.copytree(logdir / "late", logdir / "going")
                gate *= 2
            gate.sum().backward()
            optimizer.step()


def partly_checked_report():
    audit = [
        AuditEntry(Site("model.py", 1), safe=True),
        AuditEntry(Site("model.py", 2), safe=False),
        AuditEntry(Site("model.py", 3), safe=False, checked=False),
    ]
    return Report(tracked_batches=1, audit=audit, unchecked=[MARKUP, "A second gap."])


@pytest.fixture(scope="module")
def url(tmp_path_factory, tensorboard):
    logdir = tmp_path_factory.mktemp("logs")
    write_real_runs(logdir)
    EventLog(str(logdir / "partly-checked")).write_report(partly_checked_report(), 0)
    as_released = Report()
    as_released.to_json = RELEASED.read_text  # the very bytes, with none of the fields that came later
    EventLog(str(logdir / "released")).write_report(as_released, 0)
    with tensorboard(logdir) as address:
        yield address


def expect_verdict(tab, text, tone):
    expect(tab.locator("h1")).to_contain_text(text)
    expect(tab.locator(".verdict")).to_have_class(f"verdict {tone}")


def states(tab):
    return tab.locator(".finding summary h3 + .badge")


@pytest.mark.parametrize(
    ("fields", "tone"),
    [
        ({}, "good"),
        ({"status": "repaired", **REPAIRED}, "good"),
        ({"tracked_batches": 0}, "plain"),
        ({"status": "from_a_later_release"}, "plain"),
        ({"unchecked": ["A gap."]}, "warning"),
        ({"status": "repaired", "unchecked": ["A gap."], **REPAIRED}, "warning"),
        ({"status": "repaired", "conflicts": [Conflict("lost_write", SITE, None, silent=True)]}, "warning"),
        ({"conflicts": [Conflict("lost_write", SITE, None, silent=True, ignored=True)]}, "plain"),
        ({"status": "failed", "tracked_batches": 0}, "bad"),
        ({"status": "repaired", "error": "KeyError", **REPAIRED}, "bad"),
    ],
)
def test_the_verdict_is_green_only_when_all_is_checked_and_well(fields, tone):
    assert report_view(Report(**{"tracked_batches": 1} | fields))["tone"] == tone


@pytest.mark.slow
def test_a_repaired_fault_is_not_said_to_raise(open_tab, url):
    tab = open_tab(url, "repaired")
    expect_verdict(tab, "Repaired 1 conflict", "good")
    expect(states(tab)).to_have_text(["repaired"])
    expect(tab.locator(".story .needed")).to_contain_text("the patch gives it the saved values")
    expect(tab.locator(".callout")).to_have_count(0)


@pytest.mark.slow
def test_an_open_fault_comes_before_a_repaired_one(open_tab, url):
    tab = open_tab(url, "mixed")
    expect_verdict(tab, "still open", "warning")
    expect(states(tab)).to_have_text(["open", "repaired"])
    lost = tab.locator(".finding").first
    expect(lost.locator(".written .remark")).to_have_text("writes to a temporary copy, which is then thrown away")
    expect(lost.locator(".fix code").first).to_have_text("gate[:, [0]] = 0")


@pytest.mark.slow
def test_the_error_that_ended_a_run_is_shown_as_text(open_tab, url):
    tab = open_tab(url, "crashed")
    expect_verdict(tab, "Failed with ValueError", "bad")
    assert tab.locator(".error pre").inner_text() == f"ValueError: {MARKUP}\nsecond line"
    expect(tab.locator("main :is(script, img, b)")).to_have_count(0)
    expect(states(tab)).to_have_text(["repaired"])


@pytest.mark.slow
def test_a_run_is_not_green_while_it_goes_on_nor_after_a_late_failure(open_tab, url):
    tab = open_tab(url, "going")
    expect_verdict(tab, "No end recorded: no ", "plain")
    tab.get_by_label("Run", exact=True).select_option("late")
    expect_verdict(tab, "Failed with RuntimeError", "bad")
    expect(tab.locator(".notes")).to_contain_text("came after the tracked steps")


@pytest.mark.slow
def test_a_forward_pass_alone_is_not_called_safe(open_tab, url):
    tab = open_tab(url, "forward-only")
    expect_verdict(tab, "Nothing found, with 1 gap", "warning")
    expect(tab.locator(".unchecked li")).to_contain_text(["No backward pass ran"])
    expect(tab.locator(".audit .badge")).to_have_text(["not checked"])
    expect(tab.locator("#audit .heading")).to_contain_text("1 site not checked.")
    expect(tab.locator(".overview")).not_to_contain_text("Safe")


@pytest.mark.slow
def test_an_unchecked_site_counts_as_neither_safe_nor_unsafe(open_tab, url):
    tab = open_tab(url, "partly-checked")
    expect_verdict(tab, "2 gaps", "warning")
    expect(tab.locator(".unchecked li")).to_have_text([MARKUP, "A second gap."])
    expect(tab.locator("main :is(script, img, b)")).to_have_count(0)
    expect(tab.locator(".audit .badge")).to_have_text(["unsafe", "not checked", "safe"])
    expect(tab.locator(".overview dl > div")).to_have_text(["Safe in-place sites1 of 2", "Sites not checked1"])


@pytest.mark.slow
def test_a_report_from_the_first_release_is_drawn(open_tab, url):
    tab, released = open_tab(url, "released"), Report.load(RELEASED)
    expect(tab.locator("h1")).to_contain_text("Repaired")
    expect(states(tab).first).to_have_text("repaired")
    expect(tab.locator("table.patches")).to_be_visible()
    expect(tab.locator(".audit .badge")).to_have_count(len(report_view(released)["audit"]))
    expect(tab.locator(".audit")).not_to_contain_text("not checked")
    expect(tab.locator(".callout")).to_have_count(0)
