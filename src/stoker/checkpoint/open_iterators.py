"""`OpenIterators`, which decides whose epoch is saved when a loader has several iterators."""

import math

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.data_warnings import WarnOnce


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
        """Records a new iterator's epoch."""
        self._last_pass = self._start_of_last_pass(None)
        self._epochs = [*filter(_is_open, self._epochs), progress]

    def clear(self) -> None:
        """Forgets all iterators, when a state has been loaded."""
        self._epochs = []

    def to_save(self, latest: EpochProgress | None) -> EpochProgress | None:
        """Returns the training loop's epoch. `latest` is that of the iterator used last."""
        others = [each for each in self._epochs if each is not latest and _is_open(each)]
        other = max(others, key=lambda each: each.delivered, default=None)
        if latest is None or other is None or not other.delivered:
            return latest
        looked_once = other.delivered == 1
        if _is_open(latest) or other.stats.latest_time < self._start_of_last_pass(latest):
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
                "several-iterators",
                f"This loader has an earlier iterator that is open after {other.delivered} "
                f"batches, and its latest one gave {latest.delivered}. The state follows the "
                f"{which} one, and is wrong if the other is the training loop's. Evaluate through "
                "another loader, and delete an iterator that is no longer used.",
            )
        return chosen

    def _start_of_last_pass(self, excluded: EpochProgress | None) -> float:
        """Returns when the latest finished pass began. An iterator idle since then is unused."""
        start = self._last_pass
        for each in self._epochs:
            if each is not excluded and not _is_open(each) and _is_pass(each):
                start = max(start, each.stats.start_time)
        return start


def _is_pass(progress: EpochProgress) -> bool:
    """Returns whether an iterator was used for more than a peek."""
    return progress.finished or progress.delivered > 1


def _is_open(progress: EpochProgress) -> bool:
    return not (progress.finished or progress.is_closed)
