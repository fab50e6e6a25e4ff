"""The pytest plugin. Every run of pytest loads it, so torch is imported only once a test is to be tracked."""

# An old pytest lacks the classes in the annotations, and must still start.
from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from lightning_inplace.integrations.pytest_tracking import TrackedTest

_MOST_LINES = 10
_running: dict[pytest.Item, TrackedTest] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("inplace", "in-place faults in PyTorch code")
    tracking = "track each test: a version error names its lines, and a silent fault fails the test"
    ignoring = "a package, file, file:line or module whose silent faults are known"
    group.addoption("--inplace", action="store_true", default=None, help=tracking)
    group.addoption("--no-inplace", action="store_false", dest="inplace", help="override the ini option `inplace`")
    group.addoption("--inplace-ignore", action="append", default=[], metavar="PATTERN", help=ignoring)
    parser.addini("inplace", tracking, type="bool", default=False)
    parser.addini("inplace_strict", "whether a silent fault fails a tracked test", type="bool", default=True)
    parser.addini("inplace_ignore", f"patterns, each for {ignoring}", type="args", default=[])


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "inplace(enabled=True, **options): track this test, with options as for lightning_inplace.track"
    )


@pytest.fixture
def inplace(request: pytest.FixtureRequest) -> object:
    """Tracks the test's body. Its `report` holds what has been found and measured so far."""
    tracked = _running[request.node] = _tracked(request.node, _marked_options(request.node), profile=True)
    return tracked.tracker


def _marked_options(item: pytest.Item) -> dict[str, Any]:
    """A marker nearer to the test overrides one on its class or module."""
    options: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("inplace"))):
        if marker.args:
            pytest.fail("the inplace marker takes only keywords, such as enabled=False", pytrace=False)
        options |= {"enabled": True, **marker.kwargs}
    return options


def _tracked(item: pytest.Item, marked: dict[str, Any], profile: bool) -> TrackedTest:
    from lightning_inplace.integrations.pytest_tracking import TrackedTest

    config = item.config
    options = {"profile": profile, "strict": config.getini("inplace_strict"), **marked}
    options.pop("enabled", None)
    try:
        return TrackedTest(options, [*config.getini("inplace_ignore"), *config.getoption("inplace_ignore")])
    except (TypeError, ValueError) as error:
        problem = str(error)
    pytest.fail(f"the inplace marker has a bad option: {problem}", pytrace=False)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    tracked, flag = _running.get(item), item.config.getoption("inplace")
    try:
        marked = _marked_options(item)
        if tracked is None and marked.get("enabled", item.config.getini("inplace") if flag is None else flag):
            tracked = _running[item] = _tracked(item, marked, profile=False)
    except pytest.fail.Exception as failure:
        (yield).force_exception(failure)
        return
    if tracked is None:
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


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [each for group in terminalreporter.stats.values() for each in group if hasattr(each, "inplace")]
    if not reports:
        return
    from lightning_inplace.text import plural, printable

    tests_by_line: dict[str, list[str]] = {}
    for report in sorted(reports, key=lambda each: each.nodeid):
        for line in report.inplace["findings"]:
            # A test may expect the error, and then its fault is no failure.
            tests_by_line.setdefault(line if report.failed else f"{line} (the test did not fail)", []).append(
                report.nodeid
            )
    for report in reports:
        for gap in report.inplace["gaps"]:
            tests_by_line.setdefault(f"not checked: {gap}", []).append(report.nodeid)
    with_backward = sum(each.inplace["ran_backward"] for each in reports)
    with_fault = sum(bool(each.inplace["findings"]) for each in reports)
    terminalreporter.section("in-place faults")
    terminalreporter.line(
        f"{plural(len(reports), 'test')} tracked, {with_backward:,} with a backward pass, {with_fault:,} with a fault"
    )
    for line, tests in list(tests_by_line.items())[:_MOST_LINES]:
        terminalreporter.line(line)
        terminalreporter.line(f"    in {printable(tests[0])}" + (f" and {len(tests) - 1:,} more" if tests[1:] else ""))
    if len(tests_by_line) > _MOST_LINES:
        terminalreporter.line(f"... and {len(tests_by_line) - _MOST_LINES:,} more")
