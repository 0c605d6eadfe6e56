"""The shuffle of `seed=`: any position of it can be computed alone, in constant memory.

Saved states rest on this arithmetic, so it must never change.
"""

import math

import numpy as np

from stoker.randomness.seeds import GAMMA, Words, derive, scramble
from stoker.sampling.orders import Block

# A Feistel network reaches few of a small set's orders, so those are sorted by hash instead.
_MAX_SORTED = 4096
_ROUNDS = 6
_u = np.uint64


class Permutation:
    """A permutation of `range(size)` that depends only on `key`."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._sorted: Block | None = None
        if size <= _MAX_SORTED:
            hashes = scramble(np.arange(size, dtype=np.uint64) * _u(GAMMA) + _u(key))
            self._sorted = hashes.argsort()
        # The positions form a grid that is less than one row too large.
        self._width = math.isqrt(size) + 1
        self._height = -(-size // self._width)
        self._keys = [_u(derive(key, round_number)) for round_number in range(_ROUNDS)]

    def take(self, positions: Block) -> Block:
        """Returns the indices at these positions of the permutation."""
        if self._sorted is not None:
            return self._sorted[positions]
        indices = self._encipher(positions.astype(np.uint64))
        # Following a cycle back into the range keeps this one-to-one.
        while (outside := np.flatnonzero(indices >= self._size)).size:
            indices[outside] = self._encipher(indices[outside])
        return indices.astype(np.int32 if self._size < 2**31 else np.int64)

    def _encipher(self, positions: Words) -> Words:
        """Shifts the row by a hash of the column, then the column by one of the row, and so on."""
        moved = positions // _u(self._width)
        other = positions - moved * _u(self._width)
        limits = _u(self._height), _u(self._width)
        for round_number, key in enumerate(self._keys):
            limit = limits[round_number % 2]
            shift = (other + key) * _u(GAMMA)
            shift ^= shift >> _u(29)
            shift *= _u(0xBF58476D1CE4E5B9)
            shift >>= _u(32)
            shift *= limit
            moved += shift >> _u(32)
            # Below the limit, the difference wraps round to a larger number.
            moved, other = other, np.minimum(moved, moved - limit)
        return moved * _u(self._width) + other
