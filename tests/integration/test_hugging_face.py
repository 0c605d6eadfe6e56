"""Streams of the `datasets` package, whose own states have quirks."""

import datasets
import pytest
from torch.utils import data

import stoker
from tests.loader.test_states import midway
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


class Wrapper(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_wrapper_that_passes_the_state_on(workers):
    assert_resumes(lambda: stoker.DataLoader(Wrapper(stream()), 2, **workers))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapper_around_a_shuffled_stream_is_reported(workers):
    def make():
        many = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [*range(30)]})
        return stoker.DataLoader(Wrapper(many.shuffle(0, buffer_size=9)), 2, num_workers=workers)

    (resumed := make()).load_state_dict(midway(make(), 10)[1])
    with pytest.warns(stoker.DataWarning, match="gave other samples.*shuffle buffer"):
        list(resumed)


def test_another_split_is_refused():
    def make(seed):
        whole = datasets.Dataset.from_dict({"x": range(20)})
        return stoker.DataLoader(whole.train_test_split(8, seed=seed)["train"], 2)

    _, state, _ = midway(make(0))
    same, other = make(0), make(1)
    same.load_state_dict(state), other.load_state_dict(state)
    assert len(list(same)) == 4
    with pytest.raises(stoker.StateError, match="another split"):
        list(other)
