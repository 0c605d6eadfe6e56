"""What `iter(loader)` returns. It takes its batches from a `BatchSource`."""

import contextlib
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any, NoReturn

from torch.autograd.profiler import record_function
from typing_extensions import Self

from stoker import _torch
from stoker._types import AnyLoader, Batch, Indices, UserSampler
from stoker.checkpoint.progress import Delivery, EpochProgress
from stoker.checkpoint.state_format import OTHER_SPLIT
from stoker.config import LoaderConfig
from stoker.diagnostics.errors import StateError
from stoker.execution import os_limits
from stoker.loader.autotuner import WorkerAutotuner
from stoker.loader.compatibility import TorchIteratorAttributes
from stoker.loader.options import read_config
from stoker.runtime.batch_source import BatchSource, PersistentSource
from stoker.runtime.execution_plan import ExecutionPlan, Placement
from stoker.runtime.inline_source import InlineSource
from stoker.runtime.on_demand_source import OnDemandSource
from stoker.runtime.prefetch_source import PrefetchSource
from stoker.runtime.resources import LoaderResources


class Iterator(TorchIteratorAttributes):
    """One epoch's batches, or every epoch's with persistent workers. Threads may share it."""

    def __init__(
        self, loader: AnyLoader, resources: LoaderResources, autotuner: WorkerAutotuner | None
    ) -> None:
        self._resources = resources
        self._epochs = resources.epochs
        self._autotuner = autotuner
        self._dataset = loader.dataset
        self._sampler: UserSampler = _torch.index_sampler(loader)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        #: The loader, once it has been given a state that the next batch is to come from.
        self._reloading: AnyLoader | None = None
        #: The token of the `StaleIterator` that the latest `iter()` returned, if it returned one.
        self._owner: object = None
        #: Whether `next()` has yet to be called in this epoch.
        self._is_new = True
        self._start(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self, caller: object = None) -> Batch:
        """Returns the next batch. An interrupt in here leaves that batch to the next call."""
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
        return len(self._sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "progress") and not is_finalizing() and self._pid == os.getpid():
            self.progress.staged = None
            self.progress.close()

    @property
    def is_reloading(self) -> bool:
        """Whether the next batch is to come from a state that has been loaded."""
        return self._reloading is not None

    def follow_loaded_state(self, loader: AnyLoader) -> None:
        """Stops the workers. Unless the epoch was over, the next batch comes from the new state."""
        if self.is_reloading or not (self.progress.finished or self._source.stopped):
            self._reloading = loader
        self._source.stop("A state was loaded after this epoch had ended.")

    def measure_workers(self) -> None:
        """Updates the epoch's figures of the workers' memory, which are slow to read."""
        self._source.measure_workers()

    def close(self) -> None:
        """Stops the workers, after which `next()` raises a `RuntimeError`."""
        self._reloading = None
        self._source.stop("This DataLoader was closed.")
        self.progress.close()

    def has_workers(self) -> bool:
        return self._source.workers > 0

    def end_early(self) -> None:
        self.close()
        self._has_ended_early = True

    def worker_processes(self) -> list[BaseProcess | None]:
        return self._source.worker_processes()

    def skip_indices(self) -> Indices:
        with self._lock:
            if self._reloading is not None or self._source.stopped:
                self._check_usable(self._owner)
            self._epochs.loaded = None
            progress = self.progress
            # With workers, the backlog is what they would have been given already.
            return (progress.cursor.pull() if self._source.workers else progress.skip()).indices

    def _reset(self, loader: AnyLoader, first_iter: bool = False) -> None:
        """Begins the next epoch of persistent workers. torch's `__iter__` calls this."""
        self._epochs.run_iter(lambda: self._next_epoch(loader))

    def _stage(self, caller: object) -> Delivery:
        """Returns the next outcome, which the batch source stages unless one is staged already."""
        start = perf_counter()
        if self._reloading is not None or self._source.stopped or caller is not self._owner:
            self._check_usable(caller)
        progress = self.progress
        self._epochs.progress = progress
        if self._is_new:
            self._check_split()
            self._is_new = False
            self._epochs.loaded = None
            self._resources.checks.check_sampler(progress)
        if (delivery := progress.staged) is not None:
            return delivery
        try:
            if progress.is_source_changing:  # The last call was interrupted.
                self._source.restart()
            progress.is_source_changing = True
            if self._autotuner is not None and self._autotuner.wants_change(self._source, progress):
                self._change_source(self._autotuner)
            # The span costs as much as a small batch, so it is opened only for a profiler.
            if _torch.profiling():
                with record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
                    self._source.stage_next()
            else:
                self._source.stage_next()
            progress.is_source_changing = False
        except StopIteration:
            self._epochs.end(progress)
            raise
        finally:
            stats = progress.stats
            stats.latest_time = perf_counter()
            stats.wait_seconds += stats.latest_time - start
        # The staged batch has yet to be counted.
        if self._reported_length is not None and progress.delivered >= self._reported_length:
            self._warn_of_length()
        return progress.staged  # type: ignore[return-value]

    def _check_usable(self, caller: object) -> None:
        """Begins the epoch of a loaded state, or raises if this iterator has been stopped."""
        if (loader := self._reloading) is not None:
            self._epochs.run_iter(functools.partial(self._start, loader))
        if self._has_ended_early:
            raise StopIteration
        if self._source.stopped:
            raise RuntimeError(
                f"{self._source.stopped} Call iter() on the loader to start a new epoch."
            )
        if caller is not self._owner:
            self._resources.checks.warn_epoch_restarted()

    def _check_split(self) -> None:
        """Refuses a loaded state of another split. A hook may choose the split after loading."""
        saved = self.progress.saved_selection
        if saved is not None and saved != self._epochs.selection(self._dataset, anew=True):
            self._source.stop("The loaded state does not fit.")
            raise StateError(f"the state was {OTHER_SPLIT}")

    def _start(self, loader: AnyLoader) -> None:
        """Begins an epoch with new workers."""
        config = read_config(loader)
        requested_epoch = self._epochs.take_requested_epoch(config)
        self._open(loader, config)
        if requested_epoch is not None:
            self._end_loaded_epoch(loader)
            self._epochs.skip_to_epoch(config, requested_epoch)
            self._next_epoch(loader)

    def _end_loaded_epoch(self, loader: AnyLoader) -> None:
        """Lets a loaded epoch run out if it has no batch left, as in the run that saved it."""
        with contextlib.suppress(TypeError, NotImplementedError):
            if self.progress.delivered < len(self):
                return
        config = read_config(loader)
        generators = self._epochs.all_generators(config)
        before = generators.read()
        try:
            self._source.stage_next()
        except StopIteration:
            self.progress.finish()
            return
        except Exception:
            pass  # That batch was never asked for.
        generators.write(before)
        self._source.stop("Another epoch was asked for.")
        self._open(loader, config)

    def _open(self, loader: AnyLoader, config: LoaderConfig) -> None:
        if self._autotuner is not None:
            self._loader = weakref.ref(loader)
            config = self._autotuner.begin_epoch(loader, config)
        os_limits.check_number(config.num_workers)
        #: Whether the latest `iter()` cut an epoch of persistent workers short.
        self.was_cut_short = False
        progress = self._begin(config)
        execution = self._resources.plan_epoch(config)
        if execution.placement is Placement.PROCESSES and config.executor is None:
            loader.check_worker_number_rationality()
        self._source = _new_source(execution, self._resources, progress)
        self._resources.checks.check_replay(progress, self._dataset)
        self._count_start_as_waiting()

    def _next_epoch(self, loader: AnyLoader) -> None:
        """Begins an epoch with the same workers if they can go on, and else with new ones."""
        source = self._source
        last = self.progress
        self._owner = None
        config = read_config(loader)
        can_go_on = (
            config.persistent_workers
            and not source.stopped
            and not last.is_source_changing
            and self._epochs.loaded is None
        )
        if self._autotuner is not None:
            config = self._autotuner.begin_epoch(loader, config)
            can_go_on = can_go_on and config.num_workers == source.workers
        if not (can_go_on and isinstance(source, PersistentSource)):
            source.stop("A new epoch has begun.")
            last.close()
            self._start(loader)
            return
        self.was_cut_short = not self._is_new and not last.finished
        source.check_dataset()
        source.stopped = "This epoch could not be begun."  # Until it has been.
        last.close()
        if config.num_workers != source.workers:  # Persistent workers stay as many as they were.
            config = config.with_workers(source.workers)
        source.next_epoch(self._begin(config, last))
        self._count_start_as_waiting()
        source.stopped = None

    def _begin(self, config: LoaderConfig, previous: EpochProgress | None = None) -> EpochProgress:
        self._reported_length = config.reported_length
        self.progress: EpochProgress = self._epochs.begin(config, previous)
        self._reloading = None
        self._is_new = True
        self._has_ended_early = False
        return self.progress

    def _change_source(self, autotuner: WorkerAutotuner) -> None:
        self._source.stop("The loader's workers could not be changed.")
        execution = self._resources.plan_epoch(autotuner.change(self._loader(), self.progress))
        self._source = _new_source(execution, self._resources, self.progress)

    def _count_start_as_waiting(self) -> None:
        stats = self.progress.stats
        stats.latest_time = perf_counter()
        stats.wait_seconds = stats.latest_time - stats.start_time

    def _warn_of_length(self) -> None:
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._reported_length}"
            f"(when accessing len(dataloader)), but {self.progress.delivered + 1} samples have "
            "been fetched. "
        )
        if self._source.workers:
            message += "Each worker reads its own copy: split it by get_worker_info()."
        warnings.warn(message, stacklevel=4)


class StaleIterator:
    """What `iter()` returns when it has cut short an epoch of the one persistent iterator.

    If that iterator is then advanced in any other way, the earlier loop is still running, and is
    warned that its epoch has been restarted.
    """

    def __init__(self, iterator: Iterator) -> None:
        self._iterator = iterator
        self._token = object()
        iterator._owner = self._token

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._iterator.__next__(self._token)

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)


def _new_source(
    execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
) -> BatchSource:
    if execution.config.num_workers == 0:
        return InlineSource(execution, resources, progress)
    if execution.config.prefetch_factor <= 0:
        raise AssertionError(
            "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
        )
    if execution.placement is Placement.INLINE:
        return OnDemandSource(execution, resources, progress)
    return PrefetchSource(execution, resources, progress)
