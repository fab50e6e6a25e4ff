"""Ten runs of the real command, as the tab shows them."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from processes import forked_command

pytestmark = pytest.mark.slow

SCRIPT = """
import contextlib
import sys

import torch
from torch import nn


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        gate = self.layer(x).sigmoid()
        if "overwrite" in sys.argv:
            gate *= 2
        if "lose" in sys.argv:
            gate[:, [0]].zero_()
        if "exhaust" in sys.argv:
            torch.empty(2**55)
        return gate


model = Gate()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if "lightning" in sys.argv:
    import lightning as L

    class Module(L.LightningModule):
        def training_step(self, batch):
            return self.model(batch).sum()

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    L.Trainer(accelerator="cpu", max_steps=4, enable_checkpointing=False).fit(module, torch.ones(4, 2, 4))
    sys.exit()

block = contextlib.nullcontext()
if "track" in sys.argv:
    from lightning_inplace import track

    block = track(model)
with block:
    for _ in range(4):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""
# The folder, the command's options and the script's arguments, and then what the picker says.
RUNS = [
    ("clean", "train.py", "clean · ok"),
    ("twice", "train.py overwrite", "twice/earlier_1 · failed"),
    ("twice", "--fix train.py overwrite", "twice · repaired"),
    ("open", "train.py lose", "open · warned"),
    ("ignored", "--ignore Gate train.py lose", "ignored · ok, 1 ignored"),
    ("both", "--fix --ignore Gate train.py overwrite lose", "both · repaired, 1 ignored"),
    ("exhausted", "train.py exhaust", "exhausted · out of memory"),
    ("tracked", "train.py track", "tracked · ok"),
    ("cold", "--steps 1 train.py", "cold · ok"),
    ("named", "train.py lightning", "named (version_0) · ok"),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory, tensorboard):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LIGHTNING_INPLACE_RAISE_INTERNAL", "1")
        Path("train.py").write_text(SCRIPT)
        for name, arguments, _ in RUNS:
            forked_command("--dirpath", f"lightning_logs/{name}", *arguments.split())
    with tensorboard(folder / "lightning_logs") as address:
        yield address


def test_the_picker_has_each_run_under_the_name_that_it_was_given(open_tab, url):
    labels = [rf"^{re.escape(label)} · \w+ \d+, [\d:]+ · \S+ · (Gate|Module)$" for *_, label in reversed(RUNS)]
    expect(open_tab(url).locator("#run option")).to_have_text([re.compile(label) for label in labels])


def test_a_link_to_the_loggers_folder_shows_the_named_run(page, url):
    page.goto(f"{url}#inplace&inplaceRun=clean&inplaceBefore=version_0")
    tab = page.frame_locator("iframe[src*=inplace]")
    expect(tab.locator(".sides code")).to_have_text(["named (version_0)", "clean"])
    tab.get_by_role("button", name="Swap").click()
    expect(tab.locator(".sides code")).to_have_text(["clean", "named (version_0)"])


def test_both_runs_in_one_folder_can_be_compared(open_tab, url):
    tab = open_tab(url, "twice")
    tab.get_by_label("Compare with").select_option("twice/earlier_1")
    expect(tab.locator(".fates .badge")).to_have_text(["repaired"])
    expect(tab.locator(".fates .owner")).to_have_text("Gate")
    expect(tab.locator(".callout")).to_contain_text("one cold batch")
    # Both keep the input and the sigmoid's output, each 2 by 4 floats.
    kept = tab.locator(".totals tr", has_text="Kept for backward").locator("td")
    expect(kept).to_have_text(["Kept for backward", "64 B", "64 B", "same"])


def test_a_scripts_own_block_fills_the_run_and_its_layers_match_the_commands(open_tab, url):
    tab = open_tab(url, "tracked")
    expect(tab.locator(".verdict.good")).to_contain_text("from 4 tracked batches")
    tab.get_by_label("Compare with").select_option("clean")
    expect(tab.locator(".changes tbody code")).to_have_count(2)
    expect(tab.locator('.changes [data-name="layer"]')).to_contain_text("32 B → 32 B")


def test_an_ignored_fault_is_neither_open_nor_repaired(open_tab, url):
    tab = open_tab(url, "ignored")
    states = tab.locator(".finding h3 + .badge")
    expect(tab.locator(".verdict.plain h1")).to_contain_text("1 silent fault ignored")
    expect(states).to_have_text(["ignored"])
    expect(tab.locator(".layers .badge")).to_have_text(["ignored"])
    tab.get_by_label("Compare with").select_option("open")
    expect(tab.locator(".fates .badge")).to_have_text(["ignored"])
    tab.get_by_role("button", name="Swap").click()
    expect(tab.locator(".fates .badge")).to_have_text(["open again"])

    tab.get_by_label("Compare with").select_option("")
    tab.get_by_label("Run", exact=True).select_option("both")
    expect(states).to_have_text(["repaired", "ignored"])


def test_running_out_of_memory_is_marked_and_half_a_forward_pass_is_not_compared(open_tab, url):
    tab = open_tab(url, "exhausted")
    expect(tab.locator(".verdict.bad h1")).to_have_text("Ran out of memory")
    expect(tab.locator(".peak-flag")).to_have_text("out of memory · Gate")
    tab.get_by_label("Compare with").select_option("clean")
    expect(tab.locator(".callout")).to_contain_text("The run after ended in its first forward pass")
    expect(tab.locator(".difference")).to_have_count(0)


def test_the_stock_scalars_have_the_peak(page, url):
    page.goto(f"{url}#scalars&tagFilter=peak_bytes")
    expect(page.locator("tf-scalar-card", has_text="inplace/peak_bytes").first).to_be_visible()
