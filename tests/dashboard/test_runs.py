"""Choosing among runs: the picker, the URL, notices, and runs that share a folder."""

import re
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from support import Net, fit

from lightning_inplace import InplaceGuard, Report
from lightning_inplace.output.events import EventLog
from lightning_inplace.output.folders import claim_folder
from lightning_inplace.output.publisher import Publisher
from lightning_inplace.report import Conflict, Layer, Site

pytestmark = pytest.mark.slow

# The event file of a repaired fit, as commit be346e1 wrote it.
RELEASED = Path(__file__).with_name("released")
ODD_NAME = "lr=0.1 & 50%+#1"
FAILED = Report(status="failed", error="KeyError: 'x'", has_ended=True)


def healthy(**fields):
    layers = [Layer(""), Layer("encoder"), Layer("decoder")]
    return Report(**{"tracked_batches": 4, "layers": layers, "has_ended": True} | fields)


@pytest.fixture(scope="module")
def url(tmp_path_factory, tensorboard):
    logdir = tmp_path_factory.mktemp("logs")
    shutil.copytree(RELEASED, logdir / "released")
    guard, logger = InplaceGuard(dirpath=logdir / "named"), TensorBoardLogger(logdir, "")
    fit(lambda: Net(lambda self, x, y: self.loss(self.first(x), y)), guard, logger=logger)
    EventLog(str(logdir / ODD_NAME)).write_report(healthy(has_ended=False), 0)
    EventLog(str(logdir / "crashed")).write_report(FAILED, 0)
    EventLog(str(logdir / "newest")).write_report(healthy(script="<b>train.py", model="Net"), 0)
    with tensorboard(logdir) as address:
        yield address


def picker(tab):
    return tab.get_by_label("Run", exact=True)


def test_the_picker_says_how_each_run_stands_and_when_and_what_ran(open_tab, url):
    time = r"\w{3} \d+, \d\d:\d\d:\d\d"
    labels = [
        rf"newest · ok · {time} · <b>train\.py · Net",
        rf"crashed · failed · {time}",
        rf"{re.escape(ODD_NAME)} · no end recorded · {time}",
        rf"named \(version_0\) · ok · {time} · .+ · Net",
    ]
    options = picker(open_tab(url)).locator("option:not([value=released])")
    expect(options).to_have_text([re.compile(f"^{label}$") for label in labels])


def test_events_of_the_first_release_open_and_can_be_compared(open_tab, url):
    tab = open_tab(url, "released")
    expect(tab.locator(".verdict.good h1")).to_have_text("Repaired 1 conflict with 1 patch")
    expect(tab.locator(".finding ins")).to_contain_text("hidden = hidden * batch")
    expect(tab.locator(".whole-diff")).to_contain_text("+++ b/train.py")
    expect(tab.locator(".layers tbody code")).to_have_text(["(root)", "gate", "head"])
    picker(tab).select_option("named")
    tab.get_by_label("Compare with").select_option("released")
    expect(tab.locator(".sides h1")).to_contain_text(["Repaired", "No conflicts found"])
    expect(tab.locator(".callout")).to_contain_text("The peak was not measured in the run before.")


def test_reload_and_back_keep_to_the_view(page, open_tab, url):
    tab = open_tab(url, "crashed")
    expect(tab.locator("h1")).to_have_text("Failed with KeyError")
    picker(tab).select_option(ODD_NAME)
    tab.get_by_label("Search modules").click()  # unlike typing, this waits for the report
    tab.get_by_label("Search modules").press_sequentially("enc")
    page.reload()
    expect(picker(tab)).to_have_value(ODD_NAME)
    expect(tab.get_by_label("Search modules")).to_have_value("enc")
    expect(tab.locator(".layers tbody code")).to_have_text(["(root)", "encoder"])

    page.go_back()
    expect(tab.locator("h1")).to_have_text("Failed with KeyError")
    page.go_back()
    expect(picker(tab)).to_have_value("newest")
    page.go_forward()
    tab.get_by_label("Compare with").select_option(ODD_NAME)
    page.get_by_role("tab", name="Text").click()
    expect(page).to_have_url(re.compile("#text"))
    page.get_by_role("tab", name="In-place").click()
    expect(page).to_have_url(re.compile("#inplace"))
    page.reload()
    expect(tab.locator(".sides code")).to_have_text([ODD_NAME, "crashed"])


