"""`ShardSampler`, which shuffles, mixes and divides a dataset that is stored in blocks."""

import math
import operator
from collections.abc import Iterator, Sequence

from torch.utils.data import ConcatDataset

from stoker._types import UserDataset
from stoker.randomness.seeds import SeedDomain, derive
from stoker.sampling.blocks import layout_of
from stoker.sampling.orders import Block
from stoker.sampling.sampler_info import group_rank_and_world
from stoker.sampling.samplers import DistributedSampler
from stoker.sampling.shard_order import Part, ShardOrder


class ShardSampler(DistributedSampler[int]):
    """Gives each rank its share of an order that shuffles blocks, and rows in a window of blocks.

    A block is what has to be read as a whole, such as a Parquet row group. Each is read about once
    in a pass, over all ranks and workers. With the same global batch size, each step has the same
    samples on any number of ranks and workers. Under the loader's `seed=`, any rank's state resumes
    on any number of ranks, without reading what came before.

    Every rank gets as many samples. If they do not divide evenly, some samples of the last step
    come twice. Call `set_epoch` before each epoch for a new order, unless the loader has `seed=`.

    Args:
        dataset: A `ShardedDataset` or a `PackedDataset`, also inside `ConcatDataset` and `Subset`.
            Any other map-style dataset is taken in blocks of 1,024 rows or more.
        weights: A non-negative weight for each part of a `ConcatDataset`. Every global batch has
            the parts in this proportion: to within one sample for two parts, and less than two for
            more. A part that runs out is shuffled again. By default all blocks are shuffled as one.
        num_samples: How many samples an epoch has over all ranks. Defaults to the dataset's length.
        seed: The seed of the shuffle, which must be the same on all ranks.
        window: How many blocks of each part are shuffled together, over all ranks. A rank holds its
            share of them in memory. Keep it at 4 to 8 times the largest number of ranks.
        num_replicas: The number of ranks. Defaults to the world size of `torch.distributed`, or 1.
        rank: This process's rank. Defaults to its rank in `torch.distributed`, or 0.

    Raises:
        ValueError: If a number is out of range, `weights` does not fit the dataset's parts, or
            samples are asked of an empty dataset.

    Example:
        >>> data = ConcatDataset([range(100), range(100)])
        >>> sampler = ShardSampler(data, weights=[0.75, 0.25], num_samples=8, seed=1)
        >>> sum(index < 100 for index in sampler)
        6
    """

    __module__ = "stoker"

    def __init__(
        self,
        dataset: UserDataset,
        *,
        weights: Sequence[float] | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        window: int = 32,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        group_rank, world_size = group_rank_and_world()
        ranks = world_size if num_replicas is None else _positive("num_replicas", num_replicas)
        if rank is None and world_size == 1 < ranks:
            raise ValueError(
                f"num_replicas is {ranks}, and there is no process group to take the rank from. "
                "Pass rank=, or call torch.distributed.init_process_group() first."
            )
        rank = group_rank if rank is None else operator.index(rank)
        super().__init__(dataset, ranks, rank, seed=operator.index(seed))
        self.window = _positive("window", window)
        self.weights = None if weights is None else [float(weight) for weight in weights]
        #: The samples of an epoch over all ranks. `num_samples` is this rank's, as in torch.
        self.epoch_size = len(dataset)
        if num_samples is not None:
            self.epoch_size = _positive("num_samples", num_samples)
        if self.epoch_size and not len(dataset):
            raise ValueError(f"num_samples is {num_samples}, and the dataset is empty")
        self.num_samples = -(-self.epoch_size // ranks)
        self.total_size = self.num_samples * ranks
        self._order = _order_of(dataset, self.weights, self.window)

    def _blocks(self, start: int = 0) -> Iterator[Block]:
        """Returns this rank's indices after a position of the current epoch, over all ranks."""
        key = derive(self.seed, operator.index(self.epoch), SeedDomain.ORDER)
        return self._order.rank_share(key, start, self.epoch_size, self.rank, self.num_replicas)


def sharded(sampler: ShardSampler, start: int = 0) -> Iterator[Block]:
    """Returns the order of a `ShardSampler`, after the position `start` over all ranks."""
    return sampler._blocks(start)


def _order_of(dataset: UserDataset, weights: list[float] | None, window: int) -> ShardOrder:
    if weights is None:
        return ShardOrder([Part(layout_of(dataset), 0)], [1], window)
    if not isinstance(dataset, ConcatDataset):
        raise ValueError(
            f"weights mixes the parts of a ConcatDataset, and the dataset is a "
            f"{type(dataset).__name__}. Pass ConcatDataset([first, second]), or no weights."
        )
    if len(weights) != len(dataset.datasets):
        raise ValueError(
            f"there are {len(weights)} weights, and the ConcatDataset has {len(dataset.datasets)} "
            "parts. Give one weight for each part."
        )
    if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        raise ValueError(f"weights must be finite, not negative and not all 0, but got {weights}")
    offsets = [0, *dataset.cumulative_sizes]
    parts = []
    for number, weight in enumerate(weights):
        if weight and offsets[number] == offsets[number + 1]:
            raise ValueError(
                f"part {number} of the ConcatDataset is empty, and has the weight {weight}. Leave "
                "it out, or give it the weight 0."
            )
        if weight:
            parts.append(Part(layout_of(dataset.datasets[number]), offsets[number]))
    return ShardOrder(parts, [weight for weight in weights if weight], window)


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} should be a positive integer, but got {name}={value!r}")
    return operator.index(value)
