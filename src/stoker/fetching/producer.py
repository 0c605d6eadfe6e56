"""`BatchProducer`, which makes one worker's batches in an epoch and reports on each."""

import functools
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from stoker._types import Batch, Indices
from stoker.fetching.call_pool import CallPool
from stoker.fetching.concurrent import ConcurrentFetcher
from stoker.fetching.config import EpochConfig, FetchSpec, SeedKeys, TaskOptions
from stoker.fetching.fetchers import Fetcher, MapFetcher
from stoker.fetching.late_generators import LateRestorer, UnseededGenerators
from stoker.fetching.report import Divergence, ReportHook, WorkerReport
from stoker.fetching.sample_loop import AllSamplesSkipped, SampleLoop
from stoker.fetching.state_tracker import WorkerStateTracker, redo_steps
from stoker.fetching.stream_seeding import StreamSeeding
from stoker.fetching.stream_tracker import StreamStateTracker
from stoker.fetching.streams import StreamFetcher
from stoker.fetching.worker_state import WorkerState, load_datasets
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.randomness.seeding import Seeder
from stoker.randomness.seeds import derive
from stoker.transport.pool import Pool


@dataclass
class WorkerContext:
    """What a producer needs from the thread or the process that it runs in."""

    pool: Pool
    #: Finds every generator that the samples may draw from.
    find_generators: Callable[[], Generators]
    worker: int = 0
    #: Whether this is the training loop's thread, which uses the same generators.
    is_main_thread: bool = False
    #: Its first item shows the position of the sample that is being made.
    status: MutableSequence[int] | None = None
    #: Set if samples are read concurrently.
    call_pool: CallPool | None = None
    #: How many batches are read one sample at a time, so that a crash shows its cause.
    isolated_batches: int = 0
    #: The saved states of the dataset's generators, until a batch has shown that they exist.
    unrestored: GeneratorStates = field(default_factory=dict)
    #: A persistent worker's tracker from its last epoch. The producer sets it for the next.
    tracker: WorkerStateTracker | None = None
    report_hooks: list[ReportHook] = field(default_factory=list)


class CompiledFetcher(NamedTuple):
    """What a producer needs of a compiled plan."""

    make: Callable[[SampleLoop], Fetcher]
    #: If not, no new generator can appear.
    runs_user_code: bool


