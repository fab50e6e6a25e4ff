import logging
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


@pytest.fixture(autouse=True)
def no_gaps_in_the_record(caplog):
    """The recorder logs its own slips instead of raising, which would hide them from a test."""
    yield
    slips = [record for record in caplog.get_records("call") if "could not record" in record.getMessage()]
    assert not slips, logging.Formatter().format(slips[0])
