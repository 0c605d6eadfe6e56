"""torch's six samplers, with the same orders and draws, held as arrays."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils import data

from stoker.sampling import orders
from stoker.sampling.weighted import weighted

T_co = TypeVar("T_co", covariant=True)


class SequentialSampler(data.SequentialSampler):
    """Gives the indices in order."""


class RandomSampler(data.RandomSampler):
    """Shuffles, or draws with replacement."""

    def __iter__(self) -> Iterator[int]:
        return orders.flatten(orders.shuffled(self))


class SubsetRandomSampler(data.SubsetRandomSampler):
    """Shuffles the given indices."""

    def __iter__(self) -> Iterator[int]:
        return shuffled_subset(self)


class WeightedRandomSampler(data.WeightedRandomSampler):
    """Draws in proportion to the weights, of which there may be any number."""

    def __iter__(self) -> Iterator[int]:
        return orders.flatten(weighted(self))


class BatchSampler(data.BatchSampler):
    """Groups another sampler's indices into lists."""


class DistributedSampler(data.DistributedSampler[T_co]):
    """Gives each rank its share of the indices.

    Call `set_epoch` before each epoch, unless the loader has `seed=`.

    Args:
        pad: With `False`, no sample is repeated to make the shares equal, as evaluation needs.
            Some ranks then get one sample fewer, and so perhaps one batch fewer.
    """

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
        return orders.flatten(orders.distributed(self))  # type: ignore[return-value]


def shuffled_subset(sampler: data.SubsetRandomSampler) -> Iterator[int]:
    # The user's indices may be of any type, so they stay out of arrays.
    for place in orders.flatten([orders.permutation(len(sampler.indices), sampler.generator)]):
        yield sampler.indices[place]
