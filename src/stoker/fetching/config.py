"""What a worker is told: once for the loader, once for each epoch, and with each task."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from torch.utils.data import IterableDataset

from stoker._types import UserDataset
from stoker.fetching.collation import Collate


@dataclass(frozen=True)
class FetchSpec:
    """The loader's options that decide what a batch holds."""

    dataset: UserDataset
    collate_fn: Collate
    #: False with `batch_size=None`, when each sample is a batch.
    batched: bool
    drop_last: bool
    #: Whether to collate as torch does in a worker, although this is the main process.
    as_worker: bool = False
    #: Whether a plan may leave a batch `Unconverted`, as it has a long way to go.
    sends_bytes: bool = False

    @property
    def is_stream(self) -> bool:
        """Whether the dataset is an `IterableDataset`."""
        return isinstance(self.dataset, IterableDataset)


class SeedKeys(NamedTuple):
    """The keys from which one epoch's seeds are derived under `seed=`."""

    #: Differs between those that read different data.
    own: int
    #: The same for all workers and ranks.
    shared: int


class EpochConfig(NamedTuple):
    """What all of one epoch's workers are told."""

    skip_errors: int
    batch_size: int
    #: None without `seed=`.
    seed_keys: SeedKeys | None
    world_size: int
    num_workers: int
    #: Whether the workers go on into the next epoch.
    is_persistent: bool
    #: As in torch: each worker's seed is this plus its number.
    base_seed: int = 0
    #: As in torch: the seed with which all workers and ranks shuffle a DataPipe.
    shared_seed: int | None = None
    #: Whether batches of this epoch were delivered before these workers started.
    is_mid_epoch: bool = False


class TaskOptions(TypedDict):
    """What is sent along with a task's indices. Most tasks need neither, and have None instead."""

    #: Under `seed=`, the fields of the batch's `Seeds`.
    seeds: tuple[int, int, int] | None
    #: The positions in the batch of the samples that have killed a worker, and are to be skipped.
    fatal_positions: tuple[int, ...]
