"""A loader's workers, kept busy: it hands out tasks, waits for news, and sees to the dead."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker import _torch
from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import WorkerError
from stoker.execution.protocol import Executor, Failure, Result, StreamEnd, Task, WorkerExit
from stoker.execution.scheduler import Scheduler
from stoker.fetching import worker_state
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.objects.stateful import has_stateful_dataset
from stoker.runtime import executor_factory, worker_messages
from stoker.runtime.data_checks import DataChecks
from stoker.runtime.execution_plan import ExecutionPlan, Placement
from stoker.runtime.recovery import Recovery
from stoker.runtime.resources import LoaderResources
from stoker.sampling.cursor import IndexBatch, to_user_indices
from stoker.sampling.sampler_cursor import detached

#: Seconds without any news, after which a loader with no timeout warns.
STALL = 60.0


class LostTask(Failure):
    """A task whose worker died and was not replaced. The epoch ends in its turn."""


class WorkerPool:
    def __init__(
        self,
        loader: DataLoader[Any],
        supplies: LoaderResources,
        strategy: ExecutionPlan,
        progress: EpochProgress,
    ) -> None:
        self._supplies, self._dataset, self.progress = supplies, loader.dataset, progress
        self._workers, self._prefetch = len(progress.marks), loader.prefetch_factor or 0
        self._in_order = _torch.is_in_order(loader)
        self._timeout = loader.timeout or None
        self._in_processes = strategy.place is Placement.PROCESSES
        # A worker with a state of its own must get the same batches in every run.
        self._free = progress.duty.keys is not None
        self._free &= not strategy.recipe.is_stream and not has_stateful_dataset(self._dataset)
        if strategy.batches_ahead:
            # The batch in hand, those being read ahead, and one to spare while a task travels.
            self._free, self._prefetch = False, max(self._prefetch, strategy.batches_ahead + 2)
        #: Otherwise results wait in their channels, which hold only so many, until they are needed.
        self.collects_early = self._free or self._prefetch > 4
        self._deaths: dict[int, WorkerExit] = {}
        self._tidings: deque[dict[str, Any]] = deque()
        self._recovery: Recovery | None = None
        self.scheduler: Scheduler[Result] = Scheduler(0, 0, in_order=True)
        self._is_compiled = not self._in_processes and not isinstance(strategy.plan, str)
        self._likeness: DatasetFingerprint | None = None
        self._start_executor: Callable[[Any], Executor]
        if not self._in_processes:
            self._start_executor = executor_factory.on_threads(loader, supplies, strategy)
            self.executor = self._start_executor(progress)
            if loader.persistent_workers and self._is_compiled:
                self._likeness = DatasetFingerprint(self._dataset)
            return
        job = executor_factory.job_for(loader, supplies, strategy, progress)
        self._start_executor = executor_factory.in_processes(
            loader, supplies, self._prefetch, free=self._free
        )
        self.executor = self._start_executor(job)
        # Only now, as pickling for a spawned worker moves tensors into shared memory.
        self._likeness = DatasetFingerprint(
            self._dataset, collate_fn=loader.collate_fn, worker_init_fn=loader.worker_init_fn
        )
        self._recovery = Recovery(job, self._likeness, supplies.ledger.warner)

    def replace_executor(self) -> None:
        """Start workers from their last delivered marks, when the old executor has been closed."""
        progress = self.progress
        progress.roll_back()
        self._deaths.clear()
        given = progress if self._recovery is None else self._recovery.job_after_interrupt(progress)
        self.executor = self._start_executor(given)

    def warn_of_restart(self) -> None:
        self.progress.is_feed_changing = False
        if self._in_processes:
            self._supplies.traps.note_restart_after_interrupt()
        self._supplies.traps.note_replay(self.progress, self._dataset)

    def begin_epoch(self) -> None:
        self.scheduler = Scheduler(
            self._workers,
            self._prefetch,
            in_order=self._in_order,
            free=self._free,
            turn=self.progress.turn,
        )
        for _ in range(self._workers * self._prefetch):
            if (error := self.dispatch()) is not None:
                try:
                    raise error
                finally:
                    del error  # Its traceback has this frame.

    def next_epoch(self, progress: EpochProgress) -> None:
        # An abandoned epoch's tasks still run, since they move the workers' generators.
        self.scheduler.abandon()
        while not self.scheduler.idle:
            self.await_news()
        self.progress.is_feed_changing = False
        progress.marks = list(map(worker_state.for_next_epoch, self.progress.received))
        progress.received, progress.drew = progress.marks.copy(), self.progress.drew
        self.progress = progress
        self.executor.next_epoch(executor_factory.briefing_for(progress))
        if self._recovery is not None:
            self._recovery.next_epoch()
        self.begin_epoch()

    def check_dataset(self) -> None:
        if self._likeness is not None:
            changed = self._likeness.difference()
            self._supplies.traps.check_change(changed, is_compiled=self._is_compiled)

    def dispatch(self) -> Exception | None:
        """Hand out the next task, if there is one. Returns the sampler's error, if it has one."""
        progress = self.progress
        try:
            index_batch = progress.pull()
        except StopIteration:
            return None
        except Exception as error:
            return error
        if not progress.cursor.is_builtin:
            index_batch = progress.pending[index_batch.number] = detached(index_batch)
        if (worker := self.scheduler.assign(index_batch[0])) is not None:
            self._submit(index_batch, worker)
        return None

    def await_news(self) -> None:
        if self._deaths and self._see_to_the_dead():
            return
        if self._free:
            self._rebalance()
        self.progress.is_feed_changing = False  # Waiting changes nothing.
        if not self.executor.wait(self._timeout or STALL):
            self._report_stall()
        self.progress.is_feed_changing = True
        self.collect()

    def collect(self) -> None:
        scheduler = self.scheduler
        start = perf_counter() if self._in_processes else None
        for event in self.executor.collect():
            if type(event) is not Result:
                self._deaths[event.status.worker] = event  # type: ignore[union-attr, assignment]
                continue
            if self._recovery is not None:
                self._recovery.streaks[event.worker] = 0
            if event.report is not None and (more := event.report[2]) is not None:
                self.progress.receive(event.worker, more)
                if not DataChecks.TIDINGS.isdisjoint(more):
                    self._tidings.append(more)
            if type(event.outcome) is StreamEnd:
                scheduler.end(event.number)
                continue
            scheduler.complete(event.number, event)
        if start is not None:
            self.progress.stats.receiving += perf_counter() - start
        while self._tidings:
            self.progress.is_feed_changing = False  # A warning may be raised as an error.
            self._supplies.traps.check_report(self._tidings.popleft(), self._dataset)
            self.progress.is_feed_changing = True

    def _submit(self, index_batch: IndexBatch, worker: int) -> None:
        indices = to_user_indices(index_batch[3]) if self._in_processes else index_batch[3]
        self.executor.submit(
            Task(index_batch[0], worker, indices, self.progress.terms(index_batch))
        )

    def _rebalance(self) -> None:
        while (pair := self.scheduler.imbalance()) and pair[1] not in self._deaths:
            if (number := self.executor.withdraw(pair[0])) is None:
                return
            self.scheduler.move(number, pair[1])
            self._submit(self.progress.pending[number], pair[1])

    def _see_to_the_dead(self) -> bool:
        """Whether a task was lost. A dead worker is replaced only once something waits for it."""
        assert self._recovery is not None
        for worker, death in list(self._deaths.items()):
            if not (owed := self.scheduler.owed_by(worker)):
                continue
            error = self._recovery.replace(death, owed, self.progress, self.executor)
            if error is not None:
                self._give_up(owed, worker, error)
                return True
            del self._deaths[worker]
            for number in owed:
                self._submit(self.progress.pending[number], worker)
            self.progress.is_feed_changing = False
            self._recovery.warn(death, self.progress)
            self.progress.is_feed_changing = True
        return False

    def _give_up(self, owed: list[int], worker: int, error: WorkerError) -> None:
        if self.scheduler.finished:
            raise error
        for number in owed:
            self.scheduler.complete(number, Result(number, worker, LostTask(error)))

    def _report_stall(self) -> None:
        warner = self._supplies.ledger.warner
        if self._timeout is None and "stall" in warner.given:
            return
        busy = filter(self.scheduler.owed_by, range(self._workers))
        report = worker_messages.stall_report(
            [*map(self.executor.look, busy)], self.progress, self._dataset
        )
        if self._timeout is not None:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds\n{report}")
        warner.warn(
            "stall",
            f"DataLoader has waited {STALL:g} seconds for a batch, and goes on waiting. "
            f"timeout= would make this an error.\n{report}",
        )
