"""The feed for batches that are made ahead, on threads or in processes."""

import os
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker.checkpoint.progress import Delivery, EpochProgress
from stoker.execution.protocol import Executor, Failure, Result, Success
from stoker.forking.hooks import register_fork_reset
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.resources import LoaderResources
from stoker.runtime.worker_pool import LostTask, WorkerPool

# Measuring a worker's memory takes milliseconds, which a short epoch would feel.
_SECONDS_A_MEASUREMENT = 1.0


class _PendingTransfer(Success):
    """A batch that a courier has. Its value is the function that waits for it."""


class PrefetchSource:
    """Pulls indices on the caller's thread, exactly when torch would, and runs them ahead."""

    #: Why it no longer works.
    stopped: str | None = None

    def __init__(
        self,
        loader: DataLoader[Any],
        supplies: LoaderResources,
        strategy: ExecutionPlan,
        progress: EpochProgress,
    ) -> None:
        self.workers, self._persistent = loader.num_workers, loader.persistent_workers
        self._pool, self._is_winding_down = supplies.pool, False
        self._pid = os.getpid()
        self._crew = crew = WorkerPool(loader, supplies, strategy, progress)
        self._watch_executor()
        register_fork_reset(self)
        try:
            self._transfer = supplies.transfer_for(loader)
            crew.collects_early |= self._transfer is not None
            supplies.ledger.reopen(progress, loader)
            crew.begin_epoch()
        except BaseException:
            self._shut_down()
            raise

    @property
    def is_spent(self) -> bool:
        return self._crew.scheduler.finished

    @property
    def executor(self) -> Executor:
        return self._crew.executor

    def next_epoch(self, progress: EpochProgress) -> None:
        self._is_winding_down = False
        self._crew.next_epoch(progress)

    def check_dataset(self) -> None:
        """Warn if it has changed since the persistent workers started."""
        self._crew.check_dataset()

    def next(self) -> None:
        """Stage the next outcome."""
        progress = self._crew.progress
        try:
            if (result := self._await_result()) is not None:
                progress.staged = self._prepare(result)
                return
        except Exception as error:
            self._check_running()
            if progress.is_feed_changing and not isinstance(error, Warning):
                self._abort()
            raise
        finally:
            result = None  # Or a cycle through a traceback would keep the workers alive.
        self._finish()
        raise StopIteration

    def restart(self) -> None:
        """After an interrupt, go on from the last delivered batch with new workers.

        A result may be lost, or a channel left in mid-message, so the old ones are of no use.
        """
        self._release()
        self._is_winding_down = False
        try:
            self._crew.replace_executor()
            self._watch_executor()
            self._crew.begin_epoch()
        except Exception:
            self._abort()
            raise
        self._crew.warn_of_restart()

    def wind_down(self) -> bool:
        """Hand out no more tasks. Returns whether another feed can take over."""
        self._is_winding_down = True
        return self.is_spent

    def measure_workers(self) -> None:
        if self._shut_down.alive and not self.stopped:
            self._crew.progress.stats.worker_memory = self._crew.executor.memory()

    def stop(self, reason: str) -> None:
        self.stopped = reason
        self._release()

    def reset_after_fork(self) -> None:
        self.stopped = "This iterator's workers belong to the parent process."

    def _watch_executor(self) -> None:
        self._shut_down = weakref.finalize(self, _close_if_ours, self._crew.executor, self._pid)

    def _await_result(self) -> Result | None:
        crew, scheduler = self._crew, self._crew.scheduler
        if crew.collects_early and not scheduler.finished and crew.executor.wait(0):
            crew.collect()
        if self._is_winding_down and scheduler.finished:  # Its last batches were all skipped.
            self._is_winding_down = False
            crew.begin_epoch()
            scheduler = crew.scheduler
        while (result := scheduler.deliver()) is None and not scheduler.finished:
            self._check_running()
            crew.await_news()
        return result

    def _prepare(self, result: Result) -> Delivery:
        """Hand out the next task, and bring the batch to where it is wanted."""
        crew, progress, outcome = self._crew, self._crew.progress, result.outcome
        delivery = None
        try:
            if type(outcome) is LostTask:
                raise outcome.error
            batch = outcome.value if isinstance(outcome, Success) else None
            error = outcome.error if isinstance(outcome, Failure) else None
            index_batch = progress.pending[result.number]
            delivery = progress.prepare(index_batch, result.worker, result.report, batch, error)
            self._pool.count_batch()
            # As in torch, the sampler's error takes the batch's place.
            if not self._is_winding_down and (error := crew.dispatch()) is not None:
                delivery.fail(error)
            if self._transfer is not None and delivery.size is not None:
                try:
                    delivery.batch = self._carry(result)
                except Exception as failure:
                    delivery.fail(failure)
            return delivery
        finally:
            result = outcome = error = delivery = None  # type: ignore[assignment]

    def _carry(self, result: Result) -> Any:
        """Start this batch on its way, and the next few; then wait for this one."""
        transfer, start = self._transfer, perf_counter()
        assert transfer is not None
        for each in (result, *self._crew.scheduler.upcoming(transfer.ahead)):
            if type(each.outcome) is Success:
                each.outcome = _PendingTransfer(transfer.start(each.outcome.value))
        arrive: Callable[[], Any] = result.outcome.value  # type: ignore[union-attr]
        batch = arrive()
        self._crew.progress.stats.delivering += perf_counter() - start
        return batch

    def _finish(self) -> None:
        self._check_running()
        progress = self._crew.progress
        progress.is_feed_changing = False
        if not progress.finished and not self._persistent:
            if perf_counter() - progress.stats.began > _SECONDS_A_MEASUREMENT * self.workers:
                self.measure_workers()
            self._release()

    def _check_running(self) -> None:
        """Another thread, or the interpreter's exit, may have shut the workers down meanwhile."""
        if self.stopped is not None:
            raise RuntimeError(self.stopped) from None
        if not self._shut_down.alive and not self._crew.scheduler.finished:
            raise SystemExit  # Ends a daemon thread quietly.

    def _abort(self) -> None:
        self.stop("This epoch was ended by an earlier error.")

    def _release(self) -> None:
        self._crew.scheduler.abandon()
        # Not the finalizer, which runs only once, even if it is interrupted.
        _close_if_ours(self._crew.executor, self._pid)
        self._shut_down.detach()


def _close_if_ours(executor: Executor, owner: int) -> None:
    if os.getpid() == owner:
        executor.close()
