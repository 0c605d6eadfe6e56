"""What iterators with and without workers have in common."""

import abc
import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from torch.autograd.profiler import record_function
from torch.utils.data import DataLoader

from stoker import _torch
from stoker.delivery.pinning import pinning_device
from stoker.diagnostics.errors import DataWarning
from stoker.fetching.datapipes import PipeSeeder
from stoker.loader.strategy import NOTHING_TO_CACHE, Strategy, choose
from stoker.planning.planner import Planner
from stoker.sampling.cursor import open_cursor
from stoker.sampling.orders import draw_seed
from stoker.transport.pool import Pool
from stoker.transport.receiver import Reserve


@dataclass
class Supplies:
    """Shared by all of one loader's iterators."""

    planner: Planner = field(default_factory=Planner)
    pool: Pool = field(default_factory=Pool)
    reserve: Reserve = field(default_factory=Reserve)
    warned_of_cache: bool = False

    def prepare(self, loader: DataLoader[Any]) -> Strategy:
        strategy = choose(loader, self.planner)
        if strategy.cache_bytes and not strategy.caches and not self.warned_of_cache:
            self.warned_of_cache = True
            message = f"cache= is unused, as {NOTHING_TO_CACHE}. Leave it out, or see explain()."
            warnings.warn(message, DataWarning, stacklevel=2)
        return strategy


class Iterator(abc.ABC):
    def __init__(self, loader: DataLoader[Any], supplies: Supplies) -> None:
        self._supplies = supplies
        self._dataset = loader.dataset
        self._sampler = _torch.index_sampler(loader)
        self._workers = loader.num_workers
        self._reported_length = _torch.reported_length(loader)
        self._delivered = 0
        #: Why `next()` no longer works.
        self._stopped: str | None = None
        self._start(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._stopped is not None:
            raise RuntimeError(f"{self._stopped} Call iter() on the loader to start a new epoch.")
        # The span costs as much as a small batch, so it is opened only for a profiler.
        if _torch.profiling():
            with record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
                batch = self._next()
        else:
            batch = self._next()
        self._delivered += 1
        if self._reported_length is not None and self._delivered > self._reported_length:
            self._warn_of_length()
        return batch

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")

    def close(self) -> None:
        self._stopped = "This DataLoader was closed."

    @abc.abstractmethod
    def _start(self, loader: DataLoader[Any]) -> None: ...

    @abc.abstractmethod
    def _next(self) -> Any: ...

    def _draw_seeds(self, loader: DataLoader[Any]) -> None:
        """Take the draws that torch takes for every new iterator, in its order."""
        self._pipe_seeder = PipeSeeder(self._dataset)
        self._shared_seed = self._pipe_seeder.reseed(loader.generator)
        self._pin_device = pinning_device(loader.pin_memory, loader.pin_memory_device)
        self._cursor = open_cursor(self._sampler)
        self._base_seed = draw_seed(loader.generator)

    def _warn_of_length(self) -> None:
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._reported_length}"
            f"(when accessing len(dataloader)), but {self._delivered} samples have been fetched. "
        )
        if self._workers:
            message += "Each worker reads its own copy: split it by get_worker_info()."
        warnings.warn(message, stacklevel=3)
