"""`Stopwatch`, which times nested calls on a machine that may be busy."""

import contextlib
import os
import weakref
from collections.abc import Callable
from time import perf_counter

from stoker import _linux
from stoker._types import UserObject


class Stopwatch:
    """Adds up the time of calls by name. A call is not charged for the timed calls inside it."""

    def __init__(self) -> None:
        #: In the order of the first calls.
        self.seconds: dict[str, float] = {}
        self.total = 0.0
        self._descriptor: int | None = None
        if _linux.IS_AVAILABLE:
            with contextlib.suppress(OSError):
                self._descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
        self._last_queued = self._queued_seconds()

    def _queued_seconds(self) -> float:
        """Returns how long this thread has waited for a free core, or 0 if that is unknown."""
        if self._descriptor is None:
            return 0.0
        return int(os.pread(self._descriptor, 64, 0).split()[1]) / 1e9

    def _now(self) -> float:
        """Leaves out the waits for a core, which fall mostly on steps that make system calls."""
        while True:
            now = perf_counter()
            if (queued := self._queued_seconds()) == self._last_queued:
                return now - queued
            self._last_queued = queued

    def wrap(self, name: str, function: Callable[..., UserObject]) -> Callable[..., UserObject]:
        """Returns a function that calls `function`, and charges the time to `name`."""

        def timed(*arguments: UserObject, **keywords: UserObject) -> UserObject:
            self.seconds.setdefault(name, 0.0)
            before = self.total
            start = self._now()
            try:
                return function(*arguments, **keywords)
            finally:
                own = max(self._now() - start - (self.total - before), 0)
                self.seconds[name] += own
                self.total += own

        return timed
