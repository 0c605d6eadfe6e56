"""Segments that wait to be used again, and the limit on all of them in one process.

A segment becomes idle when a batch dies, which can happen in any thread and inside any code, so
nothing here takes a lock. Whoever removes a segment from its list owns it.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable

from stoker.transport.segments import Segment

#: The idle bytes of all loaders together. It holds eight batches of 64 ImageNet images.
LIMIT = 320 << 20

_stores: set[weakref.ref["IdleSegments"]] = set()
_clock = itertools.count()
# Never less than the idle bytes that are counted, so that below the limit no list is read.
_upper_bound = 0


class IdleSegments:
    """One owner's idle segments, by size. They are freed with this object."""

    def __init__(self, *, counted: bool = True) -> None:
        """The segments count towards `LIMIT` if `counted`, and `enforce_limit` may free them."""
        self._by_size: dict[int, list[Segment]] = {}
        self._counted = counted
        if counted:
            _stores.add(weakref.ref(self, _stores.discard))

    def add(self, segment: Segment) -> None:
        """Adds a segment that no batch uses any more."""
        global _upper_bound
        segment.idle_order = next(_clock)
        _upper_bound += segment.size if self._counted else 0
        self._by_size.setdefault(segment.size, []).append(segment)

    def take(self, size: int) -> Segment | None:
        """Removes and returns the most recently added segment of exactly this size."""
        global _upper_bound
        if not (segments := self._by_size.get(size)):
            return None
        try:
            segment = segments.pop()
        except IndexError:  # Another thread took it.
            return None
        _upper_bound -= size if self._counted else 0
        return segment

    def take_all(self) -> list[Segment]:
        """Removes and returns every segment."""
        taken = []
        for size in list(self._by_size):
            while (segment := self.take(size)) is not None:
                taken.append(segment)
        return taken

    def is_used(self) -> bool:
        """Returns whether a segment has ever been added."""
        return bool(self._by_size)

    def listed(self) -> list[Segment]:
        """Returns every segment, without removing any."""
        return [segment for each in list(self._by_size.values()) for segment in each.copy()]

    def free(self, segment: Segment) -> bool:
        """Drops a segment. Returns False if another thread took it first."""
        with contextlib.suppress(KeyError, ValueError):
            self._by_size[segment.size].remove(segment)
            return True
        return False

    def clear(self) -> None:
        self._by_size = {}


def is_over_limit() -> bool:
    """Returns whether the idle bytes may exceed the limit. Only `enforce_limit` counts them."""
    return _upper_bound > LIMIT


def enforce_limit(in_use: int = 0) -> None:
    """Frees the segments of any owner that have been idle longest, down to `LIMIT`.

    `in_use` is the size of the caller's live batches. If that is more than `LIMIT`, as much may
    stay idle, so that very large batches are still reused within an epoch.
    """
    global _upper_bound
    before = _upper_bound
    stores = [store for reference in _stores.copy() if (store := reference()) is not None]
    left = free_oldest(
        [(store, segment) for store in stores for segment in store.listed()], max(LIMIT, in_use)
    )
    _upper_bound = left + max(_upper_bound - before, 0)


def free_oldest(candidates: Iterable[tuple[IdleSegments, Segment]], limit: int) -> int:
    """Frees candidates, oldest first, until at most `limit` bytes are left. Returns those bytes."""
    ordered = sorted(candidates, key=_idle_order)
    left = sum(segment.size for _, segment in ordered)
    for store, segment in ordered:
        if left <= limit:
            break
        store.free(segment)
        left -= segment.size
    return left


def _idle_order(candidate: tuple[IdleSegments, Segment]) -> int:
    _, segment = candidate
    return segment.idle_order
