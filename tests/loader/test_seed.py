"""With `seed=`, the data depends on the seed and the epoch alone."""

import copy
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, assert_same, generator_states, seed_everything
from tests.resuming import Noisy, share

RNG = np.random.default_rng()


def epochs(dataset, count=2, **options):
    """Each epoch's samples, whatever their batches."""
    seed_everything(random.SystemRandom().getrandbits(32))
    options = {"batch_size": 3, "seed": 4} | options
    with stoker.DataLoader(dataset, **options) as loader:
        before = generator_states(loader)
        if options["batch_size"] is None:
            seen = [
                [[torch.as_tensor(f).tolist() for f in s] for s in loader] for _ in range(count)
            ]
        else:
            columns = [[[field.tolist() for field in b] for b in loader] for _ in range(count)]
            seen = [[[*s] for b in epoch for s in zip(*b, strict=True)] for epoch in columns]
        assert generator_states(loader) == before
    return seen


def draws_of(seen):
    return [number for epoch in seen for _, draws in epoch for number in draws]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 100},
        {"num_workers": 1},
        {"num_workers": 3, "batch_size": 7},
        {"num_workers": 2, "persistent_workers": True, "worker_init_fn": np.random.seed},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
        {"generator": torch.Generator()},
    ],
    ids=lambda options: "-".join(options),
)
def test_nothing_else_changes_the_data(options):
    expected = epochs(Noisy(150, held=True), shuffle=True)
    assert epochs(Noisy(150, held=True), shuffle=True, **options) == expected
    assert len(set(draws_of(expected))) == 2 * 150 * 6
    first, second = ([index for index, _ in epoch] for epoch in expected)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(150))


def test_other_seeds_and_ranks_give_other_data(monkeypatch):
    runs = [epochs(Noisy(20), seed=seed) for seed in (0, 1, -1, 2**70 + 5)]
    monkeypatch.setattr(stoker.sampling.sampler_info, "group_rank_and_world", lambda: (1, 2))
    draws = draws_of([epoch for run in [*runs, epochs(Noisy(20), seed=0)] for epoch in run])
    assert len(set(draws)) == len(draws)


class Transform:
    __slots__ = ("state",)

    def __init__(self):
        self.state = {"legacy": np.random.RandomState(), "philox": np.random.Philox()}

    def __call__(self):
        return [self.state["legacy"].normal(), np.random.Generator(self.state["philox"]).random()]


def test_generators_are_found_wherever_they_are_held():
    def make():
        closed, bound = random.Random(), np.random.default_rng().random

        class Part:
            shared = np.random.Generator(np.random.SFC64())

            def __init__(self):
                self.module = torch.nn.Sequential(torch.nn.Identity())
                self.module[0].rng = np.random.RandomState(np.random.PCG64())
                self.steps = [Transform(), lambda: [closed.random(), bound()]]

            def __len__(self):
                return 1

            def __getitem__(self, index):
                draws = [self.shared.random(), RNG.random(), self.module[0].rng.normal()]
                return index, np.array(draws + [n for step in self.steps for n in step()])

        return data.ConcatDataset([Part() for _ in range(40)])

    seen = epochs(make())
    assert epochs(make(), num_workers=2) == seen
    assert len(set(draws_of(seen))) == 2 * 40 * 7


def test_wrappers_hide_no_sample_from_seeding():
    class Columns(data.StackDataset):
        pass

    def make():
        noise = Computed(9, lambda index: torch.rand(()))
        return data.Subset(Columns(noise, data.Subset(noise, range(9))), range(8))

    assert epochs(make(), batch_size=None) == epochs(make(), batch_size=5) == epochs(make())


def test_getitems_and_collate_fn_are_seeded_for_each_batch():
    class Batched(Noisy):
        def __getitems__(self, indices):
            return [random.random() for _ in indices]

    def run(workers):
        options = {"num_workers": workers, "collate_fn": lambda batch: [*batch, np.random.rand()]}
        return [n for batch in stoker.DataLoader(Batched(), 2, seed=0, **options) for n in batch]

    assert run(0) == run(2)
    assert len(set(run(0))) == 11


def test_a_sampler_is_iterated_once_an_epoch_under_its_own_generators():
    class Lazy:
        calls = 0

        def __iter__(self):
            self.calls += 1
            return (int(np.random.randint(50) + torch.randint(50, ())) for _ in range(12))

    seen = epochs(Noisy(100), sampler=(sampler := Lazy()), num_workers=2)
    assert sampler.calls == 2
    assert seen[0] != seen[1]
    assert epochs(Noisy(100), sampler=Lazy(), batch_size=5) == seen


@pytest.mark.parametrize(
    "make",
    [
        lambda g: data.RandomSampler(range(30), True, 50, g),
        lambda g: data.RandomSampler(range(30), False, 70, g),
        lambda g: data.WeightedRandomSampler([1] * 30, 30, generator=g),
        lambda g: data.SubsetRandomSampler(range(30), g),
    ],
)
def test_torchs_samplers_follow_the_seed_and_their_generators_seed(make):
    runs = [epochs(Noisy(30), sampler=make(torch.Generator().manual_seed(n))) for n in (1, 1, 2)]
    orders = [[index for index, _ in epoch] for run in runs for epoch in run]
    assert orders[:2] == orders[2:4]
    assert len(set(map(tuple, orders))) == 4
    assert epochs(Noisy(30), sampler=make(None)) == epochs(Noisy(30), sampler=make(None))


