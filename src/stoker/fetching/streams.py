"""Batching an `IterableDataset`."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from stoker.diagnostics.errors import add_note
from stoker.fetching.collation import bind
from stoker.fetching.fetchers import FetchSpec
from stoker.fetching.sample_loop import WHOLE_BATCH, SampleLoop
from stoker.fetching.stream_seeding import StreamSeeding
from stoker.objects.stateful import clear_loaded_state, set_state
from stoker.randomness.generators import Generators, States
from stoker.transport.pool import Pool

_CANNOT_GO_ON = (
    "It is not skipped, as the stream ended with it: a generator cannot go on after an error, so "
    "the rest may be missing. Catch the error in __iter__."
)


class StreamFetcher:
    """One worker's copy, for one epoch. `open` or `resume` comes first."""

    def __init__(
        self,
        recipe: FetchSpec,
        pool: Pool,
        reader: SampleLoop,
        generators: Generators,
        seeding: StreamSeeding | None,
    ) -> None:
        self._recipe, self._reader = recipe, reader
        self._generators, self.seeding = generators, seeding
        self._collate = bind(recipe.collate_fn, pool)
        self.iterator: Iterator[Any] = iter(())
        #: The batches asked for, and the samples pulled, failed ones included.
        self.batches = self.samples = 0
        self.ended = False
        #: The generators' states at `iter()` and at the first pull, which a replay needs.
        self.origins: list[States] = []
        #: Is shown each batch's samples, until it returns False.
        self.observer: Any = None
        self._was_told = False
        #: The error of the latest sample, if that was skipped.
        self._skipped: Exception | None = None

    def place(self) -> dict[str, Any]:
        place: dict[str, Any] = {
            "batches": self.batches,
            "samples": self.samples,
            "ended": self.ended,
        }
        if self.seeding is not None and self.seeding.own:
            place["own"] = self.seeding.is_split, self.seeding.own.read()
        return place

    def open(self) -> None:
        if self.seeding is None:
            self.origins = [self._generators.read()]
            self.iterator = iter(self._recipe.dataset)
            return
        try:
            self.seeding.begin_pass()
            self.iterator = iter(self._recipe.dataset)
        finally:
            self.seeding.seeder.give_back()

    def resume(self, mark: dict[str, Any]) -> None:
        """Go on from `mark`, when the dataset has been given its own state, or has ended."""
        self._skipped = None
        if not mark["ended"]:
            self._generators.write([*mark["origins"], {}][0])
            self.open()
            if "iterator" in mark:
                set_state(self.iterator, mark["iterator"])
            elif self.iterator is self._recipe.dataset and "datasets" in mark:
                set_state(self.iterator, mark["datasets"][0])  # Its `__iter__` may have rewound it.
        if self.seeding is not None and "own" in mark:
            self.seeding.is_split = mark["own"][0]
            self.seeding.own.write(mark["own"][1])
        self.batches, self.samples, self.ended = mark["batches"], mark["samples"], mark["ended"]
        self.origins, self._was_told = list(mark["origins"]), "datasets" in mark

    def rewind(self, origins: list[States], *, was_told: bool) -> None:
        """Begin the pass again, from the generator states that it first had."""
        self._generators.write([*origins, {}][0])
        self.open()
        self._generators.write([*origins, {}, {}][1])
        self.batches = self.samples = 0
        self.ended = False
        self._skipped = None
        self._was_told = was_told

    def close(self) -> None:
        """Let go of the iterator, whose `finally` blocks must run before a state is loaded."""
        self.iterator = iter(())

    def fetch(self, indices: Any) -> Any:
        if self.ended and self._recipe.batched:
            raise StopIteration
        self.ended = False
        if len(self.origins) == 1:
            self.origins = [*self.origins, self._generators.read()]
        self.batches += 1
        reader, recipe = self._reader, self._recipe
        first, size = self.samples, len(indices) if recipe.batched else 1
        reader.indices = range(first, first + size) if recipe.batched else first
        try:
            samples = self._pull(size)
        finally:
            if self._was_told:
                clear_loaded_state(recipe.dataset)
                self._was_told = False
        reader.indices = range(first, self.samples) if recipe.batched else first
        if self.observer is not None and not self.observer(samples, self.ended):
            self.observer = None
        if self.ended and (recipe.drop_last or not (samples or reader.failed)):
            raise StopIteration
        if reader.failed:
            reader.without_skipped([None] * (self.samples - first))
        return reader.collate(self._collate, samples if recipe.batched else samples[0])

    def _pull(self, size: int) -> list[Any]:
        reader, iterator, board = self._reader, self.iterator, self._reader.board
        samples: list[Any] = []
        seed, floor, last = None, reader.slow_floor, perf_counter()
        if self.seeding is not None:
            reader.seeds = self.seeding.seeds_from(self.samples)
            seed = self.seeding.for_samples(reader.seeds)
        for place in range(size):
            if seed:
                seed(place)
            board[0] = place
            try:
                samples.append(next(iterator))
            except StopIteration:
                self.ended, size = True, place
                break
            except Exception as error:
                self._fail(place, error)
            else:
                self._skipped = None
            if (now := perf_counter()) - last > floor:
                floor = reader.note_slow(place, now - last)
            last = now
        self.samples += size
        board[0] = WHOLE_BATCH
        if self.ended and (skipped := self._skipped) is not None:
            reader.failed.pop(size - 1, None)
            self._skipped = None
            add_note(skipped, _CANNOT_GO_ON)
            raise skipped
        return samples

    def _fail(self, place: int, error: Exception) -> None:
        reader, name = self._reader, type(self._recipe.dataset).__name__
        add_note(error, f"Raised by sample {self.samples + place} of this pass over {name}.")
        if len(reader.failed) >= reader.skips:
            self.samples += place + 1
            self._skipped = None
            try:
                raise error
            finally:
                del error  # Its traceback has this frame.
        reader.failed[place] = self._skipped = error
