"""Checking that a loader resumes after every batch, and data with a state to do it on."""

import io
import random

import numpy as np
import torch
from torch.utils import data

import stoker
from tests.helpers import assert_same, seed_everything


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def on_rank(rank, ranks, dataset, batch_size=2, pad=True, **options):
    sampler = stoker.DistributedSampler(dataset, ranks, rank, pad=pad)
    return stoker.DataLoader(dataset, batch_size, sampler=sampler, **options)


def train(loader, first, epochs, on_step=lambda epoch: None):
    """The batches of a loop whose model draws too. None stands for the end of an epoch."""
    seen = []
    for epoch in range(first, epochs):
        if loader.seed is None and isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(batch)
            torch.rand(1), np.random.normal(), random.gauss(0, 1)
            if (shared := getattr(loader.sampler, "generator", None)) is not None:
                torch.rand(1, generator=shared)
            on_step(epoch)
        seen.append(None)
        on_step(epoch + 1)
    return seen


def assert_resumes(make, remake=None, epochs=2):
    """`make()` gives a fresh loader. So does `remake()`, for the resumed runs."""
    seed_everything(1)
    with make() as loader:
        states = [(0, stored(loader.state_dict()))]
        expected = train(loader, 0, epochs, lambda e: states.append((e, loader.state_dict())))
    assert len(expected) > 2 * epochs
    for done, (epoch, state) in enumerate(states[:-1]):
        seed_everything(100 + done)
        with (remake or make)() as resumed:
            resumed.load_state_dict(stored(state))
            assert_same(train(resumed, epoch, epochs), expected[done:], f"after {done} steps")
    return expected


class Noisy:
    """Draws from every kind of generator. Those that it holds are seeded by the system."""

    def __init__(self, size=7, held=False):
        self.size = size
        self.held = [np.random.default_rng(), random.Random(), torch.Generator()] if held else []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.normal(), random.gauss(0, 1)]
        if self.held:
            numpy, python, own = self.held
            draws += [numpy.random(), python.random(), torch.rand((), generator=own).item()]
        return index, torch.tensor(draws, dtype=torch.float64)


class Counting(Noisy):
    def __init__(self, size=7):
        super().__init__(size)
        self.calls = np.zeros(1, int)

    def __getitem__(self, index):
        self.calls += 1
        return *super().__getitem__(index), int(self.calls[0])

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def share(size):
    info = data.get_worker_info()
    # Uneven, so that one worker ends batches before the other.
    return range(size) if info is None else range(100 * info.id, 100 * info.id + size - 3 * info.id)


class Rewinding:
    """Keeps its place, and goes back to the start when it runs out."""

    def __init__(self, items):
        self.items, self.place, self.passes = items, 0, 0

    def __iter__(self):
        while self.place < len(items := self.items()):
            self.place += 1
            yield self.make(items[(self.place + self.passes) % len(items)])
        self.place, self.passes = 0, self.passes + 1

    def make(self, item):
        return item

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class SkippingOnce(Rewinding):
    """As torchdata's samplers do: a loaded state says how much the next pass leaves out."""

    skip = 0

    def __iter__(self):
        self.place, self.skip = self.skip, 0
        for item in self.items()[self.place :]:
            self.place += 1
            yield self.make(item)

    def load_state_dict(self, state):
        self.skip = state["place"]


class WithIterator:
    def __init__(self, items):
        self.items = items

    def make(self, item):
        return item

    def __iter__(self):
        return Walker(self.items(), self.make)


class Walker:
    def __init__(self, items, make):
        self.items, self.make, self.place = items, make, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.items):
            raise StopIteration
        self.place += 1
        return self.make(self.items[self.place - 1])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def noisy_sample(index):
    return Noisy()[index]


def as_stream(kind, size=7, sample=noisy_sample):
    stream = type(kind.__name__, (kind, data.IterableDataset), {"make": staticmethod(sample)})
    return stream(lambda: share(size))
