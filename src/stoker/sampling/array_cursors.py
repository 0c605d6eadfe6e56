"""Cursors for torch's own samplers, whose orders are arrays that are cut into batches."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from stoker import _torch
from stoker.diagnostics.errors import StateError
from stoker.objects.serialization import from_plain, to_plain
from stoker.randomness.generators import Generators
from stoker.sampling import orders
from stoker.sampling.cursor import Cursor, IndexArray, IndexBatch, Saved
from stoker.sampling.orders import Block

_NONE: Block = np.empty(0, np.int32)


class Slicer:
    """Cuts blocks into batches, and pulls a block only when a batch needs it."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self.rest = _NONE

    def take(self, count: int) -> Block:
        batch, self.rest = self.rest[:count], self.rest[count:]
        if len(batch) == count:
            return batch
        # A copy, so that the spent block is freed before the next is made.
        parts, missing = [batch.copy()] if len(batch) else [], count - len(batch)
        batch = self.rest = _NONE
        while missing and (block := next(self._blocks, None)) is not None:
            parts.append(block[:missing])
            self.rest = block[missing:]
            missing -= len(parts[-1])
        return np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else _NONE

    def after(self, count: int) -> Iterator[Block]:
        """The blocks that are left once `count` indices are dropped."""
        self.skip(count)
        yield self.rest
        yield from self._blocks

    def skip(self, count: int) -> None:
        for part in orders.counts(count, orders.BLOCK):
            self.take(part)


class ArrayCursor(Cursor):
    """The cursor for an order that comes as blocks of indices."""

    def __init__(
        self,
        batcher: Any,
        blocks: Callable[[int], Iterator[Block]],
        generators: Generators,
        weighted: Any = None,
    ) -> None:
        """`blocks` gives the order from a position on. `weighted` is the sampler, if it is so."""
        super().__init__(generators)
        self._batcher, self._blocks = batcher, blocks
        self._slicer: Slicer | None = None
        self._fixed = 0
        #: Whether the sampler has run out, as it has after a short batch. It may draw as it does.
        self._is_drained = False
        self._weighted = weighted
        #: A checksum of the weights that the order was drawn from.
        self._weights: int | None = None

    def pull(self, pending: dict[int, IndexBatch] | None = None) -> IndexBatch:
        """Cutting from the block in hand draws nothing and cannot fail, so it needs no undoing."""
        slicer, batcher = self._slicer, self._batcher
        size = 1 if batcher is None else self._fixed or batcher.batch_size
        if slicer is None or pending is None or not 0 < size <= len(rest := slicer.rest):
            return super().pull(pending)
        indices = int(rest[0]) if batcher is None else IndexArray(rest[:size])
        index_batch = tuple.__new__(IndexBatch, (self.batches, self.samples, size, indices))
        slicer.rest = rest[size:]
        pending[self.batches] = index_batch
        self.batches += 1
        self.samples += size
        return index_batch

    def save(self, pending: Sequence[IndexBatch]) -> Saved:
        saved = super().save(pending) | {"drained": self._is_drained}
        is_over = not pending and (self._is_drained or not self._has_more())
        return saved if self._weights is None or is_over else saved | {"weights": self._weights}

    def restore(self, saved: Saved) -> list[IndexBatch]:
        self._check_weights(saved)
        return super().restore(saved)

    def _check_weights(self, saved: Saved) -> None:
        if self._weighted is None:
            return
        self._weights = _checksum(self._weighted.weights)
        if saved.get("weights", self._weights) != self._weights:
            raise StateError(
                "the sampler has other weights than the saved epoch's order was drawn from, so "
                "samples would repeat or be missed. Give it the weights that it had when that "
                "epoch began, and change them after the first batch."
            )

    def _least_size(self) -> int:
        """The size below which a last batch is dropped."""
        batcher = self._batcher
        drops_last = batcher is not None and batcher.drop_last
        return self._fixed or (batcher.batch_size if drops_last else 1)

    def _has_more(self) -> bool:
        if self._weighted is None:
            return True
        return bool(self.start + self.samples + self._least_size() <= self._weighted.num_samples)

    def close(self) -> None:
        self._slicer = Slicer(iter(()))

    def open(self) -> None:
        # A BatchSampler looks at its sampler only at the first pull.
        self.origins, self._slicer = [{}], None
        if self._batcher is None:
            super().open()

    def _open(self) -> None:
        self._begin()

    def _order(self) -> Iterator[Block]:
        return self._blocks(self.start)

    def _begin(self) -> Slicer:
        self._slicer = Slicer(self._order())
        # Unless it drops the last, torch reads `batch_size` for each batch, and schedules use that.
        if self._batcher is not None and self._batcher.drop_last and _torch.SLICES_BATCHES:
            self._fixed = self._batcher.batch_size
        return self._slicer

    def _next(self) -> tuple[Any, int]:
        slicer, batcher = self._slicer or self._begin(), self._batcher
        if self._weighted is not None and not self.samples:
            self._weights = _checksum(self._weighted.weights)
        block = slicer.take(wanted := 1 if batcher is None else self._fixed or batcher.batch_size)
        self._is_drained = len(block) < wanted
        if (size := len(block)) < self._least_size():
            self.close()
            raise StopIteration
        return (int(block[0]) if batcher is None else IndexArray(block)), size

    def _replay(self, saved: Saved) -> list[IndexBatch]:
        slicer, index_batches, reached = self._slicer or self._begin(), [], 0
        for number, offset, size in saved["pending"]:
            slicer.skip(offset - reached)
            index_batches.append(self._index_batch(number, offset, slicer.take(size)))
            reached = offset + size
        slicer.skip(saved["samples"] - reached)
        self._arrive(saved)
        return index_batches

    def _index_batch(self, number: int, offset: int, block: Block) -> IndexBatch:
        indices = int(block[0]) if self._batcher is None else IndexArray(block)
        return IndexBatch(number, offset, len(block), indices)

    def _arrive(self, saved: Saved) -> None:
        self.batches, self.samples, self.ended = saved["batches"], saved["samples"], saved["ended"]
        self._is_drained = saved["drained"]
        if self._is_drained:
            self.close()


