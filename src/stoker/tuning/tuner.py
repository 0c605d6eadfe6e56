"""The search for a number of workers. It is told measurements, and has no clock of its own."""

import math
from dataclasses import dataclass

# A loop that waits less than this has all that it needs.
_CONTENT = 0.03
# More workers must gain this much to be worth their memory.
_WORTHWHILE = 0.95
# A worker's cost includes sending, and is measured on one thread and a busy machine.
_INLINE_DISCOUNT = 0.75
_GROWTH = 4


@dataclass(frozen=True)
class Trial:
    """Seconds a batch, with one number of workers."""

    #: From one batch to the next.
    pace: float
    #: The part of that which the loop waited.
    wait: float
    #: What a worker spent making it.
    cost: float
    #: Its share of starting and stopping the workers, if each epoch does that.
    overhead: float = 0.0

    @property
    def total(self) -> float:
        return self.pace + self.overhead

    @property
    def waits(self) -> bool:
        return self.wait + self.overhead > _CONTENT * self.total


class Tuner:
    """Begins with one worker. It tries more, or none, only where the figures promise a gain."""

    def __init__(self, *, may_be_inline: bool) -> None:
        self.workers = 1
        self.is_settled = False
        self._may_be_inline = may_be_inline
        self._trials: dict[int, Trial] = {}

    def record(self, trial: Trial, most: int) -> None:
        """Takes a trial of `workers`, and chooses the next number, which is at most `most`."""
        trials = self._trials
        trials[self.workers] = trial
        best = min(trials)
        for workers in sorted(trials):
            if trials[workers].total < trials[best].total * _WORTHWHILE:
                best = workers
        hopes = self._hopes(most)
        if not trials[best].waits and hopes.get(0, math.inf) >= trials[best].total:
            # The loop may speed up later, so this goes on listening.
            self._may_be_inline &= 0 not in trials
            self.workers, self._trials = best, {}
            self.is_settled = best == 0
            return
        hope = min(hopes, key=hopes.__getitem__, default=None)
        if hope is not None and hopes[hope] < trials[best].total * (_WORTHWHILE if hope else 1):
            self.workers = hope
        else:
            self.settle(best)

    def settle(self, workers: int) -> None:
        self.workers, self.is_settled = workers, True

    def _hopes(self, most: int) -> dict[int, float]:
        """Untried numbers, with the best seconds a batch that each could give."""
        trials, hopes = self._trials, {}
        top, cost = max(trials), min(trial.cost for trial in trials.values())
        step = min(trial.pace - trial.wait for trial in trials.values())
        if self._may_be_inline and 0 not in trials:
            hopes[0] = cost * _INLINE_DISCOUNT + step
        fewer = [trial.total for workers, trial in trials.items() if 0 < workers < top]
        has_helped = trials[top].total < min(fewer, default=math.inf) * _WORTHWHILE
        if 0 < top < most and has_helped and trials[top].waits:
            needed = math.ceil(1.2 * trials[top].cost / step) if step > 0 else most
            more = min(max(needed, top + 1), top * _GROWTH, most)
            hopes[more] = max(cost / more, step) + trials[top].overhead * more / top
        return hopes
