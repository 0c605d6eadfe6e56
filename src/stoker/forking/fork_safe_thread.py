"""A background thread that is parked whenever the process forks."""

import _thread
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from stoker.forking import thread_pools
from stoker.forking.hooks import blocks_forks, no_fork

#: Seconds that a thread or a worker gets to finish the job in hand when it is no longer needed.
GRACE_SECONDS = 5.0


class ForkSafeThread:
    """A thread that runs jobs in order, on one core, until the lane is closed or dropped.

    Jobs report their own errors. `may_be_stuck` is for jobs of the user's, as in `no_fork`.
    """

    def __init__(self, name: str, *, may_be_stuck: bool = False) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closed = False
        # When the lane is dropped, this reference is put in the queue and wakes the thread.
        lane = weakref.ref(self, self._jobs.put)
        given = lane, self._jobs, thread_pools.libraries(), may_be_stuck
        self._thread = threading.Thread(target=_serve, args=given, name=name, daemon=True)
        try:
            start_thread(self._thread)
        except BaseException:
            self.close()
            raise

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else ""

    def close(self) -> None:
        """Finish the running job and drop the rest."""
        self._closed = True
        self._jobs.put(None)
        join_thread(self._thread, GRACE_SECONDS)
        # Queued jobs often refer to the lane's owner, which would be a reference cycle.
        self._jobs = queue.SimpleQueue()


def start_thread(thread: threading.Thread) -> None:
    """Start a thread from another, on which no signal handler runs.

    An interrupt inside `Thread.start` can leave a lock held that the new thread waits for.
    """
    errors: list[BaseException] = []
    starting = threading.Lock()
    starting.acquire()

    def start() -> None:
        try:
            thread.start()
        except BaseException as error:
            errors.append(error)
        finally:
            starting.release()

    try:
        _thread.start_new_thread(start, ())
        with starting:
            pass
    except KeyboardInterrupt:
        starting.acquire(timeout=GRACE_SECONDS)  # So that the caller can stop and join the thread.
        raise
    if errors:
        raise errors.pop()


def join_thread(thread: threading.Thread, timeout: float) -> None:
    """Wait for a thread to end, unless it never started or waiting could be a deadlock."""
    # The garbage collector can call this from inside a job, for which a fork may be waiting.
    if thread.is_alive() and thread.ident != threading.get_ident() and not blocks_forks():
        thread.join(timeout)


def _serve(
    lane: weakref.ref[ForkSafeThread],
    jobs: queue.SimpleQueue[Any],
    libraries: list[Any],
    may_be_stuck: bool,
) -> None:
    with no_fork():
        thread_pools.limit_thread(libraries)
    while (job := jobs.get()) is not None and not getattr(lane(), "_closed", True):
        with no_fork(may_be_stuck=may_be_stuck):
            job()
            del job
