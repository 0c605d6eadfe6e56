"""`Mixture`: which positions of an epoch go to which part of a dataset.

Saved states rest on this arithmetic, so it must never change.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stoker.sampling.blocks import Numbers

_PERIOD = 1 << 16
_MAX_PERIOD = 1 << 20
# Weights that have to be rounded are given at least this many positions, if the period allows.
_MIN_QUOTA = 256


class Mixture:
    """A repeating pattern of parts, in which each is spread as evenly as its weight allows.

    Any run of positions has each of two parts' share to within less than one sample. No pattern
    does that for three parts in general: this one does it for every run from the first position,
    and so to within less than two for any other.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        """Every weight must be positive."""
        quotas = _quotas(weights)
        self._period = sum(quotas)
        pattern = np.array(_pattern(quotas))
        self._slots = [np.flatnonzero(pattern == part) for part in range(len(quotas))]

    def positions(self, part: int, draws: Numbers) -> Numbers:
        """Returns the positions of a part's samples with these numbers."""
        periods, rest = np.divmod(draws, len(self._slots[part]))
        positions: Numbers = periods * self._period + self._slots[part][rest]
        return positions

    def draws_before(self, part: int, position: int) -> int:
        """Returns how many of a part's samples come before a position."""
        periods, rest = divmod(position, self._period)
        return periods * len(self._slots[part]) + int(self._slots[part].searchsorted(rest))


def _quotas(weights: Sequence[float]) -> list[int]:
    """Returns whole numbers in the weights' proportion: exactly so, if small ones exist."""
    total = sum(map(Fraction, weights))
    shares = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(_PERIOD) for share in shares]
    period = math.lcm(*(share.denominator for share in simple))
    if period <= _PERIOD and sum(simple) == 1 and all(simple):
        return [int(share * period) for share in simple]
    if min(shares) * _MAX_PERIOD < 1:
        raise ValueError(
            f"a weight is {float(min(shares)):.1e} of the sum, and the least that can be mixed is "
            f"{1 / _MAX_PERIOD:.1e}. Raise it, or make it 0."
        )
    period = min(max(_PERIOD, math.ceil(_MIN_QUOTA / min(shares))), _MAX_PERIOD)
    return [round(share * period) for share in shares]


def _pattern(quotas: list[int]) -> list[int]:
    """Returns the part at each position of a period.

    This is Tijdeman's solution of the chairman assignment problem (1980): of the parts that are far
    enough behind their share, the one that would first fall too far behind comes next.
    """
    if len(quotas) == 1:
        return [0] * quotas[0]
    period = sum(quotas)
    scale = 2 * len(quotas) - 2
    counts = [0] * len(quotas)

    def earliest(part: int) -> tuple[int, int]:
        return -(-(counts[part] * scale + 1) * period // (scale * quotas[part])), part

    waiting = sorted(map(earliest, range(len(quotas))))
    ready: list[tuple[float, int]] = []
    pattern = []
    for length in range(1, period + 1):
        while waiting and waiting[0][0] <= length:
            _, part = heapq.heappop(waiting)
            heapq.heappush(ready, ((counts[part] * scale + scale - 1) / quotas[part], part))
        _, part = heapq.heappop(ready)
        pattern.append(part)
        counts[part] += 1
        heapq.heappush(waiting, earliest(part))
    return pattern
