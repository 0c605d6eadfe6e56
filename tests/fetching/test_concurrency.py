"""`concurrency=` keeps samples in flight, and changes nothing else."""

import asyncio
import ctypes
import itertools
import multiprocessing
import random
import threading
import time

import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, assert_parity, assert_same, despite_timeouts, with_fork
from tests.resuming import assert_resumes

WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Awaited(Computed):
    async def __getitem__(self, index):
        await asyncio.sleep(index % 3 / 1000)
        return self.sample(index)


def slowly(size, sample):
    return Computed(size, lambda index: time.sleep(index % 3 / 1000) or sample(index))


KINDS = pytest.mark.parametrize("kind", [slowly, Awaited])


@WORKERS
@pytest.mark.parametrize("batch_size", [None, 3, 16])
def test_the_batches_are_torchs(workers, batch_size):
    options = {"batch_size": batch_size, "shuffle": True, "num_workers": workers}
    options["persistent_workers"] = workers > 0
    assert_parity(
        lambda: {"dataset": slowly(40, torch.tensor), **options}, (2, None), concurrency=8
    )


class Meeting:
    """A sample is given only once `width` are in flight together."""

    def __init__(self, width):
        self.barrier, self.flying, self.most = threading.Barrier(width), [], 0

    def __len__(self):
        return 4 * self.barrier.parties

    def __getitem__(self, index):
        self.flying.append(index)
        self.most = max(self.most, len(self.flying))
        self.barrier.wait(10)
        self.flying.pop()
        return self.most


class AwaitedMeeting(Meeting):
    async def __getitem__(self, index):
        self.gate = getattr(self, "gate", None) or asyncio.Event()
        self.flying.append(index)
        self.most = max(self.most, len(self.flying))
        gate, self.arrived = self.gate, getattr(self, "arrived", 0) + 1
        if self.arrived % self.barrier.parties == 0:
            self.gate = None
            gate.set()
        await asyncio.wait_for(gate.wait(), 10)
        self.flying.pop()
        return self.most


@pytest.mark.parametrize("kind", [Meeting, AwaitedMeeting])
@pytest.mark.parametrize("workers", [0, with_fork(1)])
@pytest.mark.parametrize("batch_size", [2, 12])
def test_that_many_are_in_flight_even_across_batches(kind, workers, batch_size):
    with stoker.DataLoader(kind(6), batch_size, num_workers=workers, concurrency=6) as loader:
        for _ in range(2):  # The second epoch needs the first one's event loop.
            assert torch.cat(list(loader)).tolist() == [6] * 24


@WORKERS
def test_a_coroutine_is_awaited_inside_wrappers_and_a_running_loop(workers):
    dataset = data.Subset(data.StackDataset(a=Awaited(9, int), b=range(9)), [4, 2, 7])

    async def notebook():
        return list(stoker.DataLoader(dataset, 3, num_workers=workers))

    assert_same(asyncio.run(notebook()), [dict.fromkeys("ab", torch.tensor([4, 2, 7]))])


@WORKERS
@KINDS
def test_errors_come_in_turn_or_are_skipped(kind, workers):
    dataset = kind(12, lambda index: {}[index] if index in (5, 9) else index)
    batches = iter(loader := stoker.DataLoader(dataset, 4, num_workers=workers, concurrency=8))
    next(batches)
    with pytest.raises(KeyError, match="Raised by sample 5"):
        next(batches)
    loader.skip_errors = 2
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 10, 11]
    assert loader.stats().skipped == [5, 9]
    loader.close()


@pytest.mark.filterwarnings("ignore:.*was replaced")
@KINDS
def test_a_crash_is_blamed_on_the_right_sample(kind):
    dataset = kind(12, lambda index: ctypes.string_at(0) if index == 6 else index)
    loader = stoker.DataLoader(dataset, 4, num_workers=1, concurrency=8, skip_errors=1)
    assert torch.cat(list(loader)).tolist() == [*range(6), *range(7, 12)]
    assert loader.stats().skipped == [6]


def test_a_timeout_shows_the_stuck_sample_and_its_threads_stack():
    def wait_for_the_server(index):
        if index == 2:
            stuck.set()
            release.wait()
        return index

    stuck = multiprocessing.Event()
    release = multiprocessing.Event()
    options = {"num_workers": 1, "concurrency": 4, "timeout": 1}
    batches = iter(stoker.DataLoader(Computed(8, wait_for_the_server), 4, **options))
    assert stuck.wait(60)
    with pytest.raises(RuntimeError, match=r"(?s)on sample 2 of.*in wait_for_the_server"):
        next(batches)
    release.set()
    assert len(despite_timeouts(batches)) == 2


@pytest.mark.parametrize(("workers", "seed"), [(0, None), (0, 1), (1, None)])
def test_it_resumes(workers, seed):
    options = {"num_workers": workers, "seed": seed, "concurrency": 4}
    assert_resumes(lambda: stoker.DataLoader(slowly(7, int), 2, True, **options))


@WORKERS
@pytest.mark.parametrize("seed", [None, 0])
def test_draws_in_flight_are_warned_of_and_a_collate_fns_are_not(workers, seed):
    options = {"num_workers": workers, "concurrency": 4, "seed": seed}
    with pytest.warns(stoker.DataWarning, match="won't repeat") as given:
        list(stoker.DataLoader(slowly(20, lambda index: random.random()), 2, **options))
    assert len(given) == 1
    for _ in stoker.DataLoader(slowly(20, int), 2, collate_fn=lambda s: torch.rand(1), **options):
        torch.rand(1)


def test_an_abandoned_epochs_samples_are_not_read():
    read = []
    loader = stoker.DataLoader(
        slowly(1000, lambda index: read.append(index) or 0), 50, concurrency=2
    )
    list(itertools.islice(loader, 1))
    loader.close()
    assert 50 <= len(read) < 100


def test_where_it_cannot_apply():
    class Batched(Computed):
        def __getitems__(self, indices):
            return indices

    with pytest.raises(ValueError, match="needs a dataset with __getitem__"):
        stoker.DataLoader(Stream(range), concurrency=2)
    with pytest.warns(stoker.DataWarning, match="concurrency= is unused"):
        assert len(list(stoker.DataLoader(Batched(4, int), 2, concurrency=2))) == 2
    assert "8 at a time, on an event loop" in str(
        stoker.DataLoader(Awaited(4, int), concurrency=8).explain()
    )


def test_a_samplers_error_comes_after_the_batches_before_it():
    batches = iter(
        stoker.DataLoader(
            range(9), 2, sampler=map([0, 1, 2, 3].__getitem__, range(5)), concurrency=8
        )
    )
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(IndexError):
        next(batches)


@pytest.mark.fork
def test_a_fork_waits_for_the_samples_in_flight():
    def sample(index):
        with lock:
            time.sleep(0.02)
            return index

    lock = threading.Lock()
    with stoker.DataLoader(Computed(40, sample), 4, concurrency=4) as training:
        next(batches := iter(training))
        assert len(list(stoker.DataLoader(Computed(2, sample), num_workers=1, timeout=10))) == 2
        assert next(batches).tolist() == [4, 5, 6, 7]


def test_loaders_share_one_event_loop():
    dataset = data.ConcatDataset(
        [data.StackDataset(Awaited(2, lambda i: id(asyncio.get_running_loop())))]
    )
    first, second = (stoker.DataLoader(dataset, None) for _ in range(2))
    assert list(first) == list(second)
