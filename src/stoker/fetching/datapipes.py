"""The seeding and sharding that torch's loader gives DataPipes."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from stoker._types import UserDataset


class PipeSeeder:
    """Draws the seed that every rank and worker shuffles an `IterDataPipe` with."""

    def __init__(self, dataset: UserDataset) -> None:
        self._pipe = dataset if is_iter_pipe(dataset) else None
        self._group: Any = None

    def reseed(self, generator: torch.Generator | None) -> int | None:
        """Draws a seed, agrees on it with the other ranks, seeds the pipe and returns the seed."""
        if self._pipe is None:
            return None
        seed = torch.empty((), dtype=torch.int64).random_(generator=generator)
        if dist.is_available() and dist.is_initialized():
            self._group = self._group or dist.new_group(backend="gloo")
            dist.broadcast(seed, src=0, group=self._group)
        seed_pipe(self._pipe, int(seed))
        return int(seed)


def is_iter_pipe(dataset: UserDataset) -> bool:
    """Returns whether `dataset` is an `IterDataPipe`."""
    return isinstance(dataset, IterDataPipe)


def seed_pipe(dataset: UserDataset, seed: int | None) -> None:
    """Seeds a DataPipe's shuffles. Any other dataset has None for a seed."""
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: UserDataset, shard: int, shards: int) -> None:
    """Tells a DataPipe which shard it is to give. Any other dataset is left alone."""
    if is_iter_pipe(dataset) or isinstance(dataset, MapDataPipe):
        graph_settings.apply_sharding(dataset, shards, shard)
