"""After any batch, a new loader goes on as the first would have."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import stoker
from tests.helpers import Computed, Stream, assert_same, seed_everything
from tests.resuming import (
    Counting,
    Noisy,
    Rewinding,
    SkippingOnce,
    Walker,
    WithIterator,
    as_stream,
    assert_resumes,
    share,
    stored,
)


class Shuffler:
    def __init__(self, size, own=False):
        self.size, self.rng = size, np.random.default_rng() if own else np.random

    def __iter__(self):
        return iter(self.rng.permutation(self.size))


def generator():
    return torch.Generator().manual_seed(5)


SAMPLERS = {
    "in order": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": generator()},
    "replacement": lambda n: {"sampler": data.RandomSampler(range(n), True)},
    "draws on": lambda n: {"sampler": data.RandomSampler(range(n), True, 9 * n, generator())},
    "passes": lambda n: {"sampler": data.RandomSampler(range(n), False, 2 * n + 1, generator())},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n)},
    "subset": lambda n: {"sampler": stoker.SubsetRandomSampler(range(n))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(2 * n), 2, 1)},
    "own": lambda n: {"sampler": Shuffler(n)},
    "own generator": lambda n: {"sampler": Shuffler(n, own=True)},
    "rewinding": lambda n: {"sampler": Rewinding(lambda: range(n))},
    "skipping once": lambda n: {"sampler": SkippingOnce(lambda: np.arange(n))},
    "iterator": lambda n: {"sampler": WithIterator(lambda: range(n))},
}
SEEDS = pytest.mark.parametrize("seed", [None, 3])
WORKERS = {
    "none": {},
    "new": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1},
}


@SEEDS
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.slow
def test_every_position_of_every_sampler(sampler, workers, seed):
    for size, batch_size, drop_last in (
        (7, 2, False),
        (7, 2, True),
        (6, 2, False),
        (3, None, False),
    ):
        check_every_position(sampler, size, batch_size, drop_last, seed, workers)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    sampler=st.sampled_from(list(SAMPLERS)),
    size=st.integers(7, 20),
    batch_size=st.sampled_from([None, 1, 2, 3]),
    drop_last=st.booleans(),
    seed=st.sampled_from([None, 3]),
    workers=st.sampled_from(list(WORKERS)),
)
def test_every_position_of_any_epoch(sampler, size, batch_size, drop_last, seed, workers):
    check_every_position(sampler, size, batch_size, drop_last, seed, workers)


def check_every_position(sampler, size, batch_size, drop_last, seed, workers):
    if sampler == "draws on":
        batch_size = 10
    if batch_size is None:
        workers = "none"
    # A plan stands in for the workers, which keeps this quick.
    rows = data.TensorDataset(torch.arange(2 * size))

    def make():
        dataset = Noisy(2 * size, held=True) if workers == "none" else rows
        options = SAMPLERS[sampler](size) | WORKERS[workers]
        drops = drop_last and batch_size is not None
        return stoker.DataLoader(dataset, batch_size, drop_last=drops, seed=seed, **options)

    assert_resumes(make)


@pytest.mark.filterwarnings("ignore:Each worker draws from its own copy")
@SEEDS
@pytest.mark.parametrize("workers", ["new", "persistent"])
@pytest.mark.slow
def test_worker_processes_and_all_their_generators(workers, seed):
    options = WORKERS[workers] | {"shuffle": True, "seed": seed}
    assert_resumes(lambda: stoker.DataLoader(Noisy(held=True), 2, **options))


@SEEDS
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.slow
def test_a_dataset_with_a_state_is_asked(workers, seed):
    def make():
        return stoker.DataLoader(
            data.Subset(Counting(), range(5)), 2, seed=seed, **WORKERS[workers]
        )

    assert_resumes(make)


@SEEDS
def test_batches_by_length(seed):
    def make():
        batches = stoker.LengthBatchSampler(range(9), batch_size=2)
        return stoker.DataLoader(Noisy(9), batch_sampler=batches, seed=seed)

    assert_resumes(make, epochs=3)


@SEEDS
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", [Rewinding, SkippingOnce, WithIterator])
@pytest.mark.slow
def test_streams_with_a_state_are_asked(kind, workers, seed):
    assert_resumes(lambda: stoker.DataLoader(as_stream(kind, 5), 2, seed=seed, **WORKERS[workers]))


@SEEDS
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.slow
def test_any_other_stream_is_replayed_with_a_warning(workers, seed):
    def samples(worker):
        return map(Noisy().__getitem__, random.sample(share(5), len(share(5))))

    with pytest.warns(stoker.DataWarning, match="Stream is replayed to its place"):
        assert_resumes(lambda: stoker.DataLoader(Stream(samples), 2, seed=seed, **WORKERS[workers]))


@SEEDS
@pytest.mark.parametrize("sampler", ["shuffle", "rewinding", "subset"])
def test_out_of_order_each_remaining_sample_comes_once(sampler, seed):
    calls, release = multiprocessing.Value("i"), multiprocessing.Event()

    def sample(index):
        with calls.get_lock():
            calls.value += 1
            is_first = calls.value == 1
        assert not is_first or release.wait(20)
        return index

    def make():
        options = SAMPLERS[sampler](20) | {"seed": seed, "in_order": False, "num_workers": 2}
        return stoker.DataLoader(Computed(20, sample), 2, **options)

    with make() as loader:
        seen = list(itertools.islice(batches := iter(loader), 4))
        state = stored(loader.state_dict())
        release.set()
        del batches
    (resumed := make()).load_state_dict(state)
    assert sorted(torch.cat([*seen, *resumed]).tolist()) == list(range(20))


def saved_after(count, make):
    """A state, and the rest of its epoch."""
    seed_everything(0)
    batches = iter(loader := make())
    assert len(list(itertools.islice(batches, count))) == count
    state = stored(loader.state_dict())
    rest = list(batches)
    seed_everything(1)
    return state, rest


def test_nothing_is_fetched_again():
    fetched = []

    def make():
        return stoker.DataLoader(Computed(20, lambda i: fetched.append(i) or i), 2, shuffle=True)

    state, rest = saved_after(7, make)
    fetched.clear()
    (loader := make()).load_state_dict(state)
    assert_same(list(loader), rest)
    assert fetched == torch.cat(rest).tolist()


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("before", ["iter", "iter twice after", "an epoch", "some batches"])
def test_whenever_it_is_loaded_the_next_batch_follows_it(workers, before):
    def make():
        return stoker.DataLoader(Noisy(), 2, shuffle=True, **WORKERS[workers])

    state, rest = saved_after(2, make)
    batches = iter(loader := make())
    list(itertools.islice(batches, {"an epoch": 9, "some batches": 1}.get(before, 0)))
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    if before == "iter twice after":
        iter(loader)
    assert_same(list(batches if before in ("iter", "some batches") else loader), rest)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_state_saved_before_the_first_batch_or_after_a_break(workers):
    def make():
        return stoker.DataLoader(
            Noisy(), 2, sampler=SkippingOnce(lambda: range(7)), **WORKERS[workers]
        )

    state, rest = saved_after(0, make)
    (loader := make()).load_state_dict(state)
    for _ in loader:
        break
    (resumed := make()).load_state_dict(loader.state_dict())
    assert_same(list(resumed), rest[1:])


def test_the_state_follows_the_loop_and_not_a_look_at_a_batch():
    def make():
        return stoker.DataLoader(Noisy(), 2, shuffle=True, seed=0)

    batches = iter(loader := make())
    next(batches), next(iter(loader)), next(batches)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert_same([list(resumed), list(resumed)], [list(batches), list(loader)])


@SEEDS
@pytest.mark.parametrize("on", ["loader", "sampler"])
def test_asking_for_a_later_epoch_gives_that_one_whole(seed, on):
    def make():
        sampler = data.DistributedSampler(range(12), 2, 0)
        return stoker.DataLoader(range(12), 2, sampler=sampler, seed=seed)

    state, rest = saved_after(1, make)
    for epoch in (0, 1):
        (loader := make()).load_state_dict(state)
        (loader if on == "loader" else loader.sampler).set_epoch(epoch)
        (fresh := make()).set_epoch(epoch)
        assert_same(list(loader), list(fresh) if epoch else rest)


def test_a_replayed_sampler_that_gives_other_indices_is_an_error():
    state, _ = saved_after(2, lambda: stoker.DataLoader(range(9), 2, sampler=list(range(9))))
    loader = stoker.DataLoader(range(9), 2, sampler=[0, 1, 3, 2, 4, 5, 6, 7, 8])
    loader.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(stoker.StateError, match="a list, gave other indices in its first 2"):
            iter(loader)


def test_indices_of_any_type_are_checked_and_not_stored():
    def make(last="c"):
        keys = [("a", 1), ("b", 2.5), (last, None), ("d", 4)]
        return stoker.DataLoader(Computed(4, str), sampler=keys, num_workers=1)

    state, rest = saved_after(1, make)
    (loader := make()).load_state_dict(state)
    assert list(loader) == rest
    (loader := make("x")).load_state_dict(state)
    with pytest.raises(stoker.StateError, match="other indices"):
        list(loader)


def test_a_state_dict_that_fails_harms_only_saving():
    class Unsaveable(Counting):
        def state_dict(self):
            raise NotImplementedError("not yet")

    batches = iter(loader := stoker.DataLoader(Unsaveable(), num_workers=1))
    next(batches)
    with pytest.raises(stoker.StateError, match="failed in worker 0: NotImplementedError: not yet"):
        loader.state_dict()
    assert len(list(batches)) == 6


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datapipe(workers):
    def make():
        pipe = data.datapipes.iter.IterableWrapper(range(8)).shuffle().sharding_filter()
        return stoker.DataLoader(pipe, 2, num_workers=workers)

    with pytest.warns(stoker.DataWarning, match="replayed"):
        assert_resumes(make)


def test_spawned_workers():
    def make():
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "shuffle": True}
        return stoker.DataLoader(Counting(), 2, **options)

    state, rest = saved_after(2, make)
    (loader := make()).load_state_dict(state)
    assert_same(list(loader), rest)


class OwnIterator(Walker):
    """Its `__iter__` rewinds it."""

    def __init__(self, items):
        self.items, self.place = list(items()), 0

    def __iter__(self):
        self.place = 0
        return self

    def make(self, item):
        return item


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_or_sampler_that_is_its_own_iterator(workers):
    assert_resumes(lambda: stoker.DataLoader(as_stream(OwnIterator), 2, num_workers=workers))

    def make():
        sampler = OwnIterator(lambda: range(7))
        return stoker.DataLoader(
            torch.arange(7), 2, sampler=sampler, drop_last=True, num_workers=workers
        )

    assert_resumes(make)


class Epochal(Counting):
    def set_epoch(self, epoch):
        self.size, self.rng = 7, random.Random(epoch)

    def __getitem__(self, index):
        return *super().__getitem__(index), self.rng.random()


CARRIED = {
    "workers": lambda: {"dataset": Noisy(), "shuffle": True, **WORKERS["persistent"]},
    "generator": lambda: {"dataset": Noisy(), "shuffle": True, "generator": generator()},
    "sampler": lambda: {"dataset": Noisy(), "sampler": Rewinding(lambda: range(7))},
    "lengths": lambda: {
        "dataset": Noisy(),
        "batch_size": 1,
        "batch_sampler": stoker.LengthBatchSampler(range(7), batch_size=2),
    },
    "dataset": lambda: {"dataset": Epochal()},
    "stream": lambda: {"dataset": as_stream(Rewinding)},
}


@pytest.mark.parametrize("name", CARRIED)
@pytest.mark.parametrize("ending", ["runs out", "is left", "is resumed"])
def test_set_epoch_after_loading_does_what_it_did_in_the_unbroken_run(name, ending):
    def make():
        return stoker.DataLoader(**{"batch_size": 2} | CARRIED[name]())

    (loader := make()).set_epoch(4)
    batches = iter(loader)
    list(itertools.islice(batches, 4 if ending == "runs out" else 2))
    state, expected = loader.state_dict(), [] if ending == "is left" else list(batches)
    del batches
    loader.set_epoch(5)
    expected += loader
    (resumed := make()).load_state_dict(state)
    seen = (resumed.set_epoch(4) or list(resumed)) if ending == "is resumed" else []
    resumed.set_epoch(5)
    assert_same([*seen, *resumed], expected)


def test_a_state_saved_before_a_later_epochs_first_batch():
    for options in (
        lambda: {"dataset": range(7), "sampler": SkippingOnce(lambda: range(7))},
        lambda: {"dataset": as_stream(SkippingOnce, sample=int)},
    ):
        list(loader := stoker.DataLoader(**options()))
        batches = iter(loader)
        (resumed := stoker.DataLoader(**options())).load_state_dict(loader.state_dict())
        assert list(resumed) == list(batches) == list(range(7))


def test_the_main_process_s_own_copy_of_the_dataset_is_restored():
    (loader := stoker.DataLoader(Counting(), 2, num_workers=2)).dataset.calls += 100
    next(batches := iter(loader))
    (resumed := stoker.DataLoader(Counting(), 2, num_workers=2)).load_state_dict(
        loader.state_dict()
    )
    assert [batch[2].tolist() for batch in resumed] == [batch[2].tolist() for batch in batches]


def test_what_cannot_be_exact_is_warned_of():
    class CountsPasses(SkippingOnce):
        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    list(loader := stoker.DataLoader(as_stream(CountsPasses)))
    with pytest.warns(stoker.DataWarning, match="CountsPasses was saved at its end"):
        loader.load_state_dict(loader.state_dict())
    with stoker.DataLoader(as_stream(SkippingOnce), **WORKERS["persistent"]) as loader:
        next(iter(loader)), next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        with pytest.warns(stoker.DataWarning, match="earlier epoch, which was abandoned"):
            iter(loader)
