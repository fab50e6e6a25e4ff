"""The real `tensorboard` on loopback, and headless Chromium."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from processes import TIME_LIMIT

# A limit only turns a hang into a failure, so it is long enough for a loaded machine.
WAIT_MILLISECONDS = 90_000
expect.set_options(timeout=WAIT_MILLISECONDS)


def has_loaded(url, logdir):
    """TensorBoard serves before it has read every run, and the tab would open on whichever came first."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}data/plugin/inplace/runs", timeout=TIME_LIMIT) as answer:
        names = {run[key] for run in json.load(answer) for key in ("name", "alias")}
    return names >= {file.parent.relative_to(logdir).as_posix() for file in logdir.rglob("*tfevents*")}


@pytest.fixture(scope="session")
def tensorboard():
    """`with tensorboard(logdir) as url` serves a folder."""

    @contextmanager
    def serve(logdir, *flags):
        command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
        # A pipe that nobody reads would block the server once it is full.
        with tempfile.NamedTemporaryFile() as log, subprocess.Popen([*command, *flags], stderr=log) as server:
            try:
                deadline = time.monotonic() + TIME_LIMIT
                while True:
                    printed = Path(log.name).read_text()
                    url = re.search(r"(http://127\.0\.0\.1:\d+/\S*)\s", printed)
                    if url and has_loaded(url[1], logdir):
                        break
                    assert server.poll() is None and time.monotonic() < deadline, printed
                    time.sleep(0.2)
                yield url[1]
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
    page.set_default_timeout(WAIT_MILLISECONDS)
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
