"""The feed for a plan whose batches cost less than handing them to a thread."""

import functools
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker.fetching.shift import Post, Shift
from stoker.loader.progress import Progress
from stoker.loader.strategy import Strategy
from stoker.loader.supplies import Supplies
from stoker.randomness.generators import Generators
from stoker.saving.likeness import Likeness


class Deferred:
    """Pulls indices when torch's workers would be given them, and makes a batch when it is wanted.

    Such a plan is bound and draws nothing, so the moment makes no difference to the batch.
    """

    #: Why it no longer works.
    stopped: str | None = None

    def __init__(
        self, loader: DataLoader[Any], supplies: Supplies, strategy: Strategy, progress: Progress
    ) -> None:
        assert not isinstance(strategy.plan, str)
        self.workers, self._pool, self._traps = loader.num_workers, supplies.pool, supplies.traps
        self._window = loader.num_workers * (loader.prefetch_factor or 0)
        self._dataset = loader.dataset
        self._likeness = Likeness(loader.dataset) if loader.persistent_workers else None
        planned = functools.partial(strategy.plan.bound().fetcher, self._pool, torch.Generator())
        self._shift = Shift(
            strategy.recipe, planned, progress.duty, Post(self._pool, Generators), {}
        )
        supplies.ledger.reopen(progress, loader)
        self._begin(progress)

    def next_epoch(self, progress: Progress) -> None:
        self._shift.next_epoch()
        self._begin(progress)
        if self._likeness is not None:
            self._traps.check_change(self._likeness.difference(self._dataset))

    def next(self) -> Any:
        progress = self._progress
        while progress.backlog:
            ticket = progress.backlog[0]
            try:
                batch = self._fetch(ticket[3], progress.terms(ticket))
            except Exception:
                self._deliver(failed=True)
                raise
            if self._deliver(failed=False):
                return batch
        progress.finish()
        raise StopIteration

    def wind_down(self) -> bool:
        """Whether another feed can take over."""
        return True

    def stop(self, reason: str) -> None:
        self.stopped = reason

    def _begin(self, progress: Progress) -> None:
        self._progress = progress
        for _ in range(self._window - len(progress.backlog)):
            self._pull()

    def _fetch(self, indices: Any, terms: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            return self._shift.fetch(indices, terms)
        with torch.inference_mode(False):  # A worker's batch could be trained on.
            return self._shift.fetch(indices, terms)

    def _deliver(self, *, failed: bool) -> bool:
        progress = self._progress
        number = progress.backlog.popleft()[0]
        self._pool.count_batch()
        try:
            return progress.deliver(
                number, number % self.workers, self._shift.report(), failed=failed
            )
        finally:
            self._pull()

    def _pull(self) -> None:
        try:
            self._progress.pull_ahead()
        except StopIteration:
            return