class StreamingRandomCursor(ArrayCursor):
    """For a `RandomSampler` that draws from its generator again and again during an epoch.

    Others may draw from it in between, so the past cannot be replayed. The state before the block
    in hand is saved instead, with the indices that are pending.
    """

    def __init__(self, batcher: Any, sampler: Any, generators: Generators) -> None:
        super().__init__(batcher, functools.partial(orders.shuffled, sampler), generators)
        #: The number of the block in hand, how many indices came before it, and the states then.
        self._mark: tuple[int, int, Any] = 0, 0, None

    def save(self, pending: Sequence[IndexBatch]) -> Saved:
        blocks = [np.ravel(getattr(t.indices, "array", t.indices)) for t in pending]
        return super().save(pending) | {"mark": self._mark, "blocks": to_plain(blocks)}

    def _order(self) -> Iterator[Block]:
        number, before, _ = self._mark
        blocks = self._blocks(number)
        while True:
            states = self.generators.read()
            if (block := next(blocks, None)) is None:
                return
            self._mark = number, before, states
            number, before = number + 1, before + len(block)
            yield block

    def _replay(self, saved: Saved) -> list[IndexBatch]:
        _, before, states = self._mark = tuple(saved["mark"])
        self.generators.write(states or {})
        self._begin().skip(saved["samples"] - before)
        self._arrive(saved)
        pairs = zip(saved["pending"], from_plain(saved["blocks"]), strict=True)
        return [self._index_batch(number, offset, block) for (number, offset, _), block in pairs]


class SeekableCursor(ArrayCursor):
    """Under `seed=`: an order that can begin at any position, and be dealt to any ranks."""

    def __init__(
        self,
        batcher: Any,
        blocks: Callable[[int], Iterator[Block]],
        ranks: int,
        weighted: Any = None,
    ) -> None:
        """`blocks` gives this rank's share of what follows a position."""
        super().__init__(batcher, blocks, Generators(), weighted)
        self._ranks = ranks

    def save(self, pending: Sequence[IndexBatch]) -> Saved:
        # Where all ranks have got. Others may have had more samples in a short last batch.
        size = 1 if self._batcher is None else self._batcher.batch_size
        done = pending[0].offset if pending else -(-self.samples // size) * size
        return super().save(pending) | {"start": self.start, "ranks": self._ranks, "done": done}

    def restore(self, saved: Saved) -> list[IndexBatch]:
        self._check_weights(saved)
        pending = saved["pending"]
        first = pending[0][1] if pending else saved["samples"]
        self.start = saved["start"] + first * self._ranks
        self.open()
        if first + sum(size for _, _, size in pending) == saved["samples"]:
            return []  # Nothing after them was delivered, so they are batched anew.
        shifted = [(number, offset - first, size) for number, offset, size in pending]
        return self._replay(saved | {"pending": shifted, "samples": saved["samples"] - first})

    def restore_other_rank(self, saved: Saved) -> list[IndexBatch]:
        self.start = saved["start"] + saved["done"] * saved["ranks"]
        self.open()
        return []


def _checksum(weights: Any) -> int:
    return zlib.crc32(torch.as_tensor(weights).detach().double().cpu().contiguous().numpy().data)
