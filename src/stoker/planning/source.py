"""The first step of a plan: where a batch's rows come from."""

from typing import Any, Protocol, cast

import numpy as np
import torch

from stoker.planning.layout import Layout
from stoker.planning.shared_memory import Keep
from stoker.sampling.cursor import IndexArray
from stoker.sampling.orders import Block
from stoker.transport.pool import Pool


class NoPlan(Exception):
    """The dataset cannot be planned. The message says why, for `explain()`."""


class GiveWay(Exception):
    """This batch is left to the dataset's own code. The message says why, for `stats()`."""


CHANGED = "the dataset, a setting or a library function has changed since the epoch began"
ODD_INDICES = "its indices are not a sequence of integers"


def fallback_reason(error: Exception) -> str:
    """Returns why a batch is left to the dataset's own code, which may then raise its own error."""
    if isinstance(error, NoPlan | GiveWay):
        return str(error)
    return f"reading the whole batch raised {type(error).__name__}"


class Source(Protocol):
    """Reads the live dataset, and keeps no copy of its data."""

    layout: Layout

    def gather(self, indices: Block, pool: Pool) -> list[torch.Tensor]:
        """One column for each leaf of `layout`. Raises if it cannot give torch's result."""

    def snapshot(self, keep: Keep) -> Any:
        """A dataset like the one a worker would have, except that it shares the arrays."""

    def describe(self) -> str: ...


_INTEGERS = {int, np.int64, np.int32}


def as_block(indices: Any) -> Block:
    """Indices as an array, if each means what the Python int of its value means."""
    if type(indices) is IndexArray:
        return indices.array
    kind = type(indices)
    block: Any
    if kind in (list, tuple, range) and _INTEGERS.issuperset(map(type, indices)):
        block = np.fromiter(indices, np.int64, len(indices))
    elif kind is torch.Tensor and indices.is_cpu:
        block = np.from_dlpack(indices)
    elif kind is np.ndarray:
        block = indices
    else:
        raise GiveWay(ODD_INDICES)
    if block.ndim != 1 or not block.size or block.dtype.type not in _INTEGERS:
        raise GiveWay(ODD_INDICES)
    return cast(Block, block)


def within(indices: Block, size: int) -> Block:
    """Indices counted from the start. One out of range is for the dataset to complain about."""
    low = indices.min()
    if low < -size or indices.max() >= size:
        raise GiveWay("an index is out of range")
    return indices.astype(np.int64) % size if low < 0 else indices
