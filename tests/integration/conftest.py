import gc
import multiprocessing
import os
import sys

import pytest

from benchmarks.quiet_ray import kept_to_loopback

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(autouse=True, scope="session")
def frameworks_are_paid_for_once():
    """Otherwise each collection walks their objects, and each forkserver worker imports them."""
    heavy = ("accelerate", "stoker", "tests.helpers", "transformers.trainer")
    multiprocessing.set_forkserver_preload([name for name in heavy if name in sys.modules])
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def accelerate_keeps_nothing():
    """Its shared state holds the accumulation, and in older releases each unfinished loader."""
    yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.GradientState._reset_state()


@pytest.fixture(scope="session")
def quiet_ray():
    with kept_to_loopback():
        yield
