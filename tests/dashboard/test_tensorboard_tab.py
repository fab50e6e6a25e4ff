"""The In-place tab: real training runs, the real `tensorboard` on loopback, and headless Chromium."""

import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from torch import nn
from torch.utils.data import DataLoader

import lightning_inplace
from lightning_inplace.dashboard.hunks import split_diff
from lightning_inplace.output.events import EventLog
from lightning_inplace.report import AuditEntry, Conflict, Frame, Layer, Patch, Report, SavedTensor, Site

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>**`"


class Block(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.widen = nn.Linear(8, 32)
        self.act = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.1, inplace=True) if faulty else nn.Identity()
        self.narrow = nn.Linear(32, 8)

    def forward(self, x):
        hidden = self.act(self.widen(x))
        hidden = self.drop(hidden)  # <b>stays text</b>
        return self.narrow(hidden)


class Model(L.LightningModule):
    def __init__(self, blocks, faulty):
        super().__init__()
        self.blocks = nn.ModuleList(Block(faulty) for _ in range(blocks))
        self.add_module(HOSTILE, nn.Linear(8, 1))

    def training_step(self, batch):
        for block in self.blocks:
            batch = block(batch)
        return getattr(self, HOSTILE)(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train(logdir, name, blocks=2, faulty=False, fix=False):
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=2,
        callbacks=[lightning_inplace.InplaceGuard(fix=fix)],
        logger=TensorBoardLogger(logdir, name="", version=name),
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(blocks, faulty), DataLoader(torch.randn(8, 8), batch_size=4))


def unusual_report():
    """What no small run produces at once: every optional part missing, unknown values, and markup in every text."""
    frame = Frame(HOSTILE, 1, HOSTILE, f"🔥 = {HOSTILE} # end", 4, 4 + len(HOSTILE))
    site = Site(HOSTILE, 1, HOSTILE, HOSTILE, [frame, frame], HOSTILE, frame)
    bare, tensor = Site("", 0), SavedTensor(HOSTILE, [], HOSTILE, 0, 0, HOSTILE)
    return Report(
        conflicts=[
            Conflict("unseen", bare, bare, possible=True, write_seen=False, ranks=[0, 3]),
            Conflict("lost_write", site, None, advice="first line\nsecond line"),
            Conflict(HOSTILE, site, site, True, True, HOSTILE, tensor=tensor, when=HOSTILE),
        ],
        patches=[Patch(site, HOSTILE)],
        layers=[Layer("no.parent", allocated_bytes=2048), Layer("constructor", module_class=HOSTILE)],
        audit=[AuditEntry(site, False, reason=HOSTILE)],
        status="failed",
        diff=f"--- a/{HOSTILE}\n+++ b/{HOSTILE}\n@@ -1 +1 @@\n-{HOSTILE}\n+fixed\n",
        notes=[HOSTILE],
    )


def write_cut_short(folder, reports):
    log = EventLog(str(folder))
    for step, report in enumerate(reports):
        log.write_report(report, step)
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-20])


@pytest.fixture(scope="module")
def url(tmp_path_factory, tensorboard):
    logdir = tmp_path_factory.mktemp("logs")
    with pytest.raises(lightning_inplace.InplaceError):
        train(logdir, "failed", faulty=True)
    train(logdir, "repaired", faulty=True, fix=True)
    train(logdir, "large", blocks=200)
    EventLog(str(logdir / "<b>unusual &")).write_report(unusual_report(), 0)
    EventLog(str(logdir / "newer")).write_report(Report(format_version=99), 0)
    EventLog(str(logdir / "damaged")).write_report(Report(whole_step=["not a layer"]), 0)
    for name, text in {"deep": "[" * 100_000, "huge": " " * (129 << 20)}.items():
        report = Report()
        report.to_json = text.__str__
        EventLog(str(logdir / name)).write_report(report, 0)
    write_cut_short(logdir / "cut", [unusual_report()])
    write_cut_short(logdir / "cut-later", [Report(tracked_batches=5), unusual_report()])
    train(logdir, "clean")
    with tensorboard(logdir) as address:
        yield address


def rows(tab):
    return tab.locator(".layers tbody tr")


def row(tab, name):
    return tab.locator(f'.layers tr[data-name="{name}"]')


def names(tab):
    return rows(tab).evaluate_all("rows => rows.map(row => row.dataset.name)")


@pytest.mark.slow
def test_a_failed_run_shows_both_lines_and_the_story(page, open_tab, url):
    tab = open_tab(url, "failed")
    expect(page.get_by_role("tab", name="In-place")).to_be_visible()
    expect(tab.locator("h1")).to_have_text("Failed with 2 conflicts")
    card = tab.locator(".finding")
    expect(card).to_have_count(1)
    expect(card.locator(".story li")).to_contain_text(["float32[4, 32]", "version 1 → 2", "wants 1, finds 2"])
    expect(card.locator(".sites .owner")).to_have_text(["blocks.{0,1}.act ReLU", "blocks.{0,1}.drop Dropout"])
    expect(card.locator(".sites .saved mark").first).to_have_text("self.act(self.widen(x))")
    expect(card.locator(".sites .written .source").first).to_have_text(
        "hidden = self.drop(hidden)  # <b>stays text</b>"
    )
    expect(card.locator(".fix p")).to_contain_text("inplace=False")
    expect(row(tab, "blocks.0.drop").locator(".badge")).to_have_text(["writes"])
    expect(row(tab, "blocks.0.act").locator(".badge")).to_have_text(["saves"])


@pytest.mark.slow
def test_a_repaired_run_shows_its_patches_and_culprits(open_tab, url):
    tab = open_tab(url, "repaired")
    expect(tab.locator("h1")).to_have_text("Repaired 2 conflicts with 2 patches")
    expect(tab.locator("table.patches")).to_contain_text("blocks.{0,1}.drop")
    expect(tab.locator(".finding del")).to_contain_text(["nn.Dropout(0.1, inplace=True)"])
    expect(tab.locator(".finding ins")).to_contain_text(["inplace=False"])
    tab.get_by_label("Culprits only").check()
    assert names(tab) == ["", "blocks.0", "blocks.0.act", "blocks.0.drop", "blocks.1", "blocks.1.act", "blocks.1.drop"]


@pytest.mark.slow
def test_a_clean_run_shows_its_modules_and_its_audit(open_tab, url):
    tab = open_tab(url, "clean")
    expect(tab.locator("h1")).to_have_text("No conflicts found")
    expect(tab.locator(".finding")).to_have_count(0)
    expect(row(tab, "blocks.0.act").locator("td").nth(5)).to_have_text("512 B")
    expect(row(tab, "blocks.0")).to_have_attribute("aria-level", "2")
    expect(rows(tab).last).to_contain_text("such as the loss")
    expect(tab.locator(".audit tbody td")).to_contain_text(["safe", "blocks.{0,1}.act"])


@pytest.mark.slow
def test_a_module_named_like_a_script_tag_stays_text(open_tab, url):
    tab = open_tab(url, "clean")
    expect(row(tab, HOSTILE).locator("code")).to_have_text(HOSTILE)
    expect(tab.locator("main :is(script, img)")).to_have_count(0)


@pytest.mark.slow
def test_an_unusual_report_is_drawn_in_full_and_as_text(open_tab, url):
    tab = open_tab(url, "<b>unusual &")
    expect(tab.locator("h1")).to_have_text("Failed with 3 conflicts")
    lost, silent, unseen = tab.locator(".finding").all()
    expect(lost.locator(".story")).to_have_count(0)
    assert lost.locator(".fix p").inner_text() == "first line\nsecond line"
    expect(lost.locator("mark").first).to_have_text(HOSTILE)
    expect(silent.locator(".story li")).to_contain_text(["version 0", "not counted", "PyTorch does not notice"])
    expect(silent.locator("del")).to_have_text(f"-{HOSTILE}")
    expect(unseen.locator("summary .badge")).to_have_text(
        ["open", "unseen", "ranks 0, 3", "possible", "write not seen"]
    )
    expect(unseen).to_contain_text("The source is not available.")
    expect(row(tab, "no.parent").locator("td").last).to_have_text("2.0 KiB")
    expect(tab.locator("main :is(script, img, b)")).to_have_count(0)
    expect(tab.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_a_large_model_is_folded_and_can_be_searched_and_sorted(open_tab, url):
    tab = open_tab(url, "large")
    expect(tab.get_by_role("status")).to_have_text("1,002 modules")
    expect(row(tab, "blocks.150")).to_have_attribute("aria-expanded", "false")
    search = tab.get_by_label("Search modules")
    search.fill("150.WIDEN")
    assert names(tab) == ["", "blocks.150", "blocks.150.widen"]
    search.fill("no such module")
    expect(tab.locator("#layers")).to_contain_text("No module matches.")

    search.fill("blocks.150.")
    tab.get_by_label("Flat list").check()
    tab.get_by_role("button", name="Parameters").click()
    assert names(tab)[:2] == ["blocks.150.widen", "blocks.150.narrow"]
    tab.get_by_role("button", name="Parameters").click()
    assert names(tab)[-2:] == ["blocks.150.narrow", "blocks.150.widen"]

    search.fill("")
    expect(rows(tab)).to_have_count(250)
    tab.get_by_role("button", name="Show more").click()
    expect(rows(tab)).to_have_count(500)


@pytest.mark.slow
def test_the_table_works_from_the_keyboard(page, open_tab, url):
    tab = open_tab(url, "clean")
    expect(tab.locator("h1")).to_have_text("No conflicts found")
    tab.locator("h1").click()
    page.keyboard.press("/")
    expect(tab.get_by_label("Search modules")).to_be_focused()
    for key, name in [("ArrowDown", ""), ("ArrowDown", "blocks.0"), ("ArrowRight", "blocks.0.widen")]:
        page.keyboard.press(key)
        expect(row(tab, name)).to_be_focused()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(row(tab, "blocks.0")).to_be_focused()
    expect(row(tab, "blocks.0.widen")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(row(tab, "blocks.0.widen")).to_be_visible()

    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(tab.locator("[aria-sort=descending]")).to_have_text("Parameters")
    expect(tab.get_by_role("button", name="Parameters")).to_be_focused()
    page.keyboard.press("Tab")
    expect(row(tab, "blocks.0")).to_be_focused()


@pytest.mark.slow
def test_the_theme_follows_tensorboard(page, open_tab, url):
    tab = open_tab(url, "clean")
    expect(tab.locator("html")).to_have_css("color-scheme", "light")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.locator("html")).to_have_css("color-scheme", "dark")


@pytest.mark.slow
def test_a_report_that_cannot_be_shown_gives_a_message(open_tab, url):
    tab = open_tab(url, "cut-later")
    expect(tab.get_by_role("alert")).to_contain_text("This is an earlier report")
    expect(tab.locator("h1")).to_have_text("No conflicts found")
    causes = {"cut": "cut short", "newer": "upgrade lightning-inplace", "damaged": "report.whole_step is damaged"}
    for run, message in (causes | {"deep": "limit of 64 levels", "huge": "limit of 128 MiB"}).items():
        tab.get_by_label("Run", exact=True).select_option(run)
        expect(tab.locator("h1")).to_have_count(0)
        expect(tab.get_by_role("alert")).to_contain_text(message)


@pytest.mark.slow
def test_the_stock_text_tab_has_the_diagnosis(page, url):
    page.goto(f"{url}#text")
    expect(page.locator("tf-text-loader pre", has_text="# <b>stays text</b>").first).to_be_visible()


@pytest.mark.parametrize("load_fast", ["auto", "false"])
@pytest.mark.slow
def test_the_tab_follows_a_live_run(open_tab, tensorboard, tmp_path, load_fast):
    with tensorboard(tmp_path, "--reload_interval=1", f"--load_fast={load_fast}", "--path_prefix=/proxied") as url:
        tab = open_tab(url)
        expect(tab.locator("h1")).to_have_text("No in-place reports yet")

        log, layers = EventLog(str(tmp_path / "first")), [Layer(""), Layer("encoder"), Layer("decoder")]
        log.write_layers(layers, 0)
        log.close()
        expect(tab.get_by_role("alert")).to_contain_text("no report yet")

        log.write_report(Report(tracked_batches=1, layers=layers), 0)
        expect(tab.locator("h1")).to_have_text("No conflicts found")
        tab.get_by_label("Search modules").fill("enc")

        # The same step again, and a newer run, which must not take the page over.
        conflict = Conflict("leaf", Site("model.py", 1, "encoder"), None)
        log.write_report(Report([conflict], status="failed", layers=layers), 0)
        EventLog(str(tmp_path / "second")).write_report(Report(), 0)
        expect(tab.locator("#run option")).to_contain_text(["second", "first"])
        expect(tab.locator("h1")).to_have_text("Failed with 1 conflict")
        expect(tab.get_by_label("Search modules")).to_be_focused()
        assert names(tab) == ["", "encoder"]
    expect(tab.get_by_role("alert")).to_contain_text("will try again")
    expect(tab.locator("h1")).to_have_text("Failed with 1 conflict")


def test_each_hunk_keeps_its_file_and_lines():
    diff = "--- a/one.py\n+++ b/one.py\n@@ -3,2 +3,2 @@\n x\n--- a\n+++ b\n--- a/pkg/two.py\n+++ b/pkg/two.py\n"
    first, second = split_diff(diff + "@@ -9 +9 @@\n-old\n\\ No newline at end of file\n+new\n")
    assert (first.file, first.lines) == ("one.py", [" x", "--- a", "+++ b"])
    assert second.lines == ["-old", "+new"]
    assert second.covers(Frame("/project/pkg/two.py", 9))
    assert not second.covers(Frame("/project/pkg/two.py", 10))
    assert not second.covers(Frame("/project/otherpkg/two.py", 9))


@pytest.mark.slow
def test_the_plugin_loads_without_torch():
    program = (
        "import sys, importlib.metadata as metadata\n"
        "plugin = metadata.entry_points(group='tensorboard_plugins')['inplace'].load()\n"
        "print(plugin.plugin_name, 'torch' in sys.modules, 'lightning' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["inplace", "False", "False"]
