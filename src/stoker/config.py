"""`LoaderConfig`, the only form in which the packages below `loader` see a loader."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import NamedTuple

import torch
from torch.utils.data import IterableDataset

from stoker._types import UserDataset, UserSampler
from stoker.execution.protocol import RemoteBackend
from stoker.fetching.collation import Collate


class LoaderConfig(NamedTuple):
    """A loader's options at one moment. Most are the `DataLoader` argument of the same name.

    Frameworks change a loader's attributes after construction, so `loader.options.read_config`
    makes a new one at `iter()` and at every other public call.
    """

    dataset: UserDataset
    collate_fn: Collate
    batch_size: int | None
    batch_sampler: UserSampler
    #: The sampler that gives one item for each batch: `batch_sampler`, or `sampler` without one.
    index_sampler: UserSampler
    #: False with `batch_size=None`.
    batched: bool
    drop_last: bool
    generator: torch.Generator | None
    #: The length of a stream, as of the last `len(loader)`.
    reported_length: int | None

    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: BaseContext | None
    #: Whether that context starts threads instead of processes.
    has_thread_context: bool
    pin_memory: bool
    pin_memory_device: str

    seed: int | None
    optimize: bool
    cache: int | str
    skip_errors: int
    concurrency: int
    device: torch.device | str | None
    executor: RemoteBackend | None

    @property
    def is_stream(self) -> bool:
        """Whether the dataset is an `IterableDataset`."""
        return isinstance(self.dataset, IterableDataset)

    @property
    def start_method(self) -> str:
        """How torch would start the workers. Reading this does not fix Python's default."""
        if self.multiprocessing_context is not None:
            return str(self.multiprocessing_context.get_start_method())
        default = multiprocessing.get_all_start_methods()[0]
        return multiprocessing.get_start_method(allow_none=True) or default

    def with_workers(self, workers: int) -> "LoaderConfig":
        """Returns these options with another number of workers."""
        return self._replace(num_workers=workers, prefetch_factor=self.prefetch_factor or 2)
