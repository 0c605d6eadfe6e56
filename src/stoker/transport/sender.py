"""`Sender`, a worker's end of the transport."""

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
    """A segment that is about to be sent, with what is needed to keep it in the worker instead."""

    segment: Segment
    lease: weakref.ref[Lease]
    on_release: Callable[[Segment], None] | None


@dataclass(slots=True)
class OutgoingPayload:
    """A pickled value that `Sender.send` has yet to send."""

    pickled: bytes
    spans: list[Span]
    pending_leases: dict[int, _PendingLease]


class Sender(Pool):
    """A worker's pool of shared segments, through which it sends batches.

    When shared memory cannot be had, batches go through the channel itself.
    """

    def __init__(self, channel: Channel, inherited: list[Segment], *, named: bool) -> None:
        # What the main process returns comes with a task that needs it, and is not idle for long.
        super().__init__(counted=False)
        self._channel = channel
        self._named = named
        self._names: list[SharedMemory] = []
        self._leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self._lent: dict[int, Segment] = {}
        self._dropped: list[int] = []
        self._keys = itertools.count(len(inherited))
        self._not_faulted = set(range(len(inherited)))
        # A dataset may collate on threads of its own, or in a child.
        self._writing = threading.RLock()
        self._pid = os.getpid()
        while inherited:
            self.add(self._report_when_dropped(inherited.pop()))

    def pack(self, value: object) -> OutgoingPayload:
        """Pickles `value`. Drop every reference to it before `send`, or it has to be copied."""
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
        pending_leases = {}
        for key, lease in leases.items():
            pending_leases[key] = _PendingLease(lease.segment, weakref.ref(lease), lease.on_release)
            lease.on_release = None
        return OutgoingPayload(pickled, spans, pending_leases)

    def send(self, task: int, outgoing: OutgoingPayload) -> None:
        """Sends what `pack` returned, as the answer to a task."""
        still_used = {}
        for key, pending in outgoing.pending_leases.items():
            if (lease := pending.lease()) is None:
                self._lent[key] = pending.segment
            else:
                # User code here could write to it after delivery, or see the main process's writes.
                lease.on_release = pending.on_release
                still_used[key] = lease.bytes()
        buffers: list[Span | bytearray] = list(outgoing.spans)
        for position, (key, start, size) in enumerate(outgoing.spans):
            if key in still_used:
                memory = still_used[key][start : start + size]
                buffers[position] = self._lend_copy(memory) or bytearray(memory.data)
        pickled: bytes | Span = outgoing.pickled
        if len(outgoing.pickled) >= MIN_POOLED_BYTES:
            pickled = self._lend_copy(np.frombuffer(outgoing.pickled, np.uint8)) or pickled
        self.count_batch()
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        with self._writing:
            self._channel.send(pickle.dumps((*Payload(task, pickled, buffers, dropped),)))

    def apply_returns(self, returns: SegmentReturns) -> None:
        """Takes back the segments that the main process has returned, and forgets the kept ones."""
        returned, kept = returns
        for key in returned:
            self.add(self._lent.pop(key))
        for key in kept:
            del self._lent[key]

    def storage(self, size: int) -> torch.UntypedStorage:
        """Returns a storage in shared memory, in place of one of torch's in `/dev/shm`."""
        return self.tensor((size,), torch.uint8).untyped_storage()

    def lease(self, size: int) -> Lease | None:
        return self._lease(size) if len(self._leases) < _MAX_LEASES else None

    def close(self) -> None:
        """Removes the names that the receiver has not come for."""
        for block in self._names:
            segments.unlink(block)

    def _lease(self, size: int) -> Lease | None:
        if (lease := super().lease(size)) is not None:
            key = lease.segment.key
            self._leases[key] = lease
            if key in self._not_faulted:
                self._not_faulted.remove(key)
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
        lease.on_release = None
        self._lent[lease.segment.key] = lease.segment
        return _fill(lease.segment, memory)

    def _create(self, size: int) -> Segment | None:
        if os.getpid() != self._pid:
            return None
        with self._writing:
            key = next(self._keys)
            try:
                segment = self._announce(key, size)
            except OSError:
                return None
        if segment is None:
            return None
        segment.key = key
        return self._report_when_dropped(segment)

    def _announce(self, key: int, size: int) -> Segment | None:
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

    def _report_when_dropped(self, segment: Segment) -> Segment:
        weakref.finalize(segment, self._dropped.append, segment.key).atexit = False
        return segment


def _fill(segment: Segment, memory: Bytes) -> Span:
    ctypes.memmove(segment.address, memory.ctypes.data, len(memory))
    return segment.key, 0, len(memory)
