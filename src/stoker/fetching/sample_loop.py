"""The loop over a batch's samples, which every fetcher that goes one by one shares.

It seeds each sample, shows which one is in hand, times it, and names or skips one that fails.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from time import perf_counter
from typing import Any

from stoker.diagnostics.errors import add_note
from stoker.diagnostics.stats import SLOWEST
from stoker.fetching import collation, error_context
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import SeedDomain, Seeds
from stoker.sampling.cursor import to_user_indices

#: Beside a task's indices: its `Seeds`, and the places of samples that have killed a worker.
TaskOptions = tuple[tuple[int, int, int] | None, tuple[int, ...]]
#: On the board in place of a sample's place, while the batch is worked on as a whole.
WHOLE_BATCH = -1
#: Is shown the samples so far after each one, until it returns False.
After = Callable[[list[Any]], bool]
# A quicker sample is not worth listing among the slowest.
_MIN_SLOW = 100e-6


class AllSamplesSkipped(Exception):
    """Every sample of the batch was skipped."""


class FunctionDataset:
    """Lets a function stand where a dataset is expected."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, index: Any) -> Any:
        return self._function(index)


class SampleLoop:
    def __init__(
        self,
        dataset: Any,
        *,
        batched: bool = True,
        skips: int = 0,
        seeder: Seeder | None = None,
        board: MutableSequence[int] | None = None,
    ) -> None:
        """`board[0]` shows the place in its batch of the sample in hand."""
        self._dataset, self._batched = dataset, batched
        self.skips, self.seeder = skips, seeder
        #: Batches still to be read one sample at a time, so that a crash shows its cause.
        self.careful = 0
        self._is_watched = board is not None
        self.board = [WHOLE_BATCH] if board is None else board
        self.forget_slowest()
        self.begin(None, None)

    def forget_slowest(self) -> None:
        self._longest = [_MIN_SLOW] * SLOWEST
        #: A sample that takes no longer than this is not among the slowest.
        self.slow_floor = _MIN_SLOW

    def begin(self, indices: Any, terms: TaskOptions | None) -> None:
        self.indices = indices
        self.seeds: Seeds | None = None
        #: By place in the batch. A sample that has killed a worker has no error.
        self.failed: dict[int, Exception | None] = {}
        #: Places and seconds of samples that are among the slowest so far.
        self.slow: list[tuple[int, float]] = []
        self.collating = 0.0
        if terms is not None:
            self.seeds = terms[0] and tuple.__new__(Seeds, terms[0])
            self.failed = dict.fromkeys(terms[1])

    def each(self, source: Any, items: Iterable[Any], after: After | None = None) -> list[Any]:
        """`[source[item] for item in items]`, with None for one that is skipped."""
        samples: list[Any] = []
        if self._is_watched or self.seeds or self.failed or after:
            items = self._attending(items, samples, after)
        floor, last = self.slow_floor, perf_counter()
        for item in items:
            try:
                samples.append(source[item])
            except Exception as error:
                self.fail(len(samples), error)
                samples.append(None)
            if (now := perf_counter()) - last > floor:
                floor = self.note_slow(len(samples) - 1, now - last)
            last = now
        return samples

    def _attending(
        self, items: Iterable[Any], samples: list[Any], after: After | None
    ) -> Iterator[Any]:
        """The items, with what has to be done before and after each."""
        board, failed = self.board, self.failed
        seed = None
        if self.seeds and self.seeder:
            seed = self.seeder.for_samples(self.seeds, self._listed)
        for place, item in enumerate(items):
            if failed and place in failed:
                samples.append(None)
                continue
            if seed:
                seed(place)
            board[0] = place
            yield item
            if after and not after(samples):
                after = None
        board[0] = WHOLE_BATCH

    def note_slow(self, place: int, seconds: float) -> float:
        """Returns the new `slow_floor`."""
        heapq.heapreplace(self._longest, seconds)
        self.slow.append((place, seconds))
        self.slow_floor = self._longest[0]
        return self.slow_floor

    def fail(self, place: int, error: Exception) -> None:
        """Skip the sample, or raise its error if no more may be skipped."""
        if isinstance(error, StopIteration):
            error = error_context.stop_iteration_error(self._dataset, error)
        error_context.name_sample(error, self._dataset, self._listed()[place])
        if len(self.failed) >= self.skips:
            try:
                raise error
            finally:
                del error  # Its traceback has this frame.
        self.failed[place] = error

    def without_skipped(self, samples: list[Any]) -> list[Any]:
        """What `each` gave, or any list with an item for each sample, less those skipped."""
        if not self.failed:
            return samples
        if len(self.failed) == len(samples):
            raise AllSamplesSkipped
        return [sample for place, sample in enumerate(samples) if place not in self.failed]

    def seed_batch(self, purpose: SeedDomain) -> None:
        if self.seeds and self.seeder:
            self.seeder.seed_batch(self.seeds, purpose)

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        if self.seeds and not collation.draws_nothing(collate):
            self.seed_batch(SeedDomain.COLLATE)
        start = perf_counter()
        try:
            return collate(samples)
        except StopIteration as error:
            raise error_context.stop_iteration_error(self._dataset, error) from error
        except Exception as error:
            indices = [i for place, i in enumerate(self._listed()) if place not in self.failed]
            error_context.explain_collation(error, samples if self._batched else [samples], indices)
            raise
        finally:
            self.collating += perf_counter() - start

    def name_batch(self, error: Exception, doing: str) -> None:
        add_note(
            error, f"Raised by {doing}, for the indices {error_context.show_many(self._listed())}."
        )

    def _listed(self) -> list[Any]:
        indices = to_user_indices(self.indices)
        return list(indices) if self._batched and isinstance(indices, Iterable) else [indices]
