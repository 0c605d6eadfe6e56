"""What earlier releases stored still opens. The files beside this one are never regenerated."""

import pickle
from pathlib import Path

import pytest
import torch

import stoker
from tests.resuming import Counting, Noisy, Rewinding, as_stream, on_rank

HERE = Path(__file__).parent


def saved_loaders():
    """Never change these: the stored states were saved from them."""
    batches = stoker.BatchSampler(Rewinding(lambda: range(9)), 2, False)
    return {
        "workers": stoker.DataLoader(Noisy(9), 2, True, num_workers=2, persistent_workers=True),
        "held": stoker.DataLoader(Noisy(9, held=True), 2, True),
        "seeded": on_rank(1, 2, Noisy(13), seed=7),
        "permuted": stoker.DataLoader(Noisy(5000), 2000, True, seed=7),
        "stateful": stoker.DataLoader(Counting(9), batch_sampler=batches, num_workers=1),
        "replayed": stoker.DataLoader(Noisy(9), 2, sampler=stoker.SubsetRandomSampler(range(9))),
        "stream": stoker.DataLoader(as_stream(Rewinding), 2, num_workers=2),
    }


def two_epochs(loader):
    return [[[field[:4].tolist() for field in batch] for batch in loader] for _ in range(2)]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", saved_loaders())
def test_stored_states_resume(name, version):
    state, expected = torch.load(HERE / f"format_{version}.pt", weights_only=True)[name]
    assert state["format_version"] == version
    with saved_loaders()[name] as loader:
        loader.load_state_dict(state)
        assert two_epochs(loader) == expected


@pytest.mark.parametrize("name", ["plain", "seeded", "auto", "padded", "weighted", "ranks"])
def test_loaders_pickled_by_the_first_release_go_on(name):
    """Each was pickled after one epoch, and stored with the two that followed."""
    pickled, expected = torch.load(HERE / "pickled_loaders.pt", weights_only=True)[name]
    with pickle.loads(pickled) as loader:
        torch.manual_seed(0)
        assert two_epochs(loader) == expected
