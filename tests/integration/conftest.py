import os

import pytest

from benchmarks.quiet_ray import kept_to_loopback

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def quiet_ray():
    with kept_to_loopback():
        yield
