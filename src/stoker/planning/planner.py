"""Making a plan, checking it against the dataset, and running it."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker import _torch
from stoker.diagnostics.errors import DataWarning
from stoker.diagnostics.explanation import Step
from stoker.fetching import collation
from stoker.fetching.fetchers import Fetcher, Recipe, plain_fetcher
from stoker.planning.layout import Layout, assemble, kinds, sample_bytes
from stoker.planning.recognisers import recognise
from stoker.planning.source import NoPlan, Source, as_block
from stoker.transport.pool import Pool


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    source: Source

    @property
    def sample_bytes(self) -> int:
        return sample_bytes(self.source.layout)

    def steps(self) -> list[Step]:
        return [
            Step(self.source.describe(), "gathered a batch at a time"),
            Step("collate", f"fused: {self.source.layout}"),
        ]

    def bound(self) -> "Plan":
        """This plan on the dataset as it is now, which is what a forked worker would see."""
        dataset = self.source.snapshot()
        return Plan(dataclasses.replace(self.recipe, dataset=dataset), recognise(dataset))

    def fetcher(self, pool: Pool, *, live: bool) -> Fetcher:
        """`live` makes it notice changes to collation too, as torch does without workers."""
        gather, layout = self.source.gather, self.source.layout
        table = _torch.collate_fn_map.copy()

        def fetch(indices: Any) -> Any:
            if not live or (table == _torch.collate_fn_map and not _torch.function_modes()):
                try:
                    return assemble(layout, iter(gather(as_block(indices), pool)))
                except Exception:
                    pass  # The dataset's own code gives the batch, or the usual error.
            return plain_fetcher(self.recipe, pool)(indices)

        return fetch


class Planner:
    """Plans one loader's epochs, and remembers which plans have been checked."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, Layout], bool] = {}

    def plan(self, recipe: Recipe) -> Plan | str:
        """A plan, or the reason why there is none. Draws nothing, and runs no user code."""
        try:
            source = _source(recipe)
            key = source.describe(), source.layout
            if key not in self._verdicts:
                self._verdicts[key] = _agrees(source, recipe.dataset)
        except NoPlan as reason:
            return str(reason)
        return Plan(recipe, source) if self._verdicts[key] else "its plan gave other values"


def _source(recipe: Recipe) -> Source:
    if recipe.is_stream:
        raise NoPlan("a stream is read in its own order")
    source = recognise(recipe.dataset)
    if not recipe.batched:
        raise NoPlan("batch_size=None leaves batching to the dataset")
    if not collation.is_default(recipe.collate_fn):
        raise NoPlan("collate_fn takes the samples one by one")
    if kind := collation.customised_type(kinds(source.layout)):
        raise NoPlan(f"default_collate_fn_map was changed for {kind.__name__}")
    if _torch.function_modes():
        raise NoPlan("a default device or another torch function mode is active")
    return source


def _agrees(source: Source, dataset: Any) -> bool:
    """Compare the plan with the dataset and torch's collation, on a few samples."""
    pool, same = Pool(), True
    try:
        size = len(dataset)
        for index in {0, size // 2, size - 1}:
            planned = assemble(source.layout, iter(source.gather(np.array([index]), pool)))
            same &= _identical(planned, default_collate([dataset[index]]))
    except Exception as error:
        raise NoPlan("its first, middle or last sample cannot be gathered") from error
    if not same:
        warnings.warn(
            f"The plan for {source.describe()} gave other values than the dataset does, so the "
            "dataset runs as written. Please report this; optimize=False skips the check.",
            DataWarning,
            stacklevel=2,
        )
    return same


def _identical(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, dict):
        return list(ours) == list(theirs) and _identical([*ours.values()], [*theirs.values()])
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_identical, ours, theirs))
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    return not ours.numel() or torch.equal(*(t.flatten().view(torch.uint8) for t in (ours, theirs)))
