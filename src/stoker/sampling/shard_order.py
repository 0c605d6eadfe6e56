"""The order of a `ShardSampler`: the index at each position of an epoch, over all ranks.

A `Mixture` gives each position to a part. Each pass over a part shuffles its blocks, and takes them
a window at a time. Nothing here depends on the number of ranks, which only decides the positions
that a rank keeps: every `num_replicas`th.

A window's rows are lined up block by block, each block shuffled. They are dealt to the window's
positions sorted by lane, which is the position with its digits reversed. The even positions so get
the first half of the blocks and the odd ones the second, every fourth position a quarter, and so
on. Neighbouring positions get different blocks, and yet each of 2, 4 or 8 ranks needs only its own
run of them.

Saved states rest on this arithmetic, so it must never change.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.randomness.seeds import GAMMA, derive, scramble
from stoker.sampling.blocks import Layout, Numbers
from stoker.sampling.mixing import Mixture

# The bases of a position's digits, lowest first. Their product is the number of lanes.
_BASES = (2, 2, 2, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2)
_NONE: Numbers = np.empty(0, np.int64)


class Part(NamedTuple):
    """One of the datasets that are mixed, and the index of its first row in the whole."""

    layout: Layout
    offset: int


class Share(NamedTuple):
    """The positions `start` to `stop` of an epoch, of which a rank keeps those in `own`."""

    start: int
    stop: int
    own: range


class _Window(NamedTuple):
    """A rank's positions in a window, its rows there, and the next window's first position."""

    positions: Numbers
    rows: Numbers
    stop: int


class ShardOrder:
    """Computes any rank's indices from any position on, one window of each part at a time."""

    def __init__(self, parts: Sequence[Part], weights: Sequence[float], window: int) -> None:
        self._parts = parts
        self._mixture = Mixture(weights)
        self._window = window

    def rank_share(
        self, key: int, start: int, stop: int, rank: int, ranks: int
    ) -> Iterator[Numbers]:
        """Yields a rank's indices from the position `start` to `stop`, as many for every rank.

        A rank that would have one fewer repeats the last of another, so the last step has the same
        set of samples on any number of ranks.
        """
        if start >= stop:
            return
        yield from self._indices(key, Share(start, stop, range(start + rank, stop, ranks)))
        if 0 < (rest := (stop - start) % ranks) <= rank:
            last = stop - rest + rank % rest
            yield from self._indices(key, Share(last, last + 1, range(last, last + 1, ranks)))

    def _indices(self, key: int, share: Share) -> Iterator[Numbers]:
        streams = [
            _announced(part, self._windows(number, derive(key, part.offset), share))
            for number, part in enumerate(self._parts)
        ]
        windows = [_Window(_NONE, _NONE, share.start)] * len(streams)
        position = share.start
        while position < share.stop:
            for number, stream in enumerate(streams):
                if windows[number].stop <= position:
                    windows[number] = next(stream, _Window(_NONE, _NONE, share.stop))
            stop = min(share.stop, *(window.stop for window in windows))
            cuts = [slice(*window.positions.searchsorted([position, stop])) for window in windows]
            pairs = list(zip(windows, cuts, strict=True))
            positions = np.concatenate([window.positions[cut] for window, cut in pairs])
            indices = np.concatenate([window.rows[cut] for window, cut in pairs])
            yield indices[positions.argsort(kind="stable")] if len(pairs) > 1 else indices
            position = stop

    def _windows(self, part: int, key: int, share: Share) -> Iterator[_Window]:
        """Yields the windows of a part that overlap the share, through as many passes as needed."""
        ends = self._parts[part].layout.ends
        sizes = np.diff(ends, prepend=0)
        filled = np.flatnonzero(sizes)
        length = int(ends[-1])
        first = self._mixture.draws_before(part, share.start)
        last = self._mixture.draws_before(part, share.stop)
        count = -(-len(filled) // self._window)
        edges = np.arange(count + 1) * len(filled) // count  # So that no window is much smaller.
        for turn in range(first // length, -(-last // length)):
            turn_key = derive(key, turn)
            blocks = filled[_shuffled(len(filled), turn_key)]
            draws = np.concatenate([[0], sizes[blocks].cumsum()])[edges] + turn * length
            for number in range(max(int(draws.searchsorted(first, "right")) - 1, 0), count):
                if draws[number] >= last:
                    return
                rows = [
                    ends[block] - 1 - _shuffled(sizes[block], derive(turn_key, block))
                    for block in blocks[edges[number] : edges[number + 1]].tolist()
                ]
                yield self._deal(part, int(draws[number]), np.concatenate(rows), share.own)

    def _deal(self, part: int, first_draw: int, rows: Numbers, own: range) -> _Window:
        """Deals a window's rows to its positions, and keeps those of one rank."""
        positions = self._mixture.positions(part, np.arange(len(rows) + 1) + first_draw)
        stop = int(positions[-1])
        positions = positions[:-1]
        dealt = np.empty_like(rows)
        dealt[_lanes()[positions % len(_lanes())].argsort(kind="stable")] = rows
        is_own = (positions - own.start) % own.step == 0
        is_own &= (own.start <= positions) & (positions < own.stop)
        return _Window(positions[is_own], dealt[is_own], stop)


def _announced(part: Part, windows: Iterator[_Window]) -> Iterator[_Window]:
    """Tells the part of each window and the next, and turns its rows into indices of the whole."""
    for now, later in itertools.pairwise(itertools.chain(windows, [_Window(_NONE, _NONE, 0)])):
        part.layout.expect(now.rows, later.rows)
        yield now._replace(rows=part.layout.indices(now.rows) + part.offset)


def _shuffled(size: int, key: int) -> Numbers:
    return scramble(np.arange(size, dtype=np.uint64) * np.uint64(GAMMA) + np.uint64(key)).argsort()


@functools.cache
def _lanes() -> NDArray[np.uint16]:
    """Returns the lane of each position, up to where they repeat."""
    rest = np.arange(math.prod(_BASES))
    lanes = np.zeros_like(rest)
    for base in _BASES:
        rest, digit = np.divmod(rest, base)
        lanes = lanes * base + digit
    return lanes.astype(np.uint16)
