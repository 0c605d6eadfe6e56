"""`RowWise`: casts and arithmetic on large samples, which are done in place in their batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.fetching.stacking import TORCH_DTYPES
from stoker.transport.pool import Pool, memory_of


@dataclass(frozen=True, slots=True)
class RowWise:
    """A batch that is yet to be made, a row at a time, so that each row stays in the CPU's cache.

    A row is its `source`, cast to `dtype`, with each step then applied in place.
    """

    #: Gives the row at a position in the batch, which is only read.
    source: Callable[[int], NDArray[Any]]
    count: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pool: Pool
    #: Each ufunc with its second operand.
    steps: tuple[tuple[np.ufunc, Any], ...] = ()
    is_cast: bool = False

    @property
    def nbytes(self) -> int:
        """The size of what it stands for."""
        return self.count * math.prod(self.shape) * self.dtype.itemsize

    def cast(self, dtype: np.dtype[Any]) -> "RowWise":
        """Returns these rows with another dtype."""
        if dtype == self.dtype:
            return self
        return replace(self, source=self._row, dtype=dtype, steps=(), is_cast=True)

    def then(self, ufunc: np.ufunc, operand: Any) -> "RowWise":
        """Returns `ufunc(row, operand)` of each row, which must keep its shape and dtype."""
        return replace(self, steps=(*self.steps, (ufunc, operand)))

    def viewed(self, view: Callable[[NDArray[Any]], NDArray[Any]]) -> "RowWise":
        """Returns each row with its numbers in another arrangement."""
        shape = view(np.empty(self.shape, bool)).shape
        if all(np.ndim(operand) == 0 for _, operand in self.steps):
            return replace(self, source=lambda position: view(self.source(position)), shape=shape)
        return RowWise(lambda at: view(self._row(at)), self.count, shape, self.dtype, self.pool)

    def as_tensor(self) -> torch.Tensor:
        """Makes the batch."""
        batch = self.pool.tensor((self.count, *self.shape), TORCH_DTYPES[self.dtype])
        for position, row in enumerate(memory_of(batch).view(self.dtype).reshape(batch.shape)):
            self._write(position, row)
        return batch

    def as_array(self) -> NDArray[Any]:
        """Makes the batch, for an operation that needs all of it."""
        return np.array([self._row(position) for position in range(self.count)])

    def _row(self, position: int) -> NDArray[Any]:
        if not (self.steps or self.is_cast):
            return self.source(position)
        return self._write(position, np.empty(self.shape, self.dtype))

    def _write(self, position: int, row: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="raise"):  # What NumPy would warn of is left to the dataset's code.
            row[...] = self.source(position)
            for ufunc, operand in self.steps:
                ufunc(row, operand, out=row)
        return row
