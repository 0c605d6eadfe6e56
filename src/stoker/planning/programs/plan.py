"""The plan for a user's own dataset, alone or in any nesting of `Subset`."""

import contextlib
import copy
import dataclasses
from collections.abc import Hashable
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from stoker import _torch
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.fetchers import Fetcher, MapFetcher, Recipe
from stoker.fetching.reader import Reader
from stoker.planning.checks import identical, require_vision
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.program import Program
from stoker.planning.recognisers import check_methods
from stoker.planning.source import NoPlan, as_block
from stoker.planning.wrappers import bound_indices, check_indices, select
from stoker.sampling.cursor import IndexArray, as_torch_gives
from stoker.transport.pool import Pool

if TYPE_CHECKING:
    from stoker.planning.cache import CacheSource
    from stoker.planning.programs.pictures import Pictures
    from stoker.planning.vision.painter import Painter

# For fewer samples than this, the dataset's own code is as quick.
_LEAST_BATCH = 8
# Batches in a row that are left to the dataset's own code before the rest of the epoch is.
_MOST_MISSES = 4
# Beyond this, a step over the whole batch no longer fits in the cache, and costs more than calls.
_MOST_SAMPLE_BYTES = 48 << 10


class ProgramPlan:
    def __init__(self, recipe: Recipe, caches: "CacheSource") -> None:
        self._recipe, self._caches = recipe, caches
        self._subsets: list[Any] = []
        dataset = recipe.dataset
        while type(dataset) is Subset:
            check_methods(dataset)
            check_indices(dataset)
            self._subsets.append(dataset)
            dataset = dataset.dataset
        self._program = Program(dataset)
        # One sample says whether it is worth trying. Every batch is checked for itself.
        try:
            first = self._evaluate([0], Pool(), default_collate)
        except NoPlan:
            raise
        except Exception as error:
            raise NoPlan("its first sample cannot be read as planned") from error
        if not collation.is_default(recipe.collate_fn) or collation.has_additions():
            raise NoPlan("collate_fn or default_collate_fn_map takes the samples one by one")
        self._painter = self._painter_for(first.pictures[0]) if first.pictures else None
        size = _bytes(first.batch)
        # Most of a small batch's work holds the GIL, so threads need a larger one to pay.
        self.sample_bytes = size // 8 if self._painter is None else 1 << 20
        if self._painter is None and size > _MOST_SAMPLE_BYTES:
            raise NoPlan("samples this large are made as quickly one by one")

    @property
    def level(self) -> Level:
        return "full" if self._painter is None or self._painter.is_fused else "partial"

    @property
    def draws(self) -> bool:
        return self._painter is not None

    def key(self) -> Hashable:
        return self._program.code, self._painter is None

    def agrees(self) -> bool:
        if self._painter is not None:
            return True  # Its stages are probed, and calling the dataset would draw.
        dataset = self._recipe.dataset
        for index in range(3):
            try:
                planned = self._evaluate([index], Pool(), default_collate).batch
            except Exception:
                continue
            if not identical(planned, default_collate([dataset[index]])):
                return False
        return True

    def steps(self) -> list[Step]:
        steps = [Step(f"{self._program.name}.__getitem__", "run on a batch at a time")]
        steps += [] if self._painter is None else self._painter.steps()
        return [*steps, Step("collate", "fused")]

    def bound(self) -> "ProgramPlan":
        plan = copy.copy(self)
        plan._program, plan._subsets = self._program.snapshot(), []
        dataset = plan._program.dataset
        for subset in reversed(self._subsets):
            twin = copy.copy(subset)
            twin.dataset, twin.indices, dataset = dataset, bound_indices(subset.indices), twin
            plan._subsets.insert(0, twin)
        plan._recipe = dataclasses.replace(self._recipe, dataset=dataset, as_worker=True)
        return plan

    def fetcher(self, pool: Pool, generator: torch.Generator | None, reader: Reader) -> Fetcher:
        collate = collation.Collator(pool, as_worker=self._recipe.as_worker)
        plain = MapFetcher(self._recipe, pool, reader).fetch
        table, misses = _torch.collate_fn_map.copy(), 0
        least = _LEAST_BATCH if self._painter is None else 1

        def start(indices: Any) -> Assembly | None:
            nonlocal misses
            if misses >= _MOST_MISSES or _torch.function_modes():
                return None
            if generator is None and not (table == _torch.collate_fn_map and self._is_unchanged()):
                return None
            try:
                if len(indices.array if type(indices) is IndexArray else indices) >= least:
                    misses += 1
                    assembly = self._evaluate(indices, pool, collate)
                    if self._suits(assembly.pictures, live=generator is None):
                        misses = 0
                        return assembly
            except Exception:
                pass  # The dataset's own code gives the batch, or the usual error.
            return None

        def fetch(indices: Any) -> Any:
            if (assembly := start(indices)) is None:
                with self._drawing_from(generator):
                    return plain(indices)
            if self._painter is None:
                return assembly.batch
            stream = generator or torch.default_generator
            images = self._painter.paint(assembly.pictures[0], pool, stream, reader, collate)
            if reader.failed:
                assembly = self._evaluate(reader.kept([*as_torch_gives(indices)]), pool, collate)
            return assembly.fill(images)

        return fetch

    def _evaluate(self, indices: Any, pool: Pool, collate: Any) -> Assembly:
        for subset in self._subsets:
            block, chosen = as_block(indices), subset.indices
            if type(chosen) in (list, tuple):
                indices = list(map(chosen.__getitem__, block.tolist()))
            else:
                indices = select(chosen, block)
                indices = IndexArray(indices) if type(chosen) is range else indices
                if type(chosen) is torch.Tensor:
                    raise NoPlan("its Subset's indices are a tensor; a list would be compiled")
        block = as_block(indices)
        result, pictures = self._program.run(block, _index_type(indices), pool)
        assembly = Assembly(result, len(block), collate)
        if assembly.pictures != ([] if pictures is None else [pictures]):
            raise NoPlan("images are compiled if the transformed one is returned, once")
        return assembly

    def _painter_for(self, pictures: "Pictures") -> "Painter":
        require_vision()
        from stoker.planning.vision.painter import Painter

        files = length_hint(self._program.dataset) if isinstance(pictures.sources, list) else 0
        return Painter(pictures, self._caches(files))

    def _suits(self, pictures: "list[Pictures]", *, live: bool) -> bool:
        if self._painter is None or not pictures:
            return self._painter is None and not pictures
        return self._painter.suits(pictures[0], live=live)

    def _is_unchanged(self) -> bool:
        inner = [*self._subsets[1:], self._program.dataset]
        return all(
            type(subset) is Subset and subset.dataset is held and "__getitems__" not in vars(subset)
            for subset, held in zip(self._subsets, inner, strict=False)
        )

    def _drawing_from(self, generator: torch.Generator | None) -> Any:
        if generator is None or self._painter is None:
            return contextlib.nullcontext()
        return self._painter.drawing_from(generator)


def _bytes(batch: Any) -> int:
    if isinstance(batch, dict | list):
        return sum(map(_bytes, batch.values() if isinstance(batch, dict) else batch))
    return batch.nbytes if isinstance(batch, torch.Tensor) else 0


def _index_type(indices: Any) -> type:
    """The type that the method would be given. NumPy's integers divide and convert otherwise."""
    kinds: set[type] = {int}
    if type(indices) in (list, tuple):
        kinds = set(map(type, indices))
    elif type(indices) not in (IndexArray, range):
        kinds = {type(indices[0])}
    if kinds not in ({int}, {np.int64}):
        raise NoPlan("its indices are not all Python's ints, or all NumPy's int64")
    return kinds.pop()
