"""Which epoch a state describes, when a loader has had several iterators at once."""

from stoker.diagnostics.errors import Warner
from stoker.loader.progress import Progress


class OpenIterators:
    """Tells the training loop's iterator from one that only looks at the data.

    A loop may peek at a batch, or evaluate on its own loader, and then save. But an iterator that
    looked at one batch before training may also stay open for good.
    """

    def __init__(self, warner: Warner) -> None:
        self._warner = warner
        self._epochs: list[Progress] = []

    def add(self, progress: Progress) -> None:
        self._epochs = [*filter(_is_open, self._epochs), progress]

    def clear(self) -> None:
        self._epochs = []

    def to_save(self, latest: Progress | None) -> Progress | None:
        """The training loop's epoch. `latest` is that of the iterator that was used last."""
        others = [each for each in self._epochs if each is not latest and _is_open(each)]
        other = max(others, key=lambda each: each.delivered, default=None)
        if latest is None or other is None or not other.delivered:
            return latest
        if _is_open(latest):
            chosen = latest
            is_clear = other.delivered == 1
        else:
            was_peek = latest.delivered <= 1
            chosen = other if was_peek or other.delivered > 1 else latest
            is_clear = was_peek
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


def _is_open(progress: Progress) -> bool:
    return not (progress.finished or progress.is_closed)
