"""Copying a batch's rows out of a tensor or an array."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from stoker.fetching.stacking import TORCH_DTYPES, copy_to_tensor
from stoker.planning.refusals import within
from stoker.transport.pool import Pool, memory_of

# Copying this much costs less than putting it off: of a row, and of a batch.
_SMALL_ROW_BYTES = 4096
_SMALL_BATCH_BYTES = 64 << 10
# Below this, malloc reuses memory by itself, and sooner than the pool. A worker sends the pool's.
_MIN_POOLED = 512 << 10


class Ungathered(NamedTuple):
    """`rows[places]`, put off as only a part of each row may be used, or only in the batch."""

    #: A view of the dataset's memory.
    rows: Any
    #: All are within range, and none is negative.
    places: NDArray[np.int64]
    pool: Pool

    @property
    def nbytes(self) -> int:
        """The size of what it stands for."""
        return int(self.rows.nbytes // len(self.rows) * len(self.places))

    def gathered(self) -> Any:
        """Returns the rows as what they are: a tensor or an array."""
        return (
            self.as_tensor() if type(self.rows) is torch.Tensor else _take(self.rows, self.places)
        )

    def as_tensor(self) -> torch.Tensor:
        """Returns the rows as a tensor, copied only once."""
        rows, places, pool = self
        size = self.nbytes
        if size < _MIN_POOLED and get_worker_info() is None:
            if type(rows) is torch.Tensor:
                return rows.index_select(0, torch.from_numpy(places))
            if (taken := _take(rows, places)).flags.c_contiguous:
                return copy_to_tensor(taken, TORCH_DTYPES[rows.dtype])
            return torch.from_numpy(taken).contiguous()  # torch transposes in half the time.
        dtype = rows.dtype if type(rows) is torch.Tensor else TORCH_DTYPES[rows.dtype]
        out = pool.tensor((len(places), *rows.shape[1:]), dtype)
        if type(rows) is torch.Tensor:
            return torch.index_select(rows, 0, torch.from_numpy(places), out=out)
        target = memory_of(out).view(rows.dtype).reshape(out.shape)
        if rows.flags.c_contiguous and rows.flags.aligned:
            rows.take(places, 0, target, mode="clip")  # The default mode copies them twice.
        elif size > _SMALL_BATCH_BYTES * len(places):
            for row, place in zip(target, places.tolist(), strict=True):
                row[...] = rows[place]
        else:
            target[...] = rows[places]
        return out


def most_at_once(row_bytes: int) -> int:
    """Returns how many rows of this size are copied at once. With more, that is put off."""
    return _SMALL_BATCH_BYTES // (row_bytes or 1) if row_bytes <= _SMALL_ROW_BYTES else 0


def gather(rows: Any, places: NDArray[np.int64], pool: Pool) -> Any:
    """Returns `rows[places]` of a tensor or an array, or if that is large, `Ungathered`."""
    size = rows.shape[0]
    row_bytes = rows.nbytes // (size or 1)
    if len(places) > most_at_once(row_bytes):
        return Ungathered(rows, within(places, size), pool)
    if type(rows) is not torch.Tensor:
        return _take(rows, places if row_bytes else within(places, size))
    if row_bytes:  # torch checks no index for empty rows.
        try:
            return rows.index_select(0, torch.from_numpy(places))
        except (IndexError, RuntimeError):
            pass  # It takes no negative index, and looking for one first would double the cost.
    return rows.index_select(0, torch.from_numpy(within(places, size)))


def _take(rows: NDArray[Any], places: NDArray[np.int64]) -> NDArray[Any]:
    # `take` is quicker, but would first copy the whole of any other array.
    flags = rows.flags
    is_plain = rows.ndim > 1 and flags.c_contiguous and flags.aligned
    return rows.take(places, 0) if is_plain else rows[places]
