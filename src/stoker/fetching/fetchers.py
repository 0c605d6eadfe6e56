"""`MapFetcher`, which calls a map-style dataset exactly as torch does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import Dataset, StackDataset, Subset

from stoker._types import Batch, Indices, Sample, UserDataset
from stoker.fetching import error_context
from stoker.fetching.call_pool import reads_whole_batches
from stoker.fetching.collation import Collator, bind
from stoker.fetching.config import FetchSpec
from stoker.fetching.eager_stacker import EagerStacker
from stoker.fetching.sample_loop import AllSamplesSkipped, FunctionDataset, SampleLoop
from stoker.objects.datasets import children, stacked_sample
from stoker.randomness.generators import global_generators
from stoker.randomness.seeds import SeedDomain
from stoker.sampling.cursor import to_user_indices
from stoker.transport.pool import Pool

#: Turns a task's indices into a batch. `StopIteration` means that a stream has ended.
Fetcher = Callable[[Indices], Batch]


@dataclass
class GetitemsResult:
    """What a `__getitems__` of the user's returned, for the samples that were not skipped."""

    samples: Any
    skipped: frozenset[int]


class SampleLocations(NamedTuple):
    """Something to index, and an index into it for each of a batch's samples."""

    source: UserDataset
    items: Indices


class MapFetcher:
    """Makes one epoch's batches of a map-style dataset, by running the dataset's own code."""

    def __init__(self, spec: FetchSpec, pool: Pool, loop: SampleLoop) -> None:
        self._dataset = spec.dataset
        self._batched = spec.batched
        self._collate = bind(spec.collate_fn, pool, as_worker=spec.as_worker)
        self._pool = pool
        self._loop = loop
        #: How many batches pass before samples are checked again for leaves to stack eagerly.
        self._batches_until_retry = 0

    def fetch(self, indices: Indices) -> Batch:
        """Returns the batch for these indices."""
        dataset = self._dataset
        indices = to_user_indices(indices)
        loop = self._loop
        if not self._batched:
            return self._finish(loop.each(dataset, [indices]))
        if (
            type(indices) is not list
            and not hasattr(indices, "__len__")
            and not reads_whole_batches(dataset)
        ):
            indices = list(indices)
            loop.indices = indices
        found = self._locate(dataset, indices)
        if isinstance(found, GetitemsResult):
            return loop.collate(self._collate, found.samples)
        collate = self._collate
        if self._batches_until_retry or type(collate) is not Collator or len(indices) < 2:
            self._batches_until_retry -= self._batches_until_retry > 0
            samples = loop.each(*found)
            return self._finish(samples) if loop.skip_errors else loop.collate(collate, samples)
        stacker = EagerStacker(len(indices), self._pool)
        samples = loop.each(found.source, found.items, stacker.take)
        self._batches_until_retry = 0 if stacker.columns else 16
        collate.stacker.ready = [(column.batch, column.rows) for column in stacker.columns.values()]
        try:
            return self._finish(samples)
        finally:
            collate.stacker.ready = []

    def _finish(self, samples: list[Sample]) -> Batch:
        loop = self._loop
        if loop.skip_errors and isinstance(self._collate, Collator):
            for position, sample in enumerate(samples):
                if sample is None and position not in loop.failed:
                    loop.fail(position, TypeError("the dataset returned None"))
        samples = loop.without_skipped(samples)
        return loop.collate(self._collate, samples if self._batched else samples[0])

    def _locate(self, dataset: UserDataset, indices: Indices) -> SampleLocations | GetitemsResult:
        """Returns where each sample comes from, or the samples if `__getitems__` has made them.

        torch's wrappers are looked through, as their `__getitems__` would hide the samples.
        """
        if not (getitems := getattr(dataset, "__getitems__", None)):
            return tuple.__new__(SampleLocations, (dataset, indices))  # This spares a Python call.
        function = getattr(getitems, "__func__", None)
        is_torchs = getattr(function, "__globals__", {}).get("__name__") == Dataset.__module__
        if is_torchs and isinstance(dataset, Subset):
            try:
                inner = [dataset.indices[index] for index in indices]
            except (IndexError, KeyError, TypeError):
                # It fails again, at the sample that is to blame.
                return SampleLocations(dataset, indices)
            return self._locate(dataset.dataset, inner)
        if is_torchs and isinstance(dataset, StackDataset):
            return self._locate_stacked(dataset, indices)
        return self._call(getitems, indices)

    def _locate_stacked(self, stack: StackDataset[Any], indices: Indices) -> SampleLocations:
        loop = self._loop
        positions = range(len(indices))
        columns = []
        for member in children(stack):
            if isinstance(found := self._locate(member, indices), GetitemsResult):
                kept = [position for position in positions if position not in found.skipped]
                if len(found.samples) != len(kept):
                    raise ValueError(
                        "Nested dataset's output size mismatch. "
                        f"Expected {len(kept)}, got {len(found.samples)}"
                    )
                found = SampleLocations(dict(zip(kept, found.samples, strict=True)), positions)
            elif loop.seeds is None:  # torch reads one member after another, which draws show.
                found = SampleLocations(loop.each(*found), positions)
            columns.append((found.source, list(found.items)))

        def sample(position: int) -> Sample:
            return stacked_sample(stack, [source[items[position]] for source, items in columns])

        return SampleLocations(FunctionDataset(sample), positions)

    def _call(self, getitems: Callable[[Indices], Any], indices: Indices) -> GetitemsResult:
        """Calls `__getitems__`. If it fails, each index is tried alone, to skip the bad ones."""
        loop = self._loop
        if loop.isolated_batches and type(indices) is list:
            with global_generators().preserved():
                loop.each(FunctionDataset(lambda index: getitems([index])), indices)
        try:
            return self._call_once(getitems, indices)
        except AllSamplesSkipped:
            raise
        except Exception:
            before = len(loop.failed)
            if before < loop.skip_errors and hasattr(indices, "__len__"):
                loop.each(FunctionDataset(lambda index: getitems([index])), indices)
            if len(loop.failed) == before:
                raise
        return self._call_once(getitems, indices)

    def _call_once(self, getitems: Callable[[Indices], Any], indices: Indices) -> GetitemsResult:
        loop = self._loop
        indices = loop.without_skipped(list(indices)) if loop.failed else indices
        loop.seed_batch(SeedDomain.GETITEMS)
        try:
            return GetitemsResult(getitems(indices), frozenset(loop.failed))
        except StopIteration as error:
            raise error_context.stop_iteration_error(self._dataset, error) from error
        except Exception as error:
            loop.name_batch(error, "__getitems__")
            raise
