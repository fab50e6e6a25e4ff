"""The memory view, and two runs side by side."""

# ruff: noqa: RUF001  (the tab prints a true minus sign)

from dataclasses import asdict, replace

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_inplace import track
from lightning_inplace.output.events import EventLog
from lightning_inplace.report import (
    Activations,
    Conflict,
    Frame,
    Growth,
    Layer,
    Memory,
    MemoryParts,
    Report,
    Saving,
    Site,
    StepTime,
)
from lightning_inplace.text import size

pytestmark = pytest.mark.slow

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)><b>bold</b>"
MIB = 2**20
LONG_NAME = "BertForSequenceClassification.bert.encoder.layer.11.attention.output"


def measured(activations=60, forward_ms=9.0, **fields):
    moments = [
        MemoryParts("forward", "stem", 10 * MIB, 0, 20 * MIB, 5 * MIB),
        MemoryParts("forward", "blocks.0", 10 * MIB, 0, 20 * MIB, activations * MIB),
        MemoryParts("backward", MARKUP, 10 * MIB, 4 * MIB, 20 * MIB, activations * MIB, 6 * MIB),
        MemoryParts("optimizer", "", 10 * MIB, 10 * MIB, 20 * MIB),
    ]
    memory = Memory(**asdict(moments[2]), peak_bytes=moments[2].total_bytes, timeline=moments)
    kept = activations * MIB
    block = Layer("blocks.0", 1, forward_ms, 2.0, saved_bytes=kept, own_saved_bytes=kept, worst_saved_bytes=3 * kept)
    layers = [Layer("stem", 1, 1.0, 1.0, saved_bytes=MIB, worst_saved_bytes=MIB), block]
    return Report(**{"tracked_batches": 5, "memory": memory, "layers": layers, "whole_step": block} | fields)


def detailed(rows=32, module_class=MARKUP):
    memory = replace(
        measured(rows).memory, phase="validation", largest_activations=[Activations([MARKUP], MARKUP, MIB)]
    )
    memory.growth = Growth(2 * MIB, Site("train.py", 9), MARKUP, MARKUP)
    parent = Layer(LONG_NAME, 1, 9.0, 9.0, 0, 9, 9, "Block", 1.0, 1.0, 1, None, 9, 2, own_parameter_bytes=3, batches=5)
    child = Layer(f"{LONG_NAME}.act", 1, 8.0, 8.0, own_forward_ms=8.0, module_class=module_class, batches=1)
    time = StepTime(50, 10, 20, 15, 5)
    return measured(memory=memory, layers=[parent, child], whole_step=parent, step_time=time, input_shape=[rows, 8])


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(6)))
    optimizer = torch.optim.AdamW(model.parameters())
    with track(model, dirpath=logdir / "real"):
        for rows in (256, 1024, 256):
            model(torch.ones(rows, 16)).sum().backward()
            optimizer.step()
    return logdir


@pytest.fixture(scope="module")
def url(logdir, tensorboard):
    line = Frame("model.py", 7, source=f"act = {MARKUP}")
    savings = [
        Saving("checkpoint", ["blocks.0", "blocks.1"], 40 * MIB, "Block", 12.5, "Wrap it in `checkpoint`."),
        Saving("inplace", [MARKUP], 5 * MIB, MARKUP, advice=MARKUP, lines=[line]),
    ]
    fault = Conflict("lost_write", Site("model.py", 3, MARKUP), None, silent=True)
    reports = {
        "large": measured(savings=savings, conflicts=[fault], status="warned"),
        "small": measured(20, forward_ms=18.0),
        "cold": measured(forward_ms=250.0, tracked_batches=1),
        "ran-out": measured(status="failed", memory=replace(measured().memory, ran_out=True, timeline=[])),
        "detailed": detailed(),
        "halved": detailed(rows=16, module_class="ReLU"),
        "unmeasured": Report(tracked_batches=3, layers=[Layer("stem", saved_bytes=MIB)]),
    }
    for name, report in reports.items():
        EventLog(str(logdir / name)).write_report(report, 0)
    with tensorboard(logdir) as address:
        yield address


