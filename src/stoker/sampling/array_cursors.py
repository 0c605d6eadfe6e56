"""Cursors for torch's own samplers, whose orders are arrays that are cut into batches."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stoker import _torch
from stoker._types import Indices, UserSampler
from stoker.diagnostics.errors import StateError
from stoker.objects.serialization import from_plain, to_plain
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.sampling import orders
from stoker.sampling.cursor import Cursor, CursorState, IndexArray, IndexBatch
from stoker.sampling.orders import Block

_EMPTY: Block = np.empty(0, np.int32)


class Slicer:
    """Cuts blocks into batches, and pulls a block only when a batch needs it."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self.rest = _EMPTY

    def take(self, count: int) -> Block:
        """Returns the next `count` indices, or fewer at the end."""
        batch = self.rest[:count]
        self.rest = self.rest[count:]
        if len(batch) == count:
            return batch
        # A copy, so that the spent block is freed before the next is made.
        parts = [batch.copy()] if len(batch) else []
        missing = count - len(batch)
        batch = _EMPTY
        self.rest = _EMPTY
        while missing and (block := next(self._blocks, None)) is not None:
            parts.append(block[:missing])
            self.rest = block[missing:]
            missing -= len(parts[-1])
        return np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else _EMPTY

    def after(self, count: int) -> Iterator[Block]:
        """Returns the blocks that are left once `count` indices are dropped."""
        self.skip(count)
        yield self.rest
        yield from self._blocks

    def skip(self, count: int) -> None:
        """Drops the next `count` indices."""
        for part in orders.counts(count, orders.BLOCK_SIZE):
            self.take(part)


class ArrayCursor(Cursor):
    """The cursor for an order that comes as blocks of indices."""

    def __init__(
        self,
        batch_sampler: UserSampler,
        blocks: Callable[[int], Iterator[Block]],
        generators: Generators,
        weighted_sampler: UserSampler = None,
    ) -> None:
        """`blocks` gives the order from a position on. `weighted_sampler` is for checking."""
        super().__init__(generators)
        self._batch_sampler = batch_sampler
        self._blocks = blocks
        self._slicer: Slicer | None = None
        #: The batch size, if torch would read it only once in this pass, and otherwise 0.
        self._fixed_size = 0
        #: Whether the sampler has run out, as it has after a short batch. It may draw as it does.
        self._is_drained = False
        self._weighted_sampler = weighted_sampler
        #: A checksum of the weights that the order was drawn from.
        self._weights_checksum: int | None = None

    def pull(self, pending: dict[int, IndexBatch] | None = None) -> IndexBatch:
        """Cuts from the current block if it can. That draws nothing, so needs no `before_pull`."""
        slicer = self._slicer
        batch_sampler = self._batch_sampler
        size = 1 if batch_sampler is None else self._fixed_size or batch_sampler.batch_size
        if slicer is None or pending is None or not 0 < size <= len(rest := slicer.rest):
            return super().pull(pending)
        indices = int(rest[0]) if batch_sampler is None else IndexArray(rest[:size])
        index_batch = tuple.__new__(IndexBatch, (self.batches, self.samples, size, indices))
        slicer.rest = rest[size:]
        pending[self.batches] = index_batch
        self.batches += 1
        self.samples += size
        return index_batch

    def save(self, pending: Sequence[IndexBatch]) -> CursorState:
        saved = super().save(pending)
        saved["drained"] = self._is_drained
        is_over = not pending and (self._is_drained or not self._has_more())
        if self._weights_checksum is not None and not is_over:
            saved["weights"] = self._weights_checksum
        return saved

    def restore(self, saved: CursorState) -> list[IndexBatch]:
        self._check_weights(saved)
        return super().restore(saved)

    def _check_weights(self, saved: CursorState) -> None:
        if self._weighted_sampler is None:
            return
        self._weights_checksum = _checksum(self._weighted_sampler.weights)
        if saved.get("weights", self._weights_checksum) != self._weights_checksum:
            raise StateError(
                "the sampler has other weights than the saved epoch's order was drawn from, so "
                "samples would repeat or be missed. Give it the weights that it had when that "
                "epoch began, and change them after the first batch."
            )

    def _min_size(self) -> int:
        """Returns the size below which a last batch is dropped."""
        batch_sampler = self._batch_sampler
        drops_last = batch_sampler is not None and batch_sampler.drop_last
        return self._fixed_size or (batch_sampler.batch_size if drops_last else 1)

    def _has_more(self) -> bool:
        if self._weighted_sampler is None:
            return True
        return bool(
            self.start + self.samples + self._min_size() <= self._weighted_sampler.num_samples
        )

    def close(self) -> None:
        self._slicer = Slicer(iter(()))

    def open(self) -> None:
        # A BatchSampler looks at its sampler only at the first pull.
        self.start_states = [{}]
        self._slicer = None
        if self._batch_sampler is None:
            super().open()

    def _open(self) -> None:
        self._begin()

    def _order(self) -> Iterator[Block]:
        return self._blocks(self.start)

    def _begin(self) -> Slicer:
        self._slicer = Slicer(self._order())
        # Unless it drops the last, torch reads `batch_size` for each batch, and schedules use that.
        if (
            self._batch_sampler is not None
            and self._batch_sampler.drop_last
            and _torch.SLICES_BATCHES
        ):
            self._fixed_size = self._batch_sampler.batch_size
        return self._slicer

    def _next(self) -> tuple[Indices, int]:
        slicer = self._slicer or self._begin()
        batch_sampler = self._batch_sampler
        if self._weighted_sampler is not None and not self.samples:
            self._weights_checksum = _checksum(self._weighted_sampler.weights)
        block = slicer.take(
            wanted := 1 if batch_sampler is None else self._fixed_size or batch_sampler.batch_size
        )
        self._is_drained = len(block) < wanted
        if (size := len(block)) < self._min_size():
            self.close()
            raise StopIteration
        return (int(block[0]) if batch_sampler is None else IndexArray(block)), size

    def _replay(self, saved: CursorState) -> list[IndexBatch]:
        reached = next((offset for _, offset, _ in saved["pending"]), saved["samples"])
        slicer = self._seek(reached)
        index_batches = []
        for number, offset, size in saved["pending"]:
            slicer.skip(offset - reached)
            index_batches.append(self._index_batch(number, offset, slicer.take(size)))
            reached = offset + size
        slicer.skip(saved["samples"] - reached)
        self._restore_counts(saved)
        return index_batches

    def _seek(self, offset: int) -> Slicer:
        """Returns the slicer of a cursor that has just been opened, after `offset` samples."""
        slicer = self._slicer or self._begin()
        slicer.skip(offset)
        return slicer

    def _index_batch(self, number: int, offset: int, block: Block) -> IndexBatch:
        indices = int(block[0]) if self._batch_sampler is None else IndexArray(block)
        return IndexBatch(number, offset, len(block), indices)

    def _restore_counts(self, saved: CursorState) -> None:
        self.batches = saved["batches"]
        self.samples = saved["samples"]
        self.ended = saved["ended"]
        self._is_drained = saved["drained"]
        if self._is_drained:
            self.close()


