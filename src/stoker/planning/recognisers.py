"""From a dataset to its source: by exact type, with nothing overridden."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from stoker.planning.rows import ArrayRows, TensorRows
from stoker.planning.source import NoPlan, Source
from stoker.planning.wrappers import Columns, Concatenation, Recognise, Selection

_ROWS: dict[type, Callable[[Any], Source]] = {torch.Tensor: TensorRows, np.ndarray: ArrayRows}
_WRAPPERS: dict[type, Callable[[Any, Recognise], Source]] = {
    TensorDataset: Columns,
    StackDataset: Columns,
    Subset: Selection,
    ConcatDataset: Concatenation,
}


def recognise(dataset: Any) -> Source:
    """Raises `NoPlan`. Runs none of the user's code."""
    kind = type(dataset)
    if kind in _ROWS:
        return _ROWS[kind](dataset)
    if kind not in _WRAPPERS:
        raise NoPlan(f"{kind.__name__} is not a known dataset")
    for name in ("__getitem__", "__getitems__", "__len__"):
        method = getattr(dataset, name, None)
        home = getattr(method, "__globals__", {}).get("__name__")
        if name in vars(dataset) or (method is not None and home != Dataset.__module__):
            raise NoPlan(f"{kind.__name__}.{name} has been replaced")
    return _WRAPPERS[kind](dataset, recognise)
