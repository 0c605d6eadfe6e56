"""Reusing the memory of batches that the user has dropped.

Writing to fresh pages costs several times as much as writing to used ones. A segment is lent as a
`Lease`, which every tensor, view and array over it keeps alive, and comes back when the last of
them dies. That can happen in any thread, inside any code, so nothing here takes a lock.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.forking.hooks import disown_in_children, fork_count
from stoker.transport.segments import Bytes, Segment, View, private_segment

#: Smaller leaves are left to the allocator, and copied between processes.
SMALL = 32 << 10
#: Batches after which an idle segment is freed, and a held one is the user's for good.
PATIENCE = 8

_SIZES_PER_DOUBLING = 8
_NUMPY_DTYPES = {torch.float32: "f4", torch.float64: "f8", torch.int64: "i8", torch.uint8: "u1"}


class Lease(View):
    """The use of a segment, which `give_back` receives at the end unless a fork shared it."""

    __slots__ = ("forks", "give_back", "segment")

    def __init__(self, segment: Segment, give_back: Callable[[Segment], None]) -> None:
        self.segment = segment
        self.give_back: Callable[[Segment], None] | None = give_back
        self.forks = fork_count()
        super().__init__(segment.address, segment.size, segment)

    def __del__(self, fork_count: Callable[[], int] = fork_count) -> None:
        if self.give_back is not None and self.forks == fork_count():
            self.give_back(self.segment)


class Pool:
    """Private memory for batches. It grows instead of blocking, and shrinks again."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Segment]] = {}
        self._batches = 0
        self.patience = PATIENCE
        disown_in_children(self)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised contiguous tensor."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL or (lease := self.lease(size)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return tensor_over(lease.bytes()[:size], dtype, shape)

    def lease(self, size: int) -> Lease | None:
        """At least `size` bytes, and at most twice that; None if no more can be pooled."""
        segment = self._reuse(size) or self._create(_round_up(size))
        if segment is None:
            return None
        since = self._batches

        def give_back(segment: Segment) -> None:
            if self._batches - since <= self.patience:
                self.add(segment)

        return Lease(segment, give_back)

    def add(self, segment: Segment) -> None:
        segment.idle_since = self._batches
        self._idle.setdefault(segment.size, []).append(segment)

    def count_batch(self) -> None:
        self._batches += 1
        if self._idle and self._batches % PATIENCE == 0:
            for idle in list(self._idle.values()):
                for segment in idle.copy():
                    if self._batches - segment.idle_since > self.patience:
                        with contextlib.suppress(ValueError):  # Another thread took it.
                            idle.remove(segment)

    def disown(self) -> None:
        self._idle = {}

    def _reuse(self, size: int) -> Segment | None:
        capacity = _round_up(size)
        while capacity <= 2 * size:
            if idle := self._idle.get(capacity):
                with contextlib.suppress(IndexError):  # Another thread took it.
                    return idle.pop()
            capacity = _round_up(capacity + 1)
        return None

    def _create(self, size: int) -> Segment | None:
        return private_segment(size)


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


def segment_of(tensor: torch.Tensor) -> Segment | None:
    """The pooled segment that a tensor lies in, if it does."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    owner: Any = vars(tensor.untyped_storage()).get("_stoker_memory")
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if type(owner) is not Lease:
        return None
    return (
        owner.segment
        if 0 <= tensor.data_ptr() - owner.segment.address < owner.segment.size
        else None
    )


def memory_of(contiguous: torch.Tensor) -> Bytes:
    """A tensor's bytes, of any dtype. `numpy()` would forbid resizing its storage for good."""
    return View(contiguous.data_ptr(), contiguous.nbytes, contiguous).bytes()


def _round_up(size: int) -> int:
    step = max((1 << (size.bit_length() - 1)) // _SIZES_PER_DOUBLING, 1)
    return -(-size // step) * step
