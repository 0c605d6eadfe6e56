"""`Tuner`, the search for a number of workers. It is given measurements, and has no clock."""

import math
from dataclasses import dataclass

# A loop that waits less than this has all that it needs.
_ACCEPTABLE_WAIT = 0.03
# More workers must gain this much to be worth their memory.
_WORTHWHILE = 0.95
# A worker's cost includes sending, and is measured on one thread and a busy machine.
_INLINE_DISCOUNT = 0.75
_GROWTH = 4


@dataclass(frozen=True)
class Trial:
    """The seconds for a batch that were measured with one number of workers."""

    #: The time from one batch to the next.
    pace: float
    #: The part of `pace` that the training loop waited.
    wait: float
    #: The time that a worker spent making the batch.
    cost: float
    #: The batch's share of starting and stopping the workers, if each epoch does that.
    overhead: float = 0.0

    @property
    def total(self) -> float:
        return self.pace + self.overhead

    @property
    def waits(self) -> bool:
        """Whether the training loop waits long enough for more workers to matter."""
        return self.wait + self.overhead > _ACCEPTABLE_WAIT * self.total


class Tuner:
    """Searches from one worker upwards, or to none, only where the trials promise a gain."""

    def __init__(self, *, may_be_inline: bool) -> None:
        self.workers = 1
        self.is_settled = False
        self._may_be_inline = may_be_inline
        self._trials: dict[int, Trial] = {}

    def record(self, trial: Trial, max_workers: int) -> None:
        """Takes a trial of `workers`, and chooses the next number, up to `max_workers`."""
        trials = self._trials
        trials[self.workers] = trial
        best = min(trials)
        for workers in sorted(trials):
            if trials[workers].total < trials[best].total * _WORTHWHILE:
                best = workers
        estimates = self._estimates(max_workers)
        if not trials[best].waits and estimates.get(0, math.inf) >= trials[best].total:
            # The loop may speed up later, so this goes on listening.
            self._may_be_inline &= 0 not in trials
            self.workers = best
            self._trials = {}
            self.is_settled = best == 0
            return
        candidate = min(estimates, key=estimates.__getitem__, default=None)
        if candidate is not None and estimates[candidate] < trials[best].total * (
            _WORTHWHILE if candidate else 1
        ):
            self.workers = candidate
        else:
            self.settle(best)

    def settle(self, workers: int) -> None:
        """Ends the search at this number."""
        self.workers = workers
        self.is_settled = True

    def _estimates(self, max_workers: int) -> dict[int, float]:
        """Returns untried numbers of workers, with the best seconds a batch that each promises."""
        trials = self._trials
        estimates = {}
        top = max(trials)
        cost = min(trial.cost for trial in trials.values())
        step = min(trial.pace - trial.wait for trial in trials.values())
        if self._may_be_inline and 0 not in trials:
            estimates[0] = cost * _INLINE_DISCOUNT + step
        fewer = [trial.total for workers, trial in trials.items() if 0 < workers < top]
        has_helped = trials[top].total < min(fewer, default=math.inf) * _WORTHWHILE
        if 0 < top < max_workers and has_helped and trials[top].waits:
            needed = math.ceil(1.2 * trials[top].cost / step) if step > 0 else max_workers
            more = min(max(needed, top + 1), top * _GROWTH, max_workers)
            estimates[more] = max(cost / more, step) + trials[top].overhead * more / top
        return estimates