def test_epochs_advance_unless_they_are_set():
    def order(epoch):
        (sampler := data.DistributedSampler(range(30), 2, 1)).set_epoch(epoch)
        return list(sampler)

    sampler = data.DistributedSampler(range(30), 2, 1)
    loader = stoker.DataLoader(range(30), None, sampler=sampler, seed=0)
    assert [list(loader), list(loader)] == [order(0), order(1)]
    for setter in (sampler.set_epoch, loader.set_epoch):
        for epoch in (1, 1, 7):
            setter(epoch)
            assert list(loader) == order(epoch)
        assert list(loader) == order(8)

    loader = stoker.DataLoader(Noisy(), 2, True, seed=0)
    first, twin, second = list(loader), copy.deepcopy(loader), list(loader)
    loader.set_epoch(0)
    assert_same([list(loader), list(twin)], [first, second])


def test_a_sampler_of_ones_own_is_told_the_epoch():
    class Own:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield from (self.epoch for _ in range(2))

    loader = stoker.DataLoader(range(9), None, sampler=Own(), seed=0)
    assert [list(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_a_trillion_samples_start_and_resume_at_once():
    def make():
        return stoker.DataLoader(range(10**12), 1000, shuffle=True, seed=0)

    first = next(batches := iter(loader := make()))
    assert len(first.unique()) == 1000
    assert 0.45e12 < first.double().mean() < 0.55e12
    (resumed := make()).load_state_dict(loader.state_dict())
    assert_same(next(iter(resumed)), next(batches))


def test_streams_are_seeded_for_each_sample():
    def make():
        noisy = Noisy(held=True)
        return Stream(lambda worker: (noisy[index] for index in share(8)))

    seen = epochs(make(), num_workers=2)
    assert len(set(draws_of(seen))) == 2 * 13 * 6
    assert epochs(make(), num_workers=2, persistent_workers=True) == seen
    assert epochs(make(), num_workers=1) == epochs(make(), batch_size=None)


def test_a_stream_that_shuffles_and_then_splits_itself_loses_nothing():
    class Shuffled(data.IterableDataset):
        rng = np.random.default_rng(0)

        def __iter__(self):
            info = data.get_worker_info()
            yield from self.rng.permutation(30)[info.id :: info.num_workers]

    loader = stoker.DataLoader(Shuffled(), 4, num_workers=3, seed=0)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))


def test_a_free_worker_takes_the_batches_behind_a_slow_one():
    done = multiprocessing.Semaphore(0)

    def sample(index):
        if index == 0:
            return all(done.acquire(timeout=20) for _ in range(5))
        return done.release() is None

    options = {"num_workers": 2, "prefetch_factor": 3, "seed": 0}
    assert list(stoker.DataLoader(Computed(9, sample), None, **options)) == [True] * 9
    assert done.get_value() == 3, "a sample was fetched twice"


@pytest.mark.parametrize("size", [0, 3, 25])
def test_without_padding_each_sample_comes_once(size):
    samplers = [stoker.DistributedSampler(range(size), 8, r, False, pad=False) for r in range(8)]
    shares = [list(stoker.DataLoader(range(size), None, sampler=s)) for s in samplers]
    assert sorted(index for share in shares for index in share) == list(range(size))
    assert list(map(len, samplers)) == list(map(len, shares))


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"seed": 1.5}, TypeError),
        ({"seed": True}, TypeError),
        ({"skip_errors": True}, TypeError),
        ({"skip_errors": -1}, ValueError),
    ],
)
def test_bad_options_are_named(option, error):
    with pytest.raises(error, match=f"{next(iter(option))} should be"):
        stoker.DataLoader(range(4), **option)


def test_a_streams_own_generator_is_seeded_for_each_sample_unless_it_splits():
    class Endless(data.IterableDataset):
        def __init__(self, splits):
            self.rng, self.splits = random.Random(), splits

        def __iter__(self):
            for _ in range(4):
                draws = [self.rng.random() for _ in range(4)]
                yield from draws[data.get_worker_info().id :: 2] if self.splits else draws[:1]

    def run(splits):
        return list(stoker.DataLoader(Endless(splits), None, num_workers=2, seed=0))

    assert run(True) == run(True)
    assert len(set(run(True))) == 16
    # The first is drawn before it is known that the stream does not split itself.
    assert len(set(run(False)[1:])) == 7


def test_a_generator_that_is_made_too_late_is_warned_of():
    def sample(index):
        return vars(dataset).setdefault("rng", random.Random(0)).random()

    dataset = Computed(4, sample)
    with pytest.warns(stoker.DataWarning, match=r"dataset\.rng was made while samples were read"):
        list(stoker.DataLoader(dataset, seed=0, num_workers=1))
