"""From a dataset to its source: by exact type, with nothing overridden."""

from collections.abc import Callable, Iterator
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
    check_methods(dataset)
    return _WRAPPERS[kind](dataset, recognise)


def is_gathered(kind: type) -> bool:
    return kind in _ROWS or kind in _WRAPPERS


def check_methods(dataset: Any) -> None:
    """Raise `NoPlan` unless one of torch's own datasets still has torch's methods."""
    for name in ("__getitem__", "__getitems__", "__len__"):
        method = getattr(dataset, name, None)
        home = getattr(method, "__globals__", {}).get("__name__")
        if name in vars(dataset) or (method is not None and home != Dataset.__module__):
            raise NoPlan(f"{type(dataset).__name__}.{name} has been replaced")


def innermost(dataset: Any) -> Iterator[Any]:
    """The datasets inside any nesting of `Subset` and `ConcatDataset`."""
    if type(dataset) is Subset:
        yield from innermost(dataset.dataset)
    elif type(dataset) is ConcatDataset and type(dataset.datasets) is list:
        for part in dataset.datasets:
            yield from innermost(part)
    else:
        yield dataset
