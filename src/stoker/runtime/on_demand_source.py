"""`OnDemandSource`, for a compiled plan whose batches cost less than handing them to a thread."""

import contextlib

import torch

from stoker._types import Batch, Indices
from stoker.checkpoint.progress import EpochProgress
from stoker.fetching.config import TaskOptions
from stoker.fetching.producer import WorkerContext
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.randomness.generators import Generators
from stoker.runtime.batch_source import PersistentSource
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.producer_factory import make_producer
from stoker.runtime.resources import LoaderResources
from stoker.sampling.cursor import IndexBatch


class OnDemandSource(PersistentSource):
    """Pulls indices when torch's workers would be given them, and makes a batch when it is wanted.

    Its plan has a snapshot of the dataset and draws nothing, so the moment changes no batch.
    """

    def __init__(
        self, execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
    ) -> None:
        config = execution.config
        self.workers = config.num_workers
        self._pool = resources.pool
        self._checks = resources.checks
        self._backlog_size = config.num_workers * config.prefetch_factor
        self._fingerprint = (
            DatasetFingerprint(config.dataset) if config.persistent_workers else None
        )
        self._producer = make_producer(
            execution.fetch_spec,
            progress.config,
            WorkerContext(self._pool, Generators),
            {},
            plan=execution.bound_plan(),
            cache=execution.cache,
            generator=torch.Generator(),
        )
        resources.epochs.reopen_sampler(progress, config)
        self._begin(progress)

    def stage_next(self) -> None:
        progress = self._progress
        if not progress.backlog:
            progress.is_source_changing = False
            raise StopIteration
        index_batch = progress.backlog.popleft()
        try:
            batch = self._fetch(index_batch.indices, progress.task_options(index_batch))
        except Exception as error:
            self._stage(index_batch, None, error)
        else:
            self._stage(index_batch, batch, None)

    def restart(self) -> None:
        self._progress.roll_back()
        self._begin(self._progress)

    def next_epoch(self, progress: EpochProgress) -> None:
        self._producer.next_epoch()
        self._begin(progress)

    def check_dataset(self) -> None:
        if self._fingerprint is not None:
            self._checks.check_unchanged(self._fingerprint, is_compiled=True)

    def _begin(self, progress: EpochProgress) -> None:
        self._progress = progress
        with contextlib.suppress(StopIteration):
            while len(progress.backlog) < self._backlog_size:
                progress.pull_ahead()

    def _fetch(self, indices: Indices, options: TaskOptions | None) -> Batch:
        if not torch.is_inference_mode_enabled():
            return self._producer.fetch(indices, options)
        with torch.inference_mode(False):  # A worker's batch could be trained on.
            return self._producer.fetch(indices, options)

    def _stage(self, index_batch: IndexBatch, batch: Batch, error: Exception | None) -> None:
        progress = self._progress
        worker = index_batch.number % self.workers
        self._pool.count_batch()
        try:
            if len(progress.backlog) < self._backlog_size:
                progress.pull_ahead()
        except StopIteration:
            pass
        except Exception as failure:  # As in torch, the sampler's error takes the batch's place.
            progress.staged = progress.prepare(index_batch, worker, None, None, failure)
            return
        report = self._producer.report()
        progress.staged = progress.prepare(index_batch, worker, report, batch, error)
