import os

import pytest


@pytest.fixture
def skip_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
