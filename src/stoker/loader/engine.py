"""What a loader keeps from one epoch to the next."""

import weakref
from typing import Any

from torch.utils.data import DataLoader

from stoker.diagnostics.explanation import Explanation
from stoker.diagnostics.stats import Stats
from stoker.loader import checkpoints, strategy
from stoker.loader.direct import DirectIterator
from stoker.loader.iterator import Iterator
from stoker.loader.ledger import Ledger
from stoker.loader.prefetching import PrefetchingIterator
from stoker.loader.supplies import Supplies


class Engine:
    """Runs any of torch's loaders, by the attributes that it has when an iterator starts."""

    def __init__(self, epoch: int = 0) -> None:
        self.ledger = Ledger(epoch)
        self._supplies = Supplies(self.ledger)
        self._iterators: weakref.WeakSet[Iterator] = weakref.WeakSet()

    def iterate(self, loader: DataLoader[Any]) -> Iterator:
        kind = PrefetchingIterator if loader.num_workers else DirectIterator
        iterator = kind(loader, self._supplies)
        self._iterators.add(iterator)
        return iterator

    def explain(self, loader: DataLoader[Any]) -> Explanation:
        return strategy.explain(loader, strategy.choose(loader, self._supplies.planner))

    def stats(self) -> Stats:
        for iterator in self._current():
            iterator.measure_workers()
        progress = self.ledger.progress
        return Stats() if progress is None else progress.tally.stats()

    def load(self, loader: DataLoader[Any], state: object) -> None:
        waiting = [it for it in self._iterators if it.is_reloading or it in self._current()]
        checkpoints.load(loader, self.ledger, state)
        for iterator in waiting:
            iterator.follow_loaded_state(loader)

    def close(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._supplies.free_memory()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.ledger.epochs.counted,)

    def _current(self) -> list[Iterator]:
        return [it for it in self._iterators if it.progress is self.ledger.progress]
