"""One pass over a sampler, by the fastest way that gives torch's indices."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils import data

from stoker import _torch
from stoker.sampling import orders, samplers
from stoker.sampling.orders import Block
from stoker.sampling.weighted import weighted


class IndexArray:
    """A batch of indices that torch would give as a list of Python ints."""

    __slots__ = ("array",)

    def __init__(self, array: Block) -> None:
        self.array = array


def as_torch_gives(indices: Any) -> Any:
    """What user code may see of a cursor's item."""
    return indices.array.tolist() if type(indices) is IndexArray else indices


_ORDERS: dict[type, Callable[[Any], Iterator[Block]]] = {
    data.SequentialSampler: orders.sequential,
    samplers.SequentialSampler: orders.sequential,
    data.RandomSampler: orders.shuffled,
    samplers.RandomSampler: orders.shuffled,
    data.WeightedRandomSampler: weighted,
    samplers.WeightedRandomSampler: weighted,
    data.DistributedSampler: orders.distributed,
    samplers.DistributedSampler: orders.distributed,
}
_BATCHERS = (data.BatchSampler, samplers.BatchSampler)
# Where each class's own `__iter__` was written. A program may have patched another in.
_HOMES = {
    data.Sampler.__module__,
    data.DistributedSampler.__module__,
    samplers.RandomSampler.__module__,
}


def open_cursor(sampler: Iterable[Any]) -> Iterator[Any]:
    """Stand in for `iter(sampler)`. A batch of indices may come as an `IndexArray`."""
    if type(sampler) in _BATCHERS and _is_stock(sampler):
        return _batches(sampler)
    return _singles(sampler)


def _is_stock(sampler: Any) -> bool:
    home = getattr(type(sampler).__iter__, "__globals__", {}).get("__name__")
    return home in _HOMES and not _torch.function_modes()


def _singles(sampler: Iterable[Any]) -> Iterator[Any]:
    if type(sampler) in _ORDERS and _is_stock(sampler):
        return orders.flatten(_ORDERS[type(sampler)](sampler))
    if type(sampler) is data.SubsetRandomSampler and _is_stock(sampler):
        return samplers.shuffled_subset(sampler)
    return iter(sampler)


def _batches(batcher: Any) -> Iterator[Any]:
    source = batcher.sampler
    if type(source) in _ORDERS and _is_stock(source):
        slicer = _Slicer(_ORDERS[type(source)](source))
        # Unless it drops the last, torch reads `batch_size` for each batch, and schedules use that.
        fixed = batcher.batch_size if batcher.drop_last else 0
        while len(batch := slicer.take(fixed or batcher.batch_size)) >= (fixed or 1):
            yield IndexArray(batch)
    else:
        yield from _lists(batcher, _singles(source))


def _lists(batcher: Any, singles: Iterator[Any]) -> Iterator[list[Any]]:
    if batcher.drop_last:
        # Not islice, whose iter() for each batch restarts a sampler that is its own iterator.
        yield from map(list, zip(*[singles] * batcher.batch_size, strict=False))
    else:
        while batch := list(itertools.islice(singles, batcher.batch_size)):
            yield batch


class _Slicer:
    """Cuts blocks into batches, and pulls a block only when a batch needs it."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._rest: Block = np.empty(0, np.int32)

    def take(self, count: int) -> Block:
        batch, self._rest = self._rest[:count], self._rest[count:]
        if len(batch) == count:
            return batch
        # Copies, so that the spent block is freed before the next is made.
        self._rest = self._rest.copy()
        parts = [batch := batch.copy()]
        missing = count - len(batch)
        while missing and (block := next(self._blocks, None)) is not None:
            parts.append(block[:missing])
            self._rest = block[missing:]
            missing -= len(parts[-1])
        return np.concatenate(parts)
