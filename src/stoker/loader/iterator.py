"""What `iter(loader)` returns. Its batches come from a feed, with or without workers."""

import contextlib
import os
import sys
import threading
import warnings
import weakref
from time import perf_counter
from typing import Any, NoReturn

from torch.autograd.profiler import record_function
from torch.utils.data import DataLoader
from typing_extensions import Self

from stoker import _torch
from stoker.checkpoint.progress import Delivery, EpochProgress
from stoker.checkpoint.state_format import OTHER_SPLIT
from stoker.diagnostics.errors import StateError
from stoker.execution import os_limits
from stoker.execution.processes import ProcessExecutor
from stoker.loader.autotuner import BatchSource, WorkerAutotuner
from stoker.loader.compatibility import TorchIteratorAttributes
from stoker.loader.options import with_workers
from stoker.runtime.execution_plan import Placement
from stoker.runtime.inline_source import InlineSource
from stoker.runtime.on_demand_source import OnDemandSource
from stoker.runtime.prefetch_source import PrefetchSource
from stoker.runtime.resources import LoaderResources


class Iterator(TorchIteratorAttributes):
    """One epoch's batches, or every epoch's with persistent workers. Threads may share it."""

    def __init__(
        self, loader: DataLoader[Any], supplies: LoaderResources, automatic: WorkerAutotuner | None
    ) -> None:
        self._supplies, self._ledger, self._automatic = supplies, supplies.ledger, automatic
        self._dataset = loader.dataset
        self._sampler = _torch.index_sampler(loader)
        self._pid = os.getpid()
        #: Set when a state has been loaded, which the next batch is to come from.
        self._reloading: DataLoader[Any] | None = None
        #: Stands for what the latest `iter()` returned, if that was not this object itself.
        self._alias: object = None
        #: Whether `next()` has yet to be called in this epoch.
        self._is_new = True
        self._lock = threading.RLock()
        self._start(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self, caller: object = None) -> Any:
        """The next batch. An interrupt anywhere in here leaves that batch to the next call."""
        while True:
            try:
                with self._lock:
                    delivery = self._stage(caller)
            except StopIteration:
                self.progress.finish()
                raise
            # From the commit to the return there is no call, and so no moment for an interrupt.
            if not self.progress.commit(delivery):
                continue
            if delivery.size is not None:
                return delivery.batch
            if delivery.error is not None:  # Otherwise all of the batch was skipped.
                try:
                    raise delivery.error
                finally:
                    delivery.error = None  # Or its traceback would keep the workers alive.

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")

    def __del__(self) -> None:
        if hasattr(self, "progress") and not sys.is_finalizing() and self._pid == os.getpid():
            self.progress.staged = None
            self.progress.close()

    @property
    def is_reloading(self) -> bool:
        return self._reloading is not None

    def follow_loaded_state(self, loader: DataLoader[Any]) -> None:
        if self.is_reloading or not (self.progress.finished or self._feed.stopped):
            self._reloading = loader
        self._feed.stop("A state was loaded after this epoch had ended.")

    def measure_workers(self) -> None:
        """Bring the figures up to date that cost too much to keep so."""
        if isinstance(self._feed, PrefetchSource):
            self._feed.measure_workers()

    def close(self) -> None:
        self._reloading = None
        self._feed.stop("This DataLoader was closed.")
        self.progress.close()

    def has_workers(self) -> bool:
        return self._feed.workers > 0

    def end_early(self) -> None:
        self.close()
        self._is_ended = True

    def worker_processes(self) -> list[Any]:
        executor = self._feed.executor if isinstance(self._feed, PrefetchSource) else None
        return executor.processes() if isinstance(executor, ProcessExecutor) else []

    def skip_indices(self) -> Any:
        """Pull a batch of indices from the sampler, and leave it out of the epoch."""
        with self._lock:
            if self._reloading is not None or self._feed.stopped:
                self._prepare(self._alias)
            self._ledger.loaded = None
            progress = self.progress
            # With workers, the backlog is what they would have been given already.
            return (progress.cursor.pull() if self._feed.workers else progress.skip()).indices

    def _stage(self, caller: object) -> Delivery:
        """Make sure that the next outcome is staged."""
        start = perf_counter()
        if self._reloading is not None or self._feed.stopped or caller is not self._alias:
            self._prepare(caller)
        progress = self._ledger.progress = self.progress
        if self._is_new:
            self._check_split()
            self._is_new, self._ledger.loaded = False, None
            self._supplies.traps.check_sampler(progress)
        if (delivery := progress.staged) is not None:
            return delivery
        try:
            if progress.is_feed_changing:
                self._feed.restart()
            progress.is_feed_changing = True
            if self._automatic is not None and self._automatic.wants_change(self._feed, progress):
                self._change_feed(self._automatic)
            # The span costs as much as a small batch, so it is opened only for a profiler.
            if _torch.profiling():
                with record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
                    self._feed.next()
            else:
                self._feed.next()
            progress.is_feed_changing = False
        except StopIteration:
            self._ledger.note_end(progress)
            raise
        finally:
            stats = progress.stats
            stats.latest = perf_counter()
            stats.waiting += stats.latest - start
        # The staged batch has yet to be counted.
        if self._reported_length is not None and progress.delivered >= self._reported_length:
            self._warn_of_length()
        return progress.staged  # type: ignore[return-value]

    def _check_split(self) -> None:
        """At the first batch, as a loop or a hook may choose the split after loading a state."""
        saved = self.progress.saved_selection
        if saved is not None and saved != self._ledger.selection(self._dataset, anew=True):
            self._feed.stop("The loaded state does not fit.")
            raise StateError(f"the state was {OTHER_SPLIT}")

    def _start(self, loader: DataLoader[Any]) -> None:
        wanted = self._ledger.take_wanted_epoch(loader)
        self._open(loader)
        if wanted is not None:
            self._end_loaded_epoch(loader)
            self._ledger.move_on(loader, wanted)
            self._next_epoch(loader)

    def _end_loaded_epoch(self, loader: DataLoader[Any]) -> None:
        """As the run that saved it did: it ran out if it had no batch left, or else was dropped."""
        with contextlib.suppress(TypeError, NotImplementedError):
            if self.progress.delivered < len(self):
                return
        held = self._ledger.all_generators(loader)
        before = held.read()
        try:
            self._feed.next()
        except StopIteration:
            self.progress.finish()
            return
        except Exception:
            pass  # That batch was never asked for.
        held.write(before)
        self._feed.stop("Another epoch was asked for.")
        self._open(loader)

    def _open(self, loader: DataLoader[Any]) -> None:
        if self._automatic is not None:
            self._loader = weakref.ref(loader)
            loader = self._automatic.begin_epoch(loader)
        os_limits.check_number(loader.num_workers)
        self.was_cut_short = False
        self._feed = self._hire(loader, self._begin(loader))
        self._supplies.traps.note_replay(self.progress, self._dataset)
        self._count_start()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Begin the next epoch of persistent workers. torch's `__iter__` calls this."""
        self._ledger.starting(self._next_epoch, loader)

    def _next_epoch(self, loader: DataLoader[Any]) -> None:
        feed, last, self._alias = self._feed, self.progress, None
        options = loader if self._automatic is None else self._automatic.begin_epoch(loader)
        goes_on = loader.persistent_workers and not feed.stopped and self._ledger.loaded is None
        goes_on &= not last.is_feed_changing
        if self._automatic is not None:
            goes_on &= options.num_workers == feed.workers
        if isinstance(feed, InlineSource) or not goes_on:
            feed.stop("A new epoch has begun.")
            last.close()
            self._start(loader)
            return
        self.was_cut_short = not self._is_new and not last.finished
        feed.check_dataset()
        feed.stopped = "This epoch could not be begun."  # Until it has been.
        last.close()
        if options.num_workers != feed.workers:  # Persistent workers stay as many as they were.
            options = with_workers(options, feed.workers)
        feed.next_epoch(self._begin(options, last))
        self._count_start()
        feed.stopped = None

    def _begin(self, loader: DataLoader[Any], kept: EpochProgress | None = None) -> EpochProgress:
        self._reported_length = _torch.reported_length(loader)
        self.progress: EpochProgress = self._ledger.begin(loader, kept)
        self._reloading, self._is_new = None, True
        #: Whether `end_early` has been called in this epoch.
        self._is_ended = False
        return self.progress

    def _hire(self, loader: DataLoader[Any], progress: EpochProgress) -> BatchSource:
        if loader.num_workers and (loader.prefetch_factor or 0) <= 0:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        strategy = self._supplies.prepare(loader)
        kind = PrefetchSource if strategy.place is not Placement.INLINE else OnDemandSource
        return (kind if loader.num_workers else InlineSource)(
            loader, self._supplies, strategy, progress
        )

    def _change_feed(self, automatic: WorkerAutotuner) -> None:
        self._feed.stop("The loader's workers could not be changed.")
        options = automatic.change(self._loader(), self.progress)
        self._feed = self._hire(options, self.progress)

    def _count_start(self) -> None:
        stats = self.progress.stats
        stats.latest = perf_counter()
        stats.waiting = stats.latest - stats.began

    def _prepare(self, caller: object) -> None:
        if self._reloading is not None:
            self._ledger.starting(self._start, self._reloading)
        if self._is_ended:
            raise StopIteration
        if self._feed.stopped:
            raise RuntimeError(
                f"{self._feed.stopped} Call iter() on the loader to start a new epoch."
            )
        if caller is not self._alias:
            self._supplies.traps.note_stale_iterator()

    def _warn_of_length(self) -> None:
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._reported_length}"
            f"(when accessing len(dataloader)), but {self.progress.delivered + 1} samples have "
            "been fetched. "
        )
        if self._feed.workers:
            message += "Each worker reads its own copy: split it by get_worker_info()."
        warnings.warn(message, stacklevel=4)


class StaleIterator:
    """Stands for a persistent iterator whose epoch was cut short by a new `iter()`.

    If the iterator is then advanced in any other way, the earlier loop is still running.
    """

    def __init__(self, iterator: Iterator) -> None:
        self._iterator = iterator
        self._token = iterator._alias = object()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._iterator.__next__(self._token)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)
