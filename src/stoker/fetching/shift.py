"""One worker's part in an epoch: it makes batches, and reports on each."""

import functools
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from stoker.fetching.datapipes import is_iter_pipe
from stoker.fetching.fetchers import Fetcher, MapFetcher, Recipe
from stoker.fetching.marks import Mark, Marker
from stoker.fetching.reader import NothingLeft, Reader, Terms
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


@dataclass(frozen=True)
class Post:
    """Where one worker is."""

    pool: Pool
    #: Finds every generator that its samples may draw from.
    generators: Callable[[], Generators]
    worker: int = 0
    #: Whether this is the training thread, whose generators they are, and which is asked for marks.
    is_trainer: bool = False
    board: MutableSequence[int] | None = None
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
        find = (
            functools.cache(post.generators) if duty.keys or recipe.is_stream else post.generators
        )
        seeder = None
        if duty.keys is not None:
            seeder = Seeder(lambda: _seeded(recipe, find()), borrowed=post.is_trainer)
        self._reader = reader = Reader(
            recipe.dataset,
            batched=recipe.batched,
            skips=duty.skips,
            seeder=seeder,
            board=post.board,
        )
        self.stream: StreamFetcher | None = None
        if recipe.is_stream:
            keys = duty.keys and (derive(duty.keys[0], post.worker), duty.keys[1])
            self.stream = StreamFetcher(recipe, post.pool, reader, find(), keys)
            self._fetch: Fetcher = self.stream.fetch
        else:
            self._fetch = (
                planned(reader) if planned else MapFetcher(recipe, post.pool, reader).fetch
            )
        self.marker = Marker(recipe.dataset, self.stream, find)
        self.marker.begin(mark, duty.batch_size)
        if duty.keys is None and not post.is_trainer:
            self.marker.follow_generators()
        self._marks = self.marker.is_needed and not post.is_trainer
        self._has_more = bool(self._marks or self.stream or post.witnesses)
        self._seconds, self._empty = 0.0, False

    def fetch(self, indices: Any, terms: Terms | None) -> Any:
        """The batch. `report` follows, whether or not this raises."""
        reader, fetch, start = self._reader, self._fetch, perf_counter()
        reader.begin(indices, terms)
        if reader.failed:  # A plan may read all of a batch at once, fatal samples too.
            fetch = MapFetcher(self._recipe, self._post.pool, reader).fetch
        try:
            return fetch(indices)
        except NothingLeft:
            self._empty = True
            return None
        finally:
            if reader.seeder is not None:
                reader.seeder.give_back()
            self._seconds = perf_counter() - start

    def report(self) -> Report:
        reader = self._reader
        if not (self._has_more or reader.slow or reader.failed):
            return self._seconds, reader.collating, None
        more: dict[str, Any] = {}
        if reader.slow:
            more["slow"] = reader.slow
        if reader.failed:
            more["skipped"], more["empty"], self._empty = (
                sorted(reader.failed.items()),
                self._empty,
                False,
            )
            reader.failed = {}
        if self.stream is not None:
            more["indices"] = reader.indices
        if self._marks and (mark := self.marker.take()):
            more["mark"] = mark
        for witness in self._post.witnesses:
            witness(more)
        return self._seconds, reader.collating, more or None

    def next_epoch(self) -> None:
        """For a plan that stands in for a persistent worker."""
        self._reader.forget_slowest()


def _seeded(recipe: Recipe, found: Generators) -> Generators:
    """A DataPipe's own generators must draw alike in all workers, and torch seeds them so."""
    own = found.direct if is_iter_pipe(recipe.dataset) and isinstance(found, Holdings) else ()
    return Generators({name: generator for name, generator in found.items() if name not in own})
