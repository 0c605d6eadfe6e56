"""The iterator for `num_workers=0`."""

import functools
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from stoker.delivery.pinning import pin
from stoker.fetching import datapipes
from stoker.fetching.shift import Post, Shift, all_generators
from stoker.loader.iterator import Iterator
from stoker.sampling.layout import group_rank_and_world


class DirectIterator(Iterator):
    """Does nothing ahead of `next()`: the model shares the generators and the dataset."""

    def _start(self, loader: DataLoader[Any]) -> None:
        progress = self._begin(loader)
        if loader.timeout != 0:
            raise AssertionError(
                "_SingleProcessDataLoaderIter requires timeout == 0: "
                "a timeout needs num_workers > 0"
            )
        datapipes.shard_pipe(self._dataset, *group_rank_and_world())
        strategy, self._pool = self._supplies.prepare(loader), self._supplies.pool
        generators = functools.partial(all_generators, strategy.recipe)
        post, planned = Post(self._pool, generators, is_trainer=True), None
        if not isinstance(strategy.plan, str):
            planned = functools.partial(strategy.plan.fetcher, self._pool, None)
            if (cache := self._supplies.planner.cache) is not None:
                post.witnesses.append(cache.witness)
        self._shift = Shift(strategy.recipe, planned, progress.duty, post, progress.marks[0])
        progress.marker = self._shift.marker
        # Another rank may be given this one's state, and has to know whether draws matter.
        is_watched = progress.layout.world > 1 and progress.duty.keys is None and not progress.drew
        self._watched = generators() if is_watched else None
        self._count_start()

    def _next(self) -> Any:
        while (made := self._make()) is None:
            pass  # All of it was skipped.
        self._pool.count_batch()
        if self._pin_device is None:
            return made[0]
        start, batch = perf_counter(), pin(made[0], self._pin_device)
        self.progress.tally.delivering += perf_counter() - start
        return batch

    def _make(self) -> tuple[Any] | None:
        progress, shift = self.progress, self._shift
        if progress.pending and not progress.backlog:
            progress.pending.clear()  # As in torch, an interrupted batch is lost to this iterator.
        try:
            ticket = progress.pull()
        except StopIteration:
            progress.finish()
            raise
        before = self._watched and self._watched.read()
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
        return (batch,) if progress.deliver(ticket[0], 0, shift.report(), failed=False) else None
