"""Reusing the memory of batches that the user has dropped.

Writing to fresh pages costs several times as much as writing to used ones. A segment is lent as a
`Lease`, which every tensor, view and array over it keeps alive, and comes back when the last of
them dies. That can happen in any thread, inside any code, so nothing here takes a lock.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence

import torch

from stoker.forking.hooks import fork_count, register_fork_reset
from stoker.transport import idle
from stoker.transport.segments import Bytes, Segment, View, private_segment

#: Smaller leaves are left to the allocator, and copied between processes.
MIN_POOLED_BYTES = 32 << 10
#: Batches after which an idle segment is freed, and a held one is the user's for good.
MAX_IDLE_BATCHES = 8

_SIZES_PER_DOUBLING = 8
# Bytes of smaller idle segments that stay when a pool grows, as they may be for other leaves.
_MAX_OUTGROWN = 16 << 20
_NUMPY_DTYPES = {torch.float32: "f4", torch.float64: "f8", torch.int64: "i8", torch.uint8: "u1"}


class Lease(View):
    """The use of a segment, which `give_back` receives at the end unless a fork shared it."""

    __slots__ = ("forks", "give_back", "segment")

    def __init__(self, segment: Segment, give_back: Callable[[Segment], None]) -> None:
        self.segment = segment
        self.forks = fork_count()
        self.give_back: Callable[[Segment], None] | None = give_back
        super().__init__(segment.address, segment.size, segment)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # An interrupt may have cut `__init__` short.
        give_back = getattr(self, "give_back", None)
        if give_back and not is_finalizing() and self.forks == fork_count():
            self.give_back = None
            give_back(self.segment)


class Pool:
    """Private memory for batches. It grows instead of blocking, and shrinks again.

    Its idle segments count towards the limit of the process, unless `counted` is False.
    """

    def __init__(self, *, counted: bool = True) -> None:
        self._idle = idle.IdleSegments(counted=counted)
        self._counted = counted
        self._leased: set[weakref.ref[Lease]] = set()
        self._batches = 0
        self.max_idle_batches = MAX_IDLE_BATCHES
        register_fork_reset(self)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised contiguous tensor."""
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_POOLED_BYTES or (lease := self.lease(size)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return tensor_over(lease.bytes()[:size], dtype, shape)

    def lease(self, size: int) -> Lease | None:
        """At least `size` bytes, and at most twice that; None if no more can be pooled."""
        if (segment := self._reuse(size)) is None:
            self._free_outgrown(size)
            if (segment := self._create(_round_up(size))) is None:
                return None
        # A batch that the user keeps must not keep the pool's other memory alive.
        lease = Lease(segment, functools.partial(_give_back, weakref.ref(self), self._batches))
        self._leased.add(weakref.ref(lease, self._leased.discard))
        return lease

    def add(self, segment: Segment) -> None:
        segment.idle_since = self._batches
        self._idle.add(segment)

    def count_batch(self) -> None:
        self._batches += 1
        if self._batches % MAX_IDLE_BATCHES == 0 and self._idle.is_used():
            for segment in self._idle.listed():
                if self._batches - segment.idle_since > self.max_idle_batches:
                    self._idle.free(segment)

    def reset_after_fork(self) -> None:
        self._idle.clear()

    def _take_back(self, segment: Segment, since: int) -> None:
        if self._batches - since <= self.max_idle_batches:
            self.add(segment)
            if self._counted and idle.is_over_limit():
                idle.enforce_limit(leased_bytes(self._leased))

    def _reuse(self, size: int) -> Segment | None:
        capacity = _round_up(size)
        while capacity <= 2 * size:
            if (segment := self._idle.take(capacity)) is not None:
                return segment
            capacity = _round_up(capacity + 1)
        return None

    def _free_outgrown(self, size: int) -> None:
        """Before the pool grows, free idle segments that are too small for `size`."""
        smaller = [(self._idle, segment) for segment in self._idle.listed() if segment.size < size]
        idle.free_oldest(smaller, _MAX_OUTGROWN)

    def _create(self, size: int) -> Segment | None:
        return private_segment(size)


def leased_bytes(references: set[weakref.ref[Lease]]) -> int:
    """The size of the leases that have yet to be given back."""
    leases = filter(None, [reference() for reference in references.copy()])
    return sum(lease.segment.size for lease in leases if lease.give_back is not None)


def _give_back(reference: weakref.ref[Pool], since: int, segment: Segment) -> None:
    if (pool := reference()) is not None:
        pool._take_back(segment, since)


def tensor_over(
    memory: Bytes, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] = ()
) -> torch.Tensor:
    """A tensor whose storage is exactly `memory`, so that saving it saves nothing else."""
    is_usual = not strides and dtype in _NUMPY_DTYPES
    tensor = torch.from_numpy(
        memory.view(_NUMPY_DTYPES[dtype]).reshape(shape) if is_usual else memory
    )
    storage = tensor.untyped_storage()
    # Sharing a tensor moves its storage elsewhere, while NumPy aliases still point here.
    vars(storage)["_stoker_memory"] = memory
    if is_usual:
        return tensor
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def memory_of(contiguous: torch.Tensor) -> Bytes:
    """A tensor's bytes, of any dtype. `numpy()` would forbid resizing its storage for good."""
    return View(contiguous.data_ptr(), contiguous.nbytes, contiguous).bytes()


def _round_up(size: int) -> int:
    step = max((1 << (size.bit_length() - 1)) // _SIZES_PER_DOUBLING, 1)
    return -(-size // step) * step
