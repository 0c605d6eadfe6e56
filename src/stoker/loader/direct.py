"""The iterator for `num_workers=0`."""

from typing import Any

from torch.utils.data import DataLoader

from stoker.delivery.pinning import pin
from stoker.fetching import datapipes
from stoker.fetching.fetchers import plain_fetcher
from stoker.loader.iterator import Iterator


class DirectIterator(Iterator):
    """Does nothing ahead of `next()`: the model shares the generators and the dataset."""

    def _start(self, loader: DataLoader[Any]) -> None:
        self._draw_seeds(loader)
        if loader.timeout != 0:
            raise AssertionError(
                "_SingleProcessDataLoaderIter requires timeout == 0: "
                "a timeout needs num_workers > 0"
            )
        datapipes.shard_pipe(self._dataset, *datapipes.rank_and_world())
        strategy, self._pool = self._supplies.prepare(loader), self._supplies.pool
        if isinstance(strategy.plan, str):
            self._fetch = plain_fetcher(strategy.recipe, self._pool)
        else:
            self._fetch = strategy.plan.fetcher(self._pool, None)

    def _next(self) -> Any:
        batch = self._fetch(next(self._cursor))
        self._pool.count_batch()
        return batch if self._pin_device is None else pin(batch, self._pin_device)
