"""The pytest plugin, on test files that pytester writes."""

import sys

import pytest
from processes import run

HEADER = """\
import warnings, pytest, torch
from torch import nn
from lightning_inplace import InplaceGuard, InplaceWarning, track

def loud():
    hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
    hidden += 1
    hidden.sum().backward()

def silent():
    hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
    hidden.data.round_()
    hidden.sum().backward()
"""
THREE = """
def test_healthy():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(12):
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
def test_loud(): loud()
def test_silent(): silent()
"""


@pytest.fixture
def suite(pytester):
    def run_tests(tests, *arguments):
        pytester.makepyfile(test_model=HEADER + tests)
        return pytester.runpytest_inprocess("-p", "no:cacheprovider", "-p", "no:hypothesispytest", *arguments)

    # pytester forgets the modules that an inner run imports, and torch's cannot be imported twice.
    import torch._dynamo  # noqa: F401

    return run_tests


def test_the_flag_diagnoses_an_error_and_fails_a_silent_fault(suite):
    result = suite(THREE, "--inplace")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*saved    test_model.py:6*",
            "*written  test_model.py:7*",
            "*written  test_model.py:12*",
            "3 tests tracked, 3 with a backward pass, 2 with a fault",
            "error: * written at test_model.py:7, saved at test_model.py:6",
            "    in test_model.py::test_loud",
        ]
    )
    result.stdout.no_fnmatch_line("*torch/_tensor.py*")
    result.stdout.no_fnmatch_line("*lightning_inplace/*")


def test_without_the_flag_nothing_changes(suite):
    result = suite(THREE)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.no_fnmatch_line("*InplaceError*")
    result.stdout.no_fnmatch_line("*in-place faults*")


@pytest.mark.parametrize(
    ("ini", "arguments", "failed"),
    [
        ("inplace = true", [], 2),
        ("inplace = true", ["--no-inplace"], 1),
        ("inplace = true\ninplace_strict = false", [], 1),
        ("inplace_ignore = other test_model.py:12", ["--inplace"], 1),
        ("", ["--inplace", "--inplace-ignore", "test_model"], 1),
    ],
)
def test_options(pytester, suite, ini, arguments, failed):
    pytester.makeini(f"[pytest]\n{ini}")
    suite(THREE, *arguments).assert_outcomes(passed=3 - failed, failed=failed)


def test_the_marker_and_the_fixture_track_one_test(suite):
    tests = """
@pytest.mark.inplace
def test_marked(): silent()

def test_fixture(inplace): silent()

def test_unmarked(): silent()

@pytest.mark.inplace(strict=False)
def test_report(inplace):
    with pytest.warns(InplaceWarning):
        silent()
    assert [each.write.line for each in inplace.report.conflicts] == [12]

@pytest.mark.inplace(fix=True)
def test_repaired(): loud()

@pytest.mark.inplace
class TestClass:
    @pytest.mark.inplace(enabled=False)
    def test_left_out(self): silent()

@pytest.mark.inplace(stict=False)
def test_misspelt(): pass
"""
    result = suite(tests, "--strict-markers", "-rf")
    result.assert_outcomes(passed=4, failed=3)
    result.stdout.fnmatch_lines(["*no option 'stict'*", "FAILED*test_marked*", "FAILED*test_fixture*"])


def test_ordinary_test_tools_work(suite):
    tests = """
import unittest

def test_expected_error():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loud()

def test_patching(monkeypatch):
    calls, call = [], nn.Module.__call__
    monkeypatch.setattr(nn.Module, "__call__", lambda self, *args: calls.append(self) or call(self, *args))
    nn.Linear(4, 4)(torch.randn(2, 4)).sum().backward()
    assert len(calls) == 1

def test_recorded_warnings(recwarn):
    warnings.warn("mine")
    assert str(recwarn.pop().message) == "mine"

def test_skipped(): pytest.skip()

@pytest.mark.xfail(strict=True)
def test_known(): silent()

def test_swallowing_cannot_hide_a_silent_fault():
    try:
        silent()
    except RuntimeError:
        pass

class TestCase(unittest.TestCase):
    def test_silent(self): silent()
"""
    result = suite(tests, "--inplace", "-rf")
    result.assert_outcomes(passed=3, skipped=1, xfailed=1, failed=2)
    result.stdout.fnmatch_lines(["FAILED*test_swallowing*", "FAILED*TestCase::test_silent*"])


