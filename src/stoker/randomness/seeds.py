"""The seeds of `seed=`. Saved states rest on this arithmetic, so it must never change."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_MASK = 2**64 - 1
# SplitMix64's constants (Steele, Lea and Flood, 2014).
GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_u = np.uint64


class SeedDomain(enum.IntEnum):
    """What a seed is for. It is mixed in, so that seeds from one key are independent."""

    ORDER = 1
    SAMPLES = 2
    WORKERS = 3
    PIPES = 4
    GETITEMS = 5
    COLLATE = 6
    STREAM = 7


def derive(*parts: int) -> int:
    """Returns 64 well-mixed bits that depend on every part, and on their order."""
    key = 0
    for part in parts:
        key = ((key ^ (part & _MASK)) + GAMMA) & _MASK
        key = ((key ^ (key >> 30)) * _FIRST) & _MASK
        key = ((key ^ (key >> 27)) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def scramble(words: Words) -> Words:
    """Mixes the bits of each word, in place. No two words get the same result."""
    words ^= words >> _u(30)
    words *= _u(_FIRST)
    words ^= words >> _u(27)
    words *= _u(_SECOND)
    words ^= words >> _u(31)
    return words


class Seeds(NamedTuple):
    """The seeds of a batch whose samples are at `first`, `first + step` and so on in the epoch."""

    key: int
    first: int
    step: int

    def of_samples(self, count: int) -> Words:
        """Returns the seeds of the first `count` samples.

        Within an epoch even their low halves differ, which are all that torch's generator uses.
        """
        positions = np.arange(count, dtype=np.uint64) * _u(self.step) + _u(self.first)
        high = scramble(positions + _u(self.key)) & _u(_MASK << 32 & _MASK)
        low = (positions + (positions >> _u(32)) * _u(GAMMA)).astype(np.uint32)
        for half in (self.key >> 32, self.key & 0xFFFFFFFF):
            low ^= np.uint32(half)
            low *= np.uint32(0x9E3779B1)
            low ^= low >> np.uint32(15)
        return high | low

    def of_batch(self, domain: SeedDomain) -> int:
        """Returns the seed of a step that works on the whole batch."""
        return derive(self.key, self.first, domain)
