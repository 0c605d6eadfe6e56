"""The executor for a `multiprocessing_context` whose processes are threads.

As under torch, those workers share the trainer's dataset and its global generators.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

from stoker import _torch
from stoker.execution.protocol import Task
from stoker.execution.threads import ThreadExecutor
from stoker.fetching import datapipes
from stoker.fetching.call_pool import new_call_pool
from stoker.fetching.fetchers import FetchSpec
from stoker.fetching.producer import BatchProducer, Duty, WorkerContext
from stoker.fetching.sample_loop import WHOLE_BATCH
from stoker.fetching.worker_state import WorkerState
from stoker.randomness.generators import Generators
from stoker.runtime.worker_spec import Briefing, seed_global_generators
from stoker.sampling.sampler_info import group_rank_and_world
from stoker.transport.pool import Pool

_this_thread = threading.local()
# The worker info of each `ThreadWorkers` that has not been closed.
_running: list[Any] = []


class _ThreadWorkerInfo(_torch.WorkerInfo):
    """Answers `get_worker_info()` for whichever worker thread asks.

    torch keeps one answer for the process, so its threads may all take the same share of a stream.
    """

    def __getattribute__(self, name: str) -> Any:
        own = getattr(_this_thread, "info", {})
        return own[name] if name in own else object.__getattribute__(self, name)


class ThreadWorker:
    """Runs the user's code for one worker. Every method is called on that worker's thread."""

    def __init__(self, recipe: FetchSpec, pool: Pool, number: int, concurrency: int) -> None:
        self._recipe = recipe
        self._concurrency = concurrency
        self._post = WorkerContext(pool, Generators, number, board=[WHOLE_BATCH])
        self.board = self._post.board or []
        self._shift: BatchProducer | None = None
        #: Once set, it is raised for every task: an error in starting, or the stream's end.
        self._standing: BaseException | None = None

    def start(
        self,
        info: dict[str, Any],
        init: Callable[[int], None] | None,
        duty: Duty,
        mark: WorkerState,
    ) -> None:
        """Call `worker_init_fn`, and begin the first epoch at `mark`."""
        _this_thread.info = info
        try:
            if self._concurrency:
                self._post.runway = new_call_pool(self._recipe.dataset, self._concurrency)
            if init is not None:
                init(self._post.worker)
            self._begin(duty, mark)
        except BaseException as error:
            self._standing = error

    def restart(self, duty: Duty) -> None:
        """Begin a later epoch of a persistent worker."""
        try:
            if self._shift is not None:
                self._begin(duty, {})
        except BaseException as error:
            self._standing = error

    def fetch(self, indices: Any, terms: Any) -> Any:
        if self._standing is not None:
            raise self._standing
        assert self._shift is not None
        try:
            return self._shift.fetch(indices, terms)
        except StopIteration:
            self._standing = StopIteration  # type: ignore[assignment]
            raise

    def report(self) -> Any:
        return None if self._shift is None else self._shift.report()

    def prefetch(self, indices: Any, terms: Any) -> None:
        pass

    def next_epoch(self) -> None:
        pass

    def _begin(self, duty: Duty, mark: WorkerState) -> None:
        self._standing = None
        # Seeding shared generators for each sample would disturb the other threads' draws.
        unseeded = dataclasses.replace(duty, keys=None)
        self._shift = BatchProducer(self._recipe, None, unseeded, self._post, mark)


class ThreadWorkers(ThreadExecutor):
    """The executor for a context whose processes are threads. Each worker has its own thread."""

    def __init__(
        self,
        workers: list[ThreadWorker],
        dataset: Any,
        worker_init_fn: Callable[[int], None] | None,
        briefing: Briefing,
        marks: list[WorkerState],
        *,
        seeds: bool,
    ) -> None:
        """`seeds` is whether to seed the global generators, as torch's threads do."""
        self._workers = workers
        self._dataset = dataset
        self._info: Any = None
        self._unstarted: tuple[Any, ...] | None = worker_init_fn, briefing, marks, seeds
        super().__init__(workers, [each.board for each in workers], len(workers), may_be_stuck=True)

    def submit(self, task: Task) -> None:
        # torch's sampler makes its first draw before the new threads have seeded the generator.
        if (given := self._unstarted) is not None:
            self._unstarted = None
            self._start(*given)
        super().submit(task)

    def next_epoch(self, briefing: Briefing) -> None:
        datapipes.seed_pipe(self._dataset, briefing.shared_seed)
        for number, worker in enumerate(self._workers):
            self._lane_of(number).submit(functools.partial(worker.restart, briefing.duty))

    def close(self) -> None:
        super().close()
        _running[:] = [info for info in _running if info is not self._info]
        _publish_worker_info()

    def _start(self, init: Any, briefing: Briefing, marks: list[WorkerState], seeds: bool) -> None:
        if seeds:  # Each of torch's threads seeds the same generators, so the last seed stays.
            seed_global_generators(briefing.base_seed, len(marks) - 1)
        datapipes.seed_pipe(self._dataset, briefing.shared_seed)
        datapipes.shard_pipe(self._dataset, *group_rank_and_world())
        infos = [self._info_for(number, briefing) for number in range(len(marks))]
        self._info = _ThreadWorkerInfo(**infos[-1])
        _running.append(self._info)
        _publish_worker_info()
        for number, worker in enumerate(self._workers):
            given = infos[number], init, briefing.duty, marks[number]
            self._lane_of(number).submit(functools.partial(worker.start, *given))

    def _info_for(self, number: int, briefing: Briefing) -> dict[str, Any]:
        return {
            "id": number,
            "num_workers": len(self._workers),
            "seed": briefing.base_seed + number,
            "dataset": self._dataset,
        }


def _publish_worker_info() -> None:
    """Make `get_worker_info()` answer for as long as any loader has thread workers."""
    _torch.replace_worker_info(_running[-1] if _running else None)
