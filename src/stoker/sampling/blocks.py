"""Which rows of a dataset are stored together, and so are cheap to read together."""

import math
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset

from stoker._types import UserDataset

Numbers = NDArray[np.int64]

_MIN_BLOCK_ROWS = 1024


class Layout(Protocol):
    """A dataset's rows, numbered in the order in which they are stored, and cut into blocks."""

    @property
    def ends(self) -> Numbers:
        """The number of rows up to the end of each block."""

    def indices(self, rows: Numbers) -> Numbers:
        """Returns the dataset's indices of these rows."""

    def expect(self, now: Numbers, later: Numbers) -> None:
        """Says which rows are about to be read, and which after those. It is only a hint."""


class BlockDataset(Dataset[Any]):
    """The base class of the datasets that know their blocks and their files."""

    #: Whether this process has had an instance. Until then, no dataset is searched for one.
    _is_used: ClassVar[bool] = False

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        BlockDataset._is_used = True
        return super().__new__(cls)

    _layout: Layout
    #: Words for what is read, with a checksum of it, or None if it has no files of its own.
    _contents: str | None


class EvenLayout:
    """Blocks of equal size, for a dataset that says nothing of its storage."""

    def __init__(self, length: int) -> None:
        size = max(_MIN_BLOCK_ROWS, math.isqrt(length // 32))
        self.ends: Numbers = np.arange(size, length + size, size, dtype=np.int64).clip(max=length)

    def indices(self, rows: Numbers) -> Numbers:
        return rows

    def expect(self, now: Numbers, later: Numbers) -> None:
        pass


class _ConcatLayout:
    """The blocks of a `ConcatDataset`'s parts, one part after another."""

    def __init__(self, dataset: ConcatDataset[Any]) -> None:
        stops = dataset.cumulative_sizes
        layouts = map(layout_of, dataset.datasets)
        self._parts = list(zip(layouts, [0, *stops[:-1]], stops, strict=True))
        self._stops = np.array(stops)
        self.ends: Numbers = np.concatenate([part.ends + start for part, start, _ in self._parts])

    def indices(self, rows: Numbers) -> Numbers:
        indices = np.empty_like(rows)
        for part, start, stop in self._parts_with(rows):
            inside = (start <= rows) & (rows < stop)
            indices[inside] = part.indices(rows[inside] - start) + start
        return indices

    def expect(self, now: Numbers, later: Numbers) -> None:
        for part, start, stop in self._parts_with(np.concatenate([now, later])):
            part.expect(*(rows[(start <= rows) & (rows < stop)] - start for rows in (now, later)))

    def _parts_with(self, rows: Numbers) -> list[tuple[Layout, int, int]]:
        return [self._parts[number] for number in blocks_with(self._stops, rows)]


class _SubsetLayout:
    """The blocks of a `Subset`: those of its dataset, with only the chosen rows."""

    def __init__(self, inner: Layout, chosen: Numbers) -> None:
        self._inner = inner
        length = int(inner.ends[-1])
        stored = np.empty(length, np.int64)
        stored[inner.indices(np.arange(length))] = np.arange(length)
        self._order = stored[chosen].argsort(kind="stable")
        self._inner_rows = stored[chosen][self._order]
        self.ends: Numbers = self._inner_rows.searchsorted(inner.ends)

    def indices(self, rows: Numbers) -> Numbers:
        return self._order[rows]

    def expect(self, now: Numbers, later: Numbers) -> None:
        self._inner.expect(self._inner_rows[now], self._inner_rows[later])


def layout_of(dataset: UserDataset) -> Layout:
    """Returns a dataset's layout, also through `ConcatDataset` and `Subset`."""
    layout: Layout | None = None
    if isinstance(dataset, BlockDataset):
        layout = dataset._layout
    elif isinstance(dataset, ConcatDataset):
        layout = _ConcatLayout(dataset)
    elif isinstance(dataset, Subset) and len(dataset):
        inner = layout_of(dataset.dataset)
        if not isinstance(inner, EvenLayout):
            layout = _SubsetLayout(inner, np.asarray(dataset.indices, np.int64))
    # A subclass may have another length than its base class would.
    if layout is None or layout.ends[-1:].sum() != len(dataset):
        return EvenLayout(len(dataset))
    return layout


def blocks_with(ends: Numbers, rows: Numbers) -> list[int]:
    """Returns the numbers of the blocks that have any of these rows, in order."""
    return np.flatnonzero(np.bincount(ends.searchsorted(rows, "right"))).tolist()
