"""The feed for a plan whose batches cost less than handing them to a thread."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker.checkpoint.progress import EpochProgress
from stoker.fetching.producer import BatchProducer, WorkerContext
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.randomness.generators import Generators
from stoker.runtime.execution_plan import ExecutionPlan, bind
from stoker.runtime.resources import LoaderResources
from stoker.sampling.cursor import IndexBatch


class OnDemandSource:
    """Pulls indices when torch's workers would be given them, and makes a batch when it is wanted.

    Such a plan is bound and draws nothing, so the moment makes no difference to the batch.
    """

    #: Why it no longer works.
    stopped: str | None = None

    def __init__(
        self,
        loader: DataLoader[Any],
        supplies: LoaderResources,
        strategy: ExecutionPlan,
        progress: EpochProgress,
    ) -> None:
        assert not isinstance(strategy.plan, str)
        self.workers, self._pool, self._traps = loader.num_workers, supplies.pool, supplies.traps
        self._window = loader.num_workers * (loader.prefetch_factor or 0)
        self._likeness = DatasetFingerprint(loader.dataset) if loader.persistent_workers else None
        planned = functools.partial(
            bind(loader, strategy.plan).fetcher, self._pool, torch.Generator()
        )
        self._shift = BatchProducer(
            strategy.recipe, planned, progress.duty, WorkerContext(self._pool, Generators), {}
        )
        supplies.ledger.reopen(progress, loader)
        self._begin(progress)

    def next_epoch(self, progress: EpochProgress) -> None:
        self._shift.next_epoch()
        self._begin(progress)

    def check_dataset(self) -> None:
        """Warn if it has changed since the persistent workers would have started."""
        if self._likeness is not None:
            self._traps.check_change(self._likeness.difference(), is_compiled=True)

    def next(self) -> None:
        """Stage the next outcome."""
        progress = self._progress
        if not progress.backlog:
            progress.is_feed_changing = False
            raise StopIteration
        index_batch = progress.backlog.popleft()
        try:
            batch = self._fetch(index_batch[3], progress.terms(index_batch))
        except Exception as error:
            self._stage(index_batch, None, error)
        else:
            self._stage(index_batch, batch, None)

    def restart(self) -> None:
        """After an interrupt, go on from the last delivered batch."""
        self._progress.roll_back()
        self._begin(self._progress)

    def wind_down(self) -> bool:
        """Whether another feed can take over."""
        return True

    def stop(self, reason: str) -> None:
        self.stopped = reason

    def _begin(self, progress: EpochProgress) -> None:
        self._progress = progress
        with contextlib.suppress(StopIteration):
            while len(progress.backlog) < self._window:
                progress.pull_ahead()

    def _fetch(self, indices: Any, terms: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            return self._shift.fetch(indices, terms)
        with torch.inference_mode(False):  # A worker's batch could be trained on.
            return self._shift.fetch(indices, terms)

    def _stage(self, index_batch: IndexBatch, batch: Any, error: Exception | None) -> None:
        progress = self._progress
        self._pool.count_batch()
        try:
            if len(progress.backlog) < self._window:
                progress.pull_ahead()
        except StopIteration:
            pass
        except Exception as failure:  # As in torch, the sampler's error takes the batch's place.
            progress.staged = progress.prepare(
                index_batch, index_batch[0] % self.workers, None, None, failure
            )
            return
        report = self._shift.report()
        progress.staged = progress.prepare(
            index_batch, index_batch[0] % self.workers, report, batch, error
        )
