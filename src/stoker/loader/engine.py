"""What a loader keeps from one epoch to the next."""

import weakref
from typing import Any

from torch.utils.data import DataLoader

from stoker.diagnostics.explanation import Explanation
from stoker.loader import strategy
from stoker.loader.direct import DirectIterator
from stoker.loader.iterator import Iterator, Supplies
from stoker.loader.prefetching import PrefetchingIterator


class Engine:
    """Runs any of torch's loaders, by the attributes that it has when an iterator starts."""

    def __init__(self) -> None:
        self._supplies = Supplies()
        self._iterators: weakref.WeakSet[Iterator] = weakref.WeakSet()

    def iterate(self, loader: DataLoader[Any]) -> Iterator:
        kind = PrefetchingIterator if loader.num_workers else DirectIterator
        iterator = kind(loader, self._supplies)
        self._iterators.add(iterator)
        return iterator

    def explain(self, loader: DataLoader[Any]) -> Explanation:
        return strategy.explain(loader, strategy.choose(loader, self._supplies.planner))

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._supplies.planner.cache = None
        self._supplies.pool.disown()
        self._supplies.reserve.disown()
        self._supplies = Supplies()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()
