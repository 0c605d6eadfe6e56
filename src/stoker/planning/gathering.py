"""The plan for tensors and arrays: gather the rows of a batch at once."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker import _torch
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher, MapFetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.objects.comparison import batch_signature
from stoker.planning.layout import Group, assemble, kinds, leaves, sample_bytes
from stoker.planning.recognisers import methods_of, recognise
from stoker.planning.shared_memory import Keep
from stoker.planning.source import CHANGED, NoPlan, as_block, fallback_reason
from stoker.planning.worker_state import WorkerState
from stoker.transport.pool import Pool


class GatherPlan:
    level: Level = "full"
    draws = False
    can_be_bound = True
    min_batch_size = 1
    files = 0

    def __init__(self, spec: FetchSpec) -> None:
        self._spec = spec
        types: dict[type, None] = {}
        source = recognise(spec.dataset, types)
        self._source = source
        self._code = methods_of(kind for kind in types if kind is not np.ndarray)
        #: None unless the plan is bound.
        self._state: WorkerState | None = None
        if not collation.is_default(spec.collate_fn):
            raise NoPlan("collate_fn takes the samples one by one")
        if kind := collation.customised_type(kinds(source.layout)):
            raise NoPlan(f"default_collate_fn_map was changed for {kind.__name__}")
        self.sample_bytes = sample_bytes(source.layout)

    def key(self) -> Hashable:
        return self._source.describe(), self._source.layout

    def agrees(self) -> bool:
        dataset = self._spec.dataset
        source = self._source
        pool = Pool()
        for index in {0, len(dataset) // 2, len(dataset) - 1}:
            planned = assemble(source.layout, iter(source.gather(np.array([index]), pool)))
            if batch_signature(planned) != batch_signature(default_collate([dataset[index]])):
                return False
        return True

    def steps(self) -> list[Step]:
        return [
            Step(self._source.describe(), "gathered a batch at a time"),
            Step("collate", f"fused: {self._source.layout}"),
        ]

    def unknown_transforms(self) -> list[Any]:
        return []

    def needs_fork(self) -> str | None:
        return None

    def bound(self, keep: Keep) -> "GatherPlan":
        dataset = self._source.snapshot(keep)
        plan = GatherPlan(dataclasses.replace(self._spec, dataset=dataset, as_worker=True))
        plan._state = WorkerState(plan._code)
        return plan

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        gather = self._source.gather
        layout = self._source.layout
        table = _torch.collate_fn_map.copy()
        is_unchanged = self._code.is_unchanged
        state = self._state
        # For a plain tuple of leaves, the list of columns is the batch.
        is_flat = layout == Group(None, tuple(leaves(layout)))

        def fetch(indices: Any) -> Any:
            reason = CHANGED
            if not _torch.function_modes() and (
                state is not None or (table == _torch.collate_fn_map and is_unchanged())
            ):
                try:
                    columns = gather(as_block(indices), pool)
                    return columns if is_flat else assemble(layout, iter(columns))
                except Exception as error:
                    reason = fallback_reason(error)
            sample_loop.fallback = reason
            plain = MapFetcher(self._spec, pool, sample_loop).fetch
            return plain(indices) if state is None else state.run_as_written(plain, indices)

        return fetch
