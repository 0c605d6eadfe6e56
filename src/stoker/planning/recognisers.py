"""From a dataset to its source: by exact type, with nothing overridden."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from stoker.planning.patches import LibraryCode, library_code
from stoker.planning.rows import ArrayRows, TensorRows
from stoker.planning.source import NoPlan, Source
from stoker.planning.wrappers import Columns, Concatenation, Recognise, Selection

_METHODS = ("__getitem__", "__getitems__", "__len__")
_ROWS: dict[type, Callable[[Any], Source]] = {torch.Tensor: TensorRows, np.ndarray: ArrayRows}
_WRAPPERS: dict[type, Callable[[Any, Recognise], Source]] = {
    TensorDataset: Columns,
    StackDataset: Columns,
    Subset: Selection,
    ConcatDataset: Concatenation,
}


def recognise(dataset: Any, kinds: dict[type, None]) -> Source:
    """Adds each type that it meets to `kinds`. Raises `NoPlan`. Runs none of the user's code."""
    kind = type(dataset)
    kinds[kind] = None
    if kind in _ROWS:
        return _ROWS[kind](dataset)
    if kind not in _WRAPPERS:
        raise NoPlan(f"{kind.__name__} is not a known dataset")
    check_methods(dataset)
    return _WRAPPERS[kind](dataset, lambda inner: recognise(inner, kinds))


def is_gathered(kind: type) -> bool:
    return kind in _ROWS or kind in _WRAPPERS


def check_methods(dataset: Any) -> None:
    """Raise `NoPlan` if one of torch's own datasets has been given a method of its own."""
    for name in _METHODS:
        if name in vars(dataset):
            raise NoPlan(f"{type(dataset).__name__}.{name} has been replaced")


def methods_of(kinds: Iterable[type]) -> LibraryCode:
    """How torch's datasets of these types are read. Raises `NoPlan` if it has been replaced."""
    return library_code(tuple((kind, name) for kind in kinds for name in _METHODS))
