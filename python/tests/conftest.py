import os

import coaster
import pytest


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COASTER_SITES", raising=False)


@pytest.fixture
def pool():
    with coaster.Executor(2) as pool:
        yield pool


@pytest.fixture
def gate():
    """A FIFO. Opening it for writing returns once a task has opened it for reading."""
    os.mkfifo("gate")
    return os.path.abspath("gate")
