"""`WorkerPool`, which keeps a loader's workers busy and replaces those that die."""

from collections import deque
from time import perf_counter

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import WorkerError
from stoker.execution.protocol import Failure, Result, StreamEnd, Task, WorkerExit
from stoker.execution.scheduler import Scheduler
from stoker.fetching import worker_state
from stoker.fetching.report import BASICS_ONLY, WorkerReport
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.objects.stateful import has_stateful_dataset
from stoker.runtime import executor_factory, worker_messages
from stoker.runtime.data_checks import DataChecks
from stoker.runtime.execution_plan import ExecutionPlan, Placement
from stoker.runtime.recovery import Recovery
from stoker.runtime.resources import LoaderResources
from stoker.sampling.cursor import IndexBatch, to_user_indices
from stoker.sampling.sampler_cursor import detached

#: Seconds without any result, after which a loader with no timeout warns.
STALL_SECONDS = 60.0


class LostTask(Failure):
    """The outcome of a task whose worker died and was not replaced. It ends the epoch."""


class WorkerPool:
    """Joins a scheduler to an executor: hands out tasks, and collects their results."""

    def __init__(
        self, execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
    ) -> None:
        config = execution.config
        self.progress = progress
        self.scheduler: Scheduler[Result] = Scheduler(0, 0, in_order=True)
        self._config = config
        self._checks = resources.checks
        self._warner = resources.warner
        self._workers = len(progress.delivered_states)
        self._in_processes = execution.placement is Placement.PROCESSES
        self._is_compiled = not self._in_processes and execution.compiled is not None
        self._prefetch = config.prefetch_factor
        #: Whether any worker may make any batch. Otherwise the data depends on which one does.
        self._any_worker = (
            progress.config.seed_keys is not None
            and not config.is_stream
            and not has_stateful_dataset(config.dataset)
        )
        if execution.batches_ahead:
            self._any_worker = False
            # The current batch, those being read ahead, and one to spare while a task travels.
            self._prefetch = max(self._prefetch, execution.batches_ahead + 2)
        #: Whether results are read before they are needed. A channel holds only so many.
        self.collects_early = self._any_worker or self._prefetch > 4
        #: The workers that have died and not been replaced.
        self._exits: dict[int, WorkerExit] = {}
        self._unchecked_reports: deque[WorkerReport] = deque()
        self._recovery: Recovery | None = None
        self._fingerprint: DatasetFingerprint | None = None

        if self._in_processes:
            spec = executor_factory.worker_spec_for(execution, resources, progress)
            self._start_processes = executor_factory.process_starter(
                config, resources, self._prefetch, withdrawable=self._any_worker
            )
            self.executor = self._start_processes(spec)
            # Only now, as pickling for a spawned worker moves tensors into shared memory.
            self._fingerprint = DatasetFingerprint(
                config.dataset, collate_fn=config.collate_fn, worker_init_fn=config.worker_init_fn
            )
            self._recovery = Recovery(spec, self._fingerprint, self._warner)
        else:
            self._start_threads = executor_factory.thread_starter(execution, resources)
            self.executor = self._start_threads(progress)
            if config.persistent_workers and self._is_compiled:
                self._fingerprint = DatasetFingerprint(config.dataset)

    def begin_epoch(self) -> None:
        """Hands out the first tasks."""
        self.scheduler = Scheduler(
            self._workers,
            self._prefetch,
            in_order=self._config.in_order,
            any_worker=self._any_worker,
            turn=self.progress.next_worker,
        )
        for _ in range(self._workers * self._prefetch):
            if (error := self.dispatch()) is not None:
                try:
                    raise error
                finally:
                    del error  # Its traceback has this frame.

    def next_epoch(self, progress: EpochProgress) -> None:
        """Begins another epoch with the same workers."""
        # An abandoned epoch's tasks still run, since they move the workers' generators.
        self.scheduler.abandon()
        while not self.scheduler.idle:
            self.await_events()
        last = self.progress
        last.is_source_changing = False
        progress.set_worker_states(list(map(worker_state.for_next_epoch, last.received_states)))
        progress.has_drawn = last.has_drawn
        self.progress = progress
        self.executor.next_epoch(progress.worker_config())
        if self._recovery is not None:
            self._recovery.next_epoch()
        self.begin_epoch()

    def dispatch(self) -> Exception | None:
        """Hands out the next task, if there is one. Returns the sampler's error, if it has one."""
        progress = self.progress
        try:
            index_batch = progress.pull()
        except StopIteration:
            return None
        except Exception as error:
            return error
        if not progress.cursor.is_builtin:
            index_batch = detached(index_batch)
            progress.pending[index_batch.number] = index_batch
        if (worker := self.scheduler.assign(index_batch.number)) is not None:
            self._submit(index_batch, worker)
        return None

    def await_events(self) -> None:
        """Waits until a result arrives or a worker exits, and records that."""
        if self._exits and self._replace_dead_workers():
            return
        if self._any_worker:
            self._rebalance()
        self.progress.is_source_changing = False  # Waiting changes nothing.
        if not self.executor.wait(self._config.timeout or STALL_SECONDS):
            self._report_stall()
        self.progress.is_source_changing = True
        self.collect()

    def collect(self) -> None:
        """Records the results and exits that have arrived."""
        scheduler = self.scheduler
        start = perf_counter() if self._in_processes else None
        for event in self.executor.collect():
            if isinstance(event, WorkerExit):
                self._exits[event.status.worker] = event
                continue
            if self._recovery is not None:
                self._recovery.deaths_in_a_row[event.worker] = 0
            if (report := event.report) is not None and len(report) > BASICS_ONLY:
                self.progress.receive(event.worker, report)
                if not DataChecks.REPORT_KEYS.isdisjoint(report):
                    self._unchecked_reports.append(report)
            if type(event.outcome) is StreamEnd:
                scheduler.end(event.number)
            else:
                scheduler.complete(event.number, event)
        if start is not None:
            self.progress.stats.receive_seconds += perf_counter() - start
        while self._unchecked_reports:
            self.progress.is_source_changing = False  # A warning may be raised as an error.
            self._checks.check_report(self._unchecked_reports.popleft(), self._config.dataset)
            self.progress.is_source_changing = True

    def replace_executor(self) -> None:
        """Starts workers from their last delivered states, once the old executor is closed."""
        progress = self.progress
        progress.roll_back()
        self._exits.clear()
        if self._recovery is None:
            self.executor = self._start_threads(progress)
        else:
            self.executor = self._start_processes(self._recovery.spec_after_interrupt(progress))

    def warn_of_restart(self) -> None:
        """Warns that the executor was replaced, where that can change the data."""
        self.progress.is_source_changing = False
        if self._in_processes:
            self._checks.warn_interrupted_workers()
        self._checks.check_replay(self.progress, self._config.dataset)

    def check_dataset(self) -> None:
        """Warns if the dataset has changed since the workers started."""
        if self._fingerprint is not None:
            self._checks.check_unchanged(self._fingerprint, is_compiled=self._is_compiled)

    def _submit(self, index_batch: IndexBatch, worker: int) -> None:
        indices = index_batch.indices
        if self._in_processes:
            indices = to_user_indices(indices)
        options = self.progress.task_options(index_batch)
        self.executor.submit(Task(index_batch.number, worker, indices, options))

    def _rebalance(self) -> None:
        """Moves waiting tasks from busy workers to idle ones."""
        while (imbalance := self.scheduler.imbalance()) is not None:
            busy, idle = imbalance
            if idle in self._exits or (number := self.executor.withdraw(busy)) is None:
                return
            self.scheduler.move(number, idle)
            self._submit(self.progress.pending[number], idle)

    def _replace_dead_workers(self) -> bool:
        """Replaces each dead worker that has tasks, and returns whether any task was lost."""
        assert self._recovery is not None
        for worker, worker_exit in list(self._exits.items()):
            if not (tasks := self.scheduler.unanswered_by(worker)):
                continue
            error = self._recovery.replace(worker_exit, tasks, self.progress, self.executor)
            if error is not None:
                self._give_up(tasks, worker, error)
                return True
            del self._exits[worker]
            for number in tasks:
                self._submit(self.progress.pending[number], worker)
            self.progress.is_source_changing = False
            self._recovery.warn_replaced(worker_exit, self.progress)
            self.progress.is_source_changing = True
        return False

    def _give_up(self, tasks: list[int], worker: int, error: WorkerError) -> None:
        if self.scheduler.finished:
            raise error
        for number in tasks:
            self.scheduler.complete(number, Result(number, worker, LostTask(error)))

    def _report_stall(self) -> None:
        timeout = self._config.timeout
        if not timeout and "stall" in self._warner.issued:
            return
        busy = filter(self.scheduler.unanswered_by, range(self._workers))
        statuses = [self.executor.status(worker) for worker in busy]
        report = worker_messages.stall_report(statuses, self.progress, self._config.dataset)
        if timeout:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds\n{report}")
        self._warner.warn(
            "stall",
            f"DataLoader has waited {STALL_SECONDS:g} seconds for a batch, and goes on waiting. "
            f"timeout= would make this an error.\n{report}",
        )
