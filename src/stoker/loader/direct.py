"""The feed for `num_workers=0`."""

import functools
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker.fetching import datapipes
from stoker.fetching.shift import Post, Shift, all_generators
from stoker.loader.progress import Progress
from stoker.loader.strategy import Strategy
from stoker.loader.supplies import Supplies
from stoker.sampling.cursor import Ticket
from stoker.sampling.layout import group_rank_and_world


class Direct:
    """Only `concurrency` does anything ahead of `next()`: the model shares the generators."""

    workers = 0
    #: Why it no longer works.
    stopped: str | None = None

    def __init__(
        self, loader: DataLoader[Any], supplies: Supplies, strategy: Strategy, progress: Progress
    ) -> None:
        if loader.timeout != 0:
            raise AssertionError(
                "_SingleProcessDataLoaderIter requires timeout == 0: "
                "a timeout needs num_workers > 0"
            )
        datapipes.shard_pipe(loader.dataset, *group_rank_and_world())
        self._pool, self._progress = supplies.pool, progress
        self._courier, self._traps = supplies.courier_for(loader), supplies.traps
        generators = functools.partial(all_generators, strategy.recipe)
        post, planned = Post(self._pool, generators, is_trainer=True), None
        if not isinstance(strategy.plan, str):
            planned = functools.partial(strategy.plan.fetcher, self._pool, None)
            if (cache := supplies.planner.cache) is not None:
                post.witnesses.append(cache.witness)
        if strategy.concurrency:
            post.runway = supplies.runway_for(strategy)
        self._ahead = strategy.batches_ahead
        self._shift = Shift(strategy.recipe, planned, progress.duty, post, progress.marks[0])
        progress.marker = self._shift.marker
        # Another rank may be given this one's state, and has to know whether draws matter.
        is_watched = progress.layout.world > 1 and progress.duty.keys is None and not progress.drew
        self._watched = generators() if is_watched else None
        self._in_hand: int | None = None
        #: The sampler's end or error, which waits for the batches before it.
        self._ending: BaseException | None = None

    def next(self) -> Any:
        while (made := self._make()) is None:
            pass  # All of it was skipped.
        self._pool.count_batch()
        if self._courier is None:
            return made[0]
        start, batch = perf_counter(), self._courier.deliver(made[0])
        self._progress.tally.delivering += perf_counter() - start
        return batch

    def wind_down(self) -> bool:
        """Whether another feed can take over."""
        return True

    def stop(self, reason: str) -> None:
        self.stopped = reason
        self._shift.close()

    def _make(self) -> tuple[Any] | None:
        progress, shift = self._progress, self._shift
        if self._in_hand is not None:  # As in torch, an interrupted batch is lost to its iterator.
            progress.pending.pop(self._in_hand, None)
        try:
            ticket = self._pull_ahead() if self._ahead else progress.pull()
            self._in_hand, before = ticket[0], self._watched and self._watched.read()
        except StopIteration:
            progress.finish()
            raise
        try:
            batch = shift.fetch(ticket[3], progress.terms(ticket))
        except StopIteration:
            progress.finish()
            raise
        except Exception:
            progress.deliver(ticket[0], 0, shift.report(), failed=True)
            raise
        if self._watched and self._watched.read() != before:
            progress.drew, self._watched = True, None
        report, self._in_hand = shift.report(), None
        if report[2] is not None:
            self._traps.check_report(report[2], None)
        return (batch,) if progress.deliver(ticket[0], 0, report, failed=False) else None

    def _pull_ahead(self) -> Ticket:
        progress = self._progress
        try:
            while len(progress.backlog) <= self._ahead and self._ending is None:
                progress.pull_ahead()
        except Exception as ending:
            self._ending = ending.with_traceback(None) if type(ending) is StopIteration else ending
        for ticket in progress.backlog:
            self._shift.foresee(ticket.indices, None)
        if not progress.backlog and self._ending is not None:
            try:
                raise self._ending
            finally:
                self._ending = None
        return progress.pull()
