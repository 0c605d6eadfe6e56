"""The plain fetcher, which calls a map-style dataset exactly as torch does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset, StackDataset, Subset

from stoker.fetching import error_context
from stoker.fetching.call_pool import reads_whole_batches
from stoker.fetching.collation import Collate, Collator, bind
from stoker.fetching.eager_stacker import EagerStacker
from stoker.fetching.sample_loop import AllSamplesSkipped, FunctionDataset, SampleLoop
from stoker.objects.datasets import children, stacked_sample
from stoker.randomness.generators import global_generators
from stoker.randomness.seeds import SeedDomain
from stoker.sampling.cursor import to_user_indices
from stoker.transport.pool import Pool

#: Turns a ticket's indices into a batch. `StopIteration` means that a stream has ended.
Fetcher = Callable[[Any], Any]


@dataclass(frozen=True)
class FetchSpec:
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


@dataclass
class _GetitemsResult:
    """What a `__getitems__` of the user's returned, for the samples that were not skipped."""

    samples: Any
    skipped: frozenset[int]


class MapFetcher:
    """For one epoch."""

    def __init__(self, recipe: FetchSpec, pool: Pool, reader: SampleLoop) -> None:
        self._dataset, self._batched = recipe.dataset, recipe.batched
        self._collate = bind(recipe.collate_fn, pool, as_worker=recipe.as_worker)
        self._pool, self._reader = pool, reader
        #: Batches to go before samples are looked at again for leaves worth staging.
        self._unstaged = 0

    def fetch(self, indices: Any) -> Any:
        dataset, indices, reader = self._dataset, to_user_indices(indices), self._reader
        if not self._batched:
            return self._finish(reader.each(dataset, [indices]))
        if not hasattr(indices, "__len__") and not reads_whole_batches(dataset):
            indices = reader.indices = list(indices)
        found = self._locate(dataset, indices)
        if type(found) is _GetitemsResult:
            return reader.collate(self._collate, found.samples)
        collate = self._collate
        if self._unstaged or len(indices) < 2 or not isinstance(collate, Collator):
            self._unstaged = max(self._unstaged - 1, 0)
            return self._finish(reader.each(*found))
        stager = EagerStacker(len(indices), self._pool)
        samples = reader.each(found[0], found[1], stager.take)
        self._unstaged = 0 if stager.columns else 16
        collate.stacker.ready = [(column.batch, column.rows) for column in stager.columns.values()]
        try:
            return self._finish(samples)
        finally:
            collate.stacker.ready = []

    def _finish(self, samples: list[Any]) -> Any:
        reader = self._reader
        if reader.skips and isinstance(self._collate, Collator):
            for place, sample in enumerate(samples):
                if sample is None and place not in reader.failed:
                    reader.fail(place, TypeError("the dataset returned None"))
        samples = reader.without_skipped(samples)
        return reader.collate(self._collate, samples if self._batched else samples[0])

    def _locate(self, dataset: Any, indices: Any) -> Any:
        """Something to index and an index for each sample, or else `_GetitemsResult`.

        torch's wrappers are looked through, as their `__getitems__` would hide the samples.
        """
        if not (getitems := getattr(dataset, "__getitems__", None)):
            return dataset, indices
        function = getattr(getitems, "__func__", None)
        is_torchs = getattr(function, "__globals__", {}).get("__name__") == Dataset.__module__
        if is_torchs and isinstance(dataset, Subset):
            try:
                inner = [dataset.indices[index] for index in indices]
            except (IndexError, KeyError, TypeError):
                return dataset, indices  # It fails again, at the sample that is to blame.
            return self._locate(dataset.dataset, inner)
        if is_torchs and isinstance(dataset, StackDataset):
            return self._locate_stacked(dataset, indices)
        return self._call(getitems, indices)

    def _locate_stacked(self, stack: StackDataset[Any], indices: Any) -> Any:
        reader, places, columns = self._reader, range(len(indices)), []
        for member in children(stack):
            if type(found := self._locate(member, indices)) is _GetitemsResult:
                kept = [place for place in places if place not in found.skipped]
                if len(found.samples) != len(kept):
                    raise ValueError(
                        "Nested dataset's output size mismatch. "
                        f"Expected {len(kept)}, got {len(found.samples)}"
                    )
                found = dict(zip(kept, found.samples, strict=True)), places
            elif reader.seeds is None:  # torch reads one member after another, which draws show.
                found = reader.each(*found), places
            columns.append((found[0], list(found[1])))

        def sample(place: int) -> Any:
            return stacked_sample(stack, [source[items[place]] for source, items in columns])

        return FunctionDataset(sample), places

    def _call(self, getitems: Callable[[Any], Any], indices: Any) -> _GetitemsResult:
        reader = self._reader
        if reader.careful and type(indices) is list:
            with global_generators().preserved():
                reader.each(FunctionDataset(lambda index: getitems([index])), indices)
        try:
            return self._call_once(getitems, indices)
        except AllSamplesSkipped:
            raise
        except Exception:
            before = len(reader.failed)
            if before < reader.skips and hasattr(indices, "__len__"):
                reader.each(FunctionDataset(lambda index: getitems([index])), indices)
            if len(reader.failed) == before:
                raise
        return self._call_once(getitems, indices)

    def _call_once(self, getitems: Callable[[Any], Any], indices: Any) -> _GetitemsResult:
        reader = self._reader
        indices = reader.without_skipped(list(indices)) if reader.failed else indices
        reader.seed_batch(SeedDomain.GETITEMS)
        try:
            return _GetitemsResult(getitems(indices), frozenset(reader.failed))
        except StopIteration as error:
            raise error_context.stop_iteration_error(self._dataset, error) from error
        except Exception as error:
            reader.name_batch(error, "__getitems__")
            raise
