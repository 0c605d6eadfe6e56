"""What happens around every fork of this process, whoever asks for it.

Before it, our threads are parked between jobs, so the child inherits no lock that they hold.
After it, the child lets go of the channels and idle memory that belong to its parent.
"""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Inheritable(Protocol):
    def disown(self) -> None:
        """In a forked child, drop what is the parent's without disturbing the parent."""


_forks = 0
_inheritables: set[weakref.ref[Inheritable]] = set()
# Held by a forking thread, and passed by our threads before each job.
_turnstile = threading.RLock()
# Each thread's lock, and whether a fork gives up on it.
_working: dict[int, tuple[threading.Lock, bool]] = {}
_PATIENCE = 5.0


def fork_count() -> int:
    """Changes at each fork. Shared memory that was held across a change has a second holder."""
    return _forks


def disown_in_children(thing: Inheritable) -> None:
    _inheritables.add(weakref.ref(thing, _inheritables.discard))


@contextmanager
def no_fork(*, may_be_stuck: bool = False) -> Iterator[None]:
    """Make other threads' forks wait until this block is done, or a while if it may be stuck."""
    me, lock = threading.get_ident(), threading.Lock()
    if me in _working:
        yield
        return
    with _turnstile:
        lock.acquire()
        _working[me] = lock, may_be_stuck
    try:
        yield
    finally:
        _working.pop(me, None)
        lock.release()


def holds_up_forks() -> bool:
    return threading.get_ident() in _working


def _before() -> None:
    global _forks
    _turnstile.acquire()
    deadline = time.monotonic() + _PATIENCE
    for thread, (lock, may_be_stuck) in _working.copy().items():
        timeout = max(deadline - time.monotonic(), 0) if may_be_stuck else -1
        if thread != threading.get_ident() and lock.acquire(timeout=timeout):
            lock.release()
    _forks += 1


def _in_parent() -> None:
    global _forks
    # Again, for memory that another thread leased while later hooks ran.
    _forks += 1
    _turnstile.release()


def _in_child() -> None:
    global _turnstile
    _turnstile = threading.RLock()
    _working.clear()
    for reference in _inheritables.copy():
        if (thing := reference()) is not None:
            thing.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