def test_the_timeline_is_stacked_and_its_peak_is_marked(page, open_tab, url):
    tab = open_tab(url, "large")
    expect(tab.locator(".readout > p")).to_have_text(f"Peak 100.0 MiB in backward, in {MARKUP}")
    expect(tab.locator(".legend dd")).to_have_text(["10.0 MiB", "20.0 MiB", "4.0 MiB", "60.0 MiB", "6.0 MiB"])
    expect(tab.locator(".peak-flag code")).to_have_text(MARKUP)
    expect(tab.locator(".phases span")).to_have_text(["forward", "backward", "optimizer"])
    plot, dot, top = (tab.locator(each).bounding_box() for each in (".plot", ".peak-dot", "polygon.other_bytes"))
    assert dot["x"] + dot["width"] / 2 == pytest.approx(plot["x"] + plot["width"] * 5 / 8, abs=2)
    assert dot["y"] + dot["height"] / 2 == pytest.approx(top["y"], abs=2)
    stack_height = plot["y"] + plot["height"] - top["y"]
    assert tab.locator("polygon.parameter_bytes").bounding_box()["height"] == pytest.approx(stack_height / 10, abs=1)

    tab.locator(".plot").hover(position={"x": 5, "y": 50})
    expect(tab.locator(".readout > p")).to_have_text("In use 35.0 MiB in forward, in stem")
    tab.locator(".plot").press("End")
    expect(tab.locator(".readout > p")).to_have_text("In use 40.0 MiB in the optimizer's step")


def test_a_real_run_shows_the_figures_of_its_report(open_tab, url, logdir):
    tab, report = open_tab(url, "real"), Report.load(logdir / "real")
    assert report.savings
    expect(tab.locator(".readout strong")).to_have_text(f"Peak {size(report.memory.peak_bytes)}")
    expect(tab.locator(".peak-flag code")).to_have_text(report.memory.module)
    expect(tab.locator("#memory .heading")).to_contain_text("step 2,")
    expect(tab.locator(".phases span")).to_contain_text(["forward", "backward", "optimizer"])
    expect(tab.locator(".gain strong")).to_have_text([f"−{size(each.peak_bytes_saved)}" for each in report.savings])
    expect(tab.locator('[data-name=""] .worse')).to_have_text(size(report.layers[0].worst_saved_bytes))


def test_the_savings_and_the_worst_batch_are_shown(open_tab, url):
    tab = open_tab(url, "large")
    expect(tab.locator(".gain")).to_have_text(["−40.0 MiB40%checkpoint+12.50 ms a batch", "−5.0 MiB5%make in-place"])
    expect(tab.locator(".saving summary code")).to_have_text(["blocks.{0,1}", MARKUP])
    expect(tab.locator(".saving .place")).to_have_text("model.py:7")
    expect(tab.locator('[data-name="blocks.0"] td')).to_contain_text(["60.0 MiB", "180.0 MiB"])
    expect(tab.locator("main :is(script, img, b)")).to_have_count(0)


def test_no_savings_running_out_and_no_measurement(open_tab, url):
    tab = open_tab(url, "ran-out")
    expect(tab.locator(".verdict.bad h1")).to_have_text("Ran out of memory")
    expect(tab.locator(".readout strong")).to_have_text("Ran out of memory at 100.0 MiB")
    expect(tab.locator(".savings")).to_contain_text("Nothing found would lower the peak.")
    tab.get_by_label("Run", exact=True).select_option("unmeasured")
    expect(tab.locator("h1")).to_have_text("No conflicts found")
    expect(tab.locator("#memory")).to_be_hidden()
    expect(tab.locator(".layers thead")).not_to_contain_text("Worst")


