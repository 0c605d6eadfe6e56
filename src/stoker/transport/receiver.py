"""The loader's end of the transport: maps a worker's segments, and lends them to the user."""

import contextlib
import os
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.forking.hooks import disown_in_children
from stoker.transport import segments
from stoker.transport.channel import Channel
from stoker.transport.messages import Offer, Parcel, Settlement, Span
from stoker.transport.pool import PATIENCE, Lease
from stoker.transport.segments import Bytes, Segment

# Linux allows a process 65,530 mappings. A user who keeps more batches than this gets copies.
_MOST_MAPPINGS = 16_384


class Reserve:
    """Segments that one epoch's workers leave for the next one's to inherit by fork."""

    def __init__(self) -> None:
        self._segments: dict[int, list[Segment]] = {}
        disown_in_children(self)

    def put(self, worker: int, idle: list[Segment]) -> None:
        self._segments[worker] = [segment for segment in idle if not segment.is_registered]

    def take(self, worker: int) -> list[Segment]:
        idle = self._segments.pop(worker, [])
        for key, segment in enumerate(idle):
            segment.key = key
        return idle

    def disown(self) -> None:
        self._segments = {}


class Headroom:
    """Two descriptors held back, so that a segment can be mapped when the user has all the rest."""

    def __init__(self) -> None:
        self._held: list[int] = []
        self._hold()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        self.close()
        try:
            yield
        finally:
            self._hold()

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def _hold(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._held) < 2:
                self._held.append(os.open(os.devnull, os.O_RDONLY))


class Receiver:
    def __init__(
        self, channel: Channel, inherited: list[Segment], headroom: Headroom, prefetch: int
    ) -> None:
        self._channel = channel
        self._headroom = headroom
        self._patience = PATIENCE + prefetch
        self._segments = {segment.key: segment for segment in inherited}
        self._untouched = set(self._segments)
        #: The segments out on lease, oldest first, with the parcel that each came in.
        self._held: dict[int, int] = {}
        self._returned: deque[int] = deque()
        self._parcels = 0

    def receive(self) -> Parcel | None:
        """The next parcel, or None if none has begun to arrive."""
        while (raw := self._channel.receive()) is not None:
            message = pickle.loads(raw)
            if not isinstance(message, Offer):
                parcel = Parcel(*message)
                for key in parcel.dropped:
                    self._segments.pop(key, None)
                return parcel
            with self._headroom.released():
                self._accept(message)
        return None

    def open(self, parcel: Parcel) -> Any:
        pickled, buffers = self.contents(parcel)
        return pickle.loads(pickled, buffers=buffers)

    def contents(self, parcel: Parcel) -> tuple[Any, list[Any]]:
        """A pickle and its buffers, which keep their segments on lease."""
        self._parcels += 1
        if not parcel.buffers and isinstance(parcel.pickled, bytes):
            return parcel.pickled, []
        leased: dict[int, Bytes] = {}

        def resolve(span: Span) -> Bytes:
            key, start, size = span
            if key not in leased:
                leased[key] = self._lease(key).bytes()
            return leased[key][start : start + size]

        copy = segments.mapped_count() > _MOST_MAPPINGS
        buffers: list[Any] = [resolve(b) if isinstance(b, tuple) else b for b in parcel.buffers]
        pickled: Any = parcel.pickled
        if isinstance(pickled, tuple):
            pickled = resolve(pickled)
        return pickled, list(map(bytearray, buffers)) if copy else buffers

    def settle(self) -> Settlement | None:
        """What the sender has yet to be told."""
        if not self._held:
            return None
        returned = []
        while self._returned:
            if self._held.pop(key := self._returned.popleft(), None) is not None:
                returned.append(key)
        oldest = self._parcels - self._patience
        kept = [key for key, parcel in self._held.items() if parcel < oldest]
        for key in kept:
            del self._held[key], self._segments[key]
        return returned, kept

    def retire(self) -> list[Segment]:
        """With the sender gone, give up every segment, and return those worth using again."""
        self.settle()
        unwanted = self._held.keys() | self._untouched
        idle = [segment for key, segment in self._segments.items() if key not in unwanted]
        self._segments, self._held = {}, {}
        return idle

    def _accept(self, offer: Offer) -> None:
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
        self._held[key] = self._parcels
        self._untouched.discard(key)
        returned = self._returned
        return Lease(self._segments[key], lambda _: returned.append(key))
