"""Long runs: `make soak`."""

import gc
import multiprocessing
import threading

import psutil
import pytest
import torch

import stoker
from tests import chaos
from tests.helpers import Computed, image

pytestmark = pytest.mark.timeout(1800)

MIB = 1 << 20


def usage():
    gc.collect()
    ours, workers = psutil.Process(), multiprocessing.active_children()
    processes = [ours, *(psutil.Process(worker.pid) for worker in workers)]
    counts = sum(p.num_fds() for p in processes), threading.active_count(), len(workers)
    return sum(p.memory_info().rss for p in processes), counts


def assert_flat(name, early, late):
    print(
        f"\n{name}: {early[0] / MIB:.1f} MiB, then {late[0] / MIB:.1f}; {early[1]}, then {late[1]}"
    )
    assert late[1] == early[1], "descriptors, threads or processes"
    assert late[0] - early[0] < 16 * MIB


def test_a_thousand_kills():
    killed = chaos.survive(kills=1000, seed=1)
    print(f"\n{dict(killed)}")
    assert killed.total() >= 1000


PATHS = {
    "no workers": lambda n: {"dataset": Computed(n, image)},
    "processes": lambda n: {
        "dataset": Computed(n, lambda i: image(torch.rand(()))),
        "num_workers": 2,
    },
    "seed": lambda n: {"dataset": Computed(n, image), "num_workers": 2, "seed": 0, "shuffle": True},
    "threads": lambda n: {"dataset": torch.zeros(1, 1 << 16).expand(n, -1), "num_workers": 2},
}


@pytest.mark.parametrize("path", PATHS)
def test_a_hundred_thousand_batches(path):
    loader, seen = stoker.DataLoader(batch_size=2, **PATHS[path](202_000)), []
    for number, _ in enumerate(loader):
        if number in (10_000, 100_000):
            seen.append(usage())
    assert_flat(path, *seen)


def test_a_thousand_loaders():
    seen, paths = [], list(PATHS.values())
    for number in range(1001):
        options = paths[number % len(paths)](20)
        persistent = "num_workers" in options and number % 3 == 0
        batches = iter(stoker.DataLoader(batch_size=2, persistent_workers=persistent, **options))
        assert len([next(batches) for _ in range(1 + number % 10)]) > 0
        del batches
        if number in (100, 1000):
            seen.append(usage())
    assert_flat("loaders", *seen)
