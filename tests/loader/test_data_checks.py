"""Each silent mistake gets one warning. Correct code gets none, as any is an error here."""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream


@contextlib.contextmanager
def one_warning(text):
    with pytest.warns(stoker.DataWarning, match=text) as given:
        yield
    assert [w.filename for w in given if w.category is stoker.DataWarning] == [__file__]


def two_epochs(dataset, batch_size=4, num_workers=2, **options):
    with stoker.DataLoader(dataset, batch_size, num_workers=num_workers, **options) as loader:
        return [list(loader), list(loader)]


class Unaware(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


@pytest.mark.parametrize(
    "stream",
    [
        Unaware(lambda: range(50)),
        Unaware(lambda: range(2)),
        Unaware(lambda: ({"image": torch.rand(3), "name": str(n)} for n in range(50))),
        Unaware(lambda: (collections.UserDict(a=[[[n]]]) for n in range(50))),
        Stream(lambda worker: range(50)),
    ],
)
def test_a_stream_that_every_worker_repeats(stream):
    with one_warning("Every worker gives the same samples.*get_worker_info"):
        two_epochs(stream)


def from_a_shared_counter():
    def take():
        with count.get_lock():
            count.value += 1
            return count.value

    count = multiprocessing.Value("i")
    return Unaware(lambda: (take() for _ in range(20)))


@pytest.mark.parametrize(
    "stream",
    [
        Stream(lambda worker: range(worker, 50, 2)),
        Stream(lambda worker: ((worker, n) for n in range(50))),
        Stream(lambda worker: [0] * 20),
        Unaware(lambda: ((torch.rand(2), 1) for _ in range(50))),
        Unaware(lambda: ((torch.rand(2), n % 10) for n in range(50))),
        from_a_shared_counter(),
    ],
)
def test_a_stream_whose_workers_differ(stream):
    assert all(two_epochs(stream))


HELD = {
    "numpy": (np.random.default_rng, lambda g: g.random(), None),
    "legacy": (np.random.RandomState, lambda g: g.rand(999).sum(), lambda g, n: g.seed(n)),
    "random": (random.Random, lambda g: g.random(), lambda g, n: g.seed(n)),
    "torch": (
        torch.Generator,
        lambda g: torch.rand((), generator=g),
        lambda g, n: g.manual_seed(n),
    ),
}


def holding(kind, sample):
    dataset = Computed(16, lambda index: sample(dataset.rng, index))
    dataset.rng = HELD[kind][0]()
    return dataset


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", HELD)
def test_a_generator_that_workers_copy(kind, workers):
    with one_warning(r"own copy of the generator dataset\.rng.*seed="):
        two_epochs(holding(kind, lambda rng, index: HELD[kind][1](rng)), num_workers=workers)


@pytest.mark.parametrize("kind", ["legacy", "random", "torch"])
def test_a_generator_that_is_reseeded_or_unused(kind):
    _, draw, seed = HELD[kind]

    def reseed(worker):
        seed(data.get_worker_info().dataset.rng, torch.initial_seed() % 2**32)

    drawing = holding(kind, lambda rng, index: draw(rng))
    assert two_epochs(drawing, worker_init_fn=reseed)
    assert two_epochs(drawing, seed=0)
    assert two_epochs(drawing, num_workers=1, persistent_workers=True)
    assert two_epochs(holding(kind, lambda rng, index: [seed(rng, index), draw(rng)][1]))
    assert two_epochs(holding(kind, lambda rng, index: index))


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_forgotten(workers):
    def make(**options):
        sampler = data.DistributedSampler(range(16), 2, 0, **options)
        return stoker.DataLoader(torch.arange(16), 4, sampler=sampler, num_workers=workers)

    forgetful, careful, ordered = make(), make(), make(shuffle=False)
    with one_warning("same order as in the last epoch.*set_epoch"):
        [list(forgetful) for _ in range(3)]
    next(iter(careful))
    for epoch in range(3):
        careful.sampler.set_epoch(epoch)
        assert list(careful)
        assert list(ordered)


def test_evaluation_that_is_padded():
    with one_warning(r"repeats 7 of 25 samples.*pad=False"):
        two_epochs(
            range(25), num_workers=0, sampler=data.DistributedSampler(range(25), 8, 0, False)
        )
    for sampler in (
        data.DistributedSampler(range(24), 8, 0, False),
        data.DistributedSampler(range(25), 8, 0, False, drop_last=True),
        data.DistributedSampler(range(25), 8, 0),
        stoker.DistributedSampler(range(25), 8, 0, False, pad=False),
    ):
        assert list(stoker.DataLoader(range(25), sampler=sampler))


class Scheduled(Computed):
    stage = 0

    def __init__(self):
        super().__init__(4, int)
        self.epoch, self.files, self.handle = 0, [f"{n}.jpg" for n in range(9999)], None
        self.banned, self.cache, self.augment = set(), {}, functools.partial(max, 1)
        self.scale, self.weights = {"size": [1.0]}, np.ones(9)
        self.shared, self.level = torch.ones(3).share_memory_(), multiprocessing.Value("i")


def run_with(change):
    with stoker.DataLoader(
        dataset := Scheduled(), num_workers=1, persistent_workers=True
    ) as loader:
        for _ in range(3):
            assert list(loader)
            change(dataset)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda d: setattr(d, "epoch", d.epoch + 1), "epoch"),
        (lambda d: random.Random(0).shuffle(d.files), "files"),
        (lambda d: d.scale["size"].__setitem__(0, 2.0), r"scale\['size'\]\[0\]"),
        (lambda d: setattr(d, "stage", 1), "stage"),
        (lambda d: setattr(d, "handle", {}), "handle"),
        (lambda d: d.banned.add(1), "banned"),
        (lambda d: setattr(d, "augment", functools.partial(min, 1)), r"augment\.func"),
        (lambda d: d.weights.fill(2), "weights"),
        (lambda d: setattr(d, "sample", lambda index: 0), "sample"),
    ],
)
def test_a_dataset_changed_under_persistent_workers(change, name):
    with one_warning(rf"Scheduled\.{name} has changed.*persistent_workers=False"):
        run_with(change)


