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
from typing import Any

import torch
from numpy.typing import NDArray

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
    """One use of a segment, which goes to `on_release` at the end unless a fork has shared it."""

    __slots__ = ("fork_count_at_start", "on_release", "segment")

    def __init__(self, segment: Segment, on_release: Callable[[Segment], None]) -> None:
        self.segment = segment
        self.fork_count_at_start = fork_count()
        self.on_release: Callable[[Segment], None] | None = on_release
        super().__init__(segment.address, segment.size, segment)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # An interrupt may have cut `__init__` short.
        on_release = getattr(self, "on_release", None)
        if on_release and not is_finalizing() and self.fork_count_at_start == fork_count():
            self.on_release = None
            on_release(self.segment)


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
        """Returns an uninitialised contiguous tensor, in pooled memory if it is large enough."""
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_POOLED_BYTES or (lease := self.lease(size)) is None:
            return torch.empty(size=shape, dtype=dtype, device="cpu")
        return tensor_over(lease.bytes()[:size], dtype, shape)

    def lease(self, size: int) -> Lease | None:
        """Lends at least `size` bytes and at most twice that, or returns None if it cannot."""
        if (segment := self._reuse(size)) is None:
            self._free_outgrown(size)
            if (segment := self._create(_round_up(size))) is None:
                return None
        # A batch that the user keeps must not keep the pool's other memory alive.
        lease = Lease(segment, functools.partial(_release, weakref.ref(self), self._batches))
        self._leased.add(weakref.ref(lease, self._leased.discard))
        return lease

    def add(self, segment: Segment) -> None:
        """Adds an idle segment."""
        segment.idle_since = self._batches
        self._idle.add(segment)

    def count_batch(self) -> None:
        """Counts a batch, and now and then frees the segments that have been idle too long."""
        self._batches += 1
        if self._batches % MAX_IDLE_BATCHES == 0 and self._idle.is_used():
            for segment in self._idle.listed():
                if self._batches - segment.idle_since > self.max_idle_batches:
                    self._idle.free(segment)

    def clear(self) -> None:
        """Frees the idle segments."""
        self._idle.clear()

    reset_after_fork = clear

    def _return_segment(self, segment: Segment, since: int) -> None:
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
        """Frees idle segments that are too small for `size`, before the pool grows."""
        smaller = [(self._idle, segment) for segment in self._idle.listed() if segment.size < size]
        idle.free_oldest(smaller, _MAX_OUTGROWN)

    def _create(self, size: int) -> Segment | None:
        return private_segment(size)


def leased_bytes(references: set[weakref.ref[Lease]]) -> int:
    """Returns the total size of the leases that have yet to be released."""
    leases = filter(None, [reference() for reference in references.copy()])
    return sum(lease.segment.size for lease in leases if lease.on_release is not None)


def _release(reference: weakref.ref[Pool], since: int, segment: Segment) -> None:
    if (pool := reference()) is not None:
        pool._return_segment(segment, since)


def tensor_over(
    memory: Bytes, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] = ()
) -> torch.Tensor:
    """Returns a tensor whose storage is exactly `memory`, so that saving it saves nothing else."""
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
    """Returns a tensor's bytes, of any dtype. `numpy()` would forbid resizing its storage."""
    return View(contiguous.data_ptr(), contiguous.nbytes, contiguous).bytes()


def bits_of(contiguous: torch.Tensor) -> NDArray[Any]:
    """Returns a tensor's elements as a flat array of unsigned integers."""
    return memory_of(contiguous).view(f"u{contiguous.itemsize}")


def _round_up(size: int) -> int:
    step = max((1 << (size.bit_length() - 1)) // _SIZES_PER_DOUBLING, 1)
    return -(-size // step) * step
