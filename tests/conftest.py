import gc
import importlib.util
import multiprocessing
import os
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from stoker import _linux
from stoker.planning.caching import recorder
from stoker.transport import segments
from tests import start_method

# Kernels are tested with bounds checks, unless the caller asks for the build that users get.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
if importlib.util.find_spec("torchvision") is None:
    collect_ignore = ["kernels", "planning/calls", "planning/vision"]
if not all(map(importlib.util.find_spec, ("pyarrow", "fsspec"))):
    collect_ignore_glob = ["files/*"]

settings.register_profile(
    "stoker",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("stoker")
start_method.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A new interpreter takes seconds to import torch, so a test that starts one is slow."""
    for item in items:
        function = getattr(item, "function", None)
        is_script = function is not None and "run_script" in function.__code__.co_names
        if is_script or "spawn" in item.name or "forkserver" in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if item.get_closest_marker("linux") and not _linux.IS_AVAILABLE:
        pytest.skip("needs Linux")


@pytest.fixture(autouse=True)
def forked_where_marked(request):
    if not request.node.get_closest_marker("fork") or start_method.DEFAULT == "fork":
        yield
    elif not _linux.IS_AVAILABLE:
        pytest.skip("needs fork")
    else:
        multiprocessing.set_start_method("fork", force=True)
        yield
        multiprocessing.set_start_method(start_method.DEFAULT, force=True)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Spares each collection, also in a forked worker, from walking all that is imported."""
    gc.collect()
    gc.freeze()


def leftovers():
    threads = [t for t in threading.enumerate() if t.name.startswith("stoker")]
    return threads + [p for p in multiprocessing.active_children() if p.name.startswith("stoker")]


@pytest.fixture(autouse=True)
def nothing_outlives_its_loader():
    yield
    if leftovers():
        gc.collect()
        assert not leftovers()


@pytest.fixture(autouse=True, scope="session")
def temporary_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["memfd", "shared_memory"])
def any_transport(request, monkeypatch):
    """Also runs a test on the fallback that macOS and Windows use."""
    if request.param == "shared_memory":
        monkeypatch.setattr(segments, "has_memfd", lambda: False)
    elif not segments.has_memfd():
        pytest.skip("needs Linux")
    return request.param


@pytest.fixture
def everything_pays(monkeypatch):
    """Makes the latest repeatable boundary the best one, whatever the machine's speed."""
    monkeypatch.setattr(recorder, "_HIT_SECONDS", -1)
    monkeypatch.setattr(recorder.Saving, "is_better", lambda self, other: True)
