"""`ThreadExecutor`, which runs tasks on threads of the main process."""

import contextlib
import contextvars
import functools
import os
import queue
from collections import deque
from collections.abc import MutableSequence, Sequence

import torch

from stoker.execution.protocol import (
    Failure,
    OpaqueEpochConfig,
    ProducerProtocol,
    Result,
    Task,
    WorkerExit,
    WorkerSpecProtocol,
    WorkerStatus,
    run_task,
)
from stoker.forking.fork_safe_thread import ForkSafeThread
from stoker.transport import late_writes


class ThreadExecutor:
    """The `Executor` for threads. A worker's tasks run in order, always on the same thread."""

    def __init__(
        self,
        producers: Sequence[ProducerProtocol],
        statuses: Sequence[MutableSequence[int]],
        threads: int,
        *,
        may_be_stuck: bool = False,
        only_writes: bool = False,
    ) -> None:
        """`may_be_stuck` is for producers that run the user's code, as in `no_fork`.

        With `only_writes`, a task runs in `submit`, and its thread gets only its `late_writes`.
        """
        self._only_writes = only_writes
        self._has_used_threads = False
        self._producers = producers
        self._statuses = statuses
        self._waiting: list[deque[Task]] = [deque() for _ in producers]
        self._current_tasks: dict[int, int] = {}
        self._done: deque[Result] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads: list[ForkSafeThread] = []
        self._closed = False
        try:
            for number in range(threads):
                self._threads.append(
                    ForkSafeThread(f"stoker-worker-{number}", may_be_stuck=may_be_stuck)
                )
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        if self._only_writes:
            self._finish_later(*_prepare(self._producers[task.worker], task))
            return
        self._waiting[task.worker].append(task)
        self._thread_of(task.worker).submit(functools.partial(self._run, task.worker))

    def withdraw(self, worker: int) -> int | None:
        with contextlib.suppress(IndexError):
            return self._waiting[worker].popleft().number
        return None

    def next_epoch(self, epoch_config: OpaqueEpochConfig) -> None:
        for producer in self._producers:
            producer.next_epoch()

    def replace(self, worker: int, spec: WorkerSpecProtocol) -> None:
        raise AssertionError("only a process can die")

    def wait(self, timeout: float | None) -> bool:
        while not self._wakeups.empty():
            self._wakeups.get()
        if not self._done and not self._closed:
            try:
                self._wakeups.get(timeout=timeout)
            except queue.Empty:
                return False
        return True

    def collect(self) -> list[Result | WorkerExit]:
        done = self._done
        return [done.popleft() for _ in range(len(done))]

    def status(self, worker: int) -> WorkerStatus:
        task = self._current_tasks.get(worker)
        position = self._statuses[worker][0]
        stack = "" if task is None else self._thread_of(worker).stack()
        return WorkerStatus(worker, os.getpid(), task, position if position >= 0 else None, stack)

    def memory(self) -> list[int]:
        return []

    def close(self) -> None:
        self._closed = True
        for thread in self._threads:
            thread.close()
        self._wakeups.put(None)
        self._done.clear()

    def _thread_of(self, worker: int) -> ForkSafeThread:
        return self._threads[worker % len(self._threads)]

    def _run(self, worker: int) -> None:
        try:
            task = self._waiting[worker].popleft()
        except IndexError:  # It was withdrawn.
            return
        self._current_tasks[worker] = task.number
        self._done.append(_answer(self._producers[worker], task))
        del self._current_tasks[worker]
        self._announce()

    def _finish_later(self, result: Result, writes: list[late_writes.Write]) -> None:
        # A worker's results must arrive in order, as each has only the changes to its state.
        self._has_used_threads |= bool(writes)
        if self._has_used_threads:
            self._thread_of(result.worker).submit(functools.partial(self._write, result, writes))
        else:
            self._done.append(result)
            self._announce()

    def _write(self, result: Result, writes: list[late_writes.Write]) -> None:
        try:
            while writes:
                writes.pop()()
        except BaseException as cause:  # It would end the thread, and leave the caller waiting.
            failure = Failure(_exit_error(result.worker, cause))
            result = Result(result.number, result.worker, failure)
        self._done.append(result)
        self._announce()

    def _announce(self) -> None:
        if self._closed:
            self._done.clear()
        self._wakeups.put(None)


def _prepare(producer: ProducerProtocol, task: Task) -> tuple[Result, list[late_writes.Write]]:
    """Runs a task on the caller's thread, but for the writes that it returns."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # A worker's batch could be trained on.
            return _prepare(producer, task)
    writes: list[late_writes.Write] = []
    context = contextvars.copy_context()
    context.run(late_writes.PENDING.set, writes)
    return context.run(_result_of, producer, task), writes


def _result_of(producer: ProducerProtocol, task: Task) -> Result:
    """Runs a task. An error's traceback keeps this frame, so no local may hold the result."""
    return Result(
        task.number,
        task.worker,
        run_task(producer, task.indices, task.options),
        producer.report(),
    )


def _answer(producer: ProducerProtocol, task: Task) -> Result:
    """Runs a task on a worker's thread."""
    try:
        return _result_of(producer, task)
    except BaseException as cause:  # It would end the thread, and leave the caller waiting.
        return Result(task.number, task.worker, Failure(_exit_error(task.worker, cause)))


def _exit_error(worker: int, cause: BaseException) -> RuntimeError:
    error = RuntimeError(f"DataLoader worker {worker} exited unexpectedly: {cause!r}")
    error.__cause__ = cause
    return error