class BatchProducer:
    """Makes one worker's batches in an epoch, beginning at `state`."""

    def __init__(
        self,
        spec: FetchSpec,
        epoch: EpochConfig,
        context: WorkerContext,
        state: WorkerState,
        compiled: CompiledFetcher | None,
    ) -> None:
        self._spec = spec
        self._context = context
        self._has_plan = compiled is not None
        self._report_hooks = context.report_hooks.copy()
        #: If set, it makes each call of a fetcher, in the context that the user's code needs.
        self.around_user_code: Callable[[Fetcher, Indices], Batch] | None = None
        find = _Once(context.find_generators)
        seeding = _stream_seeding(spec, find(), epoch, context) if spec.is_stream else None
        seeder = None if epoch.seed_keys is None else Seeder(find, borrowed=context.is_main_thread)
        loop = SampleLoop(
            spec.dataset,
            batched=spec.batched,
            skip_errors=epoch.skip_errors,
            seeder=seeder if seeding is None else seeding.seeder,
            status=context.status,
        )
        loop.isolated_batches = context.isolated_batches
        self._loop = loop

        self.stream: StreamFetcher | None = None
        self._concurrent: ConcurrentFetcher | None = None
        if spec.is_stream:
            self.stream = StreamFetcher(spec, context.pool, loop, find(), seeding)
            self._fetch: Fetcher = self.stream.fetch
        elif (call_pool := context.call_pool) is not None:
            self._concurrent = ConcurrentFetcher(spec, context.pool, loop, call_pool, find())
            self._fetch = self._concurrent.fetch
        elif compiled is not None:
            self._fetch = compiled.make(loop)
        else:
            self._fetch = MapFetcher(spec, context.pool, loop).fetch

        self._seconds = 0.0
        self._is_empty = False
        self._late_restorer: LateRestorer | None = None
        self.tracker: WorkerStateTracker | StreamStateTracker | None = None
        self._watch_late_generators(epoch, find, compiled is None or compiled.runs_user_code)
        if self.stream is not None:
            self._begin_stream(self.stream, state, epoch, find())
        else:
            self._begin_map_style(state, epoch, find)
        self._reports_more = bool(self.tracker or self._report_hooks or context.call_pool)

    def fetch(self, indices: Indices, options: TaskOptions | None) -> Batch:
        """Returns a task's batch. Call `report` next, whether or not this raises."""
        if (tracker := self.tracker) is None and self._late_restorer is None:
            return self._fetch_once(indices, options)
        if tracker is not None:
            tracker.before_batch(indices, options)
        batch = self._fetch_restoring(indices, options)
        if tracker is not None and not self._is_empty:
            tracker.after_batch(batch)
        return batch

    def prefetch(self, indices: Indices, options: TaskOptions | None) -> None:
        """Announces a later task, whose samples may then be started under `concurrency=`."""
        if self._concurrent is not None and not (options and options["fatal_positions"]):
            if self.around_user_code is None:
                self._concurrent.prefetch(indices)
            else:
                self.around_user_code(self._concurrent.prefetch, indices)

    def add_report_hook(self, hook: ReportHook) -> None:
        """Has `hook` add to every later report."""
        self._report_hooks.append(hook)
        self._reports_more = True

    def report(self) -> WorkerReport:
        """Returns the report on the last `fetch`."""
        loop = self._loop
        report: WorkerReport = {
            "seconds": self._seconds,
            "collate_seconds": loop.collate_seconds,
            "is_compiled": self._has_plan and not loop.fallback,
        }
        if not (self._reports_more or loop.slow or loop.failed or loop.fallback):
            return report
        if loop.fallback and self._has_plan:
            report["fallback"] = loop.fallback
        if loop.slow:
            report["slow"] = loop.slow
        if loop.failed:
            report["skipped"] = sorted(loop.failed.items())
            report["is_empty"] = self._is_empty
            loop.failed = {}
            self._is_empty = False
        if self.stream is not None:
            report["indices"] = loop.indices
        if self.tracker is not None and (changes := self.tracker.take_changes(self._seconds)):
            report["state_changes"] = changes
        if self._concurrent is not None and self._concurrent.has_drawn:
            report["has_concurrent_draws"] = True
        for hook in self._report_hooks:
            hook(report)
        return report

    def next_epoch(self) -> None:
        """Begins another epoch of a compiled plan that stands in for a persistent worker."""
        self._loop.forget_slowest()

    def close(self) -> None:
        """Restores the generators that an interrupted batch had seeded, and cancels any reads."""
        if self._loop.seeder is not None:
            self._loop.seeder.restore()
        if self._concurrent is not None:
            self._concurrent.close()

    def _watch_late_generators(
        self, epoch: EpochConfig, find: Callable[[], Generators], runs_user_code: bool
    ) -> None:
        """Prepares to restore, or to warn of, the generators that are made only at first use."""
        unrestored = self._context.unrestored
        if unrestored and type(found := find()) is DiscoveredGenerators:
            self._late_restorer = LateRestorer(
                self._spec, found, unrestored, is_mid_epoch=epoch.is_mid_epoch
            )
            self._report_hooks.append(self._late_restorer)
        if epoch.seed_keys and runs_user_code and type(found := find()) is DiscoveredGenerators:
            self._report_hooks.append(UnseededGenerators(self._spec, found))

    def _begin_stream(
        self, stream: StreamFetcher, state: WorkerState, epoch: EpochConfig, generators: Generators
    ) -> None:
        self.tracker = StreamStateTracker(
            self._spec.dataset,
            stream,
            self._loop,
            generators,
            is_main_thread=self._context.is_main_thread,
            is_persistent=epoch.is_persistent,
        )
        self.tracker.begin(state, epoch.batch_size, self._context.unrestored)
        if self.tracker.divergence is not None:
            self._report_hooks.append(functools.partial(_add_divergence, self.tracker.divergence))

    def _begin_map_style(
        self, state: WorkerState, epoch: EpochConfig, find: Callable[[], Generators]
    ) -> None:
        dataset = self._spec.dataset
        context = self._context
        if state:
            find().write(state.get("generators", {}))
            with find().preserved():
                load_datasets(dataset, state)
        if not context.is_main_thread:  # There, the state is read only when it is saved.
            tracked = Generators() if epoch.seed_keys else find()
            context.tracker = context.tracker or WorkerStateTracker(dataset, tracked, state)
        if state:
            if not redo_steps(state, self._fetch_restoring):
                self._report_hooks.append(functools.partial(_add_divergence, "redone"))
            self._is_empty = False
        if context.tracker is not None and context.tracker.is_needed:
            self.tracker = context.tracker

    def _fetch_restoring(self, indices: Indices, options: TaskOptions | None) -> Batch:
        if self._late_restorer is not None and self._late_restorer.saved:
            return self._late_restorer.fetch(self._fetch_once, indices, options)
        return self._fetch_once(indices, options)

    def _fetch_once(self, indices: Indices, options: TaskOptions | None) -> Batch:
        loop = self._loop
        fetch = self._fetch
        start = perf_counter()
        loop.begin(indices, options)
        if loop.failed and self._concurrent is None:
            # A plan may read all of a batch at once, fatal samples too.
            loop.fallback = "one of its samples has killed a worker"
            fetch = MapFetcher(self._spec, self._context.pool, loop).fetch
        try:
            if self.around_user_code is None:
                return fetch(indices)
            return self.around_user_code(fetch, indices)
        except AllSamplesSkipped:
            self._is_empty = True
            return None
        finally:
            if loop.seeder is not None:
                loop.seeder.restore()
            if loop.isolated_batches:
                loop.isolated_batches -= 1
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


def _add_divergence(divergence: Divergence, report: WorkerReport) -> None:
    report["divergence"] = divergence


def _stream_seeding(
    spec: FetchSpec, generators: Generators, epoch: EpochConfig, context: WorkerContext
) -> StreamSeeding | None:
    if epoch.seed_keys is None:
        return None
    keys = SeedKeys(derive(epoch.seed_keys.own, context.worker), epoch.seed_keys.shared)
    seeding = StreamSeeding(spec.dataset, generators, keys, borrowed=context.is_main_thread)
    if epoch.world_size > 1 or epoch.num_workers == 1:
        seeding.is_split = epoch.world_size > 1
    return seeding
