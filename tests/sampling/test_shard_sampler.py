"""`ShardSampler`'s order, its mixing, and resuming it."""

import itertools
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import ConcatDataset, ShardSampler
from stoker.sampling.blocks import BlockDataset
from stoker.sampling.mixing import Mixture
from stoker.sampling.shard_order import ShardOrder

SIZES = st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(any)


class Blocks(BlockDataset):
    """Its samples are its indices, in blocks of the given sizes."""

    _contents = None

    def __init__(self, sizes):
        self.ends = np.cumsum(sizes)
        self._layout = self

    def indices(self, rows):
        return rows

    def expect(self, now, later):
        pass

    def __len__(self):
        return int(self.ends[-1])

    def __getitem__(self, index):
        return index


def shares(dataset, ranks, **options):
    return [
        list(ShardSampler(dataset, num_replicas=ranks, rank=r, **options)) for r in range(ranks)
    ]


@settings(max_examples=50)
@given(
    parts=st.lists(st.tuples(SIZES, st.integers(1, 9)), min_size=1, max_size=3),
    is_mixed=st.booleans(),
    total=st.none() | st.integers(1, 300),
    window=st.integers(1, 6),
    ranks=st.sampled_from([2, 3, 4, 6]),
)
def test_each_step_has_the_same_samples_on_any_ranks(parts, is_mixed, total, window, ranks):
    dataset = ConcatDataset([Blocks(sizes) for sizes, _ in parts])
    weights = [weight for _, weight in parts] if is_mixed else None
    options = {"weights": weights, "num_samples": total, "window": window}
    (whole,) = shares(dataset, 1, **options)
    assert len(whole) == (total or len(dataset))
    split = shares(dataset, ranks, **options)
    together = [index for row in zip(*split, strict=True) for index in row]
    assert len(split[0]) == len(ShardSampler(dataset, num_replicas=ranks, rank=0, **options))
    assert together[: len(whole)] == whole
    assert set(together[len(whole) :]) <= set(whole[len(whole) // ranks * ranks :])

    # Each pass over a part has every one of its rows once.
    edges = [0, *dataset.cumulative_sizes] if is_mixed else [0, len(dataset)]
    for start, stop in itertools.pairwise(edges):
        own = [index for index in whole if start <= index < stop]
        for first in range(0, len(own), stop - start):
            assert len(set(turn := own[first : first + stop - start])) == len(turn)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6))
def test_any_run_of_positions_is_in_proportion(weights):
    mixture = Mixture(weights)
    for part, weight in enumerate(weights):
        positions = range(2 * sum(weights))
        excess = [mixture.draws_before(part, p) * sum(weights) - p * weight for p in positions]
        assert max(map(abs, excess)) < sum(weights)
        assert max(excess) - min(excess) < sum(weights) * (1 if len(weights) == 2 else 2)