def test_a_run_that_was_never_picked_stays_and_a_silent_fault_elsewhere_is_told(page, tensorboard, tmp_path):
    other = EventLog(str(tmp_path / "other"))
    other.write_report(healthy(has_ended=False), 0)
    EventLog(str(tmp_path / "opened")).write_report(healthy(), 0)
    with tensorboard(tmp_path, "--reload_interval=1") as url:
        page.goto(f"{url}#text")
        page.get_by_role("tab", name="In-place").click()
        tab = page.frame_locator("iframe[src*=inplace]")
        expect(picker(tab)).to_have_value("opened")
        lost = Conflict("lost_write", Site("model.py", 3), None, silent=True)
        other.write_report(healthy(conflicts=[lost], status="warned"), 1)
        expect(tab.locator(".notice p")).to_contain_text("Another run has a new fault: other")

        page.reload()
        expect(picker(tab).locator("option").first).to_contain_text("other · warned")
        expect(picker(tab)).to_have_value("opened")
        picker(tab).select_option("other")
        page.reload()
        expect(picker(tab)).to_have_value("other")
        page.go_back()
        expect(picker(tab)).to_have_value("opened")
        page.go_back()
        expect(page).to_have_url(re.compile("#text"))


def test_a_link_to_a_missing_run_shows_no_other(page, url):
    page.goto(f"{url}#inplace&inplaceRun=deleted")
    tab = page.frame_locator("iframe[src*=inplace]")
    expect(tab.get_by_role("alert")).to_contain_text('no run named "deleted"')
    expect(tab.locator("h1")).to_have_count(0)


@pytest.mark.parametrize("load_fast", ["auto", "false"])
def test_a_folder_used_twice_a_failure_elsewhere_and_a_stopped_server(open_tab, tensorboard, tmp_path, load_fast):
    def start(name):
        return Publisher(claim_folder(str(tmp_path / name), beside=""))

    first = start("out")
    first.publish(healthy(script="first.py", has_ended=False), b"", 5)
    with tensorboard(tmp_path, "--reload_interval=1", f"--load_fast={load_fast}") as url:
        tab = open_tab(url)
        expect(tab.locator(".verdict")).to_contain_text("first.py")
        second = start("out")
        second.publish(healthy(script="second.py", has_ended=False), b"", 0)
        first.publish(healthy(script="first.py"), b"", 9)
        options = picker(tab).locator("option")
        expect(options).to_have_text([re.compile("^out/earlier_1 · ok .* first.py"), re.compile("^out · .* second.py")])

        picker(tab).select_option("out/earlier_1")
        expect(tab.locator("h1")).to_have_text("No conflicts found")
        expect(tab.locator(".notice")).to_have_count(0)
        second.publish(FAILED, b"", 1)
        expect(tab.locator(".notice p")).to_have_text("Another run has failed: out Failed with KeyError")
        expect(tab.locator("h1")).to_have_text("No conflicts found")
        tab.get_by_role("button", name="Show it").click()
        expect(tab.locator("h1")).to_have_text("Failed with KeyError")
        expect(tab.locator(".notice")).to_have_count(0)

        start("new").publish(FAILED, b"", 0)
        expect(tab.locator(".notice code")).to_have_text("new")
        tab.get_by_role("button", name="Dismiss").click()
        expect(tab.locator(".notice")).to_have_count(0)
    picker(tab).select_option("out/earlier_1")
    expect(tab.get_by_role("alert")).to_contain_text("will try again: TensorBoard does not answer")
    expect(tab.locator("h1")).to_have_count(0)
