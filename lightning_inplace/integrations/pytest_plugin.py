"""The pytest plugin. Every run of pytest loads it, so torch is imported only once a test is to be tracked."""

# An old pytest lacks the classes in the annotations, and must still start.
from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from lightning_inplace.integrations.pytest_tracking import TrackedTest

_TRACKING = "track each test: a version error names its lines, and a silent fault fails the test"
_MARKER = "inplace(enabled=True, **options): track this test, with options as for lightning_inplace.track"
_MOST_LINES = 8
_running: dict[pytest.Item, TrackedTest] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("inplace", "in-place faults in PyTorch code")
    ignoring = "a package, file, file:line or module whose silent faults are known"
    group.addoption("--inplace-ignore", action="append", default=[], metavar="PATTERN", help=ignoring)
    parser.addini("inplace", _TRACKING, type="bool", default=False)
    parser.addini("inplace_strict", "whether a silent fault fails a tracked test", type="bool", default=True)
    parser.addini("inplace_ignore", f"patterns, each for {ignoring}", type="args", default=[])


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, Any, None]:
    """The flags come after the project's own, since it may have one of the same name. That one then stands."""
    yield
    group = parser.getgroup("inplace")
    for flag, is_on, meaning in (("--inplace", True, _TRACKING), ("--no-inplace", False, "track no test")):
        if flag in parser.parse_known_and_unknown_args([flag, "value"])[1]:
            group.addoption(flag, action="store_const", const=is_on, dest="inplace_tracking", help=meaning)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    """A project that registers a marker of this name has its own use for it."""
    if not any(re.match(r"inplace\s*([:(]|$)", line) for line in config.getini("markers")):
        config.addinivalue_line("markers", _MARKER)


@pytest.fixture
def inplace(request: pytest.FixtureRequest) -> object:
    """Tracks the test's body. Its `report` holds the faults so far, and the figures of the batches that have ended."""
    tracked = _tracked(request.node, _marked_options(request.node), profile=True)
    _running[request.node] = tracked
    return tracked.tracker


def _marked_options(item: pytest.Item) -> dict[str, Any]:
    """A marker nearer to the test overrides one on its class or module."""
    options: dict[str, Any] = {}
    is_ours = _MARKER in item.config.getini("markers")
    for marker in reversed(list(item.iter_markers("inplace"))) if is_ours else ():
        if marker.args:
            pytest.fail("the inplace marker takes only keywords, such as enabled=False", pytrace=False)
        options |= {"enabled": True, **marker.kwargs}
    return options


def _tracked(item: pytest.Item, marked: dict[str, Any], profile: bool) -> TrackedTest:
    from lightning_inplace.integrations.pytest_tracking import TrackedTest

    config = item.config
    is_strict = config.getini("inplace_strict") and marked.get("check_silent", True)
    options = {"profile": profile, "strict": is_strict, **marked}
    options.pop("enabled", None)
    try:
        return TrackedTest(options, [*config.getini("inplace_ignore"), *config.getoption("inplace_ignore")])
    except (TypeError, ValueError) as error:
        problem = str(error)
    pytest.fail(f"lightning-inplace cannot track this test: {problem}", pytrace=False)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    tracked = _running.pop(item, None)
    flag = item.config.getoption("inplace_tracking", None)
    try:
        marked = _marked_options(item)
        is_wanted = marked.get("enabled", tracked is not None or flag or item.config.getini("inplace"))
        # `--no-inplace` overrides a marker, but a test that has the fixture reads its report.
        if is_wanted and (tracked is not None or flag is not False):
            _running[item] = tracked or _tracked(item, marked, profile=False)
    except pytest.fail.Exception as failure:
        (yield).force_exception(failure)
        return
    if (tracked := _running.get(item)) is None:
        yield
        return
    tracked.begin()
    outcome = yield
    if (error := tracked.end(outcome.exception)) is not None:
        outcome.force_exception(error)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    tracked = None if call.when == "setup" else _running.pop(item, None)
    if tracked is not None and call.when == "call":
        report.inplace = tracked.outline()  # plain data on the report reaches the main process from an xdist worker
        if report.failed and call.excinfo is not None and call.excinfo.value is tracked.error_with_no_frames:
            report.longrepr = call.excinfo.getrepr(style="value")  # else pytest would show its own frames


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [each for group in terminalreporter.stats.values() for each in group if hasattr(each, "inplace")]
    if not reports:
        return
    from lightning_inplace.text import plural, printable

    failures: defaultdict[str, list[str]] = defaultdict(list)
    gaps = failures.copy()
    expected = failures.copy()
    for report in sorted(reports, key=lambda each: each.nodeid):
        for line in report.inplace["findings"]:
            # A test may expect the error, and then its fault is no failure.
            (failures[line] if report.failed else expected[f"{line} (the test did not fail)"]).append(report.nodeid)
        for gap in report.inplace["gaps"]:
            gaps[f"not checked: {gap}"].append(report.nodeid)
    with_backward = sum(each.inplace["ran_backward"] for each in reports)
    with_fault = sum(bool(each.inplace["findings"]) for each in reports)
    terminalreporter.section("in-place faults")
    terminalreporter.line(
        f"{plural(len(reports), 'test')} tracked, {with_backward:,} with a backward pass, {with_fault:,} with a fault"
    )
    for tests_by_line in (failures, gaps, expected):
        for line, tests in list(tests_by_line.items())[:_MOST_LINES]:
            terminalreporter.line(line)
            others = f" and {len(tests) - 1:,} more" if tests[1:] else ""
            terminalreporter.line(f"    in {printable(tests[0])}{others}")
        if len(tests_by_line) > _MOST_LINES:
            terminalreporter.line(f"... and {len(tests_by_line) - _MOST_LINES:,} more")
