"""The tests import the installed wheel. `make test-python` builds and installs it."""

from pathlib import Path

import pytest


@pytest.fixture
def checkout():
    return Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