def test_nothing_needs_scrolling_sideways_at_900_pixels(page, open_tab, url):
    page.set_viewport_size({"width": 900, "height": 700})
    tab = open_tab(url, "large")
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.className)"
    expect(tab.locator(".plot")).to_be_visible()
    assert tab.locator("html, .scroller, .savings").evaluate_all(too_wide) == []
    tab.get_by_label("Compare with").select_option("small")
    expect(tab.locator(".changes")).to_be_visible()
    assert tab.locator("html, .scroller").evaluate_all(too_wide) == []


def test_two_runs_are_compared(open_tab, url):
    tab = open_tab(url, "small")
    tab.get_by_label("Compare with").select_option("large")
    expect(tab.locator(".sides code")).to_have_text(["large", "small"])
    expect(tab.locator(".fates .badge")).to_have_text(["gone"])
    peak = tab.locator(".totals tbody tr").first.locator("td")
    expect(peak).to_have_text(["Peak memory", "100.0 MiB", "60.0 MiB", "−40.0 MiB (−40%)"])
    block = tab.locator(".changes tbody tr").first
    expect(block).to_contain_text("60.0 MiB → 20.0 MiB−40.0 MiB (−67%)")
    expect(block).to_contain_text("9.00 ms → 18.00 ms+9.00 ms (+100%)")
    expect(tab.locator(".callout, main :is(script, img, b)")).to_have_count(0)
    tab.get_by_label("Search compared layers").fill("STEM")
    expect(tab.locator(".changes tbody code")).to_have_text(["stem"])

    tab.get_by_role("button", name="Swap").click()
    expect(tab.locator(".fates .badge")).to_have_text(["new"])
    expect(peak.last).to_have_text("+40.0 MiB (+67%)")


def test_a_cold_time_is_not_shown_as_a_gain(open_tab, url):
    tab = open_tab(url, "large")
    tab.get_by_label("Compare with").select_option("cold")
    expect(tab.locator(".callout")).to_contain_text("The times before come from one cold batch")
    expect(tab.locator('.changes [data-name="blocks.0"] td').nth(3)).to_have_text("250 ms → 9.00 ms")


def test_time_growth_largest_activations_and_validation(open_tab, url):
    tab = open_tab(url, "detailed")
    expect(tab.locator(".step-time .data_ms dd")).to_have_text("50.00 ms 50%")
    expect(tab.locator(".growth h4")).to_have_text(f"Memory grows by 2.0 MiB a step, held by {MARKUP}")
    expect(tab.locator(".growth .place")).to_have_text("train.py:9")
    expect(tab.locator(".largest li")).to_have_text(f"{MARKUP} 1.0 MiB")
    expect(tab.locator(".peak-flag")).to_contain_text("peak in validation")
    expect(tab.locator("main :is(script, img, b)")).to_have_count(0)


def test_the_flat_list_has_own_figures_and_the_ends_of_names(open_tab, url):
    tab = open_tab(url, "detailed")
    tab.get_by_label("Flat list").check()
    tab.get_by_role("button", name="Total time").click()
    rows = tab.locator(".layers tbody tr")
    expect(rows.first.locator(".badge")).to_have_text("1 of 5 batches")
    expect(rows.last.locator("td")).to_contain_text(["Block", "2.00 ms", "1 B", "2 B", "3 B"])
    text, room = (rows.last.locator(each).bounding_box() for each in ("bdi", "code"))
    assert text["x"] < room["x"]
    assert text["x"] + text["width"] == pytest.approx(room["x"] + room["width"], abs=1)


def test_a_smaller_batch_is_no_saving_and_a_new_class_is_marked(open_tab, url):
    tab = open_tab(url, "halved")
    tab.get_by_label("Compare with").select_option("detailed")
    expect(tab.locator(".callout")).to_contain_text("The batch size went from 32 to 16.")
    expect(tab.locator(".changes .badge")).to_have_text(f"was {MARKUP}")
    expect(tab.locator(".difference.good, main :is(script, img, b)")).to_have_count(0)
