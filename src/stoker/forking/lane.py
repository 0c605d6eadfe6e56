"""A background thread that is parked whenever the process forks."""

import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from stoker.forking import thread_pools
from stoker.forking.hooks import holds_up_forks, no_fork

#: Seconds that a thread or a worker gets to finish the job in hand when it is no longer needed.
GRACE = 5.0


class Lane:
    """Runs jobs in order, on one core. Jobs report their own errors."""

    def __init__(self, name: str, *, may_be_stuck: bool = False) -> None:
        self._may_be_stuck = may_be_stuck
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(
            target=self._run, args=(thread_pools.libraries(),), name=name, daemon=True
        )
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else ""

    def close(self) -> None:
        """Finish the running job and drop the rest."""
        self._closed = True
        self._jobs.put(None)
        # The garbage collector can close a lane from inside a job, for which a fork may be waiting.
        if not holds_up_forks() and self._thread is not threading.current_thread():
            self._thread.join(GRACE)

    def _run(self, libraries: list[Any]) -> None:
        with no_fork():
            thread_pools.limit_thread(libraries)
        while (job := self._jobs.get()) and not self._closed:
            with no_fork(may_be_stuck=self._may_be_stuck):
                job()
                del job
