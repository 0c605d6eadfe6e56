"""`Store`, a table from keys to bytes in one file that many processes map.

    counters | hash table of slots | extents

An entry is a chain of extents, nearly always of one. It is written first and published last, by a
stamp in its slot, so a writer may die at any point. Readers take no lock: they copy what they need,
and then check that the stamp is the same. Only an outdated entry gives up its room. Nothing else is
evicted, because under shuffling the next sample is as likely to be any one as any other.
"""

import contextlib
import hashlib
import mmap
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any, NamedTuple

from stoker.forking.hooks import no_fork

# The counters, in words of 8 bytes: the table's size, the slots in use, where untouched room
# begins, the first extent of the free chain and the bytes in that chain, and the last stamp.
_SLOTS, _TAKEN, _END, _FREE, _FREE_BYTES, _LAST_STAMP, _FIRST_SLOT = range(7)
# A slot has two words of its key's hash, and then these.
_ADDRESS, _STAMP, _SLOT_WORDS = 2, 3, 4
# An extent begins with the next one's address, and how many bytes follow.
_LINK_BYTES = 16
_MIN_EXTENT_BYTES = 256
# An entry begins with the sizes of its header and its body.
_SIZES = struct.Struct("=QQ")
_KEY = struct.Struct("=QQ")
# At most a sixteenth of the room goes to the table.
_BYTES_A_SLOT = 512

MIN_BYTES = 256


class Entry(NamedTuple):
    """What a key holds. `body` is the store's own memory, so check `is_intact` after reading it."""

    header: bytes
    body: memoryview
    slot: int
    stamp: int
    #: Where `body` begins in the store's `memory`, unless it had to be joined from pieces.
    offset: int | None


