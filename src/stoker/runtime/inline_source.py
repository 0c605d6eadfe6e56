"""`InlineSource`, the batch source for `num_workers=0`."""

import functools
from time import perf_counter

from stoker._types import Batch
from stoker.checkpoint.progress import EpochProgress
from stoker.fetching import datapipes, worker_state
from stoker.fetching.producer import WorkerContext
from stoker.fetching.report import BASICS_ONLY
from stoker.fetching.stream_tracker import StreamStateTracker
from stoker.fetching.worker_state import WorkerState
from stoker.objects.stateful import has_stateful_dataset
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS
from stoker.randomness.generators import Generators, RepeatedReads, global_generators
from stoker.runtime.batch_source import BatchSource
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.producer_factory import make_producer
from stoker.runtime.resources import LoaderResources
from stoker.sampling.cursor import IndexBatch
from stoker.sampling.sampler_info import group_rank_and_world


class InlineSource(BatchSource):
    """Makes each batch in the training loop's thread, when it is wanted.

    Only `concurrency=` does anything ahead of `next()`, because the model shares the generators.
    """

    def __init__(
        self, execution: ExecutionPlan, resources: LoaderResources, progress: EpochProgress
    ) -> None:
        config = execution.config
        if config.timeout != 0:
            raise AssertionError(
                "_SingleProcessDataLoaderIter requires timeout == 0: "
                "a timeout needs num_workers > 0"
            )
        datapipes.shard_pipe(config.dataset, *group_rank_and_world())
        self._execution = execution
        self._dataset = config.dataset
        self._batches_ahead = execution.batches_ahead
        self._progress = progress
        self._pool = resources.pool
        self._checks = resources.checks
        self._transfer = resources.transfer_for(execution)
        self._context = WorkerContext(
            self._pool,
            functools.partial(resources.epochs.all_generators, config),
            is_main_thread=True,
            call_pool=resources.call_pool_for(execution) if execution.concurrency else None,
            unrestored=resources.epochs.unrestored,
        )

        #: The generators that are read before each batch, so that it can be begun again.
        self._undoable = Generators()
        plan = execution.compiled
        may_draw = plan is None or plan.level != "full" or plan.draws
        #: Whether it goes by a recent search, which found no generator in the dataset.
        self._has_skipped_search = False
        # Another rank may be given this one's state, and has to know whether draws matter.
        self._watches_draws = progress.sampler_info.world_size > 1 and not progress.has_drawn
        if may_draw and progress.config.seed_keys is None:
            self._has_skipped_search = resources.epochs.holds_no_generator(config)
            if self._has_skipped_search and not self._watches_draws:
                self._undoable = global_generators()
            else:
                found = self._context.find_generators()
                self._undoable = found
                self._context.find_generators = lambda: found  # No second search.
        if len(self._undoable) > MAX_CHEAP_GENERATORS:
            self._undoable = global_generators()
            progress.irreversible = "the many generators that the dataset holds"
        if not config.is_stream and has_stateful_dataset(config.dataset):
            progress.irreversible = "the dataset's own state"
        self._read_generators = RepeatedReads(self._undoable).read if self._undoable else dict
        self._open(progress.delivered_states[0])

    def stage_next(self) -> None:
        progress = self._progress
        try:
            index_batch = self._pull_with_prefetch() if self._batches_ahead else progress.pull()
        except Exception:
            progress.is_source_changing = False  # The sampler's end, or its own error.
            raise
        before = self._read_generators()
        progress.before_batch = before
        try:
            batch = self._producer.fetch(index_batch.indices, progress.task_options(index_batch))
        except StopIteration:
            report = self._producer.report()
            progress.receive(0, report)
            progress.is_source_changing = False
            self._checks.check_report(report, self._dataset)
            raise
        except Exception as error:
            self._stage(index_batch, None, error)
        except BaseException:
            self._undoable.write(before)
            self._search_if_skipped()
            raise
        else:
            if self._watches_draws and self._read_generators() != before:
                progress.has_drawn = True
                self._watches_draws = False
            self._stage(index_batch, batch, None)

    def restart(self) -> None:
        progress = self._progress
        self._producer.close()
        was_in_batch = progress.before_batch is not None
        self._undoable.write(progress.before_batch or {})
        progress.roll_back()
        self._open(progress.delivered_states[0] if self._execution.config.is_stream else {})
        progress.before_batch = None
        progress.is_source_changing = False
        self._search_if_skipped()
        if was_in_batch and progress.irreversible is not None:
            self._checks.warn_interrupted_batch(progress.irreversible)
        self._checks.check_replay(progress, self._dataset)

    def _search_if_skipped(self) -> None:
        if self._has_skipped_search and len(self._context.find_generators()) > len(self._undoable):
            self._progress.irreversible = "a generator that the dataset has just been given"

    def stop(self, reason: str) -> None:
        self.stopped = reason
        self._producer.close()

    def _open(self, state: WorkerState) -> None:
        progress = self._progress
        #: The sampler's end or error, which waits for the batches before it.
        self._sampler_end: BaseException | None = None
        self._producer = make_producer(
            self._execution.fetch_spec,
            progress.worker_config(),
            self._context,
            state,
            plan=self._execution.compiled,
            cache=self._execution.cache,
        )
        if type(tracker := self._producer.tracker) is StreamStateTracker:
            if "batches" not in state:
                progress.set_worker_states([worker_state.merged(state, tracker.initial_state())])
            progress.read_stream_state = tracker.own_states

    def _stage(self, index_batch: IndexBatch, batch: Batch, error: Exception | None) -> None:
        progress = self._progress
        report = self._producer.report()
        if has_more := len(report) > BASICS_ONLY:
            progress.receive(0, report)
        delivery = progress.prepare(index_batch, 0, report, batch, error)
        self._pool.count_batch()
        if self._transfer is not None and delivery.size is not None:
            start = perf_counter()
            try:
                delivery.batch = self._transfer.deliver(batch)
            except Exception as failure:
                delivery.fail(failure)
            progress.stats.deliver_seconds += perf_counter() - start
        progress.staged = delivery
        progress.is_source_changing = False
        del delivery  # An error's traceback has this frame.
        if has_more:
            self._checks.check_report(report, self._dataset)

    def _pull_with_prefetch(self) -> IndexBatch:
        """Returns the next batch's indices, after announcing the following ones to the producer."""
        progress = self._progress
        try:
            while len(progress.backlog) <= self._batches_ahead and self._sampler_end is None:
                progress.pull_ahead()
        except Exception as end:
            self._sampler_end = end.with_traceback(None) if type(end) is StopIteration else end
        for index_batch in progress.backlog:
            self._producer.prefetch(index_batch.indices, None)
        if not progress.backlog and self._sampler_end is not None:
            try:
                raise self._sampler_end
            finally:
                self._sampler_end = None
        return progress.pull()
