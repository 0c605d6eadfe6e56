"""Who makes which batch, and which is delivered next. A state machine with no I/O."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Scheduler(Generic[T]):
    """One epoch's tasks.

    The caller assigns `prefetch` tasks for each worker, and then one for each delivery. In order,
    the workers take turns, passing over those whose stream has ended. Out of order, a task goes
    to the next worker that has fewer than `prefetch` undelivered.
    """

    def __init__(self, workers: int, prefetch: int, *, in_order: bool) -> None:
        self._prefetch = prefetch
        self._in_order = in_order
        self._turns = deque(range(workers))
        self._loads = [0] * workers
        self._assigned = 0
        #: Task numbers, oldest first, with their workers.
        self._undelivered: dict[int, int] = {}
        self._unanswered: dict[int, int] = {}
        #: In order of arrival.
        self._ready: dict[int, T] = {}
        self._dead: set[int] = set()

    @property
    def finished(self) -> bool:
        """Whether nothing is left to deliver."""
        return not self._undelivered

    @property
    def idle(self) -> bool:
        """Whether every task has been answered, wanted or not."""
        return not self._unanswered

    def assign(self) -> tuple[int, int] | None:
        """A new task's number and worker, or None if no worker can take one."""
        for _ in range(len(self._turns)):
            worker = self._turns[0]
            self._turns.rotate(-1)
            if self._in_order or self._loads[worker] < self._prefetch:
                number = self._assigned
                self._assigned += 1
                self._loads[worker] += 1
                self._undelivered[number] = self._unanswered[number] = worker
                return number, worker
        return None

    def complete(self, number: int, item: T) -> None:
        del self._unanswered[number]
        if number in self._undelivered:
            self._ready[number] = item

    def end(self, number: int) -> None:
        """The worker's stream ended at this task, so its later tasks are void too."""
        worker = self._unanswered.pop(number)
        if worker in self._turns:
            self._turns.remove(worker)
            for later, owner in list(self._undelivered.items()):
                if owner == worker and later >= number:
                    del self._undelivered[later]

    def die(self, worker: int) -> None:
        self._dead.add(worker)

    def stranded_by(self) -> int | None:
        """A dead worker whose answer is awaited, if there is one."""
        if not self._dead:
            return None
        return next((worker for worker in self._unanswered.values() if worker in self._dead), None)

    def deliver(self) -> T | None:
        """The next item, if it is ready."""
        if not self._ready:
            return None
        number = next(iter(self._undelivered if self._in_order else self._ready))
        if number not in self._ready:
            return None
        self._loads[self._undelivered.pop(number)] -= 1
        return self._ready.pop(number)

    def abandon(self) -> None:
        """Deliver nothing more. Tasks that are out still count as unanswered."""
        self._undelivered.clear()
        self._ready.clear()
