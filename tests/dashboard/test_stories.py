"""For stale weights and graphs, the tab shows the training code's lines and the terminal's advice."""

import runpy
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_inplace import InplaceError, Report, track
from lightning_inplace.dashboard.view import report_view
from lightning_inplace.output.events import EventLog
from lightning_inplace.report import Conflict, Frame, Site, StoryLine

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)><b>bold</b>"
ACTOR_CRITIC = Path(__file__).parents[2] / "examples" / "actor_critic.py"
RELEASED = Path(__file__).parents[1] / "data" / "report-format-1.json"


def carry_a_state():
    cell, state = nn.GRUCell(2, 2), torch.zeros(1, 2)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    for inputs in torch.ones(2, 1, 2):
        state = cell(inputs, state)
        state.sum().backward()
        optimizer.step()


def report_of_markup():
    story = [StoryLine(MARKUP, Frame(MARKUP, 1, source=MARKUP, end=len(MARKUP)), MARKUP)]
    site, advice = Site("update.py", 7), f"`{MARKUP}` and {MARKUP} `"
    return Report([Conflict("parameter", site, site, advice=advice, carrier=MARKUP, cure=MARKUP, story=story)])


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    with pytest.raises(InplaceError), track(dirpath=logdir / "actor-critic"):
        runpy.run_path(str(ACTOR_CRITIC))["train"]()
    with pytest.raises(InplaceError), track(dirpath=logdir / "freed"):
        carry_a_state()
    EventLog(str(logdir / "markup")).write_report(report_of_markup(), 0)
    return logdir


@pytest.fixture(scope="module")
def url(logdir, tensorboard):
    with tensorboard(logdir) as address:
        yield address


@pytest.mark.slow
def test_the_story_and_the_advice_come_before_the_layer_that_saved(open_tab, url, logdir):
    tab, conflict = open_tab(url, "actor-critic"), Report.load(logdir / "actor-critic").conflicts[0]
    expect(tab.locator(".finding h3 code")).to_have_text(["advantage"])
    assert {line.label for line in conflict.story} == {"computed", "used", "changed", "failed"}
    expect(tab.locator(".told h4")).to_have_text([line.label.capitalize() for line in conflict.story])
    expect(tab.locator(".told .source")).to_have_text([line.frame.source.strip() for line in conflict.story])
    expect(tab.locator(".told .written mark")).to_have_text(["critic_optimizer.step()"])
    expect(tab.locator(".told .remark").first).to_have_text("keeps the graph of critic")
    assert tab.locator(".fix p").inner_text() == conflict.advice.replace("`", "")
    expect(tab.locator(".fix code").last).to_have_text("lightning-inplace solve")
    expect(tab.locator(".finding summary .badge").last).to_have_text("cure: detach")
    expect(tab.locator(".also, .layers .badge")).to_have_count(0)

    expect(tab.locator(".saver .sites")).to_be_hidden()
    tab.locator(".saver > summary").click()
    expect(tab.locator(".saver .sites .saved .owner")).to_be_visible()


@pytest.mark.slow
def test_a_freed_graph_is_not_said_to_be_overwritten(open_tab, url):
    tab = open_tab(url, "freed")
    expect(tab.locator(".finding summary .badge")).to_have_text(["open", "freed graph"])  # only intent decides the cure
    expect(tab.locator(".told h4")).to_have_text(["Computed", "Freed", "Used", "Failed"])
    expect(tab.locator(".finding")).not_to_contain_text("overwrites")


@pytest.mark.slow
def test_markup_in_a_story_stays_text(open_tab, url):
    tab = open_tab(url, "markup")
    expect(tab.locator(".finding h3 code")).to_have_text(MARKUP)
    expect(tab.locator(".told :is(h4, mark, .remark)")).to_have_text([MARKUP] * 3)
    expect(tab.locator(".fix p")).to_have_text(f"{MARKUP} and {MARKUP} `")
    expect(tab.locator(".also .place")).to_have_text(["update.py:7"])
    expect(tab.locator("main :is(script, img, b)")).to_have_count(0)


def test_a_report_from_the_first_release_has_no_story():
    findings = report_view(Report.load(RELEASED))["findings"]
    assert findings
    assert all((each["carrier"], each["cure"], each["story"]) == (None, None, []) for each in findings)
