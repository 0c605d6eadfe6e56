import pickle

import pytest
import torch
from torch.utils import data

import stoker
from stoker.loader.iterator import Iterator
from tests.helpers import assert_same, seed_everything, trace
from tests.resuming import Noisy

pytestmark = pytest.mark.parity


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    stoker.uninstall()


class Theirs(data.DataLoader):
    """Has other uses for the names of Stoker's options."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.seed, self.device, self.cache = 1, "nowhere", {}


@pytest.mark.parametrize("kind", [data.DataLoader, Theirs])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_torchs_loaders_run_on_stoker_until_it_is_uninstalled(kind, options):
    def run():
        seed_everything(0)
        loader = kind(Noisy(), 2, True, **options)
        return trace(loader), type(iter(loader))

    expected, stock = run()
    stoker.install(), stoker.install()
    assert_same(run(), (expected, Iterator))
    stoker.uninstall(), stoker.uninstall()
    assert run()[1] is stock


def test_options_reach_torchs_loaders_and_not_stokers():
    stoker.install(seed=3, device="meta")
    stoker.install(seed=3)
    loader, ours = data.DataLoader(Noisy(), 2, True), stoker.DataLoader(Noisy(), 2, True, seed=3)
    assert_same([*loader, *pickle.loads(pickle.dumps(loader))], [*ours, *ours])
    before = torch.get_rng_state()
    list(stoker.DataLoader(Noisy()))
    assert not torch.equal(torch.get_rng_state(), before)


def test_bad_options_install_nothing():
    with pytest.raises(TypeError, match=r"takes seed, .* and not batch_size"):
        stoker.install(batch_size=3)
    with pytest.raises(ValueError, match="skip_errors should be at least 0"):
        stoker.install(skip_errors=-1)
    assert type(iter(data.DataLoader([0]))) is not Iterator
