"""Sources for torch's datasets that hold other datasets.

Each checks, for every batch, that the dataset still holds what was planned.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from stoker.planning.layout import Group, Layout, leaves
from stoker.planning.shared_memory import Keep
from stoker.planning.source import CHANGED, GiveWay, NoPlan, Source, as_block, within
from stoker.sampling.orders import Block
from stoker.transport.pool import Pool, memory_of

Recognise = Callable[[Any], Source]

# With fewer rows from each part than this, the dataset's own code is as quick.
_MIN_ROWS_A_PART = 4


class _Wrapper:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._kind = type(dataset)

    def _check(self, unchanged: bool) -> None:
        dataset = self._dataset
        if not unchanged or type(dataset) is not self._kind or "__getitems__" in dataset.__dict__:
            raise GiveWay(CHANGED)

    def _copy(self, **attributes: Any) -> Any:
        twin = copy.copy(self._dataset)
        vars(twin).update(attributes)
        return twin


class Columns(_Wrapper):
    """A `TensorDataset` or a `StackDataset`."""

    def __init__(self, dataset: Any, recognise: Recognise) -> None:
        super().__init__(dataset)
        self._attribute = "tensors" if type(dataset) is TensorDataset else "datasets"
        held = getattr(dataset, self._attribute)
        self._holder = held
        keyed = type(held) is dict and type(dataset) is not TensorDataset
        if not (keyed or type(held) in (tuple, list)) or not held:
            raise NoPlan(f"{self._kind.__name__}.{self._attribute} is empty or of another type")
        self._keys = tuple(held) if keyed else None
        self._contents = self._flatten(held)
        self._sources = [recognise(member) for member in (held.values() if keyed else held)]
        self.layout: Layout = Group(self._keys, tuple(source.layout for source in self._sources))

    def gather(self, indices: Block, pool: Pool) -> list[torch.Tensor]:
        held = getattr(self._dataset, self._attribute)
        self._check(
            held is self._holder
            and (type(held) is tuple or _same_objects(self._flatten(held), self._contents))
        )
        columns = []
        for source in self._sources:
            columns += source.gather(indices, pool)
        return columns

    def snapshot(self, keep: Keep) -> Any:
        members = [source.snapshot(keep) for source in self._sources]
        held = tuple(members) if self._keys is None else dict(zip(self._keys, members, strict=True))
        return self._copy(**{self._attribute: held})

    def describe(self) -> str:
        if self._kind is TensorDataset:
            return "TensorDataset"
        return f"StackDataset({', '.join(source.describe() for source in self._sources)})"

    def _flatten(self, held: Any) -> list[Any]:
        return list(held) if self._keys is None else [*held, *held.values()]


class Selection(_Wrapper):
    """A `Subset`."""

    def __init__(self, dataset: Subset[Any], recognise: Recognise) -> None:
        super().__init__(dataset)
        check_indices(dataset)
        self._inner = dataset.dataset
        self._source = recognise(self._inner)
        self.layout = self._source.layout

    def gather(self, indices: Block, pool: Pool) -> list[torch.Tensor]:
        self._check(self._dataset.dataset is self._inner)
        return self._source.gather(select(self._dataset.indices, indices), pool)

    def snapshot(self, keep: Keep) -> Any:
        indices = keep(self._dataset.indices)
        return self._copy(dataset=self._source.snapshot(keep), indices=indices)

    def describe(self) -> str:
        return f"Subset({self._source.describe()})"


class Concatenation(_Wrapper):
    """A `ConcatDataset` whose parts have one layout."""

    def __init__(self, dataset: ConcatDataset[Any], recognise: Recognise) -> None:
        super().__init__(dataset)
        if type(dataset.datasets) is not list or type(dataset.cumulative_sizes) is not list:
            raise NoPlan("ConcatDataset.datasets or its sizes are not a list")
        self._parts = dataset.datasets.copy()
        self._sources = [recognise(part) for part in self._parts]
        self.layout = self._sources[0].layout
        for source in self._sources:
            if source.layout != self.layout:
                raise NoPlan(f"ConcatDataset's parts differ: {self.layout} and {source.layout}")
        self._leaves = leaves(self.layout)
        self._sizes = dataset.cumulative_sizes.copy()
        self._starts = np.array([0, *self._sizes], np.int64)

    def gather(self, indices: Block, pool: Pool) -> list[torch.Tensor]:
        self._check(self._dataset.cumulative_sizes == self._sizes)
        indices = within(indices, self._sizes[-1])
        owners = self._starts.searchsorted(indices, "right") - 1
        local = indices - self._starts[owners]
        parts = np.flatnonzero(np.bincount(owners)).tolist()
        if len(parts) == 1:
            return self._gather_part(parts[0], local, pool)
        if len(indices) < len(parts) * _MIN_ROWS_A_PART:
            raise GiveWay("it has too few samples from each part of the ConcatDataset")
        columns = [pool.tensor((len(indices), *leaf.shape), leaf.dtype) for leaf in self._leaves]
        for part in parts:
            places = np.flatnonzero(owners == part)
            gathered = self._gather_part(part, local[places], pool)
            for column, rows in zip(columns, gathered, strict=True):
                if column.numel():
                    _as_bytes(column)[places] = _as_bytes(rows)
        return columns

    def snapshot(self, keep: Keep) -> Any:
        parts = [source.snapshot(keep) for source in self._sources]
        return self._copy(datasets=parts, cumulative_sizes=self._sizes.copy())

    def describe(self) -> str:
        names = dict.fromkeys(source.describe() for source in self._sources)
        return f"ConcatDataset({len(self._sources)} parts: {', '.join(names)})"

    def _gather_part(self, part: int, indices: Block, pool: Pool) -> list[torch.Tensor]:
        if self._dataset.datasets[part] is not self._parts[part]:
            raise GiveWay(CHANGED)
        return self._sources[part].gather(indices, pool)


def check_indices(subset: Subset[Any]) -> None:
    if type(subset.indices) not in (list, tuple, range, np.ndarray, torch.Tensor):
        raise NoPlan(f"Subset.indices is a {type(subset.indices).__name__}")


def select(chosen: Any, indices: Block) -> Block:
    """Look a batch up in a Subset's indices."""
    if type(chosen) is range:
        return within(indices, len(chosen)).astype(np.int64) * chosen.step + chosen.start
    if type(chosen) in (list, tuple):
        return as_block(list(map(chosen.__getitem__, indices.tolist())))
    return as_block(chosen)[indices]


def _same_objects(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _as_bytes(column: torch.Tensor) -> Any:
    """A contiguous column with each row as one item, which NumPy moves whatever the dtype."""
    return memory_of(column).view(f"V{column.nbytes // len(column)}")
