"""Idle memory is bounded for the whole process, and nothing waits for the garbage collector."""

import gc
import weakref

import numpy as np
import pytest
import torch

import stoker
from stoker.transport import idle
from stoker.transport import pool as pools
from stoker.transport.pool import Pool
from tests.helpers import Computed, assert_same, image

MIB = 1 << 20
ROWS = torch.arange(3.0 * MIB).view(48, MIB // 16)  # Four rows are 1 MiB.


def segment_of(tensor):
    owner = vars(tensor.untyped_storage())["_stoker_memory"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner.segment


def row(index):
    return ROWS[index].mul(1)  # This is not compiled, so there are real workers.


PATHS = {
    "no workers": dict(dataset=Computed(48, row)),
    "threads": dict(dataset=ROWS, num_workers=2),
    "processes": dict(dataset=Computed(48, row), num_workers=2),
    "persistent": dict(dataset=Computed(48, row), num_workers=1, persistent_workers=True),
}


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def watch(batches):
    """Weak references to the segments of some batches, which are then dropped."""
    return [weakref.ref(segment_of(batch)) for batch in batches]


def alive(references):
    return sum(segment.size for segment in {each() for each in references} - {None})


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.fork
def test_finished_loaders_share_one_limit(path, monkeypatch):
    monkeypatch.setattr(idle, "LIMIT", 3 * MIB)
    loaders = [stoker.DataLoader(batch_size=4, **PATHS[path]) for _ in range(4)]
    seen = []
    for loader in loaders:
        seen += watch(loader)
    assert 0 < alive(seen) <= 3 * MIB
    for loader in loaders:
        assert_same(torch.cat(list(loader)), ROWS)
        loader.close()


@pytest.mark.parametrize("path", PATHS)
def test_batches_above_the_limit_are_reused_only_within_their_epoch(path, monkeypatch):
    monkeypatch.setattr(idle, "LIMIT", MIB // 4)
    order = [[index % 48] * 4 for index in range(120)]
    with stoker.DataLoader(batch_sampler=order, **PATHS[path]) as loader:
        seen = watch(loader)
        # A segment has only one weak reference without a callback.
        assert len(set(map(id, seen))) < len(order)
        assert alive(seen) == 0


@pytest.mark.linux
def test_a_persistent_worker_loses_the_pages_that_the_main_process_frees(monkeypatch):
    monkeypatch.setattr(idle, "LIMIT", 0)
    with stoker.DataLoader(batch_size=4, **PATHS["persistent"]) as loader:
        *_, segment = map(segment_of, loader)
        assert not pools.View(segment.address, MIB, segment).bytes().any()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_growing_batches_do_not_keep_a_segment_for_each_size(workers, monkeypatch):
    monkeypatch.setattr(pools, "_MAX_OUTGROWN", 0)
    order = [[0] * round(48 * 1.15**step) for step in range(16)]
    seen = []
    for batch in stoker.DataLoader(Computed(1, image), batch_sampler=order, num_workers=workers):
        seen += watch([batch])
        assert sum(each() is not None for each in seen) <= 2 + 2 * workers


@pytest.mark.parametrize("path", ["no workers", "processes", "persistent"])
def test_a_dropped_loader_frees_all_but_the_batch_that_is_kept(path):
    loader = stoker.DataLoader(batch_size=4, **PATHS[path])
    seen = []
    for batch in loader:
        seen += watch([batch])
    del loader
    assert alive(seen) == MIB
    del batch
    assert alive(seen) == 0


def test_the_segments_that_have_been_idle_longest_go_first(monkeypatch):
    monkeypatch.setattr(idle, "LIMIT", 2 * MIB)
    owners = [Pool() for _ in range(3)]
    seen = [weakref.ref(pool.lease(MIB).segment) for pool in owners]
    assert [each() is not None for each in seen] == [False, True, True]
