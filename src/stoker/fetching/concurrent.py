"""The fetcher for `concurrency=`, and for an `async def __getitem__`."""

import math
import threading
from typing import Any

from torch.utils.data import get_worker_info

from stoker.fetching.call_pool import CallPool, PendingSample
from stoker.fetching.fetchers import FetchSpec, MapFetcher
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.randomness.generators import Generators, States
from stoker.sampling.cursor import to_user_indices
from stoker.transport.pool import Pool


class ConcurrentFetcher(MapFetcher):
    """Launches a batch's samples together, and those of the batches that are known to follow."""

    def __init__(
        self,
        recipe: FetchSpec,
        pool: Pool,
        reader: SampleLoop,
        runway: CallPool,
        generators: Generators,
    ) -> None:
        super().__init__(recipe, pool, reader)
        self._runway, self._generators = runway, generators
        #: By the `id` of their indices, which are kept too. They are launched only inside
        #: `fetch`, where their draws can be told from the model's.
        self._coming: dict[int, tuple[Any, list[PendingSample]]] = {}
        self._lock, self._is_waiting = threading.Lock(), False
        #: Whether the dataset has drawn while samples were in flight.
        self.drew = False
        #: In a worker nothing else draws between two batches, so that time is watched too.
        self._is_alone = get_worker_info() is not None
        self._after: States | None = None

    def prefetch(self, indices: Any) -> None:
        if self._runway.width > 1 and not self._reader.careful:
            with self._lock:
                self._coming.setdefault(id(indices), (indices, []))
                if self._is_waiting:
                    self._launch_coming()

    def fetch(self, indices: Any) -> Any:
        reader = self._reader
        if reader.careful or self._runway.width == 1 or reader.failed:
            one = FunctionDataset(
                lambda index: self._runway.launch(self._dataset, index).result()[0]
            )
            return self._finish(reader.each(one, self._listed(indices)))
        before = None if self.drew else self._after or self._generators.read()
        with self._lock:
            _, flights = self._coming.pop(id(indices), (None, []))
            flights = flights or self._launch(indices)
            self._launch_coming()
            self._is_waiting = True
        try:
            samples = self._land(flights)
        finally:
            self._is_waiting = False
            _cancel(flights)
            self.drew = self.drew or self._generators.read() != before
            self._after = None
        batch = self._finish(samples)
        if self._is_alone and not self.drew:
            self._after = self._generators.read()
        return batch

    def close(self) -> None:
        for _, flights in self._coming.values():
            _cancel(flights)
        self._coming.clear()

    def __del__(self) -> None:
        self.close()

    def _listed(self, indices: Any) -> list[Any]:
        return list(to_user_indices(indices)) if self._batched else [indices]

    def _launch(self, indices: Any) -> list[PendingSample]:
        return [self._runway.launch(self._dataset, index) for index in self._listed(indices)]

    def _launch_coming(self) -> None:
        for indices, flights in self._coming.values():
            if not flights:
                flights += self._launch(indices)

    def _land(self, flights: list[PendingSample]) -> list[Any]:
        reader = self._reader
        # Seeding would move the generators under other samples, and waiting is not their time.
        seeds, floor = reader.seeds, reader.slow_floor
        reader.seeds, reader.slow_floor = None, math.inf
        try:
            landed = reader.each(FunctionDataset(PendingSample.result), flights)
        finally:
            reader.seeds, reader.slow_floor = seeds, floor
        for place, pair in enumerate(landed):
            if pair is not None and pair[1] > reader.slow_floor:
                reader.note_slow(place, pair[1])
        return [pair and pair[0] for pair in landed]


def _cancel(flights: list[PendingSample]) -> None:
    for flight in flights:
        flight.cancel()
