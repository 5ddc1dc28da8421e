import time

import pytest

from tests.support.databricks import signed_in


@pytest.fixture
def workspace(monkeypatch):
    with signed_in(monkeypatch) as served:
        yield served


@pytest.fixture
def pauses(monkeypatch):
    """Sleeping takes no time and moves the clocks on, so deadlines are tested as they ship."""
    taken, wall, monotonic = [], time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: wall() + sum(taken))
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(taken))
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken
