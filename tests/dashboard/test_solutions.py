"""What `solve` has found, as the tab shows it."""

import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect
from processes import forked_command
from stale_programs import GAN, UNROLLED

pytestmark = pytest.mark.slow


def test_the_edits_and_their_evidence(tensorboard, open_tab, page):
    for name, source in {"gan": GAN, "state": UNROLLED.format(flag="")}.items():
        Path(f"{name}.py").write_text(f"import torch\nfrom torch import nn\n{source}")
        forked_command("solve", "--dirpath", f"logs/{name}", f"{name}.py")
    with tensorboard(Path("logs").resolve()) as url:
        tab = open_tab(url, "gan")
        expect(tab.locator(".solution h3")).to_have_text(["fix.diff"])
        expect(tab.locator(".solution .evidence")).to_contain_text("now sees the updated judge")
        expect(tab.locator(".solution ins")).to_contain_text(["verdict = judge(forged)"])
        tab.get_by_label("Run", exact=True).select_option("state")
        expect(tab.locator(".solution h3")).to_have_text(["choice_1.diff", "choice_2.diff"])
        tab.get_by_text("What was tried").click()
        expect(tab.locator("table.attempts")).to_contain_text("reset memory after each step")
        subprocess.run(tab.locator(".solution .apply code").first.inner_text(), shell=True, check=True)
        assert "memory = memory.detach()" in Path("state.py").read_text()
