"""`Receiver`, the main process's end of the transport, and what it keeps in reserve."""

import contextlib
import functools
import os
import pickle
import weakref
from collections import deque

from stoker._types import UserObject
from stoker.forking.hooks import register_fork_reset
from stoker.transport import idle, segments
from stoker.transport.channel import Channel
from stoker.transport.messages import NewSegment, Payload, SegmentReturns, Span
from stoker.transport.pool import MAX_IDLE_BATCHES, Lease, leased_bytes
from stoker.transport.segments import Bytes, Segment

# Linux allows a process 65,530 mappings. A user who keeps more batches than this gets copies.
_MAX_MAPPINGS = 16_384


class SpareSegments:
    """Segments that one epoch's workers leave for the next one's to inherit by fork."""

    def __init__(self) -> None:
        self._idle: dict[int, idle.IdleSegments] = {}
        register_fork_reset(self)

    def put(self, worker: int, unused: list[Segment]) -> None:
        """Keeps the segments that a worker with this number has left."""
        store = self._idle.setdefault(worker, idle.IdleSegments())
        for segment in unused:
            store.add(segment)
        if idle.is_over_limit():
            idle.enforce_limit()

    def take(self, worker: int) -> list[Segment]:
        """Removes and returns the segments for a new worker, with keys from 0."""
        taken = self._idle.pop(worker).take_all() if worker in self._idle else []
        for key, segment in enumerate(taken):
            segment.key = key
        return taken

    def clear(self) -> None:
        """Frees the segments."""
        self._idle = {}

    reset_after_fork = clear


class SpareDescriptors:
    """Two descriptors held back, so that a segment can be mapped when the user has all the rest."""

    def __init__(self) -> None:
        self._held: list[int] = []

    def hold(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._held) < 2:
                self._held.append(os.open(os.devnull, os.O_RDONLY))

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())


class _Returned(idle.IdleSegments):
    """Segments whose batches have died, until their worker is told with its next task.

    A persistent worker has no next task between epochs, and cannot unmap anything then.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The keys of those that were freed instead.
        self.freed: deque[int] = deque()

    def free(self, segment: Segment) -> bool:
        if not super().free(segment):
            return False
        segments.discard_pages(segment)
        self.freed.append(segment.key)
        return True


class Receiver:
    """Maps one worker's segments, lends them to the user as batches, and returns them."""

    def __init__(
        self,
        channel: Channel,
        inherited: list[Segment],
        spare_descriptors: SpareDescriptors,
        prefetch: int,
    ) -> None:
        self._channel = channel
        self._spare_descriptors = spare_descriptors
        self._max_idle_batches = MAX_IDLE_BATCHES + prefetch
        #: The segments that the worker has.
        self._segments = {segment.key: segment for segment in inherited}
        self._untouched = set(self._segments)
        #: The keys of the segments on lease, oldest first, with the number of each one's payload.
        self._held: dict[int, int] = {}
        self._returned = _Returned()
        self._leased: set[weakref.ref[Lease]] = set()
        self._payloads = 0
        #: How many tasks the worker has yet to answer.
        self.expected = 0
        spare_descriptors.hold()

    def receive(self) -> Payload | None:
        """Returns the next payload, or None if none has begun to arrive."""
        while (raw := self._channel.receive()) is not None:
            message = pickle.loads(raw)
            if not isinstance(message, NewSegment):
                payload = Payload(*message)
                for key in payload.dropped:
                    self._segments.pop(key, None)
                self.expected -= 1
                return payload
            try:
                self._spare_descriptors.close()
                self._map_segment(message)
            finally:
                self._spare_descriptors.hold()
        return None

    def open(self, payload: Payload) -> UserObject:
        """Unpickles a payload. Its tensors and arrays stay in the worker's segments."""
        pickled, buffers = self.contents(payload)
        return pickle.loads(pickled, buffers=buffers)

    def contents(self, payload: Payload) -> tuple[bytes | memoryview, list[Bytes | bytearray]]:
        """Returns a payload's pickle and its buffers, which keep their segments on lease."""
        self._payloads += 1
        if not payload.buffers and isinstance(payload.pickled, bytes):
            return payload.pickled, []
        leased: dict[int, Bytes] = {}

        def resolve(span: Span) -> Bytes:
            key, start, size = span
            if key not in leased:
                leased[key] = self._lease(key).bytes()
            return leased[key][start : start + size]

        copy = segments.mapped_count() > _MAX_MAPPINGS
        buffers: list[Bytes | bytearray] = [
            resolve(b) if isinstance(b, tuple) else b for b in payload.buffers
        ]
        pickled = (
            payload.pickled if isinstance(payload.pickled, bytes) else resolve(payload.pickled).data
        )
        return pickled, list(map(bytearray, buffers)) if copy else buffers

    def take_returns(self) -> SegmentReturns | None:
        """Returns what has become of the lent segments since the last call, for the sender."""
        if not self._held:
            return None
        returned = []
        for segment in self._returned.take_all():
            if self._held.pop(segment.key, None) is not None:
                self._segments[segment.key] = segment
                returned.append(segment.key)
        oldest = self._payloads - self._max_idle_batches
        freed = self._returned.freed
        gone = {freed.popleft() for _ in range(len(freed))} if freed else ()
        kept = [key for key, number in self._held.items() if number < oldest or key in gone]
        for key in kept:
            del self._held[key]
        return returned, kept

    def enforce_limit(self) -> None:
        """Bounds the idle memory of the process, unless this worker will soon need its share."""
        if self.expected <= 0 and idle.is_over_limit():
            idle.enforce_limit(leased_bytes(self._leased))

    def retire(self) -> list[Segment]:
        """Gives up every segment once the worker is gone, and returns those worth using again."""
        unused = [segment for key, segment in self._segments.items() if key not in self._untouched]
        self._segments = {}
        self._held = {}
        return unused + self._returned.take_all()

    def _map_segment(self, announcement: NewSegment) -> None:
        if announcement.name is not None:
            segment = segments.attach_named(announcement.name, announcement.size)
        elif (descriptor := self._channel.receive_descriptor()) is None:
            return
        else:
            try:
                segment = segments.map_descriptor(descriptor, announcement.size)
            finally:
                os.close(descriptor)
        segment.key = announcement.key
        self._segments[announcement.key] = segment

    def _lease(self, key: int) -> Lease:
        self._held[key] = self._payloads
        self._untouched.discard(key)
        lease = Lease(self._segments.pop(key), functools.partial(_release, weakref.ref(self)))
        self._leased.add(weakref.ref(lease, self._leased.discard))
        return lease

    def _return_segment(self, segment: Segment) -> None:
        if segment.key in self._held:
            self._returned.add(segment)
            self.enforce_limit()


def _release(reference: weakref.ref[Receiver], segment: Segment) -> None:
    if (receiver := reference()) is not None:
        receiver._return_segment(segment)