class _BlockStart(NamedTuple):
    """A block's number, how many indices came before it, and the generators' states then."""

    number: int
    offset: int
    states: GeneratorStates | None


class StreamingRandomCursor(ArrayCursor):
    """The cursor for a `RandomSampler` that draws from its generator throughout an epoch.

    Others may draw from that generator in between, so the past cannot be replayed. The state before
    the current block is saved instead, with the indices that are pending.
    """

    def __init__(
        self, batch_sampler: UserSampler, sampler: UserSampler, generators: Generators
    ) -> None:
        super().__init__(batch_sampler, functools.partial(orders.shuffled, sampler), generators)
        self._block_start = _BlockStart(0, 0, None)

    def save(self, pending: Sequence[IndexBatch]) -> CursorState:
        blocks = [
            each.indices.array if type(each.indices) is IndexArray else np.ravel(each.indices)
            for each in pending
        ]
        saved = super().save(pending)
        saved["mark"] = (*self._block_start,)
        saved["blocks"] = to_plain(blocks)
        return saved

    def _order(self) -> Iterator[Block]:
        number, offset, _ = self._block_start
        blocks = self._blocks(number)
        while True:
            states = self.generators.read()
            if (block := next(blocks, None)) is None:
                return
            self._block_start = _BlockStart(number, offset, states)
            number += 1
            offset += len(block)
            yield block

    def _replay(self, saved: CursorState) -> list[IndexBatch]:
        self._block_start = _BlockStart(*saved["mark"])
        self.generators.write(self._block_start.states or {})
        self._begin().skip(saved["samples"] - self._block_start.offset)
        self._restore_counts(saved)
        pairs = zip(saved["pending"], from_plain(saved["blocks"]), strict=True)
        return [self._index_batch(number, offset, block) for (number, offset, _), block in pairs]


class SeekableCursor(ArrayCursor):
    """The cursor for `seed=`, whose order can begin at any position and on any number of ranks."""

    def __init__(
        self,
        batch_sampler: UserSampler,
        blocks: Callable[[int], Iterator[Block]],
        ranks: int,
        weighted_sampler: UserSampler = None,
    ) -> None:
        """`blocks` gives this rank's share of what follows a position."""
        super().__init__(batch_sampler, blocks, Generators(), weighted_sampler)
        self._ranks = ranks

    def save(self, pending: Sequence[IndexBatch]) -> CursorState:
        # Where all ranks have got. Others may have had more samples in a short last batch.
        size = 1 if self._batch_sampler is None else self._batch_sampler.batch_size
        done = pending[0].offset if pending else -(-self.samples // size) * size
        return {**super().save(pending), "start": self.start, "ranks": self._ranks, "done": done}

    def restore(self, saved: CursorState) -> list[IndexBatch]:
        self._check_weights(saved)
        pending = saved["pending"]
        first = next((offset for _, offset, _ in pending), saved["samples"])
        self.start = saved["start"] + first * self._ranks
        self.open()
        if first + sum(size for _, _, size in pending) == saved["samples"]:
            return []  # Nothing after them was delivered, so they are batched anew.
        shifted = [(number, offset - first, size) for number, offset, size in pending]
        return self._replay({**saved, "pending": shifted, "samples": saved["samples"] - first})

    def restore_other_rank(self, saved: CursorState) -> list[IndexBatch]:
        self.start = saved["start"] + saved["done"] * saved["ranks"]
        self.open()
        return []


def _checksum(weights: torch.Tensor) -> int:
    return zlib.crc32(torch.as_tensor(weights).detach().double().cpu().contiguous().numpy().data)
