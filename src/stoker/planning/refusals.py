"""The two ways in which the compiler gives up: for a dataset, and for one batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class NoPlan(Exception):
    """The dataset cannot be planned. The message says why, for `explain()`."""


class GiveWay(Exception):
    """This batch is left to the dataset's own code. The message says why, for `stats()`."""


CHANGED = "the dataset, a setting or a library function has changed since the epoch began"


def fallback_reason(error: Exception) -> str:
    """Returns why a batch is left to the dataset's own code, which may then raise its own error."""
    if isinstance(error, NoPlan | GiveWay):
        return str(error)
    return f"reading the whole batch raised {type(error).__name__}"


def within(indices: NDArray[Any], size: int) -> NDArray[Any]:
    """Indices counted from the start. One out of range is for the dataset to complain about."""
    low = indices[indices.argmin()]  # `min` takes three times as long.
    if low < -size or indices[indices.argmax()] >= size:
        raise GiveWay("an index is out of range")
    return indices.astype(np.int64) % size if low < 0 else indices