def test_an_edit_is_proved_in_a_function_whose_asserts_were_rewritten(suite):
    tests = """
def test_asserting():
    hidden = nn.Linear(4, 4)(torch.randn(2, 4)).tanh()
    hidden += 1
    hidden.sum().backward()
    assert torch.is_grad_enabled() and 1 + 1 == 2
"""
    suite(tests, "--inplace").stdout.fnmatch_lines(["E *`hidden = hidden + 1`*"])


def test_tests_with_their_own_trainer_or_guard(suite):
    tests = """
from support import Net, fit

def overwriting(self, x, y):
    return self.loss(self.first(x).tanh().add_(1), y)

def rounding(self, x, y):
    hidden = self.first(x).tanh()
    hidden.data.round_()
    return self.loss(hidden, y)

def test_loud_trainer(): fit(lambda: Net(overwriting))
def test_silent_trainer(): fit(lambda: Net(rounding))
def test_silent_guard(): fit(lambda: Net(rounding), InplaceGuard())

def test_repairing_guard():
    fit(lambda: Net(overwriting), guard := InplaceGuard(fix=True))
    assert guard.report.status == "repaired"

def test_expected_warning():
    with pytest.warns(InplaceWarning), track():
        silent()
"""
    result = suite(tests, "--inplace", "-rf")
    result.assert_outcomes(passed=2, failed=3)
    result.stdout.fnmatch_lines(
        ["E*written  test_model.py:18*", "FAILED*loud_tr*", "FAILED*silent_tr*", "FAILED*silent_gu*"]
    )


def test_ignoring_every_user_warning_does_not_open_the_gate(suite):
    tests = """
def test_own_tracker():
    with track():
        silent()

@pytest.mark.filterwarnings("ignore::lightning_inplace.InplaceWarning")
def test_known():
    with track():
        silent()
"""
    result = suite(tests, "--inplace", "-rf", "-W", "ignore::UserWarning")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["2 tests tracked, 2 with a backward pass, 1 with a fault", "FAILED*test_own_tracker*"])


def test_a_fault_found_as_the_test_ends_shows_none_of_pytests_frames(suite):
    result = suite("def test_lost():\n    x = torch.ones(3)\n    x[x > 0].zero_()", "--inplace")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*written  test_model.py:16*"])
    result.stdout.no_fnmatch_line("*CallInfo*")
    result.stdout.no_fnmatch_line("*pluggy/*")


def test_a_projects_own_flag_and_marker_of_the_same_name_stay_its_own(pytester, suite):
    pytester.makeini("[pytest]\nmarkers = inplace: tests of in-place operations")
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--inplace', action='store_true')")
    tests = """
@pytest.mark.inplace("add")
def test_own(request):
    silent()
    assert request.config.option.inplace
"""
    suite(tests, "--inplace").assert_outcomes(passed=1)


def test_tracking_can_be_switched_off_over_a_marker_or_the_fixture(suite):
    tests = """
@pytest.mark.inplace
def test_marked(): silent()

@pytest.mark.inplace(enabled=False)
def test_with_fixture(inplace): silent()
"""
    suite(tests, "--no-inplace").assert_outcomes(passed=2)


def test_a_graph_from_a_fixture_is_said_to_be_unchecked(suite):
    tests = """
@pytest.fixture
def hidden(): return nn.Linear(4, 4)(torch.randn(2, 4)).tanh()

def test_backward(hidden): hidden.sum().backward()
"""
    suite(tests, "--inplace").stdout.fnmatch_lines(["not checked: Backward ran through a graph from outside*"])


@pytest.mark.slow
def test_xdist_in_a_real_process(pytester):
    pytester.makepyfile(test_model=HEADER + THREE)
    output = run(sys.executable, "-m", "pytest", "--inplace", "-n", "2", succeeds=False)
    assert "2 failed, 1 passed" in output and "3 tests tracked, 3 with a backward pass, 2 with a fault" in output
    assert "written  test_model.py:12" in output


@pytest.mark.slow
@pytest.mark.parametrize("command", [["pytest"], ["lightning_inplace", "-m", "pytest"]])
def test_without_the_flag_torch_is_not_imported(pytester, command):
    pytester.makepyfile("import sys\ndef test_light(): assert 'torch' not in sys.modules")
    assert "1 passed in" in run(sys.executable, "-m", *command)
