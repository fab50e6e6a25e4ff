"""The real `tensorboard` on loopback, and headless Chromium."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=10_000)


@pytest.fixture(scope="session")
def tensorboard():
    """`with tensorboard(logdir) as url` serves a folder."""

    @contextmanager
    def serve(logdir, *flags):
        command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
        with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
            try:
                printed = ""
                while not (url := re.search(r"http://127\.0\.0\.1:\d+/\S*", printed)):
                    line = server.stderr.readline()
                    assert line, f"tensorboard ended:\n{printed}"
                    printed += line
                yield url[0]
            finally:
                server.terminate()

    return serve


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if a script of the tab's throws, or an injected one runs."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: "plugin/inplace" in (error.stack or "") and problems.append(error.stack))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def open_tab(page):
    """`open_tab(url, run)` gives the In-place tab's frame, with that run picked."""

    def open_at(url, run=None):
        page.goto(f"{url}#inplace")
        tab = page.frame_locator("iframe[src*=inplace]")
        if run:
            tab.get_by_label("Run", exact=True).select_option(run)
        return tab

    return open_at
