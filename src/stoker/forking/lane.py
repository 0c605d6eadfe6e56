"""A background thread that is parked whenever the process forks."""

import functools
import queue
import threading
from collections.abc import Callable

import threadpoolctl
import torch

from stoker.forking.hooks import holds_up_forks, no_fork


class Lane:
    """Runs jobs in order, on one core. Jobs report their own errors."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, args=(_openmp(),), name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        """Finish the running job and drop the rest."""
        self._closed = True
        self._jobs.put(None)
        # The garbage collector can close a lane from inside a job, for which a fork may be waiting.
        if not holds_up_forks() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, openmp: threadpoolctl.ThreadpoolController) -> None:
        with no_fork():
            # OpenMP's limit is this thread's own, unlike torch.set_num_threads. torch sets it at
            # a thread's first call, so that call comes first.
            torch.get_num_threads()
            openmp.limit(limits=1)
        while (job := self._jobs.get()) and not self._closed:
            with no_fork():
                job()
                del job


@functools.cache
def _openmp() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")
