"""A TensorDict's `state_dict` is its whole data, and is not part of a loader's state."""

import importlib
import pickle
from unittest import mock

import pytest
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

import stoker
from tests.loader.test_states import midway


@pytest.fixture
def tensordict():
    """Importing it adds to torch's table of collation, which other tests' plans depend on."""
    with mock.patch.dict(default_collate_fn_map):
        yield importlib.import_module("tensordict")


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_not_saved(tensordict, workers):
    def make():
        dataset = tensordict.TensorDict({"x": torch.arange(100_000.0)}, [100_000])
        options = {"collate_fn": lambda batch: batch["x"].tolist(), "num_workers": workers}
        return stoker.DataLoader(dataset, 4, sampler=range(16), **options)

    _, state, batches = midway(make())
    assert len(pickle.dumps(state)) < 100_000
    (resumed := make()).load_state_dict(state)
    assert list(resumed) == list(batches)
