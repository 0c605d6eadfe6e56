"""`ForkSafeThread`, and starting and joining threads in a way that an interrupt cannot break."""

import _thread
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from threadpoolctl import LibController

from stoker.forking import thread_pools
from stoker.forking.hooks import blocks_forks, no_fork

#: Seconds that a thread or a worker gets to finish the job in hand when it is no longer needed.
GRACE_SECONDS = 5.0
# Jobs, and then None or a dead weak reference to end the thread.
_Jobs = queue.SimpleQueue[Any]


class ForkSafeThread:
    """A background thread that runs jobs in order, and pauses between them while the process forks.

    It uses one core, and ends when it is closed or dropped. Jobs must report their own errors.
    `may_be_stuck` is for jobs that run the user's code, as in `no_fork`.
    """

    def __init__(self, name: str, *, may_be_stuck: bool = False) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        self._closed = False
        # When this object is dropped, the reference is put in the queue and wakes the thread.
        owner = weakref.ref(self, self._jobs.put)
        arguments = owner, self._jobs, thread_pools.libraries(), may_be_stuck
        self._thread = threading.Thread(target=_serve, args=arguments, name=name, daemon=True)
        try:
            start_thread(self._thread)
        except BaseException:
            self.close()
            raise

    def submit(self, job: Callable[[], None]) -> None:
        """Queues a job, without waiting for it."""
        self._jobs.put(job)

    def stack(self) -> str:
        """Returns the thread's current Python stack as text."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else ""

    def close(self) -> None:
        """Finishes the running job, and drops the rest."""
        self._closed = True
        self._jobs.put(None)
        join_thread(self._thread, GRACE_SECONDS)
        # Queued jobs often refer to the thread's owner, which would be a reference cycle.
        self._jobs = queue.SimpleQueue()


def start_thread(thread: threading.Thread) -> None:
    """Starts a thread from another, on which no signal handler runs.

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
    """Waits for a thread to end, unless it never started or waiting could be a deadlock."""
    # The garbage collector can call this from inside a job, for which a fork may be waiting.
    if thread.is_alive() and thread.ident != threading.get_ident() and not blocks_forks():
        thread.join(timeout)


def _serve(
    owner: weakref.ref[ForkSafeThread],
    jobs: _Jobs,
    libraries: list[LibController],
    may_be_stuck: bool,
) -> None:
    with no_fork():
        thread_pools.limit_thread(libraries)
    while (job := jobs.get()) is not None and not getattr(owner(), "_closed", True):
        with no_fork(may_be_stuck=may_be_stuck):
            job()
            del job