class Store:
    """Maps a file, whose descriptor it takes over. The file's size is the budget."""

    supported = sys.platform != "win32"

    def __init__(self, descriptor: int, keys: int) -> None:
        """`keys` is how many to expect at most. Only the first process's number counts."""
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.size = os.fstat(descriptor).st_size // 8 * 8
        self.memory = memoryview(mmap.mmap(descriptor, self.size))
        self._words = self.memory.cast("Q")
        self._lock = threading.Lock()
        with self._exclusively():
            if not self._words[_SLOTS]:
                slots = max(min(keys * 4 // 3, self.size // _BYTES_A_SLOT), 4)
                self._words[_END] = 8 * (_FIRST_SLOT + slots * _SLOT_WORDS)
                self._words[_SLOTS] = slots
        self._slots = self._words[_SLOTS]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (reduction.DupFd(self._descriptor),)

    def __len__(self) -> int:
        return self._words[_TAKEN]

    @property
    def used(self) -> int:
        """The bytes that the entries and the table take."""
        return self._words[_END] - self._words[_FREE_BYTES]

    def has_room(self, size: int) -> bool:
        """Returns whether an entry of this many bytes is likely to fit."""
        return self.used + size + _LINK_BYTES + _SIZES.size <= self.size

    def get(self, key: bytes) -> Entry | None:
        """Returns the entry for a key, if there is one."""
        words = self._words
        slot = self._find(_hashed(key))
        stamp = words[slot + _STAMP]
        address = first = words[slot + _ADDRESS]
        pieces = []
        while stamp and address:
            start = address + _LINK_BYTES
            pieces.append(self.memory[start : start + words[address // 8 + 1]])
            address = words[address // 8]
            if words[slot + _STAMP] != stamp:
                return None
        if not pieces:
            return None
        data = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
        header_size, body_size = _SIZES.unpack_from(data)
        start = _SIZES.size + header_size
        body = data[start : start + body_size].toreadonly()
        offset = first + _LINK_BYTES + start if len(pieces) == 1 else None
        entry = Entry(bytes(data[_SIZES.size : start]), body, slot, stamp, offset)
        return entry if self.is_intact(entry) else None

    def is_intact(self, entry: Entry) -> bool:
        """Returns whether the entry's room has not been given to another since `get`."""
        return self._words[entry.slot + _STAMP] == entry.stamp

    def discard(self, entry: Entry) -> None:
        """Frees the room of an outdated entry."""
        with self._exclusively():
            if self.is_intact(entry):
                self._unpublish(entry.slot)

    def put(self, key: bytes, header: bytes, *body: bytes | memoryview) -> bool:
        """Stores the parts in the place of what the key had. Returns False if they do not fit."""
        words = self._words
        hashed = _hashed(key)
        parts = [_SIZES.pack(len(header), sum(map(len, body))) + header, *body]
        with self._exclusively():
            slot = self._find(hashed)
            if not words[slot]:
                if words[_TAKEN] >= self._slots * 3 // 4:
                    return False
                words[_TAKEN] += 1
                words[slot + 1] = hashed[1]
                words[slot] = hashed[0]
            self._unpublish(slot)
            extents = self._allocate(sum(map(len, parts)))
        if not extents:
            return False
        is_written = self._write(extents, parts)
        with self._exclusively():
            if not is_written or words[slot + _STAMP]:  # Another process may have been quicker.
                self._release(extents[0])
            else:
                words[_LAST_STAMP] += 1
                words[slot + _ADDRESS] = extents[0]
                words[slot + _STAMP] = words[_LAST_STAMP]
        return is_written

    def _find(self, hashed: tuple[int, int]) -> int:
        """Returns the slot that has the key, or the empty one where it would go."""
        words = self._words
        place = hashed[1]
        while first := words[slot := _FIRST_SLOT + place % self._slots * _SLOT_WORDS]:
            if (first, words[slot + 1]) == hashed:
                break
            place += 1
        return slot

    def _allocate(self, size: int) -> list[int]:
        """Returns the addresses of a new chain of extents, or none. Freed room is used first."""
        words = self._words
        extents: list[int] = []
        size += -size % 8
        while size > 0:
            if address := words[_FREE]:
                taken = self._take_free(address, size)
            elif (address := words[_END]) + _LINK_BYTES + size <= self.size:
                words[_END] = address + _LINK_BYTES + size
                taken = size
            else:
                if extents:
                    self._release(extents[0])
                return []
            words[address // 8] = 0
            words[address // 8 + 1] = taken
            if extents:
                words[extents[-1] // 8] = address
            extents.append(address)
            size -= taken
        return extents

    def _take_free(self, address: int, size: int) -> int:
        """Takes the first free extent, or `size` bytes of it. Returns how many it has."""
        words = self._words
        following, length = words[address // 8 : address // 8 + 2]
        if length - size >= _MIN_EXTENT_BYTES:
            rest = address + _LINK_BYTES + size
            words[rest // 8] = following
            words[rest // 8 + 1] = length - size - _LINK_BYTES
            following = rest
            length = size
        words[_FREE] = following
        words[_FREE_BYTES] = max(words[_FREE_BYTES] - _LINK_BYTES - length, 0)
        return length

    def _unpublish(self, slot: int) -> None:
        if self._words[slot + _STAMP]:
            self._words[slot + _STAMP] = 0
            self._release(self._words[slot + _ADDRESS])

    def _release(self, first: int) -> None:
        """Puts a chain of extents in front of the free one."""
        words = self._words
        chain = [first]
        while following := words[chain[-1] // 8]:
            chain.append(following)
        words[chain[-1] // 8] = words[_FREE]
        size = sum(_LINK_BYTES + words[address // 8 + 1] for address in chain)
        words[_FREE] = first
        words[_FREE_BYTES] += size

    def _write(self, extents: list[int], parts: list[bytes | memoryview]) -> bool:
        """Writes to the file, since a full disk or memory would be a SIGBUS in the mapping."""
        waiting = [memoryview(part) for part in reversed(parts)]
        for address in extents:
            start = address + _LINK_BYTES
            end = start + self._words[address // 8 + 1]
            while waiting and start < end:
                part = waiting.pop()
                try:
                    written = os.pwrite(self._descriptor, part[: end - start], start)
                except OSError:
                    return False
                if written < len(part):
                    waiting.append(part[written:])
                start += written
        return True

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


def _reopen(shared: Any) -> Store:
    return Store(shared.detach(), 0)


def _hashed(key: bytes) -> tuple[int, int]:
    """Returns two words, of which the first is not zero."""
    first, second = _KEY.unpack(hashlib.blake2b(key, digest_size=_KEY.size).digest())
    return first | 1, second
