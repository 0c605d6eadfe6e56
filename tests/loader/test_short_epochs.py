"""The work that very short epochs skip costs them nothing in exactness."""

import random

import numpy as np
import pytest
import torch

import stoker
from stoker.checkpoint import epoch_manager
from stoker.randomness.generators import RepeatedReads, global_generators


class Drawing:
    """Draws from `held["own"]` or `own` once either is set, and is interrupted when told to be."""

    def __init__(self):
        self.own, self.held, self.interrupts = None, {}, []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        value = (self.own or self.held.get("own") or random).random()
        if index == 3 and self.interrupts:
            raise self.interrupts.pop()
        return value


@pytest.fixture
def loader(monkeypatch):
    """A loader whose last search for generators found none, and stands for the whole test."""
    monkeypatch.setattr(epoch_manager, "_SHARE_OF_TIME", 1e-9)
    monkeypatch.setattr(epoch_manager, "_MAX_PAUSE", 60)
    loader = stoker.DataLoader(Drawing(), 2)
    list(loader)
    return loader


def interrupted(loader):
    loader.dataset.interrupts.append(KeyboardInterrupt)
    next(iterator := iter(loader))
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    return iterator


def test_the_search_is_not_repeated_at_once(loader, monkeypatch):
    monkeypatch.setattr(epoch_manager, "find_held_generators", None)
    assert len(list(loader)) == 2


def test_a_new_attribute_is_searched(loader):
    loader.dataset.own, twin = random.Random(1), random.Random(1)
    assert next(interrupted(loader)).tolist() == [twin.random() for _ in range(4)][2:]


@pytest.mark.parametrize("then", [next, lambda iterator: None], ids=["goes on", "saves"])
def test_an_interrupt_warns_of_a_generator_that_the_search_has_missed(loader, then):
    loader.dataset.held["own"] = random.Random(1)
    iterator = interrupted(loader)
    with pytest.warns(stoker.DataWarning, match="has just been given"):
        then(iterator), loader.state_dict()


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.gauss(0, 1),
        np.random.rand,
        np.random.randn,
        lambda: torch.rand(1),
        lambda: torch.randn(1),
        lambda: torch.manual_seed(random.getrandbits(32)),
    ],
)
def test_repeated_reads_notice_every_draw(draw):
    generators = global_generators()
    reads = RepeatedReads(generators)
    for _ in range(3):
        assert reads.read() == generators.read()
        draw()
