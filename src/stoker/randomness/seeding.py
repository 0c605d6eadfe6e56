"""Seeding a worker's generators for each sample, under `seed=`."""

import functools
from collections.abc import Callable

from stoker.randomness.generators import Generators, States
from stoker.randomness.seeds import Seeds

# Seeds are prepared for this many samples at once, which keeps their tables in the cache.
_CHUNK = 64


class Seeder:
    def __init__(self, find: Callable[[], Generators], *, borrowed: bool) -> None:
        """`borrowed` generators are the training process's, and `give_back` restores them."""
        self._find, self._borrowed = find, borrowed
        self._before: States | None = None
        self._chunk = Seeds(0, 0, 0)
        self._seeders: list[Callable[[int], object]] = []

    @functools.cached_property
    def _generators(self) -> Generators:
        return self._find()

    def take(self) -> Generators:
        if self._borrowed and self._before is None:
            self._before = self._generators.read()
        return self._generators

    def give_back(self) -> None:
        if self._before is not None:
            self._generators.write(self._before)
            self._before = None

    def for_samples(self, seeds: Seeds) -> Callable[[int], None]:
        """A function that seeds every generator for the sample at a place in the batch."""
        generators, (key, first, step) = self.take(), seeds
        # Small batches share a chunk.
        start, rest = divmod(self._chunk.first - first, step)
        if rest or (key, step) != (self._chunk.key, self._chunk.step):
            start = -_CHUNK

        def seed(place: int) -> None:
            nonlocal start
            if not 0 <= place - start < _CHUNK:
                start, self._chunk = place, Seeds(key, first + place * step, step)
                self._seeders = generators.seeders(self._chunk.of_samples(_CHUNK))
            place -= start
            for seeder in self._seeders:
                seeder(place)

        return seed
