import gc
import importlib.util
import multiprocessing
import os
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from stoker.transport import segments

# Kernels are tested with bounds checks, unless the caller asks for the build that users get.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
if importlib.util.find_spec("torchvision") is None:
    collect_ignore = ["kernels", "planning/vision"]

settings.register_profile(
    "stoker",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("stoker")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


def leftovers():
    threads = [t for t in threading.enumerate() if t.name.startswith("stoker")]
    return threads + [p for p in multiprocessing.active_children() if p.name.startswith("stoker")]


@pytest.fixture(autouse=True)
def nothing_outlives_its_loader():
    yield
    if leftovers():
        gc.collect()
        assert not leftovers()


@pytest.fixture(params=["memfd", "shared_memory"])
def any_transport(request, monkeypatch):
    """Also runs a test on the fallback that macOS and Windows use."""
    if request.param == "shared_memory":
        monkeypatch.setattr(segments, "has_memfd", lambda: False)
    return request.param
