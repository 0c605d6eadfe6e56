"""The iterator for `num_workers > 0`, wherever its batches are made."""

import contextlib
import os
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import _torch
from stoker.delivery.pinning import Pinner
from stoker.execution.local import InlineExecutor, ThreadExecutor
from stoker.execution.processes import ProcessExecutor
from stoker.execution.protocol import Batch, Death, End, Executor, Failure, Task
from stoker.execution.scheduler import Scheduler
from stoker.forking.hooks import disown_in_children
from stoker.loader.iterator import Iterator
from stoker.loader.job import WorkerJob
from stoker.loader.strategy import Place
from stoker.sampling.cursor import as_torch_gives, open_cursor
from stoker.transport.pool import PATIENCE


class PrefetchingIterator(Iterator):
    """Pulls indices on the caller's thread, exactly when torch would, and runs them ahead."""

    def _start(self, loader: DataLoader[Any]) -> None:
        self._draw_seeds(loader)
        self._prefetch = loader.prefetch_factor or 0
        if self._prefetch <= 0:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        self._in_order = loader.in_order
        self._persistent = loader.persistent_workers
        self._timeout = loader.timeout or None
        self._deaths: dict[int, Exception] = {}
        running = contextlib.ExitStack()
        self._shut_down = weakref.finalize(self, _close_if_ours, running, os.getpid())
        self._executor = running.enter_context(contextlib.closing(self._make_executor(loader)))
        self._in_processes = isinstance(self._executor, ProcessExecutor)
        self._pinner = None
        if self._pin_device is not None:
            self._pinner = running.enter_context(contextlib.closing(Pinner(self._pin_device)))
        # Otherwise results wait in their channels, which hold only so many, until they are needed.
        self._collects_early = self._pinner is not None or self._prefetch > 4
        self._stopped = None
        disown_in_children(self)
        try:
            self._begin_epoch(loader, first=True)
        except BaseException:
            self._shut_down()
            raise

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Begin the next epoch of persistent workers. torch's `__iter__` calls this."""
        self._delivered = 0
        self._reported_length = _torch.reported_length(loader)
        if self._stopped is None:
            self._begin_epoch(loader, first=False)
        else:
            self._start(loader)

    def close(self) -> None:
        super().close()
        self._release()

    def disown(self) -> None:
        self._stopped = "This iterator's workers belong to the parent process."

    def _make_executor(self, loader: DataLoader[Any]) -> Executor:
        strategy = self._supplies.prepare(loader)
        plan = strategy.plan
        if not isinstance(plan, str) and strategy.place is not Place.PROCESSES:
            pool = self._supplies.pool
            pool.patience = PATIENCE + self._workers * self._prefetch
            plan, seeds = plan.bound(), range(self._base_seed, self._base_seed + self._workers)
            fetchers = [plan.fetcher(pool, torch.Generator().manual_seed(seed)) for seed in seeds]
            if strategy.place is Place.THREADS:
                return ThreadExecutor(fetchers, strategy.width)
            return InlineExecutor(fetchers)
        loader.check_worker_number_rationality()
        job = WorkerJob(
            strategy.recipe,
            self._workers,
            self._base_seed,
            self._shared_seed,
            loader.worker_init_fn,
            None if isinstance(plan, str) else self._supplies.planner,
            strategy.cache_bytes,
        )
        context, reserve = loader.multiprocessing_context, self._supplies.reserve
        return ProcessExecutor(job, self._workers, self._prefetch, context, reserve)

    def _begin_epoch(self, loader: DataLoader[Any], *, first: bool) -> None:
        # For a first epoch torch does both of these a second time, and users' samplers can tell.
        self._cursor = open_cursor(self._sampler)
        shared_seed = self._pipe_seeder.reseed(loader.generator)
        if not first:
            # An abandoned epoch's tasks still run, since they move the workers' generators.
            self._scheduler.abandon()
            while not self._scheduler.idle:
                self._await_news()
            self._executor.next_epoch(shared_seed)
        self._scheduler: Scheduler[Batch | Failure] = Scheduler(
            self._workers, self._prefetch, in_order=self._in_order
        )
        for worker in self._deaths:
            self._scheduler.die(worker)
        for _ in range(self._workers * self._prefetch):
            self._dispatch()

    def _next(self) -> Any:
        scheduler = self._scheduler
        if self._collects_early and not scheduler.finished and self._executor.wait(0):
            self._collect()
        while (outcome := scheduler.deliver()) is None:
            if scheduler.finished:
                self._check_running()
                if not self._persistent:
                    self._release()
                raise StopIteration
            self._await_news()
        self._supplies.pool.count_batch()
        self._dispatch()
        if isinstance(outcome, Failure):
            try:
                raise outcome.error
            finally:
                del outcome  # Or a cycle through the traceback would keep the workers alive.
        return outcome.value if self._pinner is None else outcome.value.result()

    def _dispatch(self) -> None:
        try:
            indices = next(self._cursor)
        except StopIteration:
            return
        if self._in_processes:
            indices = as_torch_gives(indices)
        if (assigned := self._scheduler.assign()) is not None:
            try:
                self._executor.submit(Task(*assigned, indices))
            except BaseException:
                self._check_running()
                self._abort()
                raise

    def _await_news(self) -> None:
        self._check_running()
        if (worker := self._scheduler.stranded_by()) is not None:
            self._abort()
            raise self._deaths.pop(worker)
        if not self._executor.wait(self._timeout):
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
        self._check_running()
        self._collect()

    def _collect(self) -> None:
        scheduler = self._scheduler
        try:
            for event in self._executor.collect():
                if isinstance(event, Death):
                    self._deaths[event.worker] = event.error
                    scheduler.die(event.worker)
                elif isinstance(outcome := event.outcome, End):
                    scheduler.end(event.number)
                else:
                    if self._pinner is not None and isinstance(outcome, Batch):
                        outcome = Batch(self._pinner.start(outcome.value))
                    scheduler.complete(event.number, outcome)
        except BaseException:
            self._check_running()
            self._abort()
            raise

    def _check_running(self) -> None:
        """Another thread, or the interpreter's exit, may have shut the workers down meanwhile."""
        if self._stopped is not None:
            raise RuntimeError(self._stopped) from None
        if not self._shut_down.alive and not self._scheduler.finished:
            raise SystemExit  # Ends a daemon thread quietly.

    def _abort(self) -> None:
        """A result may be lost, or a channel left in mid-message, so the epoch cannot go on."""
        self._stopped = "This epoch was ended by an earlier error or interrupt."
        self._release()

    def _release(self) -> None:
        self._scheduler.abandon()
        self._shut_down()


def _close_if_ours(running: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        running.close()
