"""Which epoch a state describes, when a loader has had several iterators at once."""

import math

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import WarnOnce


class OpenIterators:
    """Tells the training loop's iterator from one that only looks at the data.

    A loop may peek at a batch, or evaluate on its own loader, and then save. But an iterator that
    looked at one batch before training may also stay open for good.
    """

    def __init__(self, warner: WarnOnce) -> None:
        self._warner = warner
        self._epochs: list[EpochProgress] = []
        self._last_pass = -math.inf

    def add(self, progress: EpochProgress) -> None:
        self._last_pass = self._start_of_last_pass(None)
        self._epochs = [*filter(_is_open, self._epochs), progress]

    def clear(self) -> None:
        self._epochs = []

    def to_save(self, latest: EpochProgress | None) -> EpochProgress | None:
        """The training loop's epoch. `latest` is that of the iterator that was used last."""
        others = [each for each in self._epochs if each is not latest and _is_open(each)]
        other = max(others, key=lambda each: each.delivered, default=None)
        if latest is None or other is None or not other.delivered:
            return latest
        looked_once = other.delivered == 1
        if _is_open(latest) or other.stats.latest < self._start_of_last_pass(latest):
            chosen = latest
            is_clear = looked_once
        elif _is_pass(latest):
            chosen = latest if looked_once else other
            is_clear = False
        else:
            chosen = other
            is_clear = not looked_once
        if not is_clear:
            which = "earlier" if chosen is other else "latest"
            self._warner.warn(
                "iterators",
                f"This loader has an earlier iterator that is open after {other.delivered} "
                f"batches, and its latest one gave {latest.delivered}. The state follows the "
                f"{which} one, and is wrong if the other is the training loop's. Evaluate through "
                "another loader, and delete an iterator that is no longer used.",
            )
        return chosen

    def _start_of_last_pass(self, apart: EpochProgress | None) -> float:
        """When the latest pass that is over began. An iterator idle since then is left behind."""
        over = [each for each in self._epochs if each is not apart and not _is_open(each)]
        return max([self._last_pass, *(each.stats.began for each in over if _is_pass(each))])


def _is_pass(progress: EpochProgress) -> bool:
    """Whether an iterator was used for more than a peek."""
    return progress.finished or progress.delivered > 1


def _is_open(progress: EpochProgress) -> bool:
    return not (progress.finished or progress.is_closed)
