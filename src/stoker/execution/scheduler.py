"""`Scheduler`, which decides who makes which batch, and which is delivered next. It does no I/O."""

import itertools
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Scheduler(Generic[T]):
    """Assigns one epoch's tasks to workers, and orders their results. Task numbers must rise.

    The caller assigns `prefetch` tasks for each worker, and then one for each delivery. In order,
    the workers take turns, passing over those whose stream has ended. Out of order, a task goes
    to the next worker that has fewer than `prefetch` undelivered. If `any_worker` may make any
    batch, a task goes to the one with the fewest unanswered, and can be moved to an idle one.
    """

    def __init__(
        self,
        workers: int,
        prefetch: int,
        *,
        in_order: bool,
        any_worker: bool = False,
        turn: int = 0,
    ) -> None:
        self._prefetch = prefetch
        self._in_order = in_order
        self._any_worker = any_worker
        self._turns = deque(range(workers))
        self._turns.rotate(-turn)
        #: How many undelivered and unanswered tasks each worker has.
        self._undelivered_counts = [0] * workers
        self._unanswered_counts = [0] * workers
        #: Task numbers, oldest first, with their workers.
        self._undelivered: dict[int, int] = {}
        self._unanswered: dict[int, int] = {}
        #: The results that have arrived and not been delivered, in order of arrival.
        self._ready: dict[int, T] = {}

    @property
    def finished(self) -> bool:
        """Whether nothing is left to deliver."""
        return not self._undelivered

    @property
    def idle(self) -> bool:
        """Whether every task has been answered, wanted or not."""
        return not self._unanswered

    def assign(self, number: int) -> int | None:
        """Returns the worker for a new task, or None if no worker can take one."""
        turns = self._turns
        least = min(self._unanswered_counts) if self._any_worker else None
        for _ in range(len(turns)):
            worker = turns[0]
            turns.rotate(-1)
            if self._any_worker:
                if self._unanswered_counts[worker] != least:
                    continue
            elif not self._in_order and self._undelivered_counts[worker] >= self._prefetch:
                continue
            self._undelivered_counts[worker] += 1
            self._unanswered_counts[worker] += 1
            self._undelivered[number] = worker
            self._unanswered[number] = worker
            return worker
        return None

    def unanswered_by(self, worker: int) -> list[int]:
        """Returns the numbers of the tasks that a worker has yet to answer."""
        return [number for number, owner in self._unanswered.items() if owner == worker]

    def imbalance(self) -> tuple[int, int] | None:
        """Returns a worker that has tasks waiting and an idle one to take them, or None."""
        if self._any_worker and 0 in self._unanswered_counts:
            for worker in self._unanswered.values():
                if self._unanswered_counts[worker] > 1:
                    return worker, self._unanswered_counts.index(0)
        return None

    def move(self, number: int, worker: int) -> None:
        """Reassigns a task that has been withdrawn from its worker."""
        self._unanswered_counts[self._unanswered[number]] -= 1
        self._unanswered_counts[worker] += 1
        self._unanswered[number] = worker

    def complete(self, number: int, item: T) -> None:
        """Records a task's result."""
        self._unanswered_counts[self._unanswered.pop(number)] -= 1
        if number in self._undelivered:
            self._ready[number] = item

    def end(self, number: int) -> None:
        """Records that a worker's stream ended at this task, which voids its later tasks too."""
        worker = self._unanswered.pop(number)
        self._unanswered_counts[worker] -= 1
        if worker in self._turns:
            self._turns.remove(worker)
            for later, owner in list(self._undelivered.items()):
                if owner == worker and later >= number:
                    del self._undelivered[later]

    def deliver(self) -> T | None:
        """Removes and returns the next result, or returns None if it is not ready."""
        if not self._ready:
            return None
        number = next(iter(self._undelivered if self._in_order else self._ready))
        if number not in self._ready:
            return None
        self._undelivered_counts[self._undelivered.pop(number)] -= 1
        return self._ready.pop(number)

    def upcoming(self, count: int) -> list[T]:
        """Returns those of the next `count` items that are ready."""
        numbers = itertools.islice(self._undelivered if self._in_order else self._ready, count)
        return [self._ready[number] for number in numbers if number in self._ready]

    def abandon(self) -> None:
        """Ends delivery. Tasks that workers still have count as unanswered."""
        self._undelivered.clear()
        self._ready.clear()
