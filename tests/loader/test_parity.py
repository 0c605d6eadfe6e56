"""The main test: any dataset with any arguments gives torch's batches and generator states."""

import collections
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import stoker
from tests.helpers import Computed, Stream, assert_parity

pytestmark = pytest.mark.parity

Pair = collections.namedtuple("Pair", "left right")


def noisy(index):
    info = data.get_worker_info()
    return {
        "index": Pair(int(index), type(index).__name__),
        "draws": (torch.rand(2), np.random.rand(3), random.random()),
        "worker": [-1] if info is None else [info.id, info.num_workers, info.seed],
    }


def faulty(index):
    if index % 5 == 3:
        raise LookupError(index)
    return torch.rand(())


class Batched(Computed):
    def __getitems__(self, indices):
        return [(self.sample(index), type(indices).__name__, len(indices)) for index in indices]


def table(size):
    return data.TensorDataset(torch.rand(size, 3), torch.arange(size))


MAPS = {
    "noisy": lambda size: Computed(size, noisy),
    "faulty": lambda size: Computed(size, faulty),
    "large": lambda size: Computed(size, lambda index: (torch.rand(3, 200, 200), int(index))),
    "getitems": lambda size: Batched(size, noisy),
    "list": lambda size: [(float(n), f"row {n}", n % 2 == 0) for n in range(size)],
    "array": lambda size: np.random.rand(size, 2),
    "table": table,
    "wide table": lambda size: data.TensorDataset(torch.rand(size, 70_000)),
    "split": lambda size: data.random_split(table(size) + table(size), [size, size])[0],
    "map pipe": lambda size: SequenceWrapper(list(range(size))),
}
STREAMS = {
    "uneven": lambda size: Stream(lambda worker: map(noisy, range(size * worker // 2 + size % 3))),
    "faulty": lambda size: Stream(lambda worker: map(faulty, range(worker, size, 2))),
    "pipe": lambda size: IterableWrapper(range(size)).shuffle().sharding_filter().map(noisy),
}


class Drawing(data.Sampler):
    """Draws when iterated and at each pull, so that any difference in timing shows."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        count = int(torch.randint(self.size + 1, ()))
        return (np.int64(np.random.randint(self.size)) for _ in range(count))


def own(seed):
    return None if seed is None else torch.Generator().manual_seed(seed)


SAMPLERS = {
    "sequential": lambda lib, n, g: lib.SequentialSampler(range(n)),
    "random": lambda lib, n, g: lib.RandomSampler(range(n), generator=g),
    "several rounds": lambda lib, n, g: lib.RandomSampler(range(n), False, 2 * n + 1, g),
    "replacement": lambda lib, n, g: lib.RandomSampler(range(n), True, 37, g),
    "subset": lambda lib, n, g: lib.SubsetRandomSampler(np.arange(-n, n, 2), g),
    "weighted": lambda lib, n, g: lib.WeightedRandomSampler(torch.rand(n), n, n % 2 == 0, g),
    "distributed": lambda lib, n, g: lib.DistributedSampler(range(n), 3, 1),
    "own": lambda lib, n, g: Drawing(n),
    "list": lambda lib, n, g: [n - 1, 0, n + 5, 0],
}


def own_collate(samples):
    return {"batch": data.default_collate(samples), "draw": torch.rand(1)}


def reseed(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    torch.rand(worker + 1)


@st.composite
def runs(draw, workers):
    """A function from `stoker` or `torch.utils.data` to fresh arguments, and where epochs stop."""
    size = draw(st.integers(1, 14))
    fixed = {"num_workers": draw(workers), "batch_size": draw(st.sampled_from([3, 1, 2, 5, None]))}
    if fixed["batch_size"]:
        fixed["drop_last"] = draw(st.booleans())
        fixed["collate_fn"] = draw(st.sampled_from([None, None, own_collate, list]))
    if fixed["num_workers"]:
        fixed["prefetch_factor"] = draw(st.sampled_from([None, 1, 3, 5]))
        fixed["persistent_workers"] = draw(st.booleans())
        fixed["worker_init_fn"] = draw(st.sampled_from([None, None, reseed]))
    is_stream = draw(st.integers(0, 3)) == 3
    kinds = STREAMS if is_stream else MAPS
    dataset = kinds[draw(st.sampled_from(list(kinds)))]
    order = None if is_stream else draw(st.sampled_from([None, "shuffle", "shuffle", *SAMPLERS]))
    grouping = draw(st.sampled_from(["sampler", "sampler", "batch_sampler", "batches as sampler"]))
    seed, shares = draw(st.sampled_from([None, 5])), draw(st.booleans())
    stops = draw(st.lists(st.none() | st.integers(0, 4), min_size=2, max_size=3))
    if is_stream and fixed.get("persistent_workers") and fixed["num_workers"] > 1:
        # Once a worker has ended, how far torch has read ahead in the others depends on timing.
        stops = [None if stop else stop for stop in stops[:-1]] + stops[-1:]
        stops = [None if stop == 0 else stop for stop in stops]

    def arguments(library):
        made = {**fixed, "dataset": dataset(size), "generator": own(seed)}
        if order == "shuffle":
            made["shuffle"] = True
        elif order is not None:
            sampler = SAMPLERS[order](library, size, made["generator"] if shares else own(seed))
            if grouping == "sampler" or not made["batch_size"]:
                return made | {"sampler": sampler}
            batches = library.BatchSampler(sampler, made.pop("batch_size"), made.pop("drop_last"))
            if grouping == "batch_sampler":
                return made | {"batch_sampler": batches}
            return made | {"sampler": batches, "batch_size": None, "collate_fn": None}
        return made

    return arguments, stops


def check(run, library, optimize):
    arguments, stops = run
    libraries = iter([data, library])
    assert_parity(lambda: arguments(next(libraries)), stops, optimize=optimize)


LIBRARIES = st.sampled_from([data, stoker])
MOSTLY = st.sampled_from([True, True, False])


@settings(max_examples=300)
@given(runs(st.just(0)), LIBRARIES, MOSTLY)
def test_without_workers(run, library, optimize):
    check(run, library, optimize)


@pytest.mark.slow
@settings(max_examples=30)
@given(runs(st.integers(1, 3)), LIBRARIES, MOSTLY)
def test_with_workers(run, library, optimize):
    check(run, library, optimize)
