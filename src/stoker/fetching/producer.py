"""One worker's part in an epoch: it makes batches, and reports on each."""

import functools
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from stoker.fetching import collation
from stoker.fetching.call_pool import CallPool
from stoker.fetching.concurrent import ConcurrentFetcher
from stoker.fetching.fetchers import Fetcher, FetchSpec, MapFetcher
from stoker.fetching.late_generators import LateRestorer, UnseededGenerators
from stoker.fetching.sample_loop import AllSamplesSkipped, SampleLoop, TaskOptions
from stoker.fetching.state_tracker import WorkerStateTracker, redo_steps
from stoker.fetching.stream_seeding import StreamSeeding
from stoker.fetching.stream_tracker import StreamStateTracker
from stoker.fetching.streams import StreamFetcher
from stoker.fetching.worker_state import WorkerState, load_datasets
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators, States, global_generators
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import derive
from stoker.transport.pool import Pool

#: The seconds that the batch took, those spent collating, and whatever else there is to tell:
#:
#:     mark         changes to the worker's mark
#:     indices      for a stream, its samples' positions in this worker's pass
#:     slow         places in the batch, with seconds
#:     skipped      places in the batch, with errors
#:     empty        that every sample was skipped
#:     shared       that concurrent samples have drawn from the same generators
#:     late         the name of a generator that was made after `seed=` had looked for them
#:     unrestored   the name of one that was made too late to be given its saved state
#:     diverged     how a resumed dataset differed from the one that was saved
#:     cache        hits and misses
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
    #: Whether the workers go on into the next epoch.
    is_persistent: bool = False


@dataclass
class WorkerContext:
    """Where one worker is."""

    pool: Pool
    #: Finds every generator that its samples may draw from.
    generators: Callable[[], Generators]
    worker: int = 0
    #: Whether this is the training thread, whose generators they are, and which is asked for marks.
    is_trainer: bool = False
    board: MutableSequence[int] | None = None
    #: If samples are read concurrently.
    runway: CallPool | None = None
    #: As for `SampleLoop`.
    careful: int = 0
    #: False for a plan that runs none of the user's code, and so makes no generator.
    runs_user_code: bool = True
    #: The saved states of the dataset's generators, until a batch has shown that they exist.
    unrestored: States = field(default_factory=dict)
    is_mid_epoch: bool = False
    #: A persistent worker's, from its last epoch.
    marker: WorkerStateTracker | None = None
    #: Each may add to a report.
    witnesses: list[Callable[[dict[str, Any]], None]] = field(default_factory=list)


def with_globals(held: DiscoveredGenerators) -> DiscoveredGenerators:
    """The dataset's generators and the global ones."""
    found = held.clone()
    found |= global_generators()
    return found


def held_generators(holder: Any, known: DiscoveredGenerators | None) -> DiscoveredGenerators:
    """The generators of `holder.dataset` and `holder.collate_fn`: `known`, if it has them."""
    dataset = holder.dataset
    collate_fn = None if collation.is_default(holder.collate_fn) else holder.collate_fn
    if known is None or known.roots["dataset"] is not dataset:
        return DiscoveredGenerators(dataset=dataset, collate_fn=collate_fn)
    known.roots = {"dataset": dataset, "collate_fn": collate_fn}
    known.refresh()
    return known


