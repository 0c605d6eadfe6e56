"""One worker's part in an epoch: it makes batches, and reports on each."""

import functools
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from stoker.fetching.concurrent import ConcurrentFetcher
from stoker.fetching.fetchers import Fetcher, MapFetcher, Recipe
from stoker.fetching.marks import Mark, Marker
from stoker.fetching.reader import NothingLeft, Reader, Terms
from stoker.fetching.runways import Runway
from stoker.fetching.stream_seeding import StreamSeeding
from stoker.fetching.streams import StreamFetcher
from stoker.randomness.generators import Generators, global_generators
from stoker.randomness.holdings import Holdings
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import derive
from stoker.transport.pool import Pool

#: The seconds that the batch took, those spent collating, and whatever else there is to tell:
#:
#:     mark      changes to the worker's mark
#:     indices   for a stream, its samples' positions in this worker's pass
#:     slow      places in the batch, with seconds
#:     skipped   places in the batch, with errors
#:     empty     that every sample was skipped
#:     shared    that concurrent samples have drawn from the same generators
#:     late      the name of a generator that was made after `seed=` had looked for them
#:     cache     hits and misses
#:
#: A tuple, since pickle would look a class up at both ends of every message.
Report = tuple[float, float, dict[str, Any] | None]


@dataclass(frozen=True)
class Duty:
    """What all of an epoch's workers are told."""

    skips: int = 0
    batch_size: int = 1
    #: Under `seed=`: this rank's key for the epoch, and the one that all ranks share.
    keys: tuple[int, int] | None = None
    ranks: int = 1
    workers: int = 1


@dataclass
class Post:
    """Where one worker is."""

    pool: Pool
    #: Finds every generator that its samples may draw from.
    generators: Callable[[], Generators]
    worker: int = 0
    #: Whether this is the training thread, whose generators they are, and which is asked for marks.
    is_trainer: bool = False
    board: MutableSequence[int] | None = None
    #: If samples are read concurrently.
    runway: Runway | None = None
    #: As for `Reader`.
    careful: int = 0
    #: Each may add to a report.
    witnesses: list[Callable[[dict[str, Any]], None]] = field(default_factory=list)


def all_generators(recipe: Recipe) -> Holdings:
    found = Holdings(dataset=recipe.dataset, collate_fn=recipe.collate_fn)
    found |= global_generators()
    return found


class Shift:
    def __init__(
        self,
        recipe: Recipe,
        planned: Callable[[Reader], Fetcher] | None,
        duty: Duty,
        post: Post,
        mark: Mark,
    ) -> None:
        self._recipe, self._post = recipe, post
        find = post.generators
        if duty.keys or recipe.is_stream:
            find = functools.cache(find)
        seeding = _stream_seeding(recipe, find(), duty, post) if recipe.is_stream else None
        seeder = None if duty.keys is None else Seeder(find, borrowed=post.is_trainer)
        self._reader = reader = Reader(
            recipe.dataset,
            batched=recipe.batched,
            skips=duty.skips,
            seeder=seeder if seeding is None else seeding.seeder,
            board=post.board,
        )
        reader.careful = post.careful
        self.stream: StreamFetcher | None = None
        self._concurrent: ConcurrentFetcher | None = None
        if recipe.is_stream:
            self.stream = StreamFetcher(recipe, post.pool, reader, find(), seeding)
            self._fetch: Fetcher = self.stream.fetch
        elif post.runway is not None:
            self._concurrent = ConcurrentFetcher(recipe, post.pool, reader, post.runway, find())
            self._fetch = self._concurrent.fetch
        elif planned is not None:
            self._fetch = planned(reader)
        else:
            self._fetch = MapFetcher(recipe, post.pool, reader).fetch
        if duty.keys and planned is None:
            post.witnesses.append(_LateGenerators(recipe, find()))
        self.marker = Marker(recipe.dataset, self.stream, find)
        self.marker.begin(mark, duty.batch_size)
        if duty.keys is None and not post.is_trainer:
            self.marker.follow_generators()
        self._marks = self.marker.is_needed and not post.is_trainer
        self._has_more = bool(self._marks or self.stream or post.witnesses or post.runway)
        self._seconds, self._empty = 0.0, False

    def fetch(self, indices: Any, terms: Terms | None) -> Any:
        """The batch. `report` follows, whether or not this raises."""
        reader, fetch, start = self._reader, self._fetch, perf_counter()
        reader.begin(indices, terms)
        if reader.failed and self._concurrent is None:
            # A plan may read all of a batch at once, fatal samples too.
            fetch = MapFetcher(self._recipe, self._post.pool, reader).fetch
        try:
            return fetch(indices)
        except NothingLeft:
            self._empty = True
            return None
        finally:
            if reader.seeder is not None:
                reader.seeder.give_back()
            if reader.careful:
                reader.careful -= 1
            self._seconds = perf_counter() - start

    def foresee(self, indices: Any, terms: Terms | None) -> None:
        if self._concurrent is not None and not (terms and terms[1]):
            self._concurrent.foresee(indices)

    def close(self) -> None:
        if self._concurrent is not None:
            self._concurrent.close()

    def report(self) -> Report:
        reader = self._reader
        if not (self._has_more or reader.slow or reader.failed):
            return self._seconds, reader.collating, None
        more: dict[str, Any] = {}
        if reader.slow:
            more["slow"] = reader.slow
        if reader.failed:
            more |= {"skipped": sorted(reader.failed.items()), "empty": self._empty}
            reader.failed, self._empty = {}, False
        if self.stream is not None:
            more["indices"] = reader.indices
        if self._marks and (mark := self.marker.take()):
            more["mark"] = mark
        if self._concurrent is not None and self._concurrent.drew:
            more["shared"] = True
        for witness in self._post.witnesses:
            witness(more)
        return self._seconds, reader.collating, more or None

    def next_epoch(self) -> None:
        """For a plan that stands in for a persistent worker."""
        self._reader.forget_slowest()


def _stream_seeding(
    recipe: Recipe, found: Generators, duty: Duty, post: Post
) -> StreamSeeding | None:
    if duty.keys is None:
        return None
    keys = derive(duty.keys[0], post.worker), duty.keys[1]
    seeding = StreamSeeding(recipe.dataset, found, keys, borrowed=post.is_trainer)
    if duty.ranks > 1 or duty.workers == 1:
        seeding.is_split = duty.ranks > 1
    return seeding


class _LateGenerators:
    """Looks for the dataset's generators again, after its first batch."""

    def __init__(self, recipe: Recipe, known: Generators) -> None:
        self._recipe: Recipe | None = recipe
        self._known = known

    def __call__(self, report: dict[str, Any]) -> None:
        if self._recipe is not None and not self._recipe.is_stream:
            for name in all_generators(self._recipe).keys() - self._known.keys():
                report["late"] = name
        self._recipe = None
