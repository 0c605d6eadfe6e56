"""The orders of torch's samplers, as blocks of indices in arrays.

Each function draws what torch's sampler draws, at the same pull: a generator may be shared with
the model, so the moment of a draw is part of the result. That is why some of these are lazy and
some are not.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

#: A run of indices in an epoch's order.
Block = NDArray[np.signedinteger[Any]]

BLOCK_SIZE = 1 << 14


def sequential(sampler: data.SequentialSampler) -> Iterator[Block]:
    """Returns the order of a `SequentialSampler`."""
    return ranges(0, len(sampler.data_source), 1)


def shuffled(sampler: data.RandomSampler, first: int = 0) -> Iterator[Block]:
    """Yields the order of a `RandomSampler`, from the block with the number `first` on."""
    size = len(sampler.data_source)
    generator = sampler.generator
    private = generator is None
    if private:
        generator = torch.Generator().manual_seed(draw_seed(None))
    if sampler.replacement:
        # Nobody can see a private generator run ahead of torch's draws of 32.
        step = BLOCK_SIZE if private else 32
        for count in counts(sampler.num_samples - first * step, step):
            yield torch.randint(size, (count,), generator=generator).cpu().numpy()
        return
    for _ in range(first, sampler.num_samples // size):
        yield permutation(size, generator)
    if (rest := sampler.num_samples % size) or not private:
        yield permutation(size, generator)[:rest]


def distributed(sampler: data.DistributedSampler[Any]) -> Iterator[Block]:
    """Returns the order of a `DistributedSampler`."""
    size = len(sampler.dataset)  # type: ignore[arg-type]
    total = sampler.total_size
    fits = total <= size if sampler.drop_last else total >= size > 0
    if not fits or len(range(sampler.rank, total, sampler.num_replicas)) != sampler.num_samples:
        # The dataset or the sampler changed after construction: torch decides what that means.
        return iter([np.fromiter(data.DistributedSampler.__iter__(sampler), np.int64)])
    return rank_share(sampler, 0, total)


def rank_share(sampler: data.DistributedSampler[Any], start: int, stop: int) -> Iterator[Block]:
    """Returns this rank's share of the positions `start` to `stop` of the order of all ranks."""
    size = len(sampler.dataset)  # type: ignore[arg-type]
    positions = (block % size for block in ranges(start + sampler.rank, stop, sampler.num_replicas))
    if not sampler.shuffle:
        return positions
    order = permutation(size, torch.Generator().manual_seed(sampler.seed + sampler.epoch))
    return map(order.take, positions)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draws a seed as torch's loader and samplers do."""
    return int(torch.empty(size=(), dtype=torch.int64).random_(generator=generator))


def permutation(size: int, generator: torch.Generator | None) -> Block:
    """Returns what `torch.randperm` gives, in the smallest dtype that holds it."""
    # The dtype changes neither the draws nor the order.
    dtype = torch.int32 if size < 2**31 else torch.int64
    return torch.randperm(size, generator=generator, dtype=dtype).cpu().numpy()


def counts(total: int, step: int) -> Iterator[int]:
    """Splits `total` into parts of at most `step`."""
    return (min(step, total - start) for start in range(0, total, step))


def flatten(blocks: Iterable[Block]) -> Iterator[int]:
    """Yields the indices of the blocks as Python ints, few of which exist at once."""
    for block in blocks:
        for start in range(0, len(block), 1024):
            yield from block[start : start + 1024].tolist()
        del block


def ranges(start: int, stop: int, step: int) -> Iterator[Block]:
    """Yields `range(start, stop, step)` in blocks."""
    for first in range(start, stop, step * BLOCK_SIZE):
        yield np.arange(first, min(first + step * BLOCK_SIZE, stop), step, dtype=np.int64)
