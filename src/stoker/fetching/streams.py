"""Batching an `IterableDataset`, and finding one's place in it again."""

import contextlib
import types
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from stoker.diagnostics.errors import add_note
from stoker.fetching.collation import bind
from stoker.fetching.datapipes import is_iter_pipe
from stoker.fetching.fetchers import Recipe
from stoker.fetching.reader import WHOLE_BATCH, Reader
from stoker.randomness.generators import Generators, States
from stoker.randomness.seeds import Purpose, Seeds, derive
from stoker.saving.stateful import tell
from stoker.transport.pool import Pool


class StreamFetcher:
    """One worker's copy, for one epoch. `open`, `take_up` or `replay` it first."""

    def __init__(
        self,
        recipe: Recipe,
        pool: Pool,
        reader: Reader,
        generators: Generators,
        keys: tuple[int, int] | None,
    ) -> None:
        """Under `seed=`, `keys` are this worker's own, and one that all workers and ranks share."""
        self._recipe, self._reader = recipe, reader
        self._generators, self._keys = generators, keys
        self._collate = bind(recipe.collate_fn, pool)
        self.iterator: Iterator[Any] = iter(())
        #: The batches asked for, and the samples pulled, failed ones included.
        self.batches = self.samples = 0
        self.ended = False
        #: The generators' states at `iter()` and at the first pull, which a replay needs.
        self.origins: list[States] = []
        #: Is shown each batch's samples, until it returns False.
        self.observer: Any = None

    def place(self) -> dict[str, Any]:
        return {"batches": self.batches, "samples": self.samples, "ended": self.ended}

    def open(self) -> None:
        seeder = self._reader.seeder
        if self._keys is None or seeder is None:
            self.origins = [self._generators.read()]
            self.iterator = iter(self._recipe.dataset)
            return
        try:
            seeder.take().seed(derive(self._keys[0], Purpose.STREAM))
            self._seed_shared(self._keys[1])
            self.iterator = iter(self._recipe.dataset)
        finally:
            seeder.give_back()

    def take_up(self, mark: dict[str, Any]) -> None:
        """Go on from `mark`, when the dataset has been given its own state, or has ended."""
        if not mark["ended"]:
            self._generators.write([*mark["origins"], {}][0])
            self.open()
            if "iterator" in mark:
                tell(self.iterator, mark["iterator"])
        self.batches, self.samples, self.ended = mark["batches"], mark["samples"], mark["ended"]
        self.origins = list(mark["origins"])

    def replay(self, mark: dict[str, Any], size: int) -> None:
        """Make and drop the batches before `mark`. A `collate_fn` may draw, so it runs too."""
        origins: list[States] = [*mark["origins"], {}, {}]
        self._generators.write(origins[0])
        self.open()
        self._generators.write(origins[1])
        reader = self._reader
        for _ in range(mark["batches"]):
            reader.begin(None, None)
            # Any error was delivered the first time.
            with contextlib.suppress(Exception):
                self.fetch(range(size))
        if reader.seeder is not None:
            reader.seeder.give_back()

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
        samples = self._pull(size)
        reader.indices = range(first, self.samples) if recipe.batched else first
        if self.observer is not None and not self.observer(samples, self.ended):
            self.observer = None
        if self.ended and (recipe.drop_last or not (samples or reader.failed)):
            raise StopIteration
        if reader.failed:
            reader.kept([None] * (self.samples - first))
        return reader.collate(self._collate, samples if recipe.batched else samples[0])

    def _pull(self, size: int) -> list[Any]:
        reader, iterator, board = self._reader, self.iterator, self._reader.board
        samples: list[Any] = []
        seed, floor, last = None, reader.slow_floor, perf_counter()
        if self._keys is not None and reader.seeder is not None:
            reader.seeds = Seeds(self._keys[0], self.samples, 1)
            seed = reader.seeder.for_samples(reader.seeds)
        for place in range(size):
            if seed:
                seed(place)
                if self.samples + place == 0 and isinstance(iterator, types.GeneratorType):
                    self._seed_shared(self._keys[1])  # type: ignore[index]
            board[0] = place
            try:
                samples.append(next(iterator))
            except StopIteration:
                self.ended, size = True, place
                break
            except Exception as error:
                self._fail(place, error)
            if (now := perf_counter()) - last > floor:
                floor = reader.note_slow(place, now - last)
            last = now
        self.samples += size
        board[0] = WHOLE_BATCH
        return samples

    def _fail(self, place: int, error: Exception) -> None:
        reader, name = self._reader, type(self._recipe.dataset).__name__
        add_note(error, f"Raised by sample {self.samples + place} of this pass over {name}.")
        is_finished = isinstance(self.iterator, types.GeneratorType)
        if is_finished and reader.skips:
            add_note(error, "It is not skipped, as a generator cannot go on. Catch it in __iter__.")
        if is_finished or len(reader.failed) >= reader.skips:
            self.samples += place + 1
            raise error
        reader.failed[place] = error

    def _seed_shared(self, key: int) -> None:
        """A stream may shuffle with its own generator and then split itself, if all draw alike."""
        direct = (
            () if is_iter_pipe(self._recipe.dataset) else getattr(self._generators, "direct", ())
        )
        Generators({name: self._generators[name] for name in direct}).seed(key)
