"""Choosing the cursor for a sampler."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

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
from stoker.sampling.weighted import weighted


def generators_of(sampler_info: SamplerInfo, dataset: Any, *, seeded: bool) -> Generators:
    """What a sampler's order depends on. Under `seed=`, that is only what it holds itself."""
    _, sampler = builtin.split(sampler_info.sampler)
    order, found = builtin.order_of(sampler), Generators()
    if order is None and not builtin.is_subset(sampler):
        found |= DiscoveredGenerators([dataset], sampler=sampler)
        found |= {} if seeded else global_generators()
    elif not seeded and order not in (orders.sequential, orders.distributed):
        if sampler.generator in (None, torch.default_generator):
            found["torch"] = global_generators()["torch"]
        else:
            found["sampler.generator"] = adapt(sampler.generator)
    if sampler_info.epoch is not None and not seeded:
        found["epoch"] = sampler_info.epoch
    return found


def torch_cursor(sampler_info: SamplerInfo, dataset: Any, *, batched: bool) -> Cursor:
    batcher, sampler = builtin.split(sampler_info.sampler)
    generators = generators_of(sampler_info, dataset, seeded=False)
    if (order := builtin.order_of(sampler)) is None or (batched and batcher is None):
        return SamplerCursor(sampler_info, sampler, generators, batched=batched, seed=None)
    if order is orders.shuffled and sampler.generator is not None and not is_one_pass(sampler):
        return StreamingRandomCursor(batcher, sampler, generators)
    weighted_sampler = sampler if order is weighted else None
    return ArrayCursor(batcher, lambda start: order(sampler), generators, weighted_sampler)


def seeded_cursor(
    sampler_info: SamplerInfo,
    dataset: Any,
    key: int,
    given: torch.Generator | None,
    *,
    batched: bool,
) -> Cursor:
    """`given` is the loader's own generator, which `seed=` takes the place of."""
    batcher, sampler = builtin.split(sampler_info.sampler)
    order = builtin.order_of(sampler)
    if order is not None or builtin.is_subset(sampler):
        sampler = copy.copy(sampler)
        if (generator := getattr(sampler, "generator", None)) not in (
            None,
            given,
            torch.default_generator,
        ):
            key = derive(key, generator.initial_seed())  # Ranks may be told apart by it.
        sampler.generator = torch.Generator().manual_seed(key)
    if order is None or (batched and batcher is None):
        generators = generators_of(sampler_info, dataset, seeded=True)
        return SamplerCursor(sampler_info, sampler, generators, batched=batched, seed=key)
    if order is orders.distributed:
        return SeekableCursor(batcher, functools.partial(_share, sampler), sampler.num_replicas)
    weighted_sampler = sampler if order is weighted else None
    return SeekableCursor(batcher, _blocks_from(order, sampler, key), 1, weighted_sampler)


def name_of(sampler_info: SamplerInfo) -> str:
    """The sampler's class, and for torch's own the options that decide its order."""
    sampler = builtin.split(sampler_info.sampler)[1]
    names: tuple[str, ...] = ()
    if (order := builtin.order_of(sampler)) is orders.distributed:
        names = "shuffle", "seed"
    elif order in (orders.shuffled, weighted):
        names = "replacement", "num_samples"
    options = ", ".join(f"{name}={getattr(sampler, name)}" for name in names)
    return type(sampler).__name__ + (f"({options})" if options else "")


def extent_of(sampler_info: SamplerInfo) -> str | None:
    """What one of torch's samplers draws from, which need not be the loader's dataset."""
    sampler = builtin.split(sampler_info.sampler)[1]
    order = builtin.order_of(sampler)
    if order is orders.distributed:
        is_padded = getattr(sampler, "pad", True) and not sampler.drop_last
        return f"{len(sampler.dataset)} samples, drop_last={sampler.drop_last}, pad={is_padded}"
    if order in (orders.sequential, orders.shuffled):
        return f"{len(sampler.data_source)} samples"
    return None


def is_seekable(sampler_info: SamplerInfo) -> bool:
    """Whether, under `seed=`, the order can be taken up with other ranks or batch sizes."""
    return builtin.order_of(builtin.split(sampler_info.sampler)[1]) is not None


def is_one_pass(sampler: Any) -> bool:
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)


def _blocks_from(order: builtin.Order, sampler: Any, key: int) -> Callable[[int], Iterator[Block]]:
    if order is orders.sequential:
        return lambda start: orders.ranges(start, len(sampler.data_source), 1)
    if order is orders.shuffled and not sampler.replacement:
        return functools.partial(_permutations, len(sampler.data_source), sampler.num_samples, key)
    return functools.partial(_drawn_from, order, sampler, key)


def _drawn_from(order: builtin.Order, sampler: Any, key: int, start: int) -> Iterator[Block]:
    sampler.generator.manual_seed(key)
    return Slicer(order(sampler)).after(start)


def _permutations(size: int, total: int, key: int, start: int) -> Iterator[Block]:
    while start < total:
        turn, first = divmod(start, size)
        stop = min(size, first + total - start)
        yield from map(Permutation(size, derive(key, turn)).take, orders.ranges(first, stop, 1))
        start += stop - first


def _share(sampler: Any, start: int) -> Iterator[Block]:
    """What is left after `start` is padded, or cut, as a whole epoch is."""
    if start == 0:
        return orders.distributed(sampler)
    left, ranks = max(len(sampler.dataset) - start, 0), sampler.num_replicas
    if sampler.drop_last:
        left -= left % ranks
    elif getattr(sampler, "pad", True):
        left += -left % ranks
    return orders.dealt(sampler, start, start + left)
