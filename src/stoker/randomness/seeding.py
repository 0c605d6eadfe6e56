"""Seeding a worker's generators for each sample, under `seed=`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from stoker.objects.datasets import forwards_index
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS, DiscoveredGenerators
from stoker.randomness.generators import Generators, States
from stoker.randomness.parts import PartGenerators
from stoker.randomness.seeds import SeedDomain, Seeds

# Seeds are prepared for this many samples at once, which keeps their tables in the cache.
_CHUNK = 64


class Seeder:
    """Seeds the generators that `find` gives, for each sample and each batch."""

    def __init__(self, find: Callable[[], Generators], *, borrowed: bool) -> None:
        """`borrowed` generators are the training process's, and `give_back` restores them."""
        self._find = find
        self._borrowed = borrowed
        self._before: States = {}
        self._chunk = Seeds(0, 0, 0)
        self._seeders: list[Callable[[int], object]] = []

    @functools.cached_property
    def _generators(self) -> Generators:
        return self._find()

    @functools.cached_property
    def _parts(self) -> PartGenerators | None:
        """Set if each sample is to seed only its own part's generators."""
        found = self._generators
        if type(found) is DiscoveredGenerators and len(found.cores) > MAX_CHEAP_GENERATORS:
            return PartGenerators(found) if forwards_index(found.roots["dataset"]) else None
        return None

    def take(self, generators: Generators | None = None) -> Generators:
        """Borrow these generators, or by default all."""
        generators = self._generators if generators is None else generators
        if self._borrowed:
            before = self._before
            before |= {name: each.read() for name, each in generators.items() if name not in before}
        return generators

    def give_back(self) -> None:
        if self._before:
            for name, state in self._before.items():
                self._generators[name].write(state)
            self._before = {}

    def seed_batch(self, seeds: Seeds, purpose: SeedDomain) -> None:
        parts = self._parts if purpose is SeedDomain.COLLATE else None
        self.take(None if parts is None else parts.common).seed(seeds.of_batch(purpose))

    def for_samples(
        self, seeds: Seeds, indices: Callable[[], Sequence[Any]] | None = None
    ) -> Callable[[int], None]:
        """A function that seeds the generators for the sample at a place in the batch.

        `indices` lists the batch's indices, which spares the generators of the other parts.
        """
        if indices is None or (parts := self._parts) is None:
            return self._for_all_samples(self.take(), seeds)
        seed_common = self._for_all_samples(self.take(parts.common), seeds)
        listed = indices()
        words = seeds.of_samples(len(listed))

        def seed(place: int) -> None:
            seed_common(place)
            for seeder in self.take(parts.of_sample(listed[place])).seeders(words[place:][:1]):
                seeder(0)

        return seed

    def _for_all_samples(self, generators: Generators, seeds: Seeds) -> Callable[[int], None]:
        key, first, step = seeds
        # Small batches share a chunk.
        start, rest = divmod(self._chunk.first - first, step)
        if rest or (key, step) != (self._chunk.key, self._chunk.step):
            start = -_CHUNK

        def seed(place: int) -> None:
            nonlocal start
            if not 0 <= place - start < _CHUNK:
                chunk = Seeds(key, first + place * step, step)
                self._seeders = generators.seeders(chunk.of_samples(_CHUNK))
                self._chunk = chunk
                start = place
            place -= start
            for seeder in self._seeders:
                seeder(place)

        return seed
