"""Generators that a dataset holds are found, seeded and restored, wherever and however many."""

import enum
import itertools
import multiprocessing
import os
import random
import types
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.randomness import mt19937
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.sampling import sampler_info
from tests.helpers import Computed, Stream, assert_same, with_fork
from tests.loader.test_recovery import dying_at
from tests.loader.test_states import midway
from tests.resuming import Counting, Rewinding, as_stream, assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:Each worker draws from its own copy")


class Jitter:
    def __init__(self, seed=None):
        self.rng = random.Random(seed)

    def __call__(self, value):
        return value + self.rng.random()


JITTER, RNG = Jitter(), random.Random()


def helper():
    return [RNG.random() for _ in range(1)]


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class ReadsGlobals:
    def __getitem__(self, index):
        return self.augment(index)

    def augment(self, value):
        return JITTER(value), helper()


LIBRARY = types.ModuleType("users_library")
exec("import random\nrng, other = random.Random(), random.Random()", vars(LIBRARY))
exec("def noise(): return rng.random()", vars(LIBRARY))
imported, CONFIG, STEPS = LIBRARY.noise, Holder(rng=random.Random()), {"train": Jitter()}


def reads_further(index):
    return imported(), LIBRARY.other.random(), CONFIG.rng.random(), STEPS["train"](index)


def frozen_distribution():
    (normal := pytest.importorskip("scipy.stats").norm()).random_state = np.random.default_rng()
    return Holder(normal=normal)


def tree(depth):
    return [tree(depth - 1) for _ in range(20)] if depth else Holder()


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (
            lambda: Holder(records=[UserDict(x=[n]) for n in range(60_000)], jitter=Jitter()),
            [".jitter.rng"],
        ),
        (
            lambda: Holder(index=tree(4), steps=[[[[[Jitter()]]]]]),
            [".steps[0][0][0][0][0].rng"],
        ),
        (
            lambda: data.ConcatDataset(
                [Computed(1, Jitter() if n == 1500 else int) for n in range(2000)]
            ),
            [".datasets[1500].sample.rng"],
        ),
        (
            lambda: Holder(clips=[Holder(rng=random.Random()) for _ in range(40)]),
            [f".clips[{n}].rng" for n in range(40)],
        ),
        (
            lambda: Holder(by_split={enum.Enum("Split", "train").train: Jitter()}),
            [".by_split[#0].rng"],
        ),
        (ReadsGlobals, [".JITTER.rng", ".helper.RNG"]),
        (
            lambda: reads_further,
            [".imported.rng", ".CONFIG.rng", ".STEPS['train'].rng", ".LIBRARY.other"],
        ),
        (
            lambda: Holder(options=dict.fromkeys(map(str, range(40)), 0) | {"step": Jitter()}),
            [".options['step'].rng"],
        ),
        (lambda: Holder(steps=[(0.5, abs)] * 39 + [(0.5, Jitter())]), [".steps[39][1].rng"]),
        (frozen_distribution, [".normal.dist._random_state"]),
    ],
)
def test_where_they_are_found(make, names):
    assert set(DiscoveredGenerators(dataset=make())) == {f"dataset{name}" for name in names}


def test_one_that_is_replaced_between_epochs_is_seeded():
    def second_epoch():
        list(loader := stoker.DataLoader(dataset := Computed(4, Jitter()), seed=0))
        dataset.sample = Jitter()
        return list(loader)

    assert_same(second_epoch(), second_epoch())


class Lazy:
    """Makes its generator at the call with the number `at`, or anew in each process."""

    def __init__(self, at=0, seed=1, in_each_process=False):
        self.at, self.seed = at, seed
        self.generator = torch.Generator() if in_each_process else None
        self.process = None

    def __call__(self, batch):
        batch = torch.tensor(batch)
        if batch[0] < self.at and self.process is None:
            return batch
        if self.process != os.getpid():
            self.process, self.generator = os.getpid(), torch.Generator()
            self.generator.manual_seed(self.seed) if self.seed else self.generator.seed()
        return batch + torch.rand(batch.shape, generator=self.generator)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_one_that_is_made_at_first_use_resumes_exactly(options):
    assert_resumes(lambda: stoker.DataLoader(range(8), 2, collate_fn=Lazy(), **options))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lazy", [{"at": 6}, {"seed": None}, {"in_each_process": True}], ids=str)
def test_one_that_is_made_later_or_replaced(lazy, workers):
    def make():
        return stoker.DataLoader(range(16), 2, collate_fn=Lazy(**lazy), num_workers=workers)

    _, state, batches = midway(make(), 5)
    (resumed := make()).load_state_dict(state)
    assert_same(list(resumed), list(batches))


@pytest.mark.filterwarnings("ignore:.*was replaced")
def test_a_replacement_worker_restores_one_that_was_made_at_first_use():
    def run(dataset):
        return list(stoker.DataLoader(dataset, 2, collate_fn=Lazy(), num_workers=1))

    assert_same(run(dying_at(7, times=1)), run(range(12)))


def test_one_that_cannot_be_restored_is_warned_of():
    def make(dataset):
        return stoker.DataLoader(dataset, 2, collate_fn=Lazy(seed=None))

    for dataset in (range(4), Stream(lambda _: range(4))):
        list(loader := make(dataset))
        (resumed := make(dataset)).load_state_dict(loader.state_dict())
        with pytest.warns(stoker.DataWarning, match=r"collate_fn\.generator is made at first use"):
            list(resumed)


