"""Choosing the cursor for a sampler."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stoker._types import UserDataset, UserSampler
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators, adapt, global_generators
from stoker.randomness.seeds import derive
from stoker.sampling import builtin, orders
from stoker.sampling.array_cursors import ArrayCursor, SeekableCursor, Slicer, StreamingRandomCursor
from stoker.sampling.cursor import Cursor
from stoker.sampling.orders import Block
from stoker.sampling.permutation import Permutation
from stoker.sampling.sampler_cursor import SamplerCursor
from stoker.sampling.sampler_info import SamplerInfo
from stoker.sampling.shard_cursor import ShardCursor
from stoker.sampling.shard_sampler import sharded
from stoker.sampling.weighted import weighted


def generators_of(sampler_info: SamplerInfo, dataset: UserDataset, *, seeded: bool) -> Generators:
    """Returns the generators that a sampler's order depends on: under `seed=`, only its own."""
    _, sampler = builtin.split(sampler_info.sampler)
    order = builtin.order_of(sampler)
    found = Generators()
    if order is None and not builtin.is_subset(sampler):
        found |= DiscoveredGenerators([dataset], sampler=sampler)
        found |= {} if seeded else global_generators()
    elif not seeded and order not in (orders.sequential, orders.distributed, sharded):
        if sampler.generator in (None, torch.default_generator):
            found["torch"] = global_generators()["torch"]
        else:
            found["sampler.generator"] = adapt(sampler.generator)
    if sampler_info.epoch is not None and not seeded:
        found["epoch"] = sampler_info.epoch
    return found


def torch_cursor(sampler_info: SamplerInfo, dataset: UserDataset, *, batched: bool) -> Cursor:
    """Returns a cursor that gives torch's order, and takes torch's draws."""
    batch_sampler, sampler = builtin.split(sampler_info.sampler)
    generators = generators_of(sampler_info, dataset, seeded=False)
    if (order := builtin.order_of(sampler)) is None or (batched and batch_sampler is None):
        return SamplerCursor(sampler_info, sampler, generators, batched=batched, seed=None)
    if order is sharded:
        return ShardCursor(batch_sampler, sampler, generators)
    if order is orders.shuffled and sampler.generator is not None and not is_one_pass(sampler):
        return StreamingRandomCursor(batch_sampler, sampler, generators)
    weighted_sampler = sampler if order is weighted else None
    return ArrayCursor(batch_sampler, lambda start: order(sampler), generators, weighted_sampler)


def seeded_cursor(
    sampler_info: SamplerInfo,
    dataset: UserDataset,
    key: int,
    loader_generator: torch.Generator | None,
    *,
    batched: bool,
) -> Cursor:
    """Returns the cursor for `seed=`, whose `key` takes the place of the loader's generator."""
    batch_sampler, sampler = builtin.split(sampler_info.sampler)
    order = builtin.order_of(sampler)
    if order is not None or builtin.is_subset(sampler):
        sampler = copy.copy(sampler)
        generator: Any = getattr(sampler, "generator", None)
        if generator not in (None, loader_generator, torch.default_generator):
            key = derive(key, generator.initial_seed())  # Ranks may be told apart by it.
        sampler.generator = torch.Generator().manual_seed(key)
    if order is None or (batched and batch_sampler is None):
        generators = generators_of(sampler_info, dataset, seeded=True)
        return SamplerCursor(sampler_info, sampler, generators, batched=batched, seed=key)
    if order in (orders.distributed, sharded):
        share = functools.partial(sharded if order is sharded else _rank_share, sampler)
        return SeekableCursor(batch_sampler, share, sampler.num_replicas)
    weighted_sampler = sampler if order is weighted else None
    return SeekableCursor(batch_sampler, _blocks_from(order, sampler, key), 1, weighted_sampler)


def name_of(sampler_info: SamplerInfo) -> str:
    """Returns the sampler's class name, with the options that decide a built-in one's order."""
    sampler = builtin.split(sampler_info.sampler).sampler
    names: tuple[str, ...] = ()
    if (order := builtin.order_of(sampler)) is orders.distributed:
        names = "shuffle", "seed"
    elif order is sharded:
        names = "seed", "window"
    elif order in (orders.shuffled, weighted):
        names = "replacement", "num_samples"
    options = ", ".join(f"{name}={getattr(sampler, name)}" for name in names)
    return type(sampler).__name__ + (f"({options})" if options else "")


def extent_of(sampler_info: SamplerInfo) -> str | None:
    """Describes what a built-in sampler draws from, which need not be the loader's dataset."""
    sampler = builtin.split(sampler_info.sampler).sampler
    order = builtin.order_of(sampler)
    if order is orders.distributed:
        is_padded = getattr(sampler, "pad", True) and not sampler.drop_last
        return f"{len(sampler.dataset)} samples, drop_last={sampler.drop_last}, pad={is_padded}"
    if order is sharded:
        drawn = f"num_samples={sampler.epoch_size}, weights={sampler.weights}"
        return f"{len(sampler.dataset)} samples, {drawn}"
    if order in (orders.sequential, orders.shuffled):
        return f"{len(sampler.data_source)} samples"
    return None


def is_seekable(sampler_info: SamplerInfo) -> bool:
    """Returns whether, under `seed=`, the order can resume with other ranks or batch sizes."""
    return builtin.order_of(builtin.split(sampler_info.sampler).sampler) is not None


def is_one_pass(sampler: UserSampler) -> bool:
    """Returns whether a `RandomSampler` gives each index exactly once."""
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)


def _blocks_from(
    order: builtin.Order, sampler: UserSampler, key: int
) -> Callable[[int], Iterator[Block]]:
    if order is orders.sequential:
        return lambda start: orders.ranges(start, len(sampler.data_source), 1)
    if order is orders.shuffled and not sampler.replacement:
        return functools.partial(_permutations, len(sampler.data_source), sampler.num_samples, key)
    return functools.partial(_drawn_from, order, sampler, key)


def _drawn_from(
    order: builtin.Order, sampler: UserSampler, key: int, start: int
) -> Iterator[Block]:
    sampler.generator.manual_seed(key)
    return Slicer(order(sampler)).after(start)


def _permutations(size: int, total: int, key: int, start: int) -> Iterator[Block]:
    while start < total:
        turn, first = divmod(start, size)
        stop = min(size, first + total - start)
        yield from map(Permutation(size, derive(key, turn)).take, orders.ranges(first, stop, 1))
        start += stop - first


def _rank_share(sampler: UserSampler, start: int) -> Iterator[Block]:
    """Returns this rank's indices after `start`. The rest is padded or cut as an epoch is."""
    if start == 0:
        return orders.distributed(sampler)
    left = max(len(sampler.dataset) - start, 0)
    ranks = sampler.num_replicas
    if sampler.drop_last:
        left -= left % ranks
    elif getattr(sampler, "pad", True):
        left += -left % ranks
    return orders.rank_share(sampler, start, start + left)
