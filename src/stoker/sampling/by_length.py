"""`LengthBatchSampler`, which groups samples of similar length."""

import heapq
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import Sampler

# Lengths within this ratio count as equal, so that batches have new members in every epoch.
_TOLERANCE = 1.02


class LengthBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that groups samples of similar length, so that little is padding.

    The batches and their order are new in each epoch, and their number is always the same.
    Lengths within 2% of each other count as equal. Epochs count up by themselves, and
    `set_epoch(n)` chooses the next. The global generators are not used.

    Args:
        lengths: The length of each sample.
        max_tokens: The most that a batch's size times its longest length may be.
        batch_size: The most samples in a batch. Give this, `max_tokens` or both.
        shuffle: With `False`, every epoch has the same batches, shortest first.
        seed: Must be the same on all ranks.
        num_replicas: The number of ranks; by default the process group's, or 1.
        rank: This process's rank. Every rank gets the same number of batches: the largest batches
            are split to even them out. Samples repeat only if every batch has a single sample.

    Raises:
        ValueError: If neither limit is given, a sample is longer than `max_tokens`, or `rank` is
            out of range.

    Example:
        >>> list(LengthBatchSampler([9, 2, 8, 3], max_tokens=18, shuffle=False))
        [[1, 3], [2, 0]]
    """

    __module__ = "stoker"

    def __init__(
        self,
        lengths: Sequence[int] | NDArray[Any],
        max_tokens: int | None = None,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        in_group = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if in_group else 1
        if rank is None and not in_group and num_replicas != 1:
            raise ValueError("rank is needed with num_replicas, as there is no process group")
        rank = (dist.get_rank() if in_group and num_replicas > 1 else 0) if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank should be from 0 to {num_replicas - 1}, not {rank}")
        self.lengths = _checked(lengths, max_tokens, batch_size)
        self.max_tokens = max_tokens
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.num_replicas = num_replicas
        self.rank = rank
        self._keys = _tolerant(self.lengths) if shuffle else self.lengths
        sizes = _batch_sizes(np.sort(self._keys), max_tokens, batch_size)
        self._ends = [0, *itertools.accumulate(_split(sizes, -len(sizes) % num_replicas))]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this call, epochs count up from 0."""
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-(len(self._ends) - 1) // self.num_replicas)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that an iterator which the loader never pulls from takes no epoch.
        rng = np.random.default_rng([self.seed % 2**64, self.epoch])
        self.epoch += 1
        arrange = rng.permutation if self.shuffle else np.arange
        order = arrange(len(self._keys))
        order = order[np.argsort(self._keys[order], kind="stable")]
        # Batches repeat only if each already has one sample, and so none could be split.
        batches = np.resize(arrange(len(self._ends) - 1), len(self) * self.num_replicas)
        for batch in batches[self.rank :: self.num_replicas]:
            yield order[self._ends[batch] : self._ends[batch + 1]].tolist()


def _checked(lengths: Any, max_tokens: int | None, batch_size: int | None) -> NDArray[np.int64]:
    if max_tokens is None and batch_size is None:
        raise ValueError("LengthBatchSampler needs max_tokens or batch_size")
    for name, limit in (("max_tokens", max_tokens), ("batch_size", batch_size)):
        if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
            raise ValueError(f"{name} should be a positive integer, not {limit!r}")
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError("lengths should be one non-negative integer for each sample")
    if max_tokens is not None and (too_long := np.flatnonzero(array > max_tokens)).size:
        raise ValueError(
            f"sample {too_long[0]} has length {array[too_long[0]]}, more than max_tokens="
            f"{max_tokens} ({too_long.size} in all do). Truncate them, or raise max_tokens."
        )
    return array.astype(np.int64)


def _tolerant(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns each length, raised to the longest of those that count as equal to it."""
    bands = (np.log1p(lengths) / np.log(_TOLERANCE)).astype(np.int64)
    longest = np.zeros(bands.max(initial=0) + 1, np.int64)
    np.maximum.at(longest, bands, lengths)
    raised: NDArray[np.int64] = longest[bands]
    return raised


def _batch_sizes(
    ascending: NDArray[np.int64], max_tokens: int | None, batch_size: int | None
) -> list[int]:
    """Fills batches from the longest sample down, and lists their sizes from the shortest up."""
    sizes = []
    left = len(ascending)
    while left:
        fits = max_tokens // max(int(ascending[left - 1]), 1) if max_tokens else left
        sizes.append(int(min(fits, batch_size or left, left)))
        left -= sizes[-1]
    return sizes[::-1]


def _split(sizes: list[int], more: int) -> list[int]:
    """Halves the largest batch, `more` times or until each has one sample."""
    starts = itertools.accumulate(sizes, initial=0)
    heap = sorted((-size, start) for size, start in zip(sizes, starts, strict=False))
    for _ in range(more):
        negated_size, start = heap[0]
        size = -negated_size
        if size > 1:
            heapq.heapreplace(heap, (-(size // 2), start))
            heapq.heappush(heap, (size // 2 - size, start + size // 2))
    return [-size for size, _ in sorted(heap, key=operator.itemgetter(1))]
