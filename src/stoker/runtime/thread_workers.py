"""The executor for a `multiprocessing_context` whose processes are threads.

As under torch, those workers share the main process's dataset and its global generators.
"""

import functools
import threading
from typing import Any

from stoker import _torch
from stoker._types import Batch, Indices, UserDataset
from stoker.execution.protocol import Task
from stoker.execution.threads import ThreadExecutor
from stoker.fetching import datapipes
from stoker.fetching.call_pool import new_call_pool
from stoker.fetching.config import EpochConfig, TaskOptions
from stoker.fetching.producer import BatchProducer, WorkerContext
from stoker.fetching.report import WorkerReport
from stoker.fetching.sample_loop import WHOLE_BATCH
from stoker.fetching.worker_state import WorkerState
from stoker.randomness.generators import Generators
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.producer_factory import make_producer
from stoker.runtime.worker_spec import seed_global_generators
from stoker.sampling.sampler_info import group_rank_and_world
from stoker.transport.pool import Pool

_this_thread = threading.local()
# The worker info of each `ThreadWorkers` that has not been closed.
_running: list["_ThreadWorkerInfo"] = []


class _ThreadWorkerInfo(_torch.WorkerInfo):
    """Answers `get_worker_info()` for whichever worker thread asks.

    torch keeps one answer for the process, so its threads may all take the same share of a stream.
    """

    def __getattribute__(self, name: str) -> Any:
        own = getattr(_this_thread, "info", {})
        return own[name] if name in own else object.__getattribute__(self, name)


class ThreadWorker:
    """Runs the user's code for one worker. Every method is called on that worker's thread."""

    def __init__(
        self, execution: ExecutionPlan, pool: Pool, number: int, state: WorkerState
    ) -> None:
        self.status = [WHOLE_BATCH]
        self._execution = execution
        self._first_state = state
        self._context = WorkerContext(pool, Generators, number, status=self.status)
        self._producer: BatchProducer | None = None
        #: Once set, it is raised for every task: an error in starting, or the stream's end.
        self._error: BaseException | type[StopIteration] | None = None

    def start(self, info: dict[str, object], epoch: EpochConfig) -> None:
        """Calls `worker_init_fn`, and begins the first epoch."""
        _this_thread.info = info
        config = self._execution.config
        try:
            if concurrency := self._execution.concurrency:
                self._context.call_pool = new_call_pool(config.dataset, concurrency)
            if config.worker_init_fn is not None:
                config.worker_init_fn(self._context.worker)
            self._begin(epoch, self._first_state)
        except BaseException as error:
            self._error = error

    def restart(self, epoch: EpochConfig) -> None:
        """Begins a later epoch of a persistent worker."""
        try:
            if self._producer is not None:
                self._begin(epoch, {})
        except BaseException as error:
            self._error = error

    def fetch(self, indices: Indices, options: TaskOptions | None) -> Batch:
        if self._error is not None:
            raise self._error
        assert self._producer is not None
        try:
            return self._producer.fetch(indices, options)
        except StopIteration:
            self._error = StopIteration
            raise

    def report(self) -> WorkerReport | None:
        return None if self._producer is None else self._producer.report()

    def prefetch(self, indices: Indices, options: TaskOptions | None) -> None:
        pass

    def next_epoch(self) -> None:
        pass

    def drop_error(self) -> None:
        """Forgets an error in starting, whose traceback refers to this worker."""
        self._error = StopIteration

    def _begin(self, epoch: EpochConfig, state: WorkerState) -> None:
        self._error = None
        # Seeding shared generators for each sample would disturb the other threads' draws.
        unseeded = epoch._replace(seed_keys=None)
        spec = self._execution.fetch_spec
        cache = self._execution.cache
        self._producer = make_producer(spec, unseeded, self._context, state, cache=cache)


class ThreadWorkers(ThreadExecutor):
    """The executor for a context whose processes are threads. Each worker has its own thread."""

    def __init__(
        self,
        workers: list[ThreadWorker],
        dataset: UserDataset,
        epoch: EpochConfig,
        *,
        seeds_globals: bool,
    ) -> None:
        """`seeds_globals` is whether to seed the global generators, as torch's threads do."""
        self._workers = workers
        self._dataset = dataset
        self._seeds_globals = seeds_globals
        self._info: _ThreadWorkerInfo | None = None
        #: The first epoch, until the workers have been started on it.
        self._unstarted: EpochConfig | None = epoch
        statuses = [worker.status for worker in workers]
        super().__init__(workers, statuses, len(workers), may_be_stuck=True)

    def submit(self, task: Task) -> None:
        # torch's sampler makes its first draw before the new threads have seeded the generator.
        if (epoch := self._unstarted) is not None:
            self._unstarted = None
            self._start(epoch)
        super().submit(task)

    def next_epoch(self, epoch_config: EpochConfig) -> None:
        datapipes.seed_pipe(self._dataset, epoch_config.shared_seed)
        for number, worker in enumerate(self._workers):
            self._thread_of(number).submit(functools.partial(worker.restart, epoch_config))

    def close(self) -> None:
        super().close()
        for worker in self._workers:
            worker.drop_error()
        _running[:] = [info for info in _running if info is not self._info]
        _publish_worker_info()

    def _start(self, epoch: EpochConfig) -> None:
        last = len(self._workers) - 1
        if self._seeds_globals:  # torch's threads all seed the same ones, so the last seed stays.
            seed_global_generators(epoch.base_seed, last)
        datapipes.seed_pipe(self._dataset, epoch.shared_seed)
        datapipes.shard_pipe(self._dataset, *group_rank_and_world())
        self._info = _ThreadWorkerInfo(**self._info_for(last, epoch))
        _running.append(self._info)
        _publish_worker_info()
        for number, worker in enumerate(self._workers):
            start = functools.partial(worker.start, self._info_for(number, epoch), epoch)
            self._thread_of(number).submit(start)

    def _info_for(self, number: int, epoch: EpochConfig) -> dict[str, Any]:
        return {
            "id": number,
            "num_workers": len(self._workers),
            "seed": epoch.base_seed + number,
            "dataset": self._dataset,
        }


def _publish_worker_info() -> None:
    """Makes `get_worker_info()` answer for as long as any loader has thread workers."""
    _torch.replace_worker_info(_running[-1] if _running else None)
