"""Subclasses of torch's six samplers, with the same orders and draws and less memory."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils import data

from stoker.sampling import orders
from stoker.sampling.weighted import weighted

T_co = TypeVar("T_co", covariant=True)


class SequentialSampler(data.SequentialSampler):
    """Samples a dataset's indices in order, as torch's sampler of this name does.

    Args:
        data_source: The dataset. Only its length is used.

    Example:
        >>> list(SequentialSampler("abc"))
        [0, 1, 2]
    """

    __module__ = "stoker"


class RandomSampler(data.RandomSampler):
    """Samples a dataset's indices in random order, with the draws of torch's sampler of this name.

    Args:
        data_source: The dataset. Only its length is used.
        replacement: Whether an index may be drawn again before all others have been.
        num_samples: How many indices a pass gives. Defaults to the dataset's length.
        generator: The source of randomness. Defaults to torch's global one.

    Raises:
        ValueError: If `num_samples` is not a positive integer.

    Example:
        >>> sorted(RandomSampler("abc"))
        [0, 1, 2]
    """

    __module__ = "stoker"

    def __iter__(self) -> Iterator[int]:
        return orders.flatten(orders.shuffled(self))


class SubsetRandomSampler(data.SubsetRandomSampler):
    """Samples the given indices in random order, each of them once, with torch's draws.

    Args:
        indices: The dataset indices to sample from.
        generator: The source of randomness. Defaults to torch's global one.

    Example:
        >>> sorted(SubsetRandomSampler([5, 1, 3]))
        [1, 3, 5]
    """

    __module__ = "stoker"

    def __iter__(self) -> Iterator[int]:
        return shuffled_subset(self)


class WeightedRandomSampler(data.WeightedRandomSampler):
    """Samples indices in proportion to their weights, with torch's draws.

    Unlike torch's sampler of this name, it takes more than 2**24 weights.

    Args:
        weights: A non-negative weight for each index. They need not add up to 1.
        num_samples: How many indices a pass gives.
        replacement: Whether an index may be drawn more than once.
        generator: The source of randomness. Defaults to torch's global one.

    Raises:
        ValueError: If `num_samples` is not a positive integer, or `weights` is not one-dimensional.

    Example:
        >>> list(WeightedRandomSampler([0, 1, 0], num_samples=3))
        [1, 1, 1]
    """

    __module__ = "stoker"

    def __iter__(self) -> Iterator[int]:
        return orders.flatten(weighted(self))


class BatchSampler(data.BatchSampler):
    """Groups another sampler's indices into lists, as torch's sampler of this name does.

    Args:
        sampler: Any iterable of indices.
        batch_size: How many indices a list has.
        drop_last: Whether to leave out a last list that would be shorter.

    Raises:
        ValueError: If `batch_size` is not a positive integer, or `drop_last` is not a bool.

    Example:
        >>> list(BatchSampler(range(5), batch_size=2, drop_last=False))
        [[0, 1], [2, 3], [4]]
    """

    __module__ = "stoker"


class DistributedSampler(data.DistributedSampler[T_co]):
    """Gives each rank its share of a dataset's indices, as torch's sampler of this name does.

    Call `set_epoch` before each epoch to get a new order, unless the loader has `seed=`.

    Args:
        dataset: The dataset. Only its length is used.
        num_replicas: The number of ranks. Defaults to the world size of `torch.distributed`.
        rank: This process's rank. Defaults to its rank in `torch.distributed`.
        shuffle: Whether to shuffle the indices before they are divided.
        seed: The seed of the shuffle, which must be the same on all ranks.
        drop_last: Whether to make the shares equal by leaving samples out, not by repeating some.
        pad: With `False`, no sample is repeated to make the shares equal, as evaluation needs.
            Some ranks then get one sample fewer, and so perhaps one batch fewer.

    Raises:
        ValueError: If `rank` is out of range, or a default is needed and there is no process group.

    Example:
        >>> list(DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False, pad=False))
        [1, 3]
    """

    __module__ = "stoker"

    def __init__(
        self,
        dataset: data.Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.pad = pad
        if not pad and not drop_last:
            self.total_size = len(dataset)  # type: ignore[arg-type]
            self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))

    def __iter__(self) -> Iterator[T_co]:
        return orders.flatten(self._blocks())  # type: ignore[return-value]

    def _blocks(self) -> Iterator[orders.Block]:
        return orders.distributed(self)


def shuffled_subset(sampler: data.SubsetRandomSampler) -> Iterator[int]:
    """Yields the indices of a `SubsetRandomSampler`, with torch's draws."""
    # The user's indices may be of any type, so they stay out of arrays.
    for position in orders.flatten([orders.permutation(len(sampler.indices), sampler.generator)]):
        yield sampler.indices[position]
