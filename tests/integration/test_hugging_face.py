"""Streams of the `datasets` package, whose own states have quirks."""

import datasets
import pytest

import stoker
from tests.resuming import assert_resumes


def rows(shards):
    yield from ({"number": shard * 10 + row} for shard in shards for row in range(3))


def stream():
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1]})


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_loaded_state_is_used_for_one_pass(workers):
    assert_resumes(lambda: stoker.DataLoader(stream(), 2, **workers))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_shuffled_stream_is_replayed(workers):
    with pytest.warns(stoker.DataWarning, match="replayed"):
        assert_resumes(lambda: stoker.DataLoader(stream().shuffle(0, buffer_size=4), 2, **workers))
