import shutil

import pytest
from support import ROOT, TOKEN, start_server


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """Run each test as a new user would: in an empty directory with a copy of the file."""
    shutil.copy(ROOT / "channels.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHANNELS_TOKEN", TOKEN)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path


@pytest.fixture
def built_in_url(directory):
    with start_server("built-in", directory / "served.db") as server:
        yield server.url


@pytest.fixture
def spec_url():
    with start_server("spec") as server:
        yield server.url
