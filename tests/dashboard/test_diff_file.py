"""However the diff leaves the browser, `git apply` takes it."""

import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect
from processes import apply_diff

from lightning_inplace.fixes.unified_diff import diff_of
from lightning_inplace.output.folders import claim_folder
from lightning_inplace.output.publisher import Publisher
from lightning_inplace.report import Report

pytestmark = pytest.mark.slow

SOURCES = {
    "plain": "def f(x):\n    x *= 2  # <b>é</b>\n    return x\n\n\nprint(f)\n".encode(),  # its diff ends in blank lines
    "windows": b"def f(x):\r\n\tx *= 2\r\n\treturn x",
    "moved": b"x *= 2\n",  # a later run takes its folder
    "latin": "# coding: latin-1\nx *= 2  # é\n".encode("latin-1"),
}


def fixed(name):
    return SOURCES[name].replace(b"x *= 2", b"x = x * 2")


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("it's $logs")
    for name, source in SOURCES.items():
        diff = diff_of({str(logdir / f"{name}.py"): (source, fixed(name))})
        report = Report(diff=diff.text, diff_root=diff.root)
        Publisher(claim_folder(str(logdir / name), beside="")).publish(report, diff.content, 0)
    Publisher(claim_folder(str(logdir / "moved"), beside="")).publish(Report(), b"", 0)
    return logdir


@pytest.fixture(scope="module")
def url(logdir, tensorboard):
    with tensorboard(logdir) as address:
        yield address


def clipboard(page):
    """What a paste gets. A text area's own value would have its line ends changed."""
    page.evaluate("""() => {
        const area = document.body.appendChild(document.createElement("textarea"));
        window.pasted = new Promise((done) => (area.onpaste = (event) => done(event.clipboardData.getData("text"))));
        area.focus();
    }""")
    page.keyboard.press("Control+v")
    return page.evaluate("Promise.race([pasted, new Promise((done) => setTimeout(done, 10_000, ''))])").encode()


def assert_applies(name, diff):
    Path(f"{name}.py").write_bytes(SOURCES[name])
    Path("pasted.diff").write_bytes(diff)
    apply_diff("pasted.diff")
    assert Path(f"{name}.py").read_bytes() == fixed(name)


def test_the_command_names_no_folder_that_the_diff_never_moved_to(open_tab, tensorboard, tmp_path):
    (tmp_path / "report.json").write_text("the script's own")
    diff = diff_of({str(tmp_path / "plain.py"): (SOURCES["plain"], fixed("plain"))})
    for _ in range(2):
        report = Report(diff=diff.text, diff_root=diff.root)
        Publisher(claim_folder(str(tmp_path), beside="")).publish(report, diff.content, 0)
    with tensorboard(tmp_path) as url:
        expect(open_tab(url, "earlier_1").locator(".apply code")).to_have_text("git apply fix.diff")


@pytest.mark.parametrize("run", ["plain", "moved/earlier_1"])
def test_the_command_applies_the_diff_from_any_folder(open_tab, url, logdir, run):
    name = run.partition("/")[0]
    command = open_tab(url, run).locator(".apply code", has_text=f"/{run}/fix.diff").inner_text()
    (logdir / f"{name}.py").write_bytes(SOURCES[name])
    subprocess.run(command, shell=True, check=True)
    assert (logdir / f"{name}.py").read_bytes() == fixed(name)


def test_the_download_has_the_bytes_of_fix_diff(page, open_tab, url, logdir):
    tab = open_tab(url)
    for name in ("plain", "windows", "latin"):
        tab.get_by_label("Run", exact=True).select_option(name)
        expect(tab.locator(".whole-diff")).to_contain_text(f"+++ b/{name}.py")
        with page.expect_download() as download:
            tab.get_by_role("button", name="Download fix.diff").click()
        assert Path(download.value.suggested_filename).match("fix*.diff")  # a browser may number repeats
        assert download.value.path().read_bytes() == (logdir / name / "fix.diff").read_bytes()
    tab.get_by_role("button", name="Copy the diff").click()
    expect(tab.locator(".diff-file")).to_contain_text("not UTF-8, so git needs the download")


@pytest.mark.parametrize("is_secure", [True, False], ids=["localhost", "plain http"])
def test_the_copy_has_the_bytes_of_fix_diff(page, open_tab, url, logdir, is_secure):
    name = "plain" if is_secure else "windows"
    tab = open_tab(url, name)
    if not is_secure:
        tab.locator("html").evaluate("() => Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    tab.get_by_role("button", name="Copy the diff").click()
    expect(tab.locator(".diff-file")).to_contain_text("Copied")
    pasted = clipboard(page)
    assert pasted == (logdir / name / "fix.diff").read_bytes()
    assert_applies(name, pasted)


def test_a_selection_that_stops_at_the_last_visible_line_applies(page, open_tab, url):
    listing = open_tab(url, "plain").locator(".whole-diff pre", has_text="plain.py")
    listing.click()
    listing.locator(".line", has_text="return x").evaluate(
        "last => getSelection().setBaseAndExtent(last.parentNode.firstChild.firstChild, 0, last.firstChild, 13)"
    )
    page.keyboard.press("Control+c")
    assert_applies("plain", clipboard(page))


def test_the_text_tab_warns_of_a_diff_that_it_alters(page, url):
    page.goto(f"{url}#text")
    expect(page.locator("tf-text-loader pre", has_text="+++ b/windows.py")).to_contain_text("For git, take it from")


def test_the_diff_can_be_selected_and_copied_in_both_tabs(page, open_tab, url):
    def copy_all_of(element):
        element.click()
        element.evaluate("element => getSelection().selectAllChildren(element)")
        page.keyboard.press("Control+c")
        return clipboard(page)

    assert_applies("plain", copy_all_of(open_tab(url, "plain").locator(".whole-diff pre", has_text="plain.py")))
    page.get_by_role("tab", name="Text").click()
    page.get_by_role("button", name="inplace").first.wait_for()
    text = copy_all_of(page.locator("tf-text-loader pre", has_text="+++ b/plain.py"))
    assert b"End of the diff" in text
    assert_applies("plain", text)
