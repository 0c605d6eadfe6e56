"""Seeding a worker's generators for each sample, under `seed=`."""

import functools
from collections.abc import Callable, Sequence

from stoker._types import Index
from stoker.objects.datasets import forwards_index
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS, DiscoveredGenerators
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.randomness.parts import PartGenerators
from stoker.randomness.seeds import SeedDomain, Seeds

# Seeds are prepared for this many samples at once, which keeps their tables in the cache.
_CHUNK = 64


class Seeder:
    """Seeds the generators that `find` gives, for each sample and each batch."""

    def __init__(self, find: Callable[[], Generators], *, borrowed: bool) -> None:
        """`borrowed` generators are the training loop's too, and `restore` puts them back."""
        self._find = find
        self._borrowed = borrowed
        self._borrowed_states: GeneratorStates = {}
        self._chunk = Seeds(0, 0, 0)
        self._seeders: list[Callable[[int], object]] = []

    @functools.cached_property
    def _generators(self) -> Generators:
        return self._find()

    @functools.cached_property
    def _parts(self) -> PartGenerators | None:
        """The generators by part of the dataset, if they are too many to seed for each sample."""
        found = self._generators
        if type(found) is DiscoveredGenerators and len(found.owners) > MAX_CHEAP_GENERATORS:
            return PartGenerators(found) if forwards_index(found.roots["dataset"]) else None
        return None

    def borrow(self, generators: Generators | None = None) -> Generators:
        """Returns these generators, or by default all, and saves their states for `restore`."""
        generators = self._generators if generators is None else generators
        if self._borrowed:
            before = self._borrowed_states
            before |= {name: each.read() for name, each in generators.items() if name not in before}
        return generators

    def restore(self) -> None:
        """Puts the borrowed generators back to the states that they had."""
        if self._borrowed_states:
            for name, state in self._borrowed_states.items():
                self._generators[name].write(state)
            self._borrowed_states = {}

    def seed_batch(self, seeds: Seeds, domain: SeedDomain) -> None:
        """Seeds the generators for a step that works on the whole batch."""
        parts = self._parts if domain is SeedDomain.COLLATE else None
        self.borrow(None if parts is None else parts.common).seed(seeds.of_batch(domain))

    def for_samples(
        self, seeds: Seeds, indices: Callable[[], Sequence[Index]] | None = None
    ) -> Callable[[int], None]:
        """Returns a function that seeds the generators for the sample at a position in the batch.

        `indices` lists the batch's indices, which spares the generators of the other parts.
        """
        if indices is None or (parts := self._parts) is None:
            return self._for_all_samples(self.borrow(), seeds)
        seed_common = self._for_all_samples(self.borrow(parts.common), seeds)
        listed = indices()
        words = seeds.of_samples(len(listed))

        def seed(position: int) -> None:
            seed_common(position)
            for seeder in self.borrow(parts.of_sample(listed[position])).seeders(
                words[position:][:1]
            ):
                seeder(0)

        return seed

    def _for_all_samples(self, generators: Generators, seeds: Seeds) -> Callable[[int], None]:
        key, first, step = seeds
        # Small batches share a chunk.
        start, rest = divmod(self._chunk.first - first, step)
        if rest or (key, step) != (self._chunk.key, self._chunk.step):
            start = -_CHUNK

        def seed(position: int) -> None:
            nonlocal start
            if not 0 <= position - start < _CHUNK:
                chunk = Seeds(key, first + position * step, step)
                self._seeders = generators.seeders(chunk.of_samples(_CHUNK))
                self._chunk = chunk
                start = position
            position -= start
            for seeder in self._seeders:
                seeder(position)

        return seed
