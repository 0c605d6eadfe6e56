import pytest

from stoker.planning.caching import recorder


@pytest.fixture
def everything_pays(monkeypatch):
    """Makes the latest repeatable boundary the best one, whatever the machine's speed."""
    monkeypatch.setattr(recorder, "_HIT_SECONDS", -1)
    monkeypatch.setattr(recorder.Saving, "is_better", lambda self, other: True)
