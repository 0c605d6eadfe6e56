"""`cache=`: memory that all of a loader's workers and epochs share.

One sparse file holds a hash table and, after it, entries. An entry is written once and then
published, so readers take no lock and a worker may die at any point. Nothing is evicted: under
shuffling, the next sample is as likely to be any one as any other.
"""

import contextlib
import hashlib
import mmap
import os
import re
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any

from stoker.fetching.report import WorkerReport
from stoker.forking.hooks import no_fork
from stoker.transport.segments import new_file

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}
# The first words: where free space begins, and how many slots are taken.
_END, _TAKEN, _FIRST_SLOT = range(3)
# The hashes of the key and of the version, and the size.
_ENTRY = struct.Struct("=16s16sQ")


def parse_size(cache: object) -> int:
    if type(cache) is int and cache >= 0:
        return cache
    if isinstance(cache, bool) or not isinstance(cache, int | str):
        raise TypeError(f"cache should be a number of bytes or a size like '8GB', not {cache!r}")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]I?|)B?", str(cache).strip().upper())
    if match is None:
        raise ValueError(f"cache should be a number of bytes or a size like '8GB', not {cache!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: int) -> str:
    unit = next(unit for unit in ("T", "G", "M", "K", "") if size >= _UNITS[unit] or not unit)
    return f"{size / _UNITS[unit]:.3g} {unit}B"


class Cache:
    supported = sys.platform != "win32"

    def __init__(self, budget: int, entries: int, shared: Any = None) -> None:
        """`entries` is how many keys to expect."""
        self.budget = budget
        self.entries = entries
        self._slots = max(min(4 * entries, budget // 128), 2)
        self._start = 8 * (_FIRST_SLOT + self._slots)
        self._size = max(budget, self._start)
        self._descriptor: int = new_file(self._size) if shared is None else shared.detach()
        weakref.finalize(self, os.close, self._descriptor)
        self._memory = memoryview(mmap.mmap(self._descriptor, self._size))
        self._words = self._memory[: self._start].cast("Q")
        self._lock = threading.Lock()
        #: This process's hits and misses that have yet to be reported.
        self._counts: deque[bool] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.budget, self.entries, reduction.DupFd(self._descriptor))

    @property
    def used(self) -> int:
        return max(self._words[_END], self._start)

    def has_room(self, size: int) -> bool:
        is_crowded = self._words[_TAKEN] >= self._slots * 3 // 4
        return not is_crowded and self.used + _ENTRY.size + size <= self._size

    def get(self, key: bytes, version: bytes) -> memoryview | None:
        if at := self._words[self._find(_hash(key))]:
            _, stored, size = _ENTRY.unpack_from(self._memory, at)
            if stored == _hash(version):
                self._counts.append(True)
                return self._memory[at + _ENTRY.size : at + _ENTRY.size + size].toreadonly()
        self._counts.append(False)
        return None

    def add_to_report(self, report: WorkerReport) -> None:
        """Add the hits and misses to a batch's report."""
        counts = []
        with contextlib.suppress(IndexError):  # Other threads take from it too.
            while True:
                counts.append(self._counts.popleft())
        report["cache_hits"] = sum(counts)
        report["cache_misses"] = len(counts) - sum(counts)

    def put(self, key: bytes, version: bytes, *parts: bytes | memoryview) -> None:
        """Store the parts end to end, if they fit."""
        size = sum(map(len, parts))
        key = _hash(key)
        with self._exclusively():
            if not self.has_room(size):
                return
            at = self.used
            self._words[_END] = at + _ENTRY.size + size
        to = at
        try:
            # Not through the mapping, where a full disk or memory would be a SIGBUS.
            for part in (_ENTRY.pack(key, _hash(version), size), *parts):
                if os.pwrite(self._descriptor, part, to) != len(part):
                    return
                to += len(part)
        except OSError:
            return
        with self._exclusively():
            slot = self._find(key)
            if self._words[slot] or self._words[_TAKEN] < self._slots - 1:
                self._words[_TAKEN] += not self._words[slot]
                self._words[slot] = at

    def _find(self, key: bytes) -> int:
        """The slot that has `key`, or the empty one where it would go. One is always empty."""
        place = int.from_bytes(key[:8], "big")
        while at := self._words[slot := _FIRST_SLOT + place % self._slots]:
            if self._memory[at : at + len(key)] == key:
                break
            place += 1
        return slot

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        import fcntl

        # The kernel releases this kind of lock when its holder dies.
        with no_fork(), self._lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


#: Gives the loader's cache, if it has one, to a plan that decodes this many files.
CacheSource = Callable[[int], Cache | None]


def new_cache(budget: int, entries: int) -> Cache:
    try:
        return Cache(budget, entries)
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot map cache={budget:,} bytes: {error}") from error


def _hash(value: bytes) -> bytes:
    return hashlib.blake2b(value, digest_size=16).digest()
