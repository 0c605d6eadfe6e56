"""`SampleLoop`, the loop over a batch's samples that all fetchers share.

It seeds each sample, shows which one is being made, times it, and names or skips one that fails.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from time import perf_counter
from typing import Any

from stoker._types import Batch, Index, Indices, Sample, UserDataset
from stoker.diagnostics.errors import add_note
from stoker.diagnostics.stats import SLOWEST_COUNT
from stoker.fetching import collation, error_context
from stoker.fetching.config import TaskOptions
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import SeedDomain, Seeds
from stoker.sampling.cursor import to_user_indices

#: The status that is shown instead of a sample's position, during work on the whole batch.
WHOLE_BATCH = -1
#: Is shown the samples so far after each one, until it returns False.
AfterSample = Callable[[list[Sample]], bool]
# A quicker sample is not worth listing among the slowest.
_MIN_SLOW = 100e-6


class AllSamplesSkipped(Exception):
    """Every sample of the batch was skipped."""


class FunctionDataset:
    """Lets a function stand where a dataset is expected."""

    def __init__(self, function: Callable[[Index], Sample]) -> None:
        self._function = function

    def __getitem__(self, index: Index) -> Sample:
        return self._function(index)


class SampleLoop:
    """Reads one worker's samples one by one, and keeps what happened to the current batch."""

    def __init__(
        self,
        dataset: UserDataset,
        *,
        batched: bool = True,
        skip_errors: int = 0,
        seeder: Seeder | None = None,
        status: MutableSequence[int] | None = None,
    ) -> None:
        """`status[0]` is kept at the position in its batch of the sample that is being made."""
        self._dataset = dataset
        self._batched = batched
        self.skip_errors = skip_errors
        self.seeder = seeder
        #: Batches still to be read one sample at a time, so that a crash shows its cause.
        self.isolated_batches = 0
        self._shows_status = status is not None
        self.status = [WHOLE_BATCH] if status is None else status
        self.forget_slowest()
        self.begin(None, None)

    def forget_slowest(self) -> None:
        """Starts a new list of the slowest samples, for a new epoch."""
        self._longest = [_MIN_SLOW] * SLOWEST_COUNT
        #: A sample that takes no longer than this is not among the slowest.
        self.slow_floor = _MIN_SLOW

    def begin(self, indices: Indices, options: TaskOptions | None) -> None:
        """Starts a new batch."""
        self.indices = indices
        self.seeds: Seeds | None = None
        #: The errors of skipped samples by position. One that has killed a worker has None.
        self.failed: dict[int, Exception | None] = {}
        #: The positions and seconds of samples that are among the slowest so far.
        self.slow: list[tuple[int, float]] = []
        self.collate_seconds = 0.0
        #: Set by a compiled plan that leaves this batch to the dataset's own code: the reason.
        self.fallback: str | None = None
        if options is not None:
            if (seeds := options["seeds"]) is not None:
                self.seeds = tuple.__new__(Seeds, seeds)
            self.failed = dict.fromkeys(options["fatal_positions"])

    def each(
        self, source: UserDataset, items: Iterable[Index], after: AfterSample | None = None
    ) -> list[Sample]:
        """Returns `[source[item] for item in items]`, with None for a sample that is skipped."""
        samples: list[Sample] = []
        if self._shows_status or self.seeds or self.failed or after:
            items = self._with_hooks(items, samples, after)
        floor = self.slow_floor
        last = perf_counter()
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

    def _with_hooks(
        self, items: Iterable[Index], samples: list[Sample], after: AfterSample | None
    ) -> Iterator[Index]:
        """Yields the items, and does what has to be done before and after each."""
        status = self.status
        failed = self.failed
        seed = None
        if self.seeds and self.seeder:
            seed = self.seeder.for_samples(self.seeds, self._index_list)
        for position, item in enumerate(items):
            if failed and position in failed:
                samples.append(None)
                continue
            if seed:
                seed(position)
            status[0] = position
            yield item
            if after and not after(samples):
                after = None
        status[0] = WHOLE_BATCH

    def note_slow(self, position: int, seconds: float) -> float:
        """Records a slow sample, and returns the new `slow_floor`."""
        heapq.heapreplace(self._longest, seconds)
        self.slow.append((position, seconds))
        self.slow_floor = self._longest[0]
        return self.slow_floor

    def fail(self, position: int, error: Exception) -> None:
        """Skips the sample at `position`, or raises its error if no more may be skipped."""
        if isinstance(error, StopIteration):
            error = error_context.stop_iteration_error(self._dataset, error)
        error_context.name_sample(error, self._dataset, self._index_list()[position])
        if len(self.failed) >= self.skip_errors:
            try:
                raise error
            finally:
                del error  # Its traceback has this frame.
        self.failed[position] = error

    def without_skipped(self, samples: list[Sample]) -> list[Sample]:
        """Returns a list with an item for each sample, less those of the skipped samples."""
        if not self.failed:
            return samples
        if len(self.failed) == len(samples):
            raise AllSamplesSkipped
        return [sample for position, sample in enumerate(samples) if position not in self.failed]

    def seed_batch(self, domain: SeedDomain) -> None:
        """Under `seed=`, seeds the generators for a step that works on the whole batch."""
        if self.seeds and self.seeder:
            self.seeder.seed_batch(self.seeds, domain)

    def collate(self, collate: collation.Collate, samples: Any) -> Batch:
        """Calls `collate`, times it, and explains any error."""
        if self.seeds and not collation.draws_nothing(collate):
            self.seed_batch(SeedDomain.COLLATE)
        start = perf_counter()
        try:
            return collate(samples)
        except StopIteration as error:
            raise error_context.stop_iteration_error(self._dataset, error) from error
        except Exception as error:
            indices = [
                i for position, i in enumerate(self._index_list()) if position not in self.failed
            ]
            error_context.explain_collation(error, samples if self._batched else [samples], indices)
            raise
        finally:
            self.collate_seconds += perf_counter() - start

    def name_batch(self, error: Exception, method: str) -> None:
        """Adds a note with the batch's indices to an error from the method named `method`."""
        add_note(
            error,
            f"Raised by {method}, for the indices {error_context.show_many(self._index_list())}.",
        )

    def _index_list(self) -> list[Index]:
        indices = to_user_indices(self.indices)
        return list(indices) if self._batched and isinstance(indices, Iterable) else [indices]