def test_changes_that_workers_see_or_do_not_need():
    def change(dataset):
        dataset.shared += 1
        dataset.cache[len(dataset.cache)] = 1
        dataset.level.value += 1
        dataset.epoch, dataset.files, dataset.handle = 0, dataset.files.copy(), object()

    run_with(change)


def test_an_epoch_restarted_by_a_second_iter():
    def run(library):
        loader, seen = (
            library.DataLoader(range(8), None, num_workers=2, persistent_workers=True),
            [],
        )
        for batch in loader:
            seen.append(batch)
            if len(seen) in (3, 5):
                seen.append(next(iter(loader)))
        return seen

    with one_warning("second iter.*restarted the epoch"):
        assert run(stoker) == run(data)


def test_an_epoch_that_is_left_for_good():
    loader = stoker.DataLoader(range(8), None, num_workers=2, persistent_workers=True)
    for stop in (1, 3, 3, None, 2):
        batches = iter(loader)
        assert (len(batches), list(itertools.islice(batches, stop))) == (8, [*range(8)][:stop])


@pytest.mark.parametrize(
    ("optimize", "text"), [(False, "still use their old copy"), (True, "may see a write")]
)
@pytest.mark.fork
def test_the_warning_of_a_change_says_what_the_batches_show(optimize, text):
    dataset = data.TensorDataset(values := torch.zeros(16))
    options = {"num_workers": 1, "persistent_workers": True, "optimize": optimize}
    with stoker.DataLoader(dataset, 16, **options) as loader:
        list(loader)
        values += 1
        with pytest.warns(stoker.DataWarning, match=text):
            ((batch,),) = loader
    assert batch.all() == optimize
