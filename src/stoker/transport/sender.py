"""A worker's end of the transport: a pool of shared segments, and batches sent through it."""

import ctypes
import itertools
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import torch

from stoker.transport import segments
from stoker.transport.channel import Channel
from stoker.transport.messages import NewSegment, Payload, SegmentReturns, Span
from stoker.transport.pickling import dumps
from stoker.transport.pool import MIN_POOLED_BYTES, Lease, Pool
from stoker.transport.segments import Bytes, Segment

# A batch's leaves beyond this many travel inside its pickle, which takes one segment.
_MAX_LEASES = 96


@dataclass(slots=True)
class _PendingLease:
    """A segment on its way out, with what is needed to call that off."""

    segment: Segment
    lease: weakref.ref[Lease]
    give_back: Callable[[Segment], None] | None


@dataclass(slots=True)
class OutgoingPayload:
    pickled: bytes
    spans: list[Span]
    loans: dict[int, _PendingLease]


class Sender(Pool):
    """When shared memory cannot be had, batches go through the channel itself."""

    def __init__(self, channel: Channel, inherited: list[Segment], *, named: bool) -> None:
        # What the trainer returns comes with a task that needs it, and is not idle for long.
        super().__init__(counted=False)
        self._channel = channel
        self._named = named
        self._names: list[SharedMemory] = []
        self._leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self._lent: dict[int, Segment] = {}
        self._dropped: list[int] = []
        self._keys = itertools.count(len(inherited))
        self._cold = set(range(len(inherited)))
        # A dataset may collate on threads of its own, or in a child.
        self._writing = threading.RLock()
        self._pid = os.getpid()
        while inherited:
            self.add(self._watch(inherited.pop()))

    def pack(self, value: object) -> OutgoingPayload:
        """Pickle `value`. Drop every reference to it before `send`, or it has to be copied."""
        spans: list[Span] = []
        leases: dict[int, Lease] = {}

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < MIN_POOLED_BYTES:
                return True
            memory = np.frombuffer(raw, np.uint8)
            if (placed := self._find(memory) or self._copy(memory)) is None:
                return True
            lease, span = placed
            leases[lease.segment.key] = lease
            spans.append(span)
            return False

        pickled = dumps(value, in_band)
        loans = {}
        for key, lease in leases.items():
            loans[key] = _PendingLease(lease.segment, weakref.ref(lease), lease.give_back)
            lease.give_back = None
        return OutgoingPayload(pickled, spans, loans)

    def send(self, label: int, packed: OutgoingPayload) -> None:
        still_used = {}
        for key, loan in packed.loans.items():
            if (lease := loan.lease()) is None:
                self._lent[key] = loan.segment
            else:
                # User code here could write to it after delivery, or see the trainer's writes.
                lease.give_back = loan.give_back
                still_used[key] = lease.bytes()
        buffers: list[Span | bytearray] = list(packed.spans)
        for place, (key, start, size) in enumerate(packed.spans):
            if key in still_used:
                memory = still_used[key][start : start + size]
                buffers[place] = self._lend_copy(memory) or bytearray(memory.data)
        pickled: bytes | Span = packed.pickled
        if len(packed.pickled) >= MIN_POOLED_BYTES:
            pickled = self._lend_copy(np.frombuffer(packed.pickled, np.uint8)) or pickled
        self.count_batch()
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        with self._writing:
            self._channel.send(pickle.dumps((*Payload(label, pickled, buffers, dropped),)))

    def settle(self, settlement: SegmentReturns) -> None:
        returned, kept = settlement
        for key in returned:
            self.add(self._lent.pop(key))
        for key in kept:
            del self._lent[key]

    def storage(self, size: int) -> torch.UntypedStorage:
        return self.tensor((size,), torch.uint8).untyped_storage()

    def lease(self, size: int) -> Lease | None:
        return self._lease(size) if len(self._leases) < _MAX_LEASES else None

    def close(self) -> None:
        """Remove the names that the receiver has not come for."""
        for block in self._names:
            segments.unlink(block)

    def _lease(self, size: int) -> Lease | None:
        if (lease := super().lease(size)) is not None:
            key = lease.segment.key
            self._leases[key] = lease
            if key in self._cold:
                self._cold.remove(key)
                segments.prefault(lease.segment)
        return lease

    def _find(self, memory: Bytes) -> tuple[Lease, Span] | None:
        address = memory.ctypes.data
        for lease in filter(None, [reference() for reference in self._leases.valuerefs()]):
            start = address - lease.segment.address
            if 0 <= start <= lease.segment.size - len(memory):
                return lease, (lease.segment.key, start, len(memory))
        return None

    def _copy(self, memory: Bytes) -> tuple[Lease, Span] | None:
        lease = self.lease(len(memory))
        return None if lease is None else (lease, _fill(lease.segment, memory))

    def _lend_copy(self, memory: Bytes) -> Span | None:
        if (lease := self._lease(len(memory))) is None:
            return None
        lease.give_back = None
        self._lent[lease.segment.key] = lease.segment
        return _fill(lease.segment, memory)

    def _create(self, size: int) -> Segment | None:
        if os.getpid() != self._pid:
            return None
        with self._writing:
            key = next(self._keys)
            try:
                segment = self._offer(key, size)
            except OSError:
                return None
        if segment is None:
            return None
        segment.key = key
        return self._watch(segment)

    def _offer(self, key: int, size: int) -> Segment | None:
        if self._named:
            segment, block = segments.create_named(size)
            self._names = [*self._names[-4096:], block]
            self._channel.send(pickle.dumps(NewSegment(key, size, block.name)))
            return segment
        segment, descriptor = segments.create_anonymous(size)
        try:
            self._channel.send(pickle.dumps(NewSegment(key, size, None)))
            return segment if self._channel.send_descriptor(descriptor) else None
        finally:
            os.close(descriptor)

    def _watch(self, segment: Segment) -> Segment:
        weakref.finalize(segment, self._dropped.append, segment.key).atexit = False
        return segment


def _fill(segment: Segment, memory: Bytes) -> Span:
    ctypes.memmove(segment.address, memory.ctypes.data, len(memory))
    return segment.key, 0, len(memory)
