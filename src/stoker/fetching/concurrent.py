"""`ConcurrentFetcher`, for `concurrency=` and for an `async def __getitem__`."""

import math
import threading

from torch.utils.data import get_worker_info

from stoker._types import Batch, Index, Indices, Sample
from stoker.fetching.call_pool import CallPool, PendingSample
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import MapFetcher
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.randomness.generators import Generators, GeneratorStates
from stoker.sampling.cursor import to_user_indices
from stoker.transport.pool import Pool


class ConcurrentFetcher(MapFetcher):
    """Starts all of a batch's samples together, and those of the batches known to follow."""

    def __init__(
        self,
        spec: FetchSpec,
        pool: Pool,
        loop: SampleLoop,
        call_pool: CallPool,
        generators: Generators,
    ) -> None:
        super().__init__(spec, pool, loop)
        self._call_pool = call_pool
        self._generators = generators
        #: The announced indices and their samples, by the indices' `id`. They are started only
        #: inside `fetch`, where their draws can be told from the model's.
        self._upcoming: dict[int, tuple[Indices, list[PendingSample]]] = {}
        self._lock = threading.Lock()
        self._is_waiting = False
        #: Whether the dataset has drawn while samples were in flight.
        self.has_drawn = False
        #: In a worker nothing else draws between two batches, so that time is watched too.
        self._is_in_worker = get_worker_info() is not None
        self._states_after_batch: GeneratorStates | None = None

    def prefetch(self, indices: Indices) -> None:
        """Announces indices that `fetch` will be given later."""
        if self._call_pool.width > 1 and not self._loop.isolated_batches:
            with self._lock:
                self._upcoming.setdefault(id(indices), (indices, []))
                if self._is_waiting:
                    self._submit_upcoming()

    def fetch(self, indices: Indices) -> Batch:
        loop = self._loop
        if loop.isolated_batches or self._call_pool.width == 1 or loop.failed:
            one = FunctionDataset(
                lambda index: self._call_pool.submit(self._dataset, index).result().sample
            )
            return self._finish(loop.each(one, self._index_list(indices)))
        before = None if self.has_drawn else self._states_after_batch or self._generators.read()
        with self._lock:
            _, pending = self._upcoming.pop(id(indices), (None, []))
            pending = pending or self._submit(indices)
            self._submit_upcoming()
            self._is_waiting = True
        try:
            samples = self._wait_for(pending)
        finally:
            self._is_waiting = False
            _cancel(pending)
            self.has_drawn = self.has_drawn or self._generators.read() != before
            self._states_after_batch = None
        batch = self._finish(samples)
        if self._is_in_worker and not self.has_drawn:
            self._states_after_batch = self._generators.read()
        return batch

    def close(self) -> None:
        """Cancels the samples of the announced batches."""
        for _, pending in self._upcoming.values():
            _cancel(pending)
        self._upcoming.clear()

    def __del__(self) -> None:
        self.close()

    def _index_list(self, indices: Indices) -> list[Index]:
        return list(to_user_indices(indices)) if self._batched else [indices]

    def _submit(self, indices: Indices) -> list[PendingSample]:
        return [self._call_pool.submit(self._dataset, index) for index in self._index_list(indices)]

    def _submit_upcoming(self) -> None:
        for indices, pending in self._upcoming.values():
            if not pending:
                pending += self._submit(indices)

    def _wait_for(self, pending: list[PendingSample]) -> list[Sample]:
        loop = self._loop
        # Seeding would move the generators under other samples, and waiting is not their time.
        seeds = loop.seeds
        floor = loop.slow_floor
        loop.seeds = None
        loop.slow_floor = math.inf
        try:
            results = loop.each(FunctionDataset(PendingSample.result), pending)
        finally:
            loop.seeds = seeds
            loop.slow_floor = floor
        for position, result in enumerate(results):
            if result is not None and result.seconds > loop.slow_floor:
                loop.note_slow(position, result.seconds)
        return [result and result.sample for result in results]


def _cancel(pending: list[PendingSample]) -> None:
    for sample in pending:
        sample.cancel()
