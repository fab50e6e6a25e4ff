"""Runs tests with backward on the engine's device threads. Each run has a process of its own, as the fixture needs."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import run
from support import needs_torch

TESTS = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.slow,
    needs_torch("2.10", "the stand-in device"),
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"),
]


@pytest.mark.parametrize(
    "files",
    [
        ["integrations/test_every_front_end.py"],
        [
            "trust/on_device_threads.py",
            "repair/test_patches_after_tracking.py",
            "tracking/test_healthy_runs_unchanged.py",
            "tracking/test_silent_faults.py",
        ],
    ],
    ids=["the table of faults", "threads, patches, healthy runs and silent faults"],
)
def test_they_pass_on_device_threads(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "trust"), prepend=":")
    options = ["-p", "device_threads", "-p", "no:cacheprovider", "-q", "-m", "not slow", f"--basetemp={tmp_path}/tests"]
    options += ["-k", "not fabric and not accelerate"]  # they reach the engine as a plain loop does
    output = run(sys.executable, "-m", "pytest", *options, *(str(TESTS / file) for file in files))
    assert re.search(r"\d+ passed", output), output
