"""Collation: torch's walk over the containers and torch's table of types, with faster leaves."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker import _torch
from stoker.fetching.stacking import Stacker, Table
from stoker.transport.pool import Pool

Collate = Callable[[Any], Any]

_NUMPY_SCALARS = (np.bool_, np.number, np.object_)
_STOCK: Table = {
    torch.Tensor: _torch.collate_tensors,
    np.ndarray: _torch.collate_arrays,
    _NUMPY_SCALARS: _torch.collate_numpy_scalars,
    float: _torch.collate_floats,
    int: _torch.collate_ints,
    str: _torch.collate_strings,
    bytes: _torch.collate_strings,
}


class Collator:
    """`default_collate`, writing large leaves into `pool`."""

    def __init__(self, pool: Pool | None, *, as_worker: bool = False) -> None:
        self.stacker = Stacker(pool, as_worker=as_worker)
        self._tables: tuple[list[Any], Table] = ([], {})

    def __call__(self, batch: Any) -> Any:
        entries, table = self._tables
        # Users may edit torch's table at any time, and its order matters.
        if entries != (current := list(_torch.collate_fn_map.items())):
            table = dict(current)
            for kind, stock in _STOCK.items():
                replacement = self.stacker.replacements.get(stock)
                if replacement and (table.get(kind) is stock or _is_stock(kind)):
                    table[kind] = replacement
            self._tables = current, table
        return _torch.collate(batch, collate_fn_map=table)


_unpooled = Collator(None)


def default_collate(batch: Any) -> Any:
    """Turn a list of samples into a batch, as `torch.utils.data.default_collate` does.

    Entries added to torch's `default_collate_fn_map` are honoured.
    """
    return _unpooled(batch)


def default_convert(data: Any) -> Any:
    """Turn the NumPy arrays in one sample into tensors, as torch's function of this name does."""
    return torch.utils.data.default_convert(data)


def is_default(collate_fn: Collate) -> bool:
    """Whether this is Stoker's or torch's own `default_collate`, and no patch in its place."""
    if collate_fn is default_collate:
        return True
    return type(collate_fn) is types.FunctionType and (
        collate_fn.__globals__ is _torch.collate.__globals__
        and collate_fn.__code__.co_name == "default_collate"
    )


def draws_nothing(collate: Collate) -> bool:
    """Whether a bound function is known to run none of the user's code."""
    is_ours = type(collate) is Collator or collate in (data.default_convert, default_convert)
    return is_ours and not has_additions()


def bind(collate_fn: Collate, pool: Pool, *, as_worker: bool = False) -> Collate:
    return Collator(pool, as_worker=as_worker) if is_default(collate_fn) else collate_fn


def redirect_torch_collation(pool: Pool) -> None:
    """In a worker, make a `collate_fn` that calls torch's `default_collate` use the pool too."""
    replacements = Stacker(pool).replacements
    for kind in (torch.Tensor, np.ndarray):
        if _torch.collate_fn_map.get(kind) is _STOCK[kind]:
            _torch.collate_fn_map[kind] = replacements[_STOCK[kind]]


def customised_type(kinds: set[type]) -> type | None:
    """One of `kinds` whose collation the user may have changed through torch's table."""
    for key in _torch.collate_fn_map.keys() | _STOCK.keys():
        if not _is_stock(key):
            for kind in kinds:
                if issubclass(kind, key):
                    return kind
    return None


def has_additions() -> bool:
    """Whether torch's table holds any function of the user's."""
    return any(not _is_stock(key) for key in _torch.collate_fn_map)


def _is_stock(key: Any) -> bool:
    """Whether torch's table has its own entry for `key`, or our stand-in for that."""
    entry = _torch.collate_fn_map.get(key)
    return entry is _STOCK.get(key) or type(getattr(entry, "__self__", None)) is Stacker
