"""`TrialTimer`, which turns an epoch's running totals into trials for the tuner."""

from typing import NamedTuple

from stoker.diagnostics.stats import StatsAccumulator
from stoker.tuning.tuner import Trial

# A trial takes about this share of an epoch, so that the search can end within the first.
_EPOCH_SHARE = 1 / 8
_MAX_TRIAL_SECONDS = 1.0
# Stopping workers costs about half as much again as starting them.
_STOP_FACTOR = 1.5


class _Reading(NamedTuple):
    """An epoch's totals at one moment."""

    batches: int
    time: float
    waiting: float
    fetching: float


def _read(stats: StatsAccumulator) -> _Reading:
    return _Reading(stats.batches, stats.latest_time, stats.wait_seconds, stats.fetch_seconds)


class TrialTimer:
    """Times one number of workers in one epoch."""

    def __init__(
        self, stats: StatsAccumulator, workers: int, length: int | None, *, recurs: bool
    ) -> None:
        """`length` is the epoch's, in batches. `recurs` says that each epoch starts workers."""
        self._stats = stats
        self._round_size = max(workers, 1)
        self._length = length
        self._recurs = recurs and workers > 0
        is_first = stats.batches == 0
        self._at_start = _Reading(0, stats.start_time, 0.0, 0.0) if is_first else _read(stats)
        self._lap_start: _Reading | None = None
        self._first_wait = 0.0
        self._has_reported = False

    def lap(self) -> Trial | None:
        """Returns a trial once enough whole rounds, of one batch a worker, have passed."""
        now = _read(self._stats)
        start = self._lap_start
        if start is None:
            if now.batches == self._at_start.batches + 1:
                self._first_wait = (
                    now.waiting - self._at_start.waiting - now.fetching + self._at_start.fetching
                )
            if now.batches >= self._at_start.batches + 2 * self._round_size:
                self._lap_start = now
            return None
        batches = now.batches - start.batches
        seconds = now.time - start.time
        is_long = self._length is not None and batches >= max(self._length * _EPOCH_SHARE, 4)
        if (
            batches == 0
            or batches % self._round_size
            or not (is_long or seconds >= _MAX_TRIAL_SECONDS)
        ):
            return None
        self._lap_start = now
        self._has_reported = True
        overhead = (
            self._first_wait * _STOP_FACTOR / self._length if self._recurs and self._length else 0
        )
        return _trial(start, now, max(overhead, 0))

    def whole_epoch(self) -> Trial | None:
        """Returns a trial of a finished epoch that was too short for a lap."""
        now = _read(self._stats)
        if self._has_reported or self._at_start.batches or not now.batches:
            return None
        whole = _trial(self._at_start, now, 0)
        overhead = max(whole.wait - whole.cost / min(self._round_size, now.batches), 0)
        pace = whole.pace - overhead
        wait = whole.wait - overhead
        return Trial(pace, wait, whole.cost, overhead if self._recurs else 0)


def _trial(start: _Reading, end: _Reading, overhead: float) -> Trial:
    batches, *totals = (after - before for before, after in zip(start, end, strict=True))
    pace, wait, cost = (total / batches for total in totals)
    return Trial(pace, wait, cost, overhead)
