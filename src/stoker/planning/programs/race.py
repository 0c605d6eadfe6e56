"""`Race`, which times a plan against the dataset's own code, as both give the same batches."""

import math
from operator import length_hint
from time import perf_counter
from typing import Any

from stoker.diagnostics.explanation import Step
from stoker.fetching.fetchers import Fetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.sampling.cursor import IndexArray

LOST = "with batches and sequences of this size, its own code was timed and is as quick"
_TIMED = "it was made as written, to compare the times"
# The first batches also pay for checks and cold caches.
_UNTIMED_BATCHES = 16
_TIMED_BATCHES = 4
# A plan must save this share of the time. Its rival is timed before it has fully warmed up.
_MARGIN = 0.1


class Race:
    """Makes a few batches in each way, and all later ones in the quicker way.

    Work on sequences has a fixed cost for each batch, which short ones do not repay.
    """

    def __init__(self, sure_size: float = math.inf) -> None:
        """The plan wins, untimed, at a batch of at least `sure_size` samples."""
        self._sure_size = sure_size
        self._batches = 0
        #: The seconds of the plan's timed batches, and of those made as written.
        self._seconds: tuple[list[float], list[float]] = ([], [])
        #: None until it is decided.
        self.is_lost: bool | None = None

    def steps(self) -> list[Step]:
        """Returns its line for `explain()`, until it is decided."""
        which = "some" if self._sure_size == math.inf else "if they are small, some"
        how = f"{which} batches are made as written, and the quicker way is kept"
        return [Step("timing", how)] if self.is_lost is None else []

    def between(self, planned: Fetcher, own_code: Fetcher, sample_loop: SampleLoop) -> Fetcher:
        """Returns the fetcher that runs the race, and then keeps to its winner."""

        def fetch(indices: Any) -> Any:
            if self.is_lost:
                sample_loop.fallback = LOST
                return own_code(indices)
            self._batches += 1
            size = length_hint(indices.array if type(indices) is IndexArray else indices)
            if size >= self._sure_size:
                self.is_lost = False
            if self.is_lost is False or self._batches <= _UNTIMED_BATCHES:
                return planned(indices)
            ours, theirs = self._seconds
            # By turns, the dataset's own code would only ever be timed with cold caches.
            is_theirs = len(ours) >= _TIMED_BATCHES
            start = perf_counter()
            if is_theirs:
                sample_loop.fallback = _TIMED
            batch = own_code(indices) if is_theirs else planned(indices)
            if is_theirs or not sample_loop.fallback:
                (theirs if is_theirs else ours).append(perf_counter() - start)
            if len(theirs) >= _TIMED_BATCHES:
                # The least times are those that other work has disturbed least.
                self.is_lost = min(ours) > min(theirs) * (1 - _MARGIN)
            return batch

        return fetch