class BatchProducer:
    def __init__(
        self,
        recipe: FetchSpec,
        planned: Callable[[SampleLoop], Fetcher] | None,
        duty: Duty,
        post: WorkerContext,
        mark: WorkerState,
    ) -> None:
        self._recipe, self._post, self._witnesses = recipe, post, post.witnesses.copy()
        find = _Once(post.generators)
        seeding = _stream_seeding(recipe, find(), duty, post) if recipe.is_stream else None
        seeder = None if duty.keys is None else Seeder(find, borrowed=post.is_trainer)
        self._reader = reader = SampleLoop(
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
        self._late: LateRestorer | None = None
        self._seconds, self._empty = 0.0, False
        self.marker: WorkerStateTracker | StreamStateTracker | None = None
        self._begin(mark, duty, find)
        self._has_more = bool(self.marker or self._witnesses or post.runway)

    def fetch(self, indices: Any, terms: TaskOptions | None) -> Any:
        """The batch. `report` follows, whether or not this raises."""
        if (marker := self.marker) is None and self._late is None:
            return self._fetch_once(indices, terms)
        if marker is not None:
            marker.before_batch(indices, terms)
        batch = self._fetch_restoring(indices, terms)
        if marker is not None and not self._empty:
            marker.after_batch(batch)
        return batch

    def prefetch(self, indices: Any, terms: TaskOptions | None) -> None:
        if self._concurrent is not None and not (terms and terms[1]):
            self._concurrent.prefetch(indices)

    def close(self) -> None:
        if self._reader.seeder is not None:
            self._reader.seeder.give_back()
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
        if self.marker is not None and (mark := self.marker.take(self._seconds)):
            more["mark"] = mark
        if self._concurrent is not None and self._concurrent.drew:
            more["shared"] = True
        for witness in self._witnesses:
            witness(more)
        return self._seconds, reader.collating, more or None

    def next_epoch(self) -> None:
        """For a plan that stands in for a persistent worker."""
        self._reader.forget_slowest()

    def _begin(self, mark: WorkerState, duty: Duty, find: Callable[[], Generators]) -> None:
        """Go to `mark`, and prepare to take the later ones."""
        recipe, post = self._recipe, self._post
        if post.unrestored and type(found := find()) is DiscoveredGenerators:
            self._late = LateRestorer(
                recipe, found, post.unrestored, is_mid_epoch=post.is_mid_epoch
            )
            self._witnesses.append(self._late)
        if duty.keys and post.runs_user_code and type(found := find()) is DiscoveredGenerators:
            self._witnesses.append(UnseededGenerators(recipe, found))
        if self.stream is not None:
            self.marker = StreamStateTracker(
                recipe.dataset,
                self.stream,
                self._reader,
                find(),
                is_trainer=post.is_trainer,
                is_persistent=duty.is_persistent,
            )
            self.marker.begin(mark, duty.batch_size, post.unrestored)
            if self.marker.divergence is not None:
                self._witnesses.append(functools.partial(_add, "diverged", self.marker.divergence))
            return
        if mark:
            find().write(mark.get("generators", {}))
            with find().preserved():
                load_datasets(recipe.dataset, mark)
        if not post.is_trainer:
            followed = Generators() if duty.keys else find()
            post.marker = post.marker or WorkerStateTracker(recipe.dataset, followed, mark)
        if mark:
            if not redo_steps(mark, self._fetch_restoring):
                self._witnesses.append(functools.partial(_add, "diverged", "redone"))
            self._empty = False
        if post.marker is not None and post.marker.is_needed:
            self.marker = post.marker

    def _fetch_restoring(self, indices: Any, terms: TaskOptions | None) -> Any:
        if self._late is not None and self._late.saved:
            return self._late.fetch(self._fetch_once, indices, terms)
        return self._fetch_once(indices, terms)

    def _fetch_once(self, indices: Any, terms: TaskOptions | None) -> Any:
        reader, fetch, start = self._reader, self._fetch, perf_counter()
        reader.begin(indices, terms)
        if reader.failed and self._concurrent is None:
            # A plan may read all of a batch at once, fatal samples too.
            fetch = MapFetcher(self._recipe, self._post.pool, reader).fetch
        try:
            return fetch(indices)
        except AllSamplesSkipped:
            self._empty = True
            return None
        finally:
            if reader.seeder is not None:
                reader.seeder.give_back()
            if reader.careful:
                reader.careful -= 1
            self._seconds = perf_counter() - start


class _Once:
    """Calls a function at most once. `functools.cache` takes too long to set up in each epoch."""

    def __init__(self, find: Callable[[], Generators]) -> None:
        self._find = find
        self._found: Generators | None = None

    def __call__(self) -> Generators:
        if self._found is None:
            self._found = self._find()
        return self._found


def _add(key: str, value: Any, report: dict[str, Any]) -> None:
    report[key] = value


def _stream_seeding(
    recipe: FetchSpec, found: Generators, duty: Duty, post: WorkerContext
) -> StreamSeeding | None:
    if duty.keys is None:
        return None
    keys = derive(duty.keys[0], post.worker), duty.keys[1]
    seeding = StreamSeeding(recipe.dataset, found, keys, borrowed=post.is_trainer)
    if duty.ranks > 1 or duty.workers == 1:
        seeding.is_split = duty.ranks > 1
    return seeding
