"""The iterator for `num_workers > 0`, wherever its batches are made."""

import contextlib
import os
import weakref
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker.delivery.pinning import Pinner
from stoker.execution import host
from stoker.execution.protocol import Batch
from stoker.forking.hooks import disown_in_children
from stoker.loader.crew import Crew, Lost
from stoker.loader.iterator import Alias, Iterator

# Measuring a worker's memory takes milliseconds, which a short epoch would feel.
_SECONDS_A_MEASUREMENT = 1.0


class PrefetchingIterator(Iterator):
    """Pulls indices on the caller's thread, exactly when torch would, and runs them ahead."""

    def _start(self, loader: DataLoader[Any]) -> None:
        host.check_number(loader.num_workers)
        progress = self._begin(loader)
        if (loader.prefetch_factor or 0) <= 0:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
            )
        self._persistent, self._was_cut_short = loader.persistent_workers, False
        running = contextlib.ExitStack()
        self._shut_down = weakref.finalize(self, _close_if_ours, running, os.getpid())
        self._crew = crew = Crew(loader, self._supplies, progress)
        running.callback(crew.executor.close)
        self._stopped = None
        disown_in_children(self)
        try:
            if self._pin_device is not None:
                pinner = running.enter_context(contextlib.closing(Pinner(self._pin_device)))
                crew.on_arrival, crew.collects_early = pinner.start, True
            self._ledger.reopen(progress, loader)
            crew.begin_epoch()
        except BaseException:
            self._shut_down()
            raise
        self._count_start()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Begin the next epoch of persistent workers. torch's `__iter__` calls this."""
        last, self._alias = self.progress, None
        if self._stopped is not None or self._reloading or self._ledger.loaded is not None:
            self._release()
            self._start(loader)
            return
        self._was_cut_short = not self._is_new and not self._crew.scheduler.finished
        last.close()
        try:
            self._crew.next_epoch(self._begin(loader, last))
        except BaseException:
            self._crew.is_broken |= self._crew.progress is not self.progress
            self._see_to_failure()
            raise
        self._count_start()

    def for_the_loop(self) -> Iterator | Alias:
        """What `iter(loader)` returns."""
        return Alias(self) if self._was_cut_short else self

    def follow_loaded_state(self, loader: DataLoader[Any]) -> None:
        super().follow_loaded_state(loader)
        if self._reloading is None and self._persistent:
            self._stopped = "A state was loaded after this epoch had ended."
        self._release()

    def measure_workers(self) -> None:
        if self._shut_down.alive and self._pid == os.getpid():
            self.progress.tally.worker_memory = self._crew.executor.memory()

    def close(self) -> None:
        super().close()
        self._release()

    def disown(self) -> None:
        self._stopped = "This iterator's workers belong to the parent process."

    def _next(self) -> Any:
        crew, progress = self._crew, self.progress
        scheduler = crew.scheduler
        while True:
            try:
                if crew.collects_early and not scheduler.finished and crew.executor.wait(0):
                    crew.collect()
                while (result := scheduler.deliver()) is None and not scheduler.finished:
                    self._check_running()
                    crew.await_news()
            except BaseException:
                self._see_to_failure()
                raise
            if result is None:
                self._finish()
                raise StopIteration
            outcome = result.outcome
            try:
                if type(outcome) is Lost:
                    self._abort()
                    raise outcome.error
                try:
                    failed = type(outcome) is not Batch
                    is_batch = progress.deliver(
                        result.number, result.worker, result.report, failed=failed
                    )
                finally:
                    self._dispatch()
                if type(outcome) is not Batch:
                    raise outcome.error  # type: ignore[union-attr]
                if is_batch:
                    return (
                        outcome.value if crew.on_arrival is None else self._delivered(outcome.value)
                    )
            finally:
                del (
                    outcome,
                    result,
                )  # Or a cycle through the traceback would keep the workers alive.

    def _dispatch(self) -> None:
        self._supplies.pool.count_batch()
        try:
            self._crew.dispatch()
        except BaseException:
            self._see_to_failure()
            raise

    def _delivered(self, arriving: Any) -> Any:
        start, batch = perf_counter(), arriving.result()
        self.progress.tally.delivering += perf_counter() - start
        return batch

    def _finish(self) -> None:
        self._check_running()
        progress = self.progress
        if not progress.finished and not self._persistent:
            if perf_counter() - progress.tally.began > _SECONDS_A_MEASUREMENT * self._workers:
                self.measure_workers()
            self._release()
        progress.finish()

    def _see_to_failure(self) -> None:
        self._check_running()
        if self._crew.is_broken:
            self._abort()

    def _check_running(self) -> None:
        """Another thread, or the interpreter's exit, may have shut the workers down meanwhile."""
        if self._stopped is not None:
            raise RuntimeError(self._stopped) from None
        if not self._shut_down.alive and not self._crew.scheduler.finished:
            raise SystemExit  # Ends a daemon thread quietly.

    def _abort(self) -> None:
        """A result may be lost, or a channel left in mid-message, so the epoch cannot go on."""
        self._stopped = "This epoch was ended by an earlier error or interrupt."
        self._release()

    def _release(self) -> None:
        self._crew.scheduler.abandon()
        self._shut_down()


def _close_if_ours(running: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        running.close()
