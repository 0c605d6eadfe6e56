"""A loader's workers, kept busy: it hands out tasks, waits for news, and sees to the dead."""

from collections import deque
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker.diagnostics.errors import WorkerError
from stoker.execution.protocol import Death, End, Failure, Result, Task
from stoker.execution.scheduler import Scheduler
from stoker.fetching import marks
from stoker.loader import sightings, staffing
from stoker.loader.progress import Progress
from stoker.loader.recovery import Recovery
from stoker.loader.strategy import Place, Strategy
from stoker.loader.supplies import Supplies
from stoker.loader.traps import Traps
from stoker.sampling.cursor import Ticket, as_torch_gives
from stoker.sampling.pulled import detached
from stoker.saving.likeness import Likeness
from stoker.saving.stateful import has_stateful_dataset

#: Seconds without any news, after which a loader with no timeout warns.
STALL = 60.0


class Lost(Failure):
    """A task whose worker died and was not replaced. The epoch ends in its turn."""


class Crew:
    def __init__(
        self, loader: DataLoader[Any], supplies: Supplies, strategy: Strategy, progress: Progress
    ) -> None:
        self._supplies, self._dataset, self.progress = supplies, loader.dataset, progress
        self._workers, self._prefetch = len(progress.marks), loader.prefetch_factor or 0
        self._in_order, self._timeout = loader.in_order, loader.timeout or None
        self._in_processes = strategy.place is Place.PROCESSES
        # A worker with a state of its own must get the same batches in every run.
        self._free = progress.duty.keys is not None
        self._free &= not strategy.recipe.is_stream and not has_stateful_dataset(self._dataset)
        if strategy.batches_ahead:
            # The batch in hand, those being read ahead, and one to spare while a task travels.
            self._free, self._prefetch = False, max(self._prefetch, strategy.batches_ahead + 2)
        #: Otherwise results wait in their channels, which hold only so many, until they are needed.
        self.collects_early = self._free or self._prefetch > 4
        #: Whether the workers can no longer be relied on, after an error or an interrupt.
        self.is_broken = False
        self._deaths: dict[int, Death] = {}
        self._tidings: deque[dict[str, Any]] = deque()
        self._recovery: Recovery | None = None
        self.scheduler: Scheduler[Result] = Scheduler(0, 0, in_order=True)
        if not self._in_processes:
            self.executor = staffing.on_threads(loader, supplies, strategy, progress)
            self._likeness = Likeness(self._dataset) if loader.persistent_workers else None
            return
        job = staffing.job_for(loader, supplies, strategy, progress)
        self.executor = staffing.in_processes(
            loader, supplies, job, self._prefetch, free=self._free
        )
        # Only now, as pickling for a spawned worker moves tensors into shared memory.
        self._likeness = Likeness(self._dataset)
        self._recovery = Recovery(job, self.executor, self._likeness, supplies.ledger.warner)

    def begin_epoch(self) -> None:
        self.scheduler = Scheduler(
            self._workers,
            self._prefetch,
            in_order=self._in_order,
            free=self._free,
            turn=self.progress.turn,
        )
        for _ in range(self._workers * self._prefetch):
            self.dispatch()

    def next_epoch(self, progress: Progress) -> None:
        # An abandoned epoch's tasks still run, since they move the workers' generators.
        self.scheduler.abandon()
        while not self.scheduler.idle:
            self.await_news()
        progress.marks = list(map(marks.for_next_epoch, self.progress.received))
        progress.received, progress.drew = progress.marks.copy(), self.progress.drew
        self.progress = progress
        self.executor.next_epoch(staffing.briefing_for(progress))
        if self._recovery is not None:
            self._recovery.next_epoch()
        self.begin_epoch()
        if self._likeness is not None:
            self._supplies.traps.check_change(self._likeness.difference(self._dataset))

    def dispatch(self) -> None:
        progress = self.progress
        try:
            ticket = progress.pull()
        except StopIteration:
            return
        if not progress.cursor.is_stock:
            ticket = progress.pending[ticket.number] = detached(ticket)
        if (worker := self.scheduler.assign(ticket[0])) is not None:
            self._submit(ticket, worker)

    def await_news(self) -> None:
        if self._deaths and self._see_to_the_dead():
            return
        if self._free:
            self._rebalance()
        if not self.executor.wait(self._timeout or STALL):
            self._report_stall()
        self.collect()

    def collect(self) -> None:
        scheduler, was_broken, self.is_broken = self.scheduler, self.is_broken, True
        start = perf_counter() if self._in_processes else None
        for event in self.executor.collect():
            if type(event) is not Result:
                self._deaths[event.last_seen.worker] = event  # type: ignore[union-attr, assignment]
                continue
            if self._recovery is not None:
                self._recovery.streaks[event.worker] = 0
            if event.report is not None and (more := event.report[2]) is not None:
                self.progress.receive(event.worker, more)
                if not Traps.TIDINGS.isdisjoint(more):
                    self._tidings.append(more)
            if type(event.outcome) is End:
                scheduler.end(event.number)
                continue
            scheduler.complete(event.number, event)
        self.is_broken = was_broken
        if start is not None:
            self.progress.tally.receiving += perf_counter() - start
        while self._tidings:
            self._supplies.traps.check_report(self._tidings.popleft(), self._dataset)

    def _submit(self, ticket: Ticket, worker: int) -> None:
        indices = as_torch_gives(ticket[3]) if self._in_processes else ticket[3]
        try:
            self.executor.submit(Task(ticket[0], worker, indices, self.progress.terms(ticket)))
        except BaseException:
            self.is_broken = True
            raise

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
            was_broken, self.is_broken = self.is_broken, True
            if (error := self._recovery.replace(death, owed, self.progress)) is not None:
                self.is_broken = was_broken
                self._give_up(owed, worker, error)
                return True
            del self._deaths[worker]
            for number in owed:
                self._submit(self.progress.pending[number], worker)
            self.is_broken = was_broken
            self._recovery.warn(death, self.progress)
        return False

    def _give_up(self, owed: list[int], worker: int, error: WorkerError) -> None:
        if self.scheduler.finished:
            self.is_broken = True
            raise error
        for number in owed:
            self.scheduler.complete(number, Result(number, worker, Lost(error)))

    def _report_stall(self) -> None:
        warner = self._supplies.ledger.warner
        if self._timeout is None and "stall" in warner.given:
            return
        busy = filter(self.scheduler.owed_by, range(self._workers))
        report = sightings.stall_report(
            [*map(self.executor.look, busy)], self.progress, self._dataset
        )
        if self._timeout is not None:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds\n{report}")
        warner.warn(
            "stall",
            f"DataLoader has waited {STALL:g} seconds for a batch, and goes on waiting. "
            f"timeout= would make this an error.\n{report}",
        )
