"""Who makes which batch, and which is delivered next. A state machine with no I/O."""

import itertools
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Scheduler(Generic[T]):
    """One epoch's tasks, whose numbers rise.

    The caller assigns `prefetch` tasks for each worker, and then one for each delivery. In order,
    the workers take turns, passing over those whose stream has ended. Out of order, a task goes
    to the next worker that has fewer than `prefetch` undelivered. Where any worker is `free` to
    make any batch, it goes to the one that owes the fewest, and can be moved to an idle one.
    """

    def __init__(
        self, workers: int, prefetch: int, *, in_order: bool, free: bool = False, turn: int = 0
    ) -> None:
        self._prefetch, self._in_order, self._free = prefetch, in_order, free
        self._turns = deque(range(workers))
        self._turns.rotate(-turn)
        #: How many undelivered and unanswered tasks each worker has.
        self._loads, self._debts = [0] * workers, [0] * workers
        #: Task numbers, oldest first, with their workers.
        self._undelivered: dict[int, int] = {}
        self._unanswered: dict[int, int] = {}
        #: In order of arrival.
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
        """A new task's worker, or None if no worker can take one."""
        turns = self._turns
        least = min(self._debts) if self._free else None
        for _ in range(len(turns)):
            worker = turns[0]
            turns.rotate(-1)
            if self._free:
                if self._debts[worker] != least:
                    continue
            elif not self._in_order and self._loads[worker] >= self._prefetch:
                continue
            self._loads[worker] += 1
            self._debts[worker] += 1
            self._undelivered[number] = self._unanswered[number] = worker
            return worker
        return None

    def owed_by(self, worker: int) -> list[int]:
        return [number for number, owner in self._unanswered.items() if owner == worker]

    def imbalance(self) -> tuple[int, int] | None:
        """A worker with tasks waiting behind the one in hand, and an idle one to take them."""
        if self._free and 0 in self._debts:
            for worker in self._unanswered.values():
                if self._debts[worker] > 1:
                    return worker, self._debts.index(0)
        return None

    def move(self, number: int, worker: int) -> None:
        self._debts[self._unanswered[number]] -= 1
        self._debts[worker] += 1
        self._unanswered[number] = worker

    def complete(self, number: int, item: T) -> None:
        self._debts[self._unanswered.pop(number)] -= 1
        if number in self._undelivered:
            self._ready[number] = item

    def end(self, number: int) -> None:
        """The worker's stream ended at this task, so its later tasks are void too."""
        worker = self._unanswered.pop(number)
        self._debts[worker] -= 1
        if worker in self._turns:
            self._turns.remove(worker)
            for later, owner in list(self._undelivered.items()):
                if owner == worker and later >= number:
                    del self._undelivered[later]

    def deliver(self) -> T | None:
        """The next item, if it is ready."""
        if not self._ready:
            return None
        number = next(iter(self._undelivered if self._in_order else self._ready))
        if number not in self._ready:
            return None
        self._loads[self._undelivered.pop(number)] -= 1
        return self._ready.pop(number)

    def upcoming(self, count: int) -> list[T]:
        """Those of the next `count` items that are ready."""
        numbers = itertools.islice(self._undelivered if self._in_order else self._ready, count)
        return [self._ready[number] for number in numbers if number in self._ready]

    def abandon(self) -> None:
        """Deliver nothing more. Tasks that are out still count as unanswered."""
        self._undelivered.clear()
        self._ready.clear()
