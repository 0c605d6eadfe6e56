"""What happens around every fork of this process, whoever asks for it.

Before it, our threads are parked between jobs, so the child inherits no lock that they hold.
After it, the child lets go of the channels and idle memory that belong to its parent.
"""

import os
import threading
import time
import weakref
from contextlib import AbstractContextManager
from typing import Any, Protocol


class ResetAfterFork(Protocol):
    def reset_after_fork(self) -> None:
        """In a forked child, drop what is the parent's without disturbing the parent."""


_forks = 0
_inheritables: set[weakref.ref[ResetAfterFork]] = set()
# Held by a forking thread, and passed by our threads before each job.
_turnstile: Any = threading.RLock()
# Each thread's lock, which it holds during a job, and whether a fork gives up on that job.
_working: dict[int, tuple[Any, bool]] = {}
_PATIENCE = 5.0


def fork_count() -> int:
    """Changes at each fork. Shared memory that was held across a change has a second holder."""
    return _forks


def register_fork_reset(obj: ResetAfterFork) -> None:
    _inheritables.add(weakref.ref(obj, _inheritables.discard))


def no_fork(*, may_be_stuck: bool = False) -> AbstractContextManager[Any]:
    """Make other threads' forks wait until a `with` block is done, or a while if it may be stuck.

    The result is a plain lock, as an interrupt can stop a context manager that is written in Python
    from running its exit.
    """
    me = threading.get_ident()
    lock: Any = _working[me][0] if me in _working else threading.RLock()
    if not lock._is_owned():
        with _turnstile:
            _working[me] = lock, may_be_stuck
    return lock  # type: ignore[no-any-return]


def blocks_forks() -> bool:
    entry = _working.get(threading.get_ident())
    return entry is not None and entry[0]._is_owned()


def _others() -> list[tuple[Any, bool]]:
    me = threading.get_ident()
    return [entry for thread, entry in _working.copy().items() if thread != me]


def _before() -> None:
    global _forks
    _turnstile.acquire()
    deadline = time.monotonic() + _PATIENCE
    for lock, may_be_stuck in _others():
        lock.acquire(timeout=max(deadline - time.monotonic(), 0) if may_be_stuck else -1)
    _forks += 1


def _in_parent() -> None:
    global _forks
    # Again, for memory that another thread leased while later hooks ran.
    _forks += 1
    if _turnstile._is_owned():
        for lock, _ in _others():
            if lock._is_owned():
                lock.release()
        _turnstile.release()


def _reset_in_child() -> None:
    global _forks, _turnstile
    _forks += 1
    _turnstile = threading.RLock()
    _working.clear()


def _disown_in_child() -> None:
    for reference in _inheritables.copy():
        if (obj := reference()) is not None:
            obj.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_reset_in_child)
    # An interrupt can end a hook anywhere, even at its entry. A second call then does its work.
    os.register_at_fork(after_in_parent=_in_parent, after_in_child=_reset_in_child)
    os.register_at_fork(after_in_child=_disown_in_child)
