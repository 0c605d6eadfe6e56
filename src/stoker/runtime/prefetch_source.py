"""`PrefetchSource`, the batch source whose batches are made ahead, on threads or in processes."""

import os
import weakref
from multiprocessing.process import BaseProcess
from time import perf_counter

from stoker._types import Batch
from stoker.checkpoint.progress import Delivery, EpochProgress
from stoker.delivery.transfer import Transfer
from stoker.execution.processes import ProcessExecutor
from stoker.execution.protocol import Executor, Failure, Result, Success
from stoker.forking.hooks import register_fork_reset
from stoker.runtime.batch_source import PersistentSource
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.resources import LoaderResources
from stoker.runtime.worker_pool import LostTask, WorkerPool

# Measuring a worker's memory takes milliseconds, which a short epoch would feel.
_SECONDS_PER_MEASUREMENT = 1.0


class _PendingTransfer(Success):
    """An outcome whose batch is being transferred. `batch` is the function that waits for it."""


class PrefetchSource(PersistentSource):
    """Pulls indices on the caller's thread, exactly when torch would, and has workers run ahead."""

    def __init__(
        self, execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
    ) -> None:
        config = execution.config
        self.workers = config.num_workers
        self._is_persistent = config.persistent_workers
        self._memory_pool = resources.pool
        self._is_draining = False
        self._pid = os.getpid()
        self._pool = WorkerPool(execution, resources, progress)
        self._close_executor_when_dropped()
        register_fork_reset(self)
        try:
            self._transfer = resources.transfer_for(execution)
            self._pool.collects_early |= self._transfer is not None
            resources.epochs.reopen_sampler(progress, config)
            self._pool.begin_epoch()
        except BaseException:
            self._finalizer()
            raise

    def stage_next(self) -> None:
        progress = self._pool.progress
        try:
            if (result := self._await_result()) is not None:
                progress.staged = self._prepare(result)
                return
        except Exception as error:
            self._check_running()
            if progress.is_source_changing and not isinstance(error, Warning):
                self._abort()
            raise
        finally:
            result = None  # Or a cycle through a traceback would keep the workers alive.
        self._finish()
        raise StopIteration

    def restart(self) -> None:
        """After an interrupt, goes on from the last delivered batch with new workers.

        A result may be lost, or a channel left in mid-message, so the old ones are of no use.
        """
        self._release()
        self._is_draining = False
        try:
            self._pool.replace_executor()
            self._close_executor_when_dropped()
            self._pool.begin_epoch()
        except Exception:
            self._abort()
            raise
        self._pool.warn_of_restart()

    def stop(self, reason: str) -> None:
        self.stopped = reason
        self._release()

    def drain(self) -> bool:
        self._is_draining = True
        return self._pool.scheduler.finished

    def measure_workers(self) -> None:
        if self._finalizer.alive and not self.stopped:
            self._pool.progress.stats.worker_memory = self._pool.executor.memory()

    def worker_processes(self) -> list[BaseProcess | None]:
        executor = self._pool.executor
        return executor.processes() if isinstance(executor, ProcessExecutor) else []

    def next_epoch(self, progress: EpochProgress) -> None:
        self._is_draining = False
        self._pool.next_epoch(progress)

    def check_dataset(self) -> None:
        self._pool.check_dataset()

    def reset_after_fork(self) -> None:
        self.stopped = "This iterator's workers belong to the parent process."

    def _close_executor_when_dropped(self) -> None:
        self._finalizer = weakref.finalize(self, _close_if_ours, self._pool.executor, self._pid)

    def _await_result(self) -> Result | None:
        """Returns the next result to deliver, or None at the end of the epoch."""
        pool = self._pool
        scheduler = pool.scheduler
        if pool.collects_early and not scheduler.finished and pool.executor.wait(0):
            pool.collect()
        if self._is_draining and scheduler.finished:  # Its last batches were all skipped.
            self._is_draining = False
            pool.begin_epoch()
            scheduler = pool.scheduler
        while (result := scheduler.deliver()) is None and not scheduler.finished:
            self._check_running()
            pool.await_events()
        return result

    def _prepare(self, result: Result) -> Delivery:
        """Hands out the next task, and brings this one's batch to where it is wanted."""
        progress = self._pool.progress
        outcome = result.outcome
        try:
            if type(outcome) is LostTask:
                raise outcome.error
            batch = outcome.batch if isinstance(outcome, Success) else None
            error = outcome.error if isinstance(outcome, Failure) else None
            index_batch = progress.pending[result.number]
            delivery = progress.prepare(index_batch, result.worker, result.report, batch, error)
            self._memory_pool.count_batch()
            # As in torch, the sampler's error takes the batch's place.
            if not self._is_draining and (error := self._pool.dispatch()) is not None:
                delivery.fail(error)
            if self._transfer is not None and delivery.size is not None:
                try:
                    delivery.batch = self._transfer_batch(self._transfer, result)
                except Exception as failure:
                    delivery.fail(failure)
            return delivery
        finally:
            # An error's traceback has this frame, and must not lead back to the error.
            result = outcome = error = delivery = None  # type: ignore[assignment]

    def _transfer_batch(self, transfer: Transfer, result: Result) -> Batch:
        """Starts transferring this batch and the next few, and waits for this one."""
        start = perf_counter()
        for each in (result, *self._pool.scheduler.upcoming(transfer.ahead)):
            if type(each.outcome) is Success:
                each.outcome = _PendingTransfer(transfer.start(each.outcome.batch))
        assert isinstance(result.outcome, _PendingTransfer)
        batch = result.outcome.batch()
        self._pool.progress.stats.deliver_seconds += perf_counter() - start
        return batch

    def _finish(self) -> None:
        self._check_running()
        progress = self._pool.progress
        progress.is_source_changing = False
        if not progress.finished and not self._is_persistent:
            if perf_counter() - progress.stats.start_time > _SECONDS_PER_MEASUREMENT * self.workers:
                self.measure_workers()
            self._release()

    def _check_running(self) -> None:
        """Raises if another thread, or the interpreter's exit, has shut the workers down."""
        if self.stopped is not None:
            raise RuntimeError(self.stopped) from None
        if not self._finalizer.alive and not self._pool.scheduler.finished:
            raise SystemExit  # Ends a daemon thread quietly.

    def _abort(self) -> None:
        self.stop("This epoch was ended by an earlier error.")

    def _release(self) -> None:
        self._pool.scheduler.abandon()
        # Not the finalizer, which runs only once, even if it is interrupted.
        _close_if_ours(self._pool.executor, self._pid)
        self._finalizer.detach()


def _close_if_ours(executor: Executor, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        executor.close()
