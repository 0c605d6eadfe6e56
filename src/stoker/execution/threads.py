"""Threads of the training process, for compiled plans and for contexts that ask for threads."""

import contextlib
import functools
import os
import queue
from collections import deque
from collections.abc import MutableSequence, Sequence
from typing import Any

from stoker.execution.protocol import (
    Failure,
    ProducerProtocol,
    Result,
    Task,
    WorkerExit,
    WorkerSpecProtocol,
    WorkerStatus,
    attempt,
)
from stoker.forking.fork_safe_thread import ForkSafeThread


class ThreadExecutor:
    """Each worker's tasks run in order on one thread, which several workers may share."""

    def __init__(
        self,
        shifts: Sequence[ProducerProtocol],
        boards: Sequence[MutableSequence[int]],
        threads: int,
        *,
        may_be_stuck: bool = False,
    ) -> None:
        """`may_be_stuck` is for shifts that run the user's code, as in `no_fork`."""
        self._shifts, self._boards = shifts, boards
        self._waiting: list[deque[Task]] = [deque() for _ in shifts]
        self._in_hand: dict[int, int] = {}
        self._done: deque[Result] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lanes: list[ForkSafeThread] = []
        self._closed = False
        try:
            for number in range(threads):
                self._lanes.append(
                    ForkSafeThread(f"stoker-worker-{number}", may_be_stuck=may_be_stuck)
                )
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        self._waiting[task.worker].append(task)
        self._lane_of(task.worker).submit(functools.partial(self._run, task.worker))

    def withdraw(self, worker: int) -> int | None:
        with contextlib.suppress(IndexError):
            return self._waiting[worker].popleft().number
        return None

    def next_epoch(self, briefing: Any) -> None:
        for shift in self._shifts:
            shift.next_epoch()

    def replace(self, worker: int, job: WorkerSpecProtocol) -> None:
        raise AssertionError("only a process can die")

    def wait(self, timeout: float | None) -> bool:
        while not self._bell.empty():
            self._bell.get()
        if not self._done and not self._closed:
            try:
                self._bell.get(timeout=timeout)
            except queue.Empty:
                return False
        return True

    def collect(self) -> list[Result | WorkerExit]:
        done = self._done
        return [done.popleft() for _ in range(len(done))]

    def look(self, worker: int) -> WorkerStatus:
        task, place = self._in_hand.get(worker), self._boards[worker][0]
        stack = "" if task is None else self._lane_of(worker).stack()
        return WorkerStatus(worker, os.getpid(), task, place if place >= 0 else None, stack)

    def memory(self) -> list[int]:
        return []

    def close(self) -> None:
        self._closed = True
        for lane in self._lanes:
            lane.close()
        self._bell.put(None)
        self._done.clear()

    def _lane_of(self, worker: int) -> ForkSafeThread:
        return self._lanes[worker % len(self._lanes)]

    def _run(self, worker: int) -> None:
        try:
            task = self._waiting[worker].popleft()
        except IndexError:  # It was withdrawn.
            return
        self._in_hand[worker] = task.number
        self._done.append(_answer(self._shifts[worker], task))
        del self._in_hand[worker]
        if self._closed:
            self._done.clear()
        self._bell.put(None)


def _answer(shift: ProducerProtocol, task: Task) -> Result:
    """Run a task. An error's traceback keeps this frame, so no local may hold the result."""
    try:
        return Result(
            task.number, task.worker, attempt(shift, task.indices, task.terms), shift.report()
        )
    except BaseException as cause:  # It would end the thread, and leave the trainer waiting.
        return Result(task.number, task.worker, Failure(_exit_error(task.worker, cause)))


def _exit_error(worker: int, cause: BaseException) -> RuntimeError:
    error = RuntimeError(f"DataLoader worker {worker} exited unexpectedly: {cause!r}")
    error.__cause__ = cause
    return error
