import json
import time

import pytest
import torch

import stoker
from tests.helpers import Computed, Stream


def sample(index):
    time.sleep({7: 0.2, 3: 0.1}.get(index, 0))
    return index


def collate(samples):
    time.sleep(0.02)
    return samples


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"concurrency": 4}], ids=str)
def test_they_account_for_the_epoch(options):
    loader = stoker.DataLoader(Computed(10, sample), 4, collate_fn=collate, **options)
    assert (loader.stats().samples, loader.stats().wait_fraction) == (0, 0)
    for _ in range(2):
        for number, _batch in enumerate(loader):
            stats = loader.stats()
            assert stats.batches == number + 1
            assert [size > 2**20 for size in stats.worker_memory] == [True] * loader.num_workers
            time.sleep(0.01)
    stats = loader.stats()
    assert isinstance(stats, stoker.Stats)
    assert (stats.samples, stats.batches, stats.restarts, stats.skipped) == (10, 3, 0, [])
    assert [index for index, _ in stats.slowest[:2]] == [7, 3]
    assert stats.slowest[0][1] >= 0.2
    assert stats.stage_seconds["collate"] >= 0.06
    assert stats.stage_seconds["read"] >= 0.1
    assert 0.1 <= stats.wait_seconds <= stats.wall_seconds - 0.03
    assert stats.samples_per_second == 10 / stats.wall_seconds


@pytest.mark.parametrize("workers", [0, 2])
def test_plans_and_streams_count_their_samples(workers):
    for dataset in (torch.arange(10), Stream(lambda worker: range(worker, 10, workers or 1))):
        list(loader := stoker.DataLoader(dataset, 4, num_workers=workers))
        assert loader.stats().samples == 10


def test_they_print_and_flatten():
    stats = stoker.Stats(2000, 20, 0.5, 2.0, {"read": 0.004}, [("<a>", 0.25)], 1, [5], ["KeyError"])
    assert str(stats).splitlines() == [
        "waited        25% of the time (500 ms of 2.0 s)",
        "samples       2,000 in 20 batches, 1,000 a second",
        "stages        read 4.0 ms",
        "slowest       '<a>' (250 ms)",
        "restarts      1",
        "skipped       1: 5",
    ]
    assert "&lt;a&gt;" in stats._repr_html_()
    flat = json.loads(json.dumps(stats.as_dict()))
    assert (flat["wait_fraction"], flat["skipped"], flat["read_seconds"]) == (0.25, 1, 0.004)
    assert flat.keys() == stoker.Stats().as_dict().keys()
