"""The feed for `num_workers=0`."""

import functools
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker.checkpoint.progress import EpochProgress
from stoker.fetching import datapipes, worker_state
from stoker.fetching.producer import BatchProducer, WorkerContext
from stoker.fetching.stream_tracker import StreamStateTracker
from stoker.fetching.worker_state import WorkerState
from stoker.objects.stateful import has_stateful_dataset
from stoker.randomness.discovered import MAX_CHEAP_GENERATORS
from stoker.randomness.generators import Generators, global_generators
from stoker.runtime.execution_plan import ExecutionPlan
from stoker.runtime.resources import LoaderResources
from stoker.sampling.cursor import IndexBatch
from stoker.sampling.sampler_info import group_rank_and_world


class InlineSource:
    """Makes each batch in the training thread, when it is wanted.

    Only `concurrency` does anything ahead of `next()`: the model shares the generators.
    """

    workers = 0
    #: Why it no longer works.
    stopped: str | None = None

    def __init__(
        self,
        loader: DataLoader[Any],
        supplies: LoaderResources,
        strategy: ExecutionPlan,
        progress: EpochProgress,
    ) -> None:
        if loader.timeout != 0:
            raise AssertionError(
                "_SingleProcessDataLoaderIter requires timeout == 0: "
                "a timeout needs num_workers > 0"
            )
        datapipes.shard_pipe(loader.dataset, *group_rank_and_world())
        self._pool, self._progress = supplies.pool, progress
        self._transfer, self._traps = supplies.transfer_for(loader), supplies.traps
        self._recipe, self._ahead = strategy.recipe, strategy.batches_ahead
        ledger, plan = supplies.ledger, strategy.plan
        find = functools.partial(ledger.all_generators, strategy.recipe)
        self._post = post = WorkerContext(
            self._pool, find, is_trainer=True, unrestored=ledger.unrestored
        )
        self._planned = None
        may_draw = True
        if not isinstance(plan, str):
            self._planned = functools.partial(plan.fetcher, self._pool, None)
            post.runs_user_code = plan.level != "full"
            may_draw = post.runs_user_code or plan.draws
            if (cache := supplies.planner.cache) is not None:
                post.witnesses.append(cache.witness)
        if strategy.concurrency:
            post.runway = supplies.runway_for(strategy)
        #: The generators that are read before each batch, so that it can be begun again.
        self._undoable = Generators()
        if may_draw and progress.duty.keys is None:
            self._undoable = found = find()
            post.generators = lambda: found  # No second search.
        if len(self._undoable) > MAX_CHEAP_GENERATORS:
            self._undoable = global_generators()
            progress.irreversible = "the many generators that the dataset holds"
        if not strategy.recipe.is_stream and has_stateful_dataset(loader.dataset):
            progress.irreversible = "the dataset's own state"
        # Another rank may be given this one's state, and has to know whether draws matter.
        self._is_watched = progress.sampler_info.world > 1 and not progress.drew
        self._open(progress.marks[0])

    def next(self) -> None:
        """Stage the next outcome."""
        progress = self._progress
        try:
            index_batch = self._pull_ahead() if self._ahead else progress.pull()
        except Exception:
            progress.is_feed_changing = False  # The sampler's end, or its own error.
            raise
        progress.before_batch = before = self._undoable.read() if self._undoable else {}
        try:
            batch = self._shift.fetch(index_batch[3], progress.terms(index_batch))
        except StopIteration:
            more = self._shift.report()[2] or {}
            progress.receive(0, more)
            progress.is_feed_changing = False
            self._traps.check_report(more, self._recipe.dataset)
            raise
        except Exception as error:
            self._stage(index_batch, None, error)
        except BaseException:
            self._undoable.write(before)
            raise
        else:
            if self._is_watched and self._undoable.read() != before:
                progress.drew, self._is_watched = True, False
            self._stage(index_batch, batch, None)

    def restart(self) -> None:
        """After an interrupt, go on from the last delivered batch."""
        progress = self._progress
        self._shift.close()
        was_in_batch = progress.before_batch is not None
        self._undoable.write(progress.before_batch or {})
        progress.roll_back()
        self._open(progress.marks[0] if self._recipe.is_stream else {})
        progress.before_batch = None
        progress.is_feed_changing = False
        if was_in_batch and progress.irreversible is not None:
            self._traps.note_irreversible(progress.irreversible)
        self._traps.note_replay(progress, self._recipe.dataset)

    def wind_down(self) -> bool:
        """Whether another feed can take over."""
        return True

    def stop(self, reason: str) -> None:
        self.stopped = reason
        self._shift.close()

    def _open(self, mark: WorkerState) -> None:
        progress = self._progress
        #: The sampler's end or error, which waits for the batches before it.
        self._ending: BaseException | None = None
        self._post.is_mid_epoch = progress.delivered > 0
        self._shift = shift = BatchProducer(
            self._recipe, self._planned, progress.duty, self._post, mark
        )
        if type(shift.marker) is StreamStateTracker:
            if "batches" not in mark:
                progress.marks[0] = worker_state.merged(mark, shift.marker.start_mark())
                progress.received = progress.marks.copy()
            progress.ask_stream = shift.marker.own_states

    def _stage(self, index_batch: IndexBatch, batch: Any, error: Exception | None) -> None:
        progress, report = self._progress, self._shift.report()
        if report[2] is not None:
            progress.receive(0, report[2])
        delivery = progress.prepare(index_batch, 0, report, batch, error)
        self._pool.count_batch()
        if self._transfer is not None and delivery.size is not None:
            start = perf_counter()
            try:
                delivery.batch = self._transfer.deliver(batch)
            except Exception as failure:
                delivery.fail(failure)
            progress.stats.delivering += perf_counter() - start
        progress.staged = delivery
        progress.is_feed_changing = False
        del delivery  # An error's traceback has this frame.
        if report[2] is not None:
            self._traps.check_report(report[2], self._recipe.dataset)

    def _pull_ahead(self) -> IndexBatch:
        progress = self._progress
        try:
            while len(progress.backlog) <= self._ahead and self._ending is None:
                progress.pull_ahead()
        except Exception as ending:
            self._ending = ending.with_traceback(None) if type(ending) is StopIteration else ending
        for index_batch in progress.backlog:
            self._shift.prefetch(index_batch.indices, None)
        if not progress.backlog and self._ending is not None:
            try:
                raise self._ending
            finally:
                self._ending = None
        return progress.pull()
