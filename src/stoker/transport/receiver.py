"""The loader's end of the transport: maps a worker's segments, and lends them to the user."""

import contextlib
import functools
import os
import pickle
import weakref
from collections import deque
from typing import Any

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
        store = self._idle.setdefault(worker, idle.IdleSegments())
        for segment in unused:
            store.add(segment)
        if idle.is_over_limit():
            idle.enforce_limit()

    def take(self, worker: int) -> list[Segment]:
        taken = self._idle.pop(worker).take_all() if worker in self._idle else []
        for key, segment in enumerate(taken):
            segment.key = key
        return taken

    def reset_after_fork(self) -> None:
        self._idle = {}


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
        #: The keys of those out on lease, oldest first, with the parcel that each came in.
        self._held: dict[int, int] = {}
        self._returned = _Returned()
        self._leased: set[weakref.ref[Lease]] = set()
        self._payloads = 0
        #: How many tasks the worker has yet to answer.
        self.expected = 0
        spare_descriptors.hold()

    def receive(self) -> Payload | None:
        """The next parcel, or None if none has begun to arrive."""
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
                self._accept(message)
            finally:
                self._spare_descriptors.hold()
        return None

    def open(self, payload: Payload) -> Any:
        pickled, buffers = self.contents(payload)
        return pickle.loads(pickled, buffers=buffers)

    def contents(self, payload: Payload) -> tuple[Any, list[Any]]:
        """A pickle and its buffers, which keep their segments on lease."""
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
        buffers: list[Any] = [resolve(b) if isinstance(b, tuple) else b for b in payload.buffers]
        pickled: Any = payload.pickled
        if isinstance(pickled, tuple):
            pickled = resolve(pickled)
        return pickled, list(map(bytearray, buffers)) if copy else buffers

    def settle(self) -> SegmentReturns | None:
        """What the sender has yet to be told."""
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
        kept = [key for key, payload in self._held.items() if payload < oldest or key in gone]
        for key in kept:
            del self._held[key]
        return returned, kept

    def enforce_limit(self) -> None:
        """Bound the idle memory of the process, unless this worker will soon need its share."""
        if self.expected <= 0 and idle.is_over_limit():
            idle.enforce_limit(leased_bytes(self._leased))

    def retire(self) -> list[Segment]:
        """With the sender gone, give up every segment, and return those worth using again."""
        unused = [segment for key, segment in self._segments.items() if key not in self._untouched]
        self._segments = {}
        self._held = {}
        return unused + self._returned.take_all()

    def _accept(self, offer: NewSegment) -> None:
        if offer.name is not None:
            segment = segments.attach_named(offer.name, offer.size)
        elif (descriptor := self._channel.receive_descriptor()) is None:
            return
        else:
            try:
                segment = segments.map_descriptor(descriptor, offer.size)
            finally:
                os.close(descriptor)
        segment.key = offer.key
        self._segments[offer.key] = segment

    def _lease(self, key: int) -> Lease:
        self._held[key] = self._payloads
        self._untouched.discard(key)
        lease = Lease(self._segments.pop(key), functools.partial(_give_back, weakref.ref(self)))
        self._leased.add(weakref.ref(lease, self._leased.discard))
        return lease

    def _take_back(self, segment: Segment) -> None:
        if segment.key in self._held:
            self._returned.add(segment)
            self.enforce_limit()


def _give_back(reference: weakref.ref[Receiver], segment: Segment) -> None:
    if (receiver := reference()) is not None:
        receiver._take_back(segment)