@pytest.mark.parametrize("weights", [(0.7, 0.3), (0.5, 0, 0.3, 0.2), (np.pi, np.e), (1, 1e-4)])
def test_every_global_batch_is_in_proportion(weights):
    dataset = ConcatDataset([range(1000)] * len(weights))
    order = np.array(list(ShardSampler(dataset, weights=weights, num_samples=19_200)))
    for size, (part, weight) in itertools.product((8, 10, 32, 96), enumerate(weights)):
        counts = (order.reshape(-1, size) // 1000 == part).sum(1)
        assert np.abs(counts - size * weight / sum(weights)).max() < 1
        assert counts.any() == bool(weight)


def test_each_seed_epoch_and_pass_has_its_own_order():
    sampler = ShardSampler(Blocks([10] * 8), num_samples=160, window=2)
    orders = [list(sampler), list(ShardSampler(sampler.dataset, num_samples=160, seed=1, window=2))]
    assert list(pickle.loads(pickle.dumps(sampler))) == orders[0]
    sampler.set_epoch(1)
    passes = [order[first : first + 80] for order in (*orders, list(sampler)) for first in (0, 80)]
    assert len({tuple(index // 10 for index in each) for each in passes}) == 6
    assert len({tuple(index for index in each if index < 10) for each in passes}) == 6


def test_the_order_that_saved_states_rest_on_is_unchanged():
    dataset = ConcatDataset([Blocks([7, 0, 30, 11] * 9), range(5000), range(3)])
    sampler = ShardSampler(dataset, weights=[np.pi, 2, 1], num_samples=9000, seed=3, window=4)
    assert zlib.crc32(np.array(list(sampler), "<i8")) == 2117416475


@pytest.mark.parametrize("wrap", [None, "concat", "subset"])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_a_rank_needs_only_its_share_of_a_windows_blocks(ranks, wrap):
    dataset = Blocks([101] * 64)
    if wrap == "concat":
        dataset = ConcatDataset([dataset])
    elif wrap == "subset":
        dataset, _ = stoker.random_split(dataset, [0.9, 0.1], torch.Generator().manual_seed(0))
    split = shares(dataset, ranks)
    assert {index for share in split for index in share} == set(range(len(dataset)))
    for share in split:
        blocks = [dataset[index] // 101 for index in share]
        assert len(set(blocks)) <= 64 / ranks + 5
        assert 32 / ranks <= len(set(blocks[: len(blocks) // 3])) <= 32 / ranks + 2


def test_memory_does_not_follow_the_length():
    tracemalloc.start()
    try:
        sampler = ShardSampler(range(10**9), num_samples=10**15)
        assert 0 <= next(sampler._blocks(10**15 - 1)).item() < 10**9
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def loader_of(ranks=1, rank=0, *, seed=1, workers=0, **options):
    dataset = ConcatDataset([Blocks([10] * 30), Blocks([7] * 5)])
    options = {"weights": [0.7, 0.3], "num_samples": 1203, "window": 2, **options}
    sampler = ShardSampler(dataset, num_replicas=ranks, rank=rank, **options)
    return stoker.DataLoader(dataset, 12 // ranks, sampler=sampler, num_workers=workers, seed=seed)


def steps(loaders):
    return [set(torch.cat(batches).tolist()) for batches in zip(*loaders, strict=True)]


@pytest.mark.parametrize("stop", [1, 90, 100, 101])
@pytest.mark.parametrize(("seed", "ranks"), [(1, 1), (1, 2), (1, 3), (None, 2)])
def test_rank_0s_state_resumes_without_the_order_before_it(monkeypatch, seed, ranks, stop):
    unbroken = loader_of(seed=seed)
    expected = []
    for epoch in (1, 2):
        unbroken.set_epoch(epoch)
        expected.append(steps([unbroken]))
    first = loader_of(2, seed=seed, workers=int(stop == 90))
    first.set_epoch(1)
    list(itertools.islice(first, stop))
    state = first.state_dict()
    first.close()

    dealt = []
    deal = ShardOrder._deal
    monkeypatch.setattr(ShardOrder, "_deal", lambda *given: dealt.append(1) or deal(*given))
    loaders = [loader_of(ranks, r, seed=seed, workers=first.num_workers) for r in range(ranks)]
    for loader in loaders:
        loader.load_state_dict(state)
    assert steps(loaders) == expected[0][stop:]
    assert len(dealt) <= ranks * (110 - stop)
    for loader in loaders if seed is None else ():
        loader.set_epoch(2)
    assert steps(loaders) == expected[1]


@pytest.mark.parametrize("change", [{"window": 3}, {"weights": [1, 1]}, {"num_samples": 99}])
def test_a_state_does_not_fit_another_order(change):
    next(iter(loader := loader_of()))
    with pytest.raises(stoker.StateError, match=next(iter(change))):
        loader_of(**change).load_state_dict(loader.state_dict())


def test_a_forgotten_set_epoch_is_reported():
    list(loader := loader_of(seed=None))
    with pytest.warns(stoker.DataWarning, match="set_epoch"):
        list(loader)


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (range(3), {"weights": [1]}, "parts of a ConcatDataset"),
        (ConcatDataset([range(3)]), {"weights": [1, 1]}, "2 weights.* 1 parts"),
        (ConcatDataset([range(3)]), {"weights": [float("nan")]}, "finite"),
        (ConcatDataset([range(3)]), {"weights": [0]}, "not all 0"),
        (ConcatDataset([range(3), []]), {"weights": [1, 1]}, "part 1 .* is empty"),
        (ConcatDataset([range(3)] * 2), {"weights": [1, 1e-9]}, "least that can be mixed"),
        (range(3), {"num_samples": 1e8}, "num_samples should be a positive integer"),
        (range(3), {"window": 0}, "window should be a positive integer"),
        (range(3), {"num_replicas": 2}, "Pass rank="),
        (range(3), {"num_replicas": 2, "rank": 2}, "Invalid rank"),
        ([], {"num_samples": 1}, "dataset is empty"),
    ],
)
def test_a_bad_argument_is_named(dataset, options, words):
    with pytest.raises(ValueError, match=words):
        ShardSampler(dataset, **options)