@pytest.mark.filterwarnings("ignore:.*is replayed to its place")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_replay_makes_it_again(workers):
    def make():
        return stoker.DataLoader(
            Stream(lambda _: range(12)), 2, collate_fn=Lazy(), num_workers=workers
        )

    _, state, batches = midway(make(), 3)
    (resumed := make()).load_state_dict(state)
    assert_same(list(resumed), list(batches))


def test_under_a_seed_one_that_is_made_after_some_batches_is_warned_of():
    with pytest.warns(stoker.DataWarning, match=r"collate_fn\.generator was made while"):
        list(stoker.DataLoader(range(16), 2, collate_fn=Lazy(at=6), seed=0))


def parts(count, size=2):
    shared = Jitter()
    return data.ConcatDataset(
        [Computed(size, shared if n % 3 == 2 else Jitter()) for n in range(count)]
    )


class Opaque(data.ConcatDataset):
    """Stoker cannot know which part its samples come from."""


@pytest.mark.parametrize("workers", [0, with_fork(2)])
def test_a_sample_seeds_only_its_parts_generators_and_gets_the_same_draws(workers, monkeypatch):
    def run(dataset):
        loader = stoker.DataLoader(dataset, 7, True, collate_fn=list, seed=0, num_workers=workers)
        return list(loader)

    expected = run(Opaque(parts(60).datasets))
    seedings, begin = multiprocessing.Value("i"), mt19937._DirectPython._begin

    def counted(self, words):
        with seedings.get_lock():
            seedings.value += 1
        begin(self, words)

    monkeypatch.setattr(mt19937._DirectPython, "_begin", counted)
    assert run(parts(60)) == expected
    assert 120 < seedings.value < 3 * 120


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", ["many generators", "large state", "stream"])
@pytest.mark.slow
def test_what_is_too_costly_to_read_for_each_batch_is_redone(kind, persistent):
    class Large(Counting):
        def state_dict(self):
            return super().state_dict() | {"table": np.zeros(10**7)}

    def make():
        if kind == "stream":
            jitters = [Jitter() for _ in range(20)]
            dataset = as_stream(Rewinding, 12, lambda n: jitters[n % 20](n))
            dataset.jitters = jitters
        else:
            dataset = parts(3000, 1) if kind == "many generators" else Large(12)
        sampler = None if kind == "stream" else [0, 1, 2, 0, 1, 2, 0, 2]
        return stoker.DataLoader(
            dataset, 2, sampler=sampler, num_workers=1, persistent_workers=persistent
        )

    with make() as loader:
        list(loader)
        list(itertools.islice(batches := iter(loader), 3))
        state = loader.state_dict()
        expected = [list(batches), list(loader)]
    (worker,) = state["state"][1]["marks"]
    assert (
        worker["batches"] > worker["snapshot"]["batches"] if kind == "stream" else worker["steps"]
    )
    with make() as resumed:
        resumed.load_state_dict(state)
        assert_same([list(resumed), list(resumed)], expected)


class Share:
    def __init__(self, names, share):
        vars(self).update(zip(names, (share, 2), strict=True))

    def __iter__(self):
        return iter(range(4))


class StreamShare(Share, data.IterableDataset):
    def __iter__(self):
        return (random.random() for _ in range(4))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda share: {"sampler": Share(("rank", "num_replicas"), share)},
        lambda share: {"sampler": Share(("data_parallel_rank", "data_parallel_size"), share)},
        lambda share: {
            "batch_sampler": stoker.LengthBatchSampler(
                [1] * 4, 1, num_replicas=share + 1, rank=share
            )
        },
        lambda share: {"dataset": StreamShare(("rank", "world_size"), share)},
    ],
)
def test_under_a_seed_the_draws_go_by_a_ranks_share(arguments, monkeypatch):
    def draws(rank, share):
        monkeypatch.setattr(stoker.sampling.sampler_info, "group_rank_and_world", lambda: (rank, 4))
        dataset = Computed(4, lambda _: random.random())
        return [
            float(b) for b in stoker.DataLoader(**{"dataset": dataset} | arguments(share), seed=0)
        ]

    assert draws(0, 0) == draws(1, 0)
    assert draws(2, 1) == draws(3, 1)
    assert not set(draws(0, 0)) & set(draws(2, 1))


def test_batches_that_are_redone_under_another_shared_value_are_reported():
    class Part(Jitter):
        def __call__(self, value):
            return super().__call__(value) if is_on.item() else float(value)

    def make():
        parts = [Computed(40, Part(seed)) for seed in range(20)]
        return stoker.DataLoader(data.ConcatDataset(parts), 8, num_workers=1)

    is_on = torch.tensor(False).share_memory_()
    # By then a snapshot is due only once in many batches.
    state = next(
        s for n in (30, 31) if (s := midway(make(), n)[1])["state"][1]["marks"][0]["steps"]
    )
    is_on.fill_(True)
    (resumed := make()).load_state_dict(state)
    with pytest.warns(stoker.DataWarning, match="restored from an earlier batch"):
        list(resumed)


def test_a_stream_that_learns_its_rank_as_it_runs_has_no_peers(monkeypatch):
    class Late(data.IterableDataset):
        def __init__(self):
            self.rank, self.world_size = 0, 1

        def __iter__(self):
            self.rank, self.world_size = sampler_info.group_rank_and_world()
            yield torch.rand(())

    def draw_of(rank):
        monkeypatch.setattr(sampler_info, "group_rank_and_world", lambda: (rank, 2))
        return next(iter(stoker.DataLoader(Late(), seed=0))).item()

    assert draw_of(0) == draw_of(0) != draw_of(1)
