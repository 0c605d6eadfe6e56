"""A TensorDict's `state_dict` is its whole data, and is not part of a loader's state."""

import pickle

import pytest
import torch
from tensordict import TensorDict

import stoker
from tests.loader.test_states import midway


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_not_saved(workers):
    def make():
        dataset = TensorDict({"x": torch.arange(100_000.0)}, [100_000])
        options = {"collate_fn": lambda batch: batch["x"].tolist(), "num_workers": workers}
        return stoker.DataLoader(dataset, 4, sampler=range(16), **options)

    _, state, batches = midway(make())
    assert len(pickle.dumps(state)) < 100_000
    (resumed := make()).load_state_dict(state)
    assert list(resumed) == list(batches)
