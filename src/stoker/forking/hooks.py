"""The hooks that run around every fork of this process, whoever asks for it.

Before a fork, Stoker's threads are paused between jobs, so the child inherits no lock that they
hold. After it, the child drops the channels and the idle memory that belong to its parent.
"""

import os
import threading
import time
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class ResetAfterFork(Protocol):
    """An object that holds something which a forked child must not use."""

    def reset_after_fork(self) -> None:
        """Drops, in a forked child, what belongs to the parent, without disturbing the parent."""


class _JobLock(NamedTuple):
    """The `RLock` that a thread holds during a job, and whether a fork gives up waiting for it."""

    lock: Any
    may_be_stuck: bool


_forks = 0
_to_reset: set[weakref.ref[ResetAfterFork]] = set()
# Held by a thread that forks. Stoker's threads take it briefly before each job.
_fork_lock: Any = threading.RLock()
# By the `ident` of each of Stoker's threads.
_job_locks: dict[int, _JobLock] = {}
_STUCK_JOB_TIMEOUT = 5.0


def fork_count() -> int:
    """Returns a number that changes at each fork, after which a child shares any mapped memory."""
    return _forks


def register_fork_reset(obj: ResetAfterFork) -> None:
    """Has `obj.reset_after_fork()` called in every forked child, for as long as `obj` lives."""
    _to_reset.add(weakref.ref(obj, _to_reset.discard))


def no_fork(*, may_be_stuck: bool = False) -> AbstractContextManager[object]:
    """Returns a lock that makes other threads' forks wait until a `with` block is done.

    With `may_be_stuck`, for the user's code, a fork waits only for a few seconds.

    The result is a plain lock, as an interrupt can stop a context manager that is written in Python
    from running its exit.
    """
    thread_id = threading.get_ident()
    lock: Any = _job_locks[thread_id].lock if thread_id in _job_locks else threading.RLock()
    if not lock._is_owned():
        with _fork_lock:
            _job_locks[thread_id] = _JobLock(lock, may_be_stuck)
    return lock  # type: ignore[no-any-return]


def blocks_forks() -> bool:
    """Returns whether the calling thread is inside a `no_fork` block."""
    entry = _job_locks.get(threading.get_ident())
    return entry is not None and entry.lock._is_owned()


def _other_threads_locks() -> list[_JobLock]:
    thread_id = threading.get_ident()
    return [entry for thread, entry in _job_locks.copy().items() if thread != thread_id]


def _before() -> None:
    global _forks
    _fork_lock.acquire()
    deadline = time.monotonic() + _STUCK_JOB_TIMEOUT
    for lock, may_be_stuck in _other_threads_locks():
        lock.acquire(timeout=max(deadline - time.monotonic(), 0) if may_be_stuck else -1)
    _forks += 1


def _in_parent() -> None:
    global _forks
    # Again, for memory that another thread leased while later hooks ran.
    _forks += 1
    if _fork_lock._is_owned():
        for lock, _ in _other_threads_locks():
            if lock._is_owned():
                lock.release()
        _fork_lock.release()


def _reset_locks_in_child() -> None:
    global _forks, _fork_lock
    _forks += 1
    _fork_lock = threading.RLock()
    _job_locks.clear()


def _reset_objects_in_child() -> None:
    for reference in _to_reset.copy():
        if (obj := reference()) is not None:
            obj.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_in_parent, after_in_child=_reset_locks_in_child
    )
    # An interrupt can end a hook anywhere, even at its entry. A second call then does its work.
    os.register_at_fork(after_in_parent=_in_parent, after_in_child=_reset_locks_in_child)
    os.register_at_fork(after_in_child=_reset_objects_in_child)
