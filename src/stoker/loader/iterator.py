"""What iterators with and without workers have in common."""

import abc
import os
import sys
import warnings
from time import perf_counter
from typing import Any, NoReturn, Self

from torch.autograd.profiler import record_function
from torch.utils.data import DataLoader

from stoker import _torch
from stoker.delivery.pinning import pinning_device
from stoker.loader.progress import Progress
from stoker.loader.supplies import Supplies


class Iterator(abc.ABC):
    def __init__(self, loader: DataLoader[Any], supplies: Supplies) -> None:
        self._supplies, self._ledger = supplies, supplies.ledger
        self._dataset = loader.dataset
        self._sampler = _torch.index_sampler(loader)
        self._workers = loader.num_workers
        self._pin_device = pinning_device(loader.pin_memory, loader.pin_memory_device)
        self._pid = os.getpid()
        #: Why `next()` no longer works.
        self._stopped: str | None = None
        #: Set when a state has been loaded, which the next batch is to come from.
        self._reloading: DataLoader[Any] | None = None
        #: What the latest `iter()` returned, if that was not this object itself.
        self._alias: object = None
        #: Whether `next()` has yet to be called in this epoch.
        self._is_new = True
        self._start(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.advance(None)

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")

    def __del__(self) -> None:
        if hasattr(self, "progress") and not sys.is_finalizing() and self._pid == os.getpid():
            self.progress.close()

    def advance(self, caller: object) -> Any:
        if self._reloading is not None or self._stopped is not None or caller is not self._alias:
            self._prepare(caller)
        progress, start = self.progress, perf_counter()
        if self._is_new:
            self._is_new, self._ledger.loaded = False, None
            self._supplies.traps.check_sampler(progress)
        self._ledger.progress = progress
        try:
            # The span costs as much as a small batch, so it is opened only for a profiler.
            if _torch.profiling():
                with record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
                    batch = self._next()
            else:
                batch = self._next()
        finally:
            tally = progress.tally
            tally.latest = perf_counter()
            tally.waiting += tally.latest - start
        if self._reported_length is not None and progress.delivered > self._reported_length:
            self._warn_of_length()
        return batch

    @property
    def is_reloading(self) -> bool:
        return self._reloading is not None

    def follow_loaded_state(self, loader: DataLoader[Any]) -> None:
        if not self.progress.finished and self._stopped is None:
            self._reloading = loader

    def close(self) -> None:
        self._stopped, self._reloading = "This DataLoader was closed.", None

    def measure_workers(self) -> None:  # noqa: B027
        """Bring the figures up to date that cost too much to keep so."""

    @abc.abstractmethod
    def _start(self, loader: DataLoader[Any]) -> None: ...

    @abc.abstractmethod
    def _next(self) -> Any: ...

    def _begin(self, loader: DataLoader[Any], kept: Progress | None = None) -> Progress:
        self._reported_length = _torch.reported_length(loader)
        self._reloading, self._is_new = None, True
        self.progress: Progress = self._ledger.begin(loader, kept)
        return self.progress

    def _count_start(self) -> None:
        tally = self.progress.tally
        tally.latest = perf_counter()
        tally.waiting = tally.latest - tally.began

    def _prepare(self, caller: object) -> None:
        if self._reloading is not None:
            self._start(self._reloading)
        if self._stopped is not None:
            raise RuntimeError(f"{self._stopped} Call iter() on the loader to start a new epoch.")
        if caller is not self._alias:
            self._supplies.traps.note_stale_iterator()

    def _warn_of_length(self) -> None:
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be "
            f"{self._reported_length}(when accessing len(dataloader)), but "
            f"{self.progress.delivered} samples have been fetched. "
        )
        if self._workers:
            message += "Each worker reads its own copy: split it by get_worker_info()."
        warnings.warn(message, stacklevel=4)


class Alias:
    """Stands for a persistent iterator whose epoch was cut short by a new `iter()`.

    If the iterator is then advanced in any other way, the earlier loop is still running.
    """

    def __init__(self, iterator: Iterator) -> None:
        self._iterator = iterator
        self._token = iterator._alias = object()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._iterator.advance(self._token)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)
