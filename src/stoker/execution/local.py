"""Executors in the training process, for fetchers that run none of the user's code."""

import copy
import functools
import queue
from collections import deque

import torch

from stoker.execution.protocol import Death, Fetch, Result, Task, attempt
from stoker.forking.lane import Lane


class InlineExecutor:
    """Makes each batch as it is submitted: for batches that cost less than waking a thread."""

    def __init__(self, fetchers: list[Fetch]) -> None:
        self._fetchers = fetchers
        self._done: deque[Result] = deque()

    def submit(self, task: Task) -> None:
        fetch = self._fetchers[task.worker]
        if torch.is_inference_mode_enabled():
            # This is a later batch than the caller's, and may be trained on.
            fetch = torch.inference_mode(False)(fetch)
        outcome = attempt(fetch, task.indices)
        self._done.append(Result(task.number, outcome))

    def next_epoch(self, shared_seed: int | None) -> None:
        """A plan keeps nothing for the length of an epoch."""

    def wait(self, timeout: float | None) -> bool:
        return True

    def collect(self) -> list[Result | Death]:
        done = self._done
        return [done.popleft() for _ in range(len(done))]

    def close(self) -> None:
        self._done.clear()


class ThreadExecutor(InlineExecutor):
    """Each worker's tasks run in order on one thread, which several workers may share."""

    def __init__(self, fetchers: list[Fetch], threads: int) -> None:
        super().__init__(fetchers)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lanes: list[Lane] = []
        self._closed = False
        try:
            for number in range(threads):
                self._lanes.append(Lane(f"stoker-worker-{number}"))
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        if not isinstance(task.indices, tuple) and hasattr(task.indices, "__setitem__"):
            # A batch sampler may refill the same list.
            task.indices = copy.deepcopy(task.indices)
        self._lanes[task.worker % len(self._lanes)].submit(functools.partial(self._run, task))

    def wait(self, timeout: float | None) -> bool:
        while not self._bell.empty():
            self._bell.get()
        if not self._done and not self._closed:
            try:
                self._bell.get(timeout=timeout)
            except queue.Empty:
                return False
        return True

    def close(self) -> None:
        self._closed = True
        for lane in self._lanes:
            lane.close()
        self._bell.put(None)
        super().close()

    def _run(self, task: Task) -> None:
        super().submit(task)
        self._bell.put(None)
