import threading

import pytest

from stoker.files import storage


@pytest.fixture(autouse=True)
def own_cache_and_quick_retries(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(storage, "_PAUSES", (0,) * len(storage._PAUSES))
    yield
    for thread in threading.enumerate():
        if thread.name == "stoker-blocks":
            thread.join()
