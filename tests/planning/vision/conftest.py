import pytest

from stoker.fetching.fetchers import MapFetcher


@pytest.fixture
def no_plain_path(monkeypatch):
    monkeypatch.setattr(MapFetcher, "fetch", lambda self, indices: pytest.fail("not compiled"))
