import os

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder, with no guard asked for by the environment."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("LIGHTNING_INPLACE")]:
        monkeypatch.delenv(name)
    # The package logs its own failures and goes on, which would hide them from a test. Subprocesses inherit this.
    monkeypatch.setenv("LIGHTNING_INPLACE_RAISE_INTERNAL", "1")
