"""The plain fetchers, which call a dataset exactly as torch does."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from stoker.fetching.collation import Collate, Collator, bind
from stoker.fetching.staging import Column, fetch_staged
from stoker.sampling.cursor import as_torch_gives
from stoker.transport.pool import Pool

#: Turns a cursor's item into a batch. `StopIteration` means that a stream has ended.
Fetcher = Callable[[Any], Any]


@dataclass(frozen=True)
class Recipe:
    """The loader's options that decide what a batch holds."""

    dataset: Any
    collate_fn: Collate
    batched: bool
    drop_last: bool
    #: Collate as torch does in a worker, although this is the training process.
    as_worker: bool = False

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)


def plain_fetcher(recipe: Recipe, pool: Pool) -> Fetcher:
    """A fetcher for one epoch."""
    return (StreamFetcher if recipe.is_stream else MapFetcher)(recipe, pool).fetch


def stop_iteration_error(dataset: Any) -> RuntimeError:
    return RuntimeError(
        f"{type(dataset).__name__} or its collate_fn raised StopIteration, which would end the "
        "epoch early and silently. Catch it where next() is called."
    )


class MapFetcher:
    def __init__(self, recipe: Recipe, pool: Pool) -> None:
        self._dataset = recipe.dataset
        self._batched = recipe.batched
        self._collate = bind(recipe.collate_fn, pool, as_worker=recipe.as_worker)
        self._pool = pool
        #: Batches to go before samples are looked at again for leaves worth staging.
        self._unstaged = 0

    def fetch(self, indices: Any) -> Any:
        dataset, indices = self._dataset, as_torch_gives(indices)
        try:
            if not self._batched:
                samples = dataset[indices]
            elif getattr(dataset, "__getitems__", None):
                samples = dataset.__getitems__(indices)
            elif self._unstaged or type(indices) is not list or len(indices) < 2:
                self._unstaged = max(self._unstaged - 1, 0)
                samples = [dataset[index] for index in indices]
            else:
                return self._fetch_staged(indices)
            return self._collate(samples)
        except StopIteration as error:
            raise stop_iteration_error(dataset) from error

    def _fetch_staged(self, indices: list[Any]) -> Any:
        collate, columns = self._collate, list[Column]()
        if isinstance(collate, Collator):
            samples = fetch_staged(self._dataset, indices, self._pool, columns)
        else:
            samples = [self._dataset[index] for index in indices]
        if not columns:
            self._unstaged = 16
            return collate(samples)
        assert isinstance(collate, Collator)
        collate.stacker.ready = [(column.batch, column.rows) for column in columns]
        try:
            return collate(samples)
        finally:
            collate.stacker.ready = []


class StreamFetcher:
    def __init__(self, recipe: Recipe, pool: Pool) -> None:
        self._recipe = recipe
        self._collate = bind(recipe.collate_fn, pool)
        self._samples = iter(recipe.dataset)
        self._ended = False

    def fetch(self, indices: Any) -> Any:
        if not self._recipe.batched:
            return self._finish(next(self._samples))
        if self._ended:
            raise StopIteration
        # Not islice, which calls iter() on the iterator: that restarts one whose __iter__ resets.
        samples = list(map(next, itertools.repeat(self._samples, len(indices))))
        self._ended = len(samples) < len(indices)
        if not samples or (self._ended and self._recipe.drop_last):
            raise StopIteration
        return self._finish(samples)

    def _finish(self, samples: Any) -> Any:
        try:
            return self._collate(samples)
        except StopIteration as error:
            raise stop_iteration_error(self._recipe.dataset) from error
