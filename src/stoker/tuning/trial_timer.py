"""Turning an epoch's running totals into trials."""

from typing import NamedTuple

from stoker.diagnostics.stats import StatsAccumulator
from stoker.tuning.tuner import Trial

# A trial takes about this share of an epoch, so that the search can end within the first.
_SHARE = 1 / 8
_LONGEST = 1.0
# Stopping workers costs about half as much again as starting them.
_STOPPING = 1.5


class _Reading(NamedTuple):
    batches: int
    time: float
    waiting: float
    fetching: float


def _read(stats: StatsAccumulator) -> _Reading:
    return _Reading(stats.batches, stats.latest, stats.waiting, stats.fetching)


class TrialTimer:
    """For one feed in one epoch."""

    def __init__(
        self, stats: StatsAccumulator, workers: int, length: int | None, *, recurs: bool
    ) -> None:
        """`length` is the epoch's, in batches. `recurs` says that each epoch starts workers."""
        self._stats, self._round, self._length = stats, max(workers, 1), length
        self._recurs = recurs and workers > 0
        is_first = stats.batches == 0
        self._hired = _Reading(0, stats.began, 0.0, 0.0) if is_first else _read(stats)
        self._start: _Reading | None = None
        self._first_wait = 0.0
        self._has_reported = False

    def lap(self) -> Trial | None:
        """Called between batches. Workers deliver in bursts, so only whole rounds count."""
        now, start = _read(self._stats), self._start
        if start is None:
            if now.batches == self._hired.batches + 1:
                self._first_wait = (
                    now.waiting - self._hired.waiting - now.fetching + self._hired.fetching
                )
            if now.batches >= self._hired.batches + 2 * self._round:
                self._start = now
            return None
        batches, seconds = now.batches - start.batches, now.time - start.time
        is_long = self._length is not None and batches >= max(self._length * _SHARE, 4)
        if batches == 0 or batches % self._round or not (is_long or seconds >= _LONGEST):
            return None
        self._start, self._has_reported = now, True
        overhead = (
            self._first_wait * _STOPPING / self._length if self._recurs and self._length else 0
        )
        return _trial(start, now, max(overhead, 0))

    def whole_epoch(self) -> Trial | None:
        """For a finished epoch that was too short for a lap."""
        now = _read(self._stats)
        if self._has_reported or self._hired.batches or not now.batches:
            return None
        whole = _trial(self._hired, now, 0)
        overhead = max(whole.wait - whole.cost / min(self._round, now.batches), 0)
        pace, wait = whole.pace - overhead, whole.wait - overhead
        return Trial(pace, wait, whole.cost, overhead if self._recurs else 0)


def _trial(start: _Reading, end: _Reading, overhead: float) -> Trial:
    batches, *totals = (after - before for before, after in zip(start, end, strict=True))
    pace, wait, cost = (total / batches for total in totals)
    return Trial(pace, wait, cost, overhead)
